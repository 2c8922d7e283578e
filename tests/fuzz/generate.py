"""Draws a module from a seed: one to four linears, with a few other steps around each."""

import math

from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS
from fp8_inductor.kernels.cast.row_configs import WIDEST_BLOCK, WIDEST_WITH_SUMS
from tests.fuzz.case import Case
from tests.fuzz.draft import WIDTHS, as_list
from tests.fuzz.steps import Steps

_PADDED_WIDTHS = (131, 140)
_FEW = [
    (),
    (1,),
    (2,),
    (17,),
    (32,),
    (37,),
    (1, 21),
    (9, 1),
    (3, 7),
    (4, 4),
    (5, 6),
    (2, 16),
    (2, 3, 5),
    (3, 1, 4),
    (3, 3, 3),
]
_MANY = [(FEW_TOKENS,), (FEW_TOKENS + 1,), (FEW_TOKENS + 16,), (1, FEW_TOKENS + 3), (5, 27), (12, 12), (2, 3, 23)]


class Generator(Steps):
    def layer(self, inputs, outputs, *lines, bias=None):
        bias = self.chance(0.6) if bias is None else bias
        return self.part("fc", f"nn.Linear({inputs}, {outputs}{'' if bias else ', bias=False'})", *lines)

    def stored(self, a, outputs):
        """A linear on a stored weight: as it is, or on what has only that weight's shape."""
        inputs = a.shape[-1]
        store = "store_in_blocks({})" if (inputs + outputs) % 32 else "quantize_weights({})"
        layer = self.layer(inputs, outputs, "nn.init.normal_({}.weight, std=2)", store)
        weight = f"{layer}.weight"
        forms = [
            f"{weight}.clone()",
            f"{weight}.t().contiguous().t()",
            f"{weight}.t().contiguous().view({outputs}, {inputs})",
            f"{weight}.view(2, {outputs // 2}, {inputs}).transpose(0, 1).reshape({outputs}, {inputs})",
            f"{weight}.to(torch.int8).to({weight}.dtype)",
            f"{weight}.half().to({weight}.dtype)",
            f"{weight}[:1].expand({outputs}, {inputs})",
            f"{weight}.flip(0)",
        ] + [f"{weight}.t().contiguous()", f"{weight}.t()"] * (inputs == outputs)
        call = f"{layer}({a})" if self.chance(0.3) else f"F.linear({a}, {self.pick(forms)})"
        return f"{call} * {0.4 / inputs**0.5:.2g}"

    def linear(self, a, outputs):
        self.left -= 1
        *leading, inputs = a.shape
        scale, fixed = inputs**-0.5, bool(leading) and "n" not in leading
        kinds = {"layer": 16, "stored": 6, "spelt": 6, "state": 2, "twice": 1, "bounded": 1, "checkpoint": 1}
        kinds["batched"] = 3 * (len(leading) > 1 and "n" not in leading[:-1])
        kinds["attention"] = 2 * (len(leading) > 0 and leading[-1] in WIDTHS)
        kinds["grouped"] = 8 * (fixed and self.dtype == "bfloat16" and math.prod(leading) > 8)
        kinds["grouped"] *= self.options.get("fp8.target") != "l40s"  # which has no such matmul in FP8
        if inputs % 16 or outputs % 16:  # only a single weight is padded
            kinds |= {"batched": 0, "attention": 0, "grouped": 0}
        kind = self.weighted(kinds)
        if kind == "stored":
            text = self.stored(a, outputs)
        elif kind == "spelt":
            w, turned = self.parameter((outputs, inputs), scale), self.parameter((inputs, outputs), scale)
            rows, back = f"{a}.reshape(-1, {inputs})", f".reshape(*{a}.shape[:-1], {outputs})"
            forms = [f"{a} @ {turned}", f"torch.einsum('...k,nk->...n', {a}, {w})", f"({w} @ {rows}.T).T{back}"]
            forms += [
                f"F.linear({a}, {w}.tanh())",
                f"F.linear({a}, {self.activation((outputs, inputs))}) * {scale:.2g}",
            ]
            forms.append(f"torch.addmm({self.parameter((outputs,))}, {rows}, {turned}, alpha=2, beta=0.5){back}")
            text = self.pick(forms)
        elif kind == "state":
            narrow = "half" if self.dtype == "bfloat16" else "bfloat16"
            text = f"({a}.{narrow}() @ {self.state((outputs, inputs), scale)}.{narrow}().T).to({a}.dtype)"
        elif kind == "batched":
            text = f"{a} @ {self.parameter((*leading[:-1], inputs, outputs), scale)}"
        elif kind == "attention":
            scores = self.let(f"({a} @ {a}.roll(1, -1).mT * {scale:.2g}).softmax(-1)", (*leading, leading[-1]))
            text = f"{scores} @ {self.activation((*leading, outputs))}"
        elif kind == "grouped":
            tokens = math.prod(leading)
            ends = [*sorted(self.pick(range(tokens)) for _ in range(self.pick([0, 1, 3]))), tokens]
            w = self.parameter((len(ends), outputs, inputs), scale)
            offsets = self.input((), f"torch.tensor({ends}, dtype=torch.int32)", "ends")
            product = f"F.grouped_mm({a}.reshape(-1, {inputs}).contiguous(), {w}.mT, offs={offsets})"
            text = f"{product}.view({as_list((*leading, outputs))}) * 0.5"
        else:
            layer = self.layer(inputs, outputs, *["{}.requires_grad_(False)"] * (kind == "layer" and self.chance(0.1)))
            text = f"{layer}({a})"
            if kind == "twice":
                text += f" * {layer}({self.pointwise(a)})"
            elif kind == "bounded":
                self.options.setdefault("fp8.bounds", {})[layer.removeprefix("self.")] = {"input": 1.0}
                text = f"{layer}({a}.tanh())"
            elif kind == "checkpoint":
                text = f"checkpoint(lambda t: {layer}(t.tanh()).sigmoid(), {a}, use_reentrant=False)"
        return self.let(text, (*leading, outputs))

    def block(self, a, outputs):
        """One linear; or several on one input; or one on the input and one on something made of it."""
        kind = self.weighted({"one": 4, "siblings": 3 * (self.left > 1), "branch": 3 * (self.left > 1)})
        if kind == "one":
            return self.linear(a, outputs)
        if kind == "branch":
            step = self.pick(
                [self.over_tokens, self.over_tokens, self.reduction, self.norm, self.pointwise, self.masked]
            )
            results = [self.linear(a, outputs), self.linear(step(a), outputs)]
        else:
            count, bias, shape = self.pick(range(2, self.left + 1)), self.chance(0.5), (*a.shape[:-1], outputs)
            lines = ["quantize_weights({})"] * self.chance(0.15)
            layers = [self.layer(a.shape[-1], outputs, *lines, bias=bias ^ self.chance(0.1)) for _ in range(count)]
            results = [self.let(f"{layer}({a})", shape) for layer in layers]
            self.left -= count
        total = results[0]
        for result in results[1:]:
            total = self.let(
                self.pick(["{} + {}", "F.silu({}) * {}", "{} - {}.tanh()"]).format(total, result), total.shape
            )
        return total

    def width(self):
        return self.pick(WIDTHS + _PADDED_WIDTHS)

    def case(self):
        leading, width = list(self.pick(_MANY if self.chance(0.35) else _FEW)), self.width()
        limit = self.weighted({0: 190, 256: 6, DEEPEST_EPILOGUE: 2, WIDEST_WITH_SUMS: 1, WIDEST_BLOCK: 1})
        if limit:
            width = limit + self.pick([0, 16, 128])
        if limit > 256:
            leading, self.left = [FEW_TOKENS + 1 if limit == DEEPEST_EPILOGUE else 3], min(self.left, 2)
        sizes = (0,)
        if self.chance(0.08) and leading and max(leading) > 1 and limit <= 256:
            size = max(leading)
            leading[leading.index(size)], sizes = "n", (size, self.pick([2, 16, size + 3, 2 * size]))
        a = self.activation((*leading, width))
        self.tensors.append(a)
        if limit > 256:
            a = self.pick([self.norm, self.pointwise, self.reduction])(a)
            a = self.block(a, 16)
        while self.left > 0:
            a = self.steps(a, (0, 1, 1, 1, 2, 2, 3))
            a = self.block(a, a.shape[-1] if a.shape[-1] < 256 and self.chance(0.5) else self.width())
        outputs = [self.steps(a, (0, 0, 1, 1, 2)).name, *[self.pick(self.values)] * self.chance(0.25)]
        tables = self.parts, self.inputs, self.values, self.updates
        dynamic = len(sizes) > 1 and self.chance(0.3)
        settings = sizes, dynamic, self.dtype, self.autocast, self.training, self.options
        return Case(*tables, tuple(dict.fromkeys(outputs)), *settings).pruned()


def draw(seed):
    return Generator(seed).case()
