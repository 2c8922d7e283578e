"""Draws linears whose results are added to low-rank updates, or split into heads, with near misses of both."""

from tests.fuzz.case import Case
from tests.fuzz.draft import WIDTHS, Draft

_UPDATES = ["{u} * 2", "{u} * 0.3", "{u}", "-0.5 * {u}", "{u}.float() * 2"]
_ODD_UPDATES = ["{u} / 3", "{u}.relu()", "{u}[:1]", "{u}.flip(0)", "{u} * {u}.sigmoid()", "{u}.mean(-1, True)"]
_SUMS = ["{y} + {u}", "{u} + {y}"]
_ODD_SUMS = ["{y} - {u}", "torch.add({y}, {u}, alpha=2)", "{y} * 2 + {u}", "({y} + {u}) * {y}.sigmoid()"]
_NEAR_MISS = 0.15


class Sums(Draft):
    def __init__(self, seed):
        super().__init__(f"sums {seed}")
        self.dtype, self.autocast = self.weighted({("bfloat16", ""): 3, ("float32", "bfloat16"): 2})
        for key in ("fp8.gemm_backend", "fp8.swizzle"):  # which rule the kernel for sums out
            self.options.pop(key, None)
        self.options["fp8.target"] = "h200"
        self.sizes = (self.pick([65, 70]), self.pick([72, 3])) if self.chance(0.2) else (0,)
        self.leading = (2, "n" if len(self.sizes) > 1 else self.pick([64, 65, 65, 70, 70, 129]))

    def either(self, usual, odd, **names):
        return self.let(self.pick(odd if self.chance(_NEAR_MISS) else usual).format(**names), ())

    def adapted(self, x, inputs, outputs):
        forms = ["{}.requires_grad_(False)", "quantize_weights({})", "{}.train()"]
        layer = self.part("fc", f"nn.Linear({inputs}, {outputs}, bias={self.chance(0.4)})", self.pick(forms))
        y = self.let(f"{layer}({x})", ())
        for _ in range(self.pick([0, 1, 1, 1, 2])):
            rank = self.pick([2, 8, 16, 24])
            a, b = self.parameter((rank, inputs), inputs**-0.5), self.parameter((outputs, rank), 0.5 * rank**-0.5)
            update = self.either(_UPDATES, _ODD_UPDATES, u=self.let(f"F.linear(F.linear({x}, {a}), {b})", ()))
            y = self.either(_SUMS, _ODD_SUMS, y=y, u=update)
        return self.let(f"{y}.to({x}.dtype)", ())

    def heads(self, x, width):
        """Backward stacks the parts' gradients. Only some orders make that a concatenation of columns."""
        count = self.pick([2, 3])
        y, inner = self.adapted(x, width, count * width), self.pick([(count, 2), (count, 2), (2, count)])
        split = self.let(f"{y}.view(2, -1, {inner[0]}, {inner[1]}, {width // 2})", ())
        first = 2 + inner.index(count)
        rest = self.pick([[0, 5 - first, 1, 4], [0, 1, 5 - first, 4]])
        parts = [
            self.let(f"{split}.permute({first}, {str(rest)[1:-1]}).unbind()", ()).name + f"[{i}]" for i in range(count)
        ]
        mixed = self.let(f"{parts[0]} * {parts[1]}.sigmoid() + {parts[-1]}.flip(-2)", ())
        return self.let(f"{mixed}{'.transpose(1, 2)' * (rest[1] != 1)}.flatten(2)", ())

    def case(self):
        width, inner = self.pick(WIDTHS), self.pick([*WIDTHS, 272])
        x = self.activation((*self.leading, width))
        if self.chance(0.3):
            y, inner = self.heads(x, width), width
        else:
            y = self.let(" * ".join(f"{self.adapted(x, width, inner)}.tanh()" for _ in range(self.pick([1, 2, 3]))), ())
        if self.chance(0.5):
            y = self.let(f"{x} * 0.1 + {self.adapted(y, inner, width)}", ())
        settings = self.sizes, False, self.dtype, self.autocast, self.training, self.options
        return Case(self.parts, self.inputs, self.values, self.updates, (y.name,), *settings).pruned()


def draw(seed):
    return Sums(seed).case()
