"""Draws an output head with its cross-entropy, in many spellings, and with near misses of each step."""

from tests.fuzz.case import Case
from tests.fuzz.draft import Draft

_HEADS = [*["self.head0({})"] * 3, "{} @ self.head0.weight.T", "torch.einsum('btd,vd->btv', {}, self.head0.weight)"]
_BENDS = ["{}", "{}", "{}.float()", "{} * 0.5", "{} / 0.7", "({} / 3).tanh() * 3", "({}.float() / 5).tanh() * 5"]
_ODD_BENDS = ["-{}", "{}.clamp(-1, 1)", "{}.flip(-1)", "{}.flip(1)", "{0} * {0}.sigmoid()", "{0} - {0}.mean(1, True)"]
# Each takes logits z, labels y of which some are -100, and labels t of which none is.
_LOSSES = [
    "F.cross_entropy({z}.flatten(0, 1), {y}.flatten(), reduction={reduction!r})",
    "F.cross_entropy({z}.flatten(0, 1), {y}.flatten(), reduction={reduction!r}, label_smoothing=0.2)",
    "F.cross_entropy({z}.flatten(0, 1), {t}.flatten(), reduction={reduction!r}, ignore_index=3)",
    "F.cross_entropy({z}.transpose(1, 2), {y}, reduction={reduction!r})",
    "F.cross_entropy({z}[:, :-1].flatten(0, 1), {y}[:, 1:].flatten(), reduction={reduction!r})",
    "F.cross_entropy({z}.flatten(0, 1), F.pad({y}, (0, 1), value=-100)[:, 1:].flatten(), reduction={reduction!r})",
    "F.nll_loss({z}.log_softmax(-1).flatten(0, 1), {y}.flatten(), reduction={reduction!r})",
    "{z}.log_softmax(-1).gather(-1, {t}[..., None])",
    "{z}.logsumexp(-1) - {z}.gather(-1, {t}[..., None])[..., 0]",
    "{z}.log_softmax(-1).gather(-1, {t}[..., None])[..., 0] + 0.1 * {z}.logsumexp(-1) ** 2",
    "{z}.flatten(0, 1).log_softmax(-1)[torch.arange({t}.numel(), device={t}.device), {t}.flatten() - 9]",
]
_ODD_LOSSES = [
    "{z}.log_softmax(1).gather(-1, {t}[..., None])",
    "{z}.log_softmax(-1).gather(-1, torch.stack([{t}, {t}.flip(1)], -1))",
    "{z}.log_softmax(-1).gather(-1, {t}[..., None]) + {z}.log_softmax(-1).gather(-1, {t}.flip(1)[..., None])",
    "{z}.log_softmax(-1).gather(-1, {t}[..., None]) + ({z}.softmax(-1) * {z}).sum(-1, True)",
    "{z}.softmax(-1).gather(-1, {t}[..., None]).log()",
    "{z}[..., :64].logsumexp(-1) - {z}.gather(-1, {t}[..., None])[..., 0]",
    "F.cross_entropy({z}[:, ::2].flatten(0, 1), {y}[:, ::2].flatten(), reduction={reduction!r})",
    "F.cross_entropy({z}.flatten(0, 1), {y}.flatten(), torch.linspace(0, 2, {z}.size(-1)).to({z}), reduction='none')",
]
_NEAR_MISS = 0.2


class Losses(Draft):
    def __init__(self, seed):
        super().__init__(f"losses {seed}")
        self.training = True
        self.options.pop("fp8.kernels", None)  # which leaves the head alone
        if self.chance(0.7):
            self.options["fp8.include"] = ["fc*"]  # so that the head's forward matmul keeps its precision
        self.sizes = (self.pick([9, 40]), self.pick([5, 70])) if self.chance(0.2) else (0,)

    def either(self, usual, odd):
        return self.pick(odd if self.chance(_NEAR_MISS) else usual)

    def case(self):
        leading = self.pick([1, 2, 3]), "n" if len(self.sizes) > 1 else self.pick([8, 21, 64, 70])
        width, words = self.pick([32, 48, 144]), self.pick([128, 131, 257, 600, 1024])
        x = self.let(f"{self.part('fc', f'nn.Linear(32, {width})')}({self.activation((*leading, 32))})", ())
        lines = ["{}.requires_grad_(False)"] * self.chance(0.15)
        self.parts["head0"] = "\n".join(
            [f"self.head0 = nn.Linear({width}, {words}, bias={self.chance(0.3)})", "self.head0.weight.data *= 4"]
            + [line.format("self.head0") for line in lines]
        )
        y = self.let(self.pick(_HEADS).format(x), ())
        z = self.let(self.either(_BENDS, _ODD_BENDS).format(y), ())
        t = self.input(leading, f"(torch.rand({{}}) ** 2 * {words}).long()", "i")
        labels = self.let(f"{t}.masked_fill({t} % 7 == 2, -100)", ())
        reduction = self.pick(["mean", "sum", "none"])
        loss = self.let(self.either(_LOSSES, _ODD_LOSSES).format(z=z, y=labels, t=t, reduction=reduction), ())
        outputs = [loss.name, *[self.pick([y, z]).name] * self.chance(0.25)]
        settings = self.sizes, False, self.dtype, self.autocast, self.training, self.options
        return Case(self.parts, self.inputs, self.values, self.updates, tuple(outputs), *settings).pruned()


def draw(seed):
    return Losses(seed).case()
