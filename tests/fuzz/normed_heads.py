"""Draws torch's own attention, in training too, behind norms of each head and rotary embeddings in pairs."""

from tests.fuzz.attention import FORMS, Attention

_NORMS = ["rms_norm", "layer_norm", "two_sequences"]
_PAIRS = ["stacked_pairs", "strided_pairs", "scattered_pairs"]


class NormedHeads(Attention):
    def __init__(self, seed):
        super().__init__(f"normed heads {seed}")
        del self.options["fp8.attention"]
        self.training = self.chance(0.5)

    def forms(self, transformed):
        return self.shuffled([_NORMS, _PAIRS, *[FORMS] * self.chance(0.4)]) * transformed


def draw(seed):
    return NormedHeads(seed).case()
