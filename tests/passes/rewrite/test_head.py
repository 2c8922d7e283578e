"""The output head with its loss: every spelling gets the right gradient, by the route that it should take."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import heads
from tests.support.cases import each, fp8, matmuls
from tests.support.heads import IGNORED, WORDS, Head, capped, picked, plain, wide, z_loss


def by_hand(logits, labels):
    shifted = wide(logits) - wide(logits).amax(-1, keepdim=True).detach()
    return ((shifted.exp().sum(-1).log() - picked(shifted, labels)) * (labels != IGNORED)).mean()


def by_index(logits, labels):
    rows = wide(logits).flatten(0, 1).log_softmax(-1)
    return -rows[torch.arange(len(rows), device=rows.device), labels.flatten()].mean()  # -100 counts from the end


def smoothed_by_hand(logits, labels):
    rows = wide(logits).log_softmax(-1)
    return -(0.8 * picked(rows, labels) + 0.2 * rows.mean(-1)).mean()


def with_entropy(logits, labels):
    rows = wide(logits).log_softmax(-1)
    return -picked(rows, labels).mean() + (rows.exp() * rows).sum(-1).mean()


def with_class_weights(logits, labels):
    return plain(logits, labels, weight=torch.linspace(0.5, 2, WORDS, device=logits.device).to(wide(logits).dtype))


def two_targets(logits, labels):
    return plain(logits, labels) + plain(logits, labels.flip(1))


def other_tokens(logits, labels):
    """Both slices have one shape, so only their edges tell them apart."""
    return (wide(logits[:, 1:]).logsumexp(-1) - picked(wide(logits[:, :-1]), labels[:, 1:])).mean()


def most_likely(logits, labels):
    return plain(logits, wide(logits).softmax(-1).argmax(-1))


# The loss, the route of its gradient, and whether its logits are never whole.
SPELLINGS = {
    "transformers": (heads.padded_shift, "proven", True),
    "sliced_shift": (heads.sliced_shift, "proven", True),
    "token_count": (lambda z, y: plain(z, y, reduction="sum") / (y > 3).sum(), "proven", True),
    "each_token": (lambda z, y: plain(z, y, reduction="none"), "proven", True),
    "own_ignore_index": (lambda z, y: plain(z, y.clamp_min(0), ignore_index=0), "proven", True),
    "classes_second": (lambda z, y: F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:]), "proven", True),
    "scaled": (lambda z, y: plain(z * 0.5, y), "proven", True),
    "capped": (lambda z, y: heads.sliced_shift(capped(z), y), "proven", True),
    "smoothed": (lambda z, y: heads.sliced_shift(z, y, label_smoothing=0.3), "proven", True),
    "smoothed_by_hand": (smoothed_by_hand, "proven", True),
    "z_loss": (lambda z, y: heads.sliced_shift(z, y) + z_loss(z), "proven", True),
    "capped_z_loss": (lambda z, y: plain(capped(z), y) + z_loss(capped(z)), "proven", True),
    "log_probabilities": (lambda z, y: picked((wide(z) / 0.7).log_softmax(-1)[:, 1:], y[:, 1:]), "proven", True),
    "logsumexp": (lambda z, y: (wide(z).logsumexp(-1) - picked(wide(z), y)).mean(), "proven", True),
    "by_hand": (by_hand, "proven", True),
    "by_index": (by_index, "proven", True),
    "with_accuracy": (lambda z, y: (plain(z, y), (z.argmax(-1) >= y).sum()), "proven", False),
    "returned": (lambda z, y: (heads.padded_shift(z, y), z), "proven", False),
    "returned_scaled": (lambda z, y: (plain(s := wide(z) * 0.5, y), s), "proven", False),
    "returned_capped": (lambda z, y: (plain(c := capped(z), y), c), "measured", False),
    "returned_log_probabilities": (lambda z, y: (picked(p := wide(z).log_softmax(-1), y), p), "measured", False),
    "capped_and_smoothed": (lambda z, y: plain(capped(z), y, label_smoothing=0.3), "measured", False),
    "z_loss_before_the_cap": (lambda z, y: plain(capped(z), y) + z_loss(z), "measured", False),
    "with_entropy": (with_entropy, "measured", False),
    "two_targets": (two_targets, "measured", False),
    "other_tokens": (other_tokens, "proven", True),
}
LEFT = {
    "over_tokens": lambda z, y: -picked(wide(z).log_softmax(1), y).mean(),
    "negated": lambda z, y: plain(-2 * z, y),
    "some_words": lambda z, y: plain(z[..., :-9], y.clamp_max(900)),
    "tokens_reordered": lambda z, y: plain(z.transpose(0, 1), y.T),
    "every_second_token": lambda z, y: plain(z[:, ::2], y[:, ::2]),
    "class_weights": with_class_weights,
    "in_fp64": lambda z, y: plain(z.double(), y),
    "target_from_its_own_softmax": most_likely,
}


@each("name", SPELLINGS, gpu=["transformers", "capped_z_loss", "smoothed", "returned", "returned_capped"])
def test_a_spelling_gets_its_gradient(device, name, request):
    loss, route, in_chunks = SPELLINGS[name]
    model = Head(loss, bias=list(SPELLINGS).index(name) % 2 == 0)
    heads.assert_right(fp8(model), model, *heads.batch())
    assert [row["fp8"] for row in matmuls()] == [False, True, True] and matmuls()[0]["role"] == "forward"
    assert heads.route() == route
    if device == "cpu":
        assert heads.in_chunks(request.getfixturevalue("graphs")) == in_chunks


@pytest.mark.parametrize("name", LEFT)
def test_a_near_miss_is_left_alone(graphs, name):
    model, inputs = Head(LEFT[name]), heads.batch()
    torch.testing.assert_close(heads.results(fp8(model), model, *inputs), heads.results(model, model, *inputs))
    assert [row["fp8"] for row in matmuls()] == [False] * 3
    assert all(row["reason"].startswith("output head over a vocabulary") for row in matmuls())
