"""Draws a module from a seed: one to four linears, with a few other steps around each."""

import itertools
import math
import random
from dataclasses import dataclass

from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS
from fp8_inductor.kernels.cast.row_configs import WIDEST_BLOCK, WIDEST_WITH_SUMS
from tests.fuzz import ops
from tests.fuzz.case import Case

_WIDTHS = (16, 32, 32, 32, 48, 48, 64, 64, 80, 144)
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
_SMALL_FLOATS = (0.5, -0.75, 1.25, 2, -1)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple  # of ints, and "n"

    def __str__(self):
        return self.name


def _sizes(shape):
    return f"[{', '.join(map(str, shape))}]"


class _Fields(dict):
    """Draws each field of an expression in `ops` as it is first asked for."""

    def __init__(self, generator, a):
        super().__init__(a=a)
        self.generator = generator

    def __missing__(self, key):
        g, a = self.generator, self["a"]
        rank = len(a.shape)
        draws = {
            **dict.fromkeys("bc", lambda: g.operand(a)),
            **dict.fromkeys("pqrs", lambda: g.boolean(a)),
            "i": lambda: g.input(g.broadcast(a.shape), "torch.randint(-1, 4, {})", "int"),
            "k": lambda: g.pick(_SMALL_FLOATS),
            "d": lambda: g.dim(g.pick(range(rank)), rank),
            "last": lambda: g.dim(rank - 1, rank),
            "dims": lambda: [g.dim(d, rank) for d in g.shuffled(range(rank))[: g.pick(range(rank)) + 1]],
            "leading": lambda: [g.dim(d, rank) for d in g.shuffled(range(max(1, rank - 1)))],
            "count": lambda: " / ".join(f"{a}.size({d})" for d in range(max(1, rank - 1))),
        }
        self[key] = draws[key]()
        return self[key]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed).random  # the one method whose stream Python promises to keep
        self.parts, self.inputs, self.values, self.updates = {}, {}, {}, {}
        self.tensors, self.numbers = [], itertools.count()
        self.training = self.chance(0.65)
        self.dtype, self.autocast = self.weighted(
            {
                ("float32", ""): 12,
                ("bfloat16", ""): 4,
                ("float16", ""): 1,
                ("float32", "bfloat16"): 2,
                ("float32", "float16"): 1,
            }
        )
        self.options = {key: self.pick(choices) for key, choices in ops.OPTIONS.items() if self.chance(0.14)}
        if "forward" not in self.options.get("fp8.roles", ["forward"]):
            del self.options["fp8.roles"]
            self.options |= {"fp8.roles": ["dgrad", "wgrad"]} if self.training else {}
        if self.chance(0.5 if self.dtype != "float32" or self.autocast else 0.15):
            self.options["emulate_precision_casts"] = True
        self.left = self.weighted({1: 5, 2: 7, 3: 3, 4: 1})  # linears

    def chance(self, probability):
        return self.random() < probability

    def pick(self, choices):
        choices = list(choices)
        return choices[int(self.random() * len(choices))]

    def weighted(self, weights):
        return self.pick(choice for choice, weight in weights.items() for _ in range(weight))

    def shuffled(self, items):
        return sorted(items, key=lambda _: self.random())

    def dim(self, dim, rank):
        return self.pick((dim, dim - rank))

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def let(self, text, shape):
        tensor = Tensor(self.name("v"), tuple(shape))
        self.values[tensor.name] = text
        self.tensors.append(tensor)
        return tensor

    def input(self, shape, text="torch.randn({})", stem="x"):
        tensor = Tensor(self.name(stem), tuple(shape))
        self.inputs[tensor.name] = text.format(_sizes(shape))
        return tensor

    def activation(self, shape):
        text = self.pick(["torch.randn({})", "torch.randn({})", "(torch.randn({}) + 0.7)"])
        return self.input(shape, text + ".requires_grad_()" * self.chance(0.85))

    def part(self, stem, *lines):
        name = self.name(stem)
        self.parts[name] = "\n".join(
            [f"self.{name} = {lines[0]}", *(line.format(f"self.{name}") for line in lines[1:])]
        )
        return f"self.{name}"

    def parameter(self, shape, scale=1):
        return self.part("w", f"nn.Parameter(torch.randn({_sizes(shape)}) * {scale:.2g})")

    def state(self, shape, scale=1):
        """A buffer or an input that forward changes when it is done."""
        text = f"torch.randn({_sizes(shape)}) * {scale:.2g}"
        if "n" in shape or self.chance(0.25):
            held = self.input(shape, text, "state").name
        else:
            held = self.part("state", f"nn.Buffer({text})")
        change = self.pick(
            ["{0}.neg_()", "{0}.copy_({0}.roll(1, -1))", "{0}.mul_(-0.5).add_(0.1)", "{0}[..., ::2] *= -1"]
        )
        self.updates[held.removeprefix("self.")] = change.format(held)
        return held

    def broadcast(self, shape):
        if self.chance(0.4):
            return shape
        return tuple(size if self.chance(0.55) else 1 for size in shape)[self.pick(range(len(shape))) :]

    def operand(self, a):
        earlier = [each for each in self.tensors if each.shape == a.shape and each != a]
        kind = self.weighted({"earlier": 6 * bool(earlier), "input": 6, "vector": 3, "scalar": 1, "strided": 1})
        if kind == "strided":
            return f"{self.activation(a.shape[::-1])}.permute({[*range(len(a.shape))][::-1]})"
        if kind in ("vector", "scalar"):
            return self.parameter(a.shape[-1:] if kind == "vector" else ())
        return self.pick(earlier) if kind == "earlier" else self.activation(self.broadcast(a.shape))

    def boolean(self, a):
        if self.chance(0.6):
            return self.input(self.broadcast(a.shape), "torch.rand({}) < 0.5", "mask")
        name = self.name("flag")
        self.values[name] = self.expression(ops.BOOLEANS, a)
        return name

    def expression(self, table, a):
        return self.pick(self.pick(table.values())).format_map(_Fields(self, a))

    def pointwise(self, a):
        return self.let(self.expression(ops.FLOATS, a), a.shape)

    def masked(self, a):
        return self.let(self.expression({"": ops.FLOATS["where"]}, a), a.shape)

    def reduction(self, a):
        return self.let(self.expression(ops.REDUCTIONS, a), a.shape)

    def over_tokens(self, a):
        return self.let(self.expression({"": ops.REDUCTIONS["sum"][:2]}, a), a.shape)

    def near_miss(self, a):
        return self.let(self.expression({"": ops.NEAR_MISSES}, a), a.shape)

    def recurrent(self, a):
        shape = a.shape if self.chance(0.75) else a.shape[-1:]
        return self.let(f"{self.state(shape)} + {a}.{self.pick(['sin', 'cos', 'tanh', 'square'])}()", a.shape)

    def norm(self, a):
        width, affine = a.shape[-1], "nn.init.normal_({}.weight, 1, 0.3)"
        if self.chance(0.25) and len(a.shape) > 1 and math.prod(size for size in a.shape[:-1] if size != "n") > 8:
            layer = self.part("norm", f"nn.BatchNorm1d({width})", affine)
            return self.let(f"{layer}({a}.reshape(-1, {width})).view({a}.shape)", a.shape)
        layer = self.part("norm", self.pick([f"nn.LayerNorm({width})", f"nn.RMSNorm({width}, 1e-5)"]), affine)
        return self.let(f"{layer}({a})", a.shape)

    def permuted(self, a):
        rank, turns_last = len(a.shape), self.chance(0.4)
        orders = [
            order
            for order in list(itertools.permutations(range(rank)))[1:]
            if order[-1] == rank - 1 or (turns_last and a.shape[order[-1]] in _WIDTHS)
        ]
        order = self.pick(orders or [tuple(range(rank))])
        spellings = [*itertools.product(*((dim, dim - rank) for dim in order))]
        ascending = [each for each in spellings if list(each) == sorted(each)]  # these look as if nothing moved
        moved = [self.dim(dim, rank) for dim in range(rank) if order[dim] != dim]
        forms = [f"permute({list(self.pick(each or spellings))})" for each in (spellings, ascending, ascending)]
        forms.append(
            f"transpose({moved[0]}, {moved[1]})" if len(moved) == 2 else f"movedim({order}, {(*range(rank),)})"
        )
        a = self.let(f"{a}.{self.pick(forms)}", [a.shape[dim] for dim in order])
        a = self.pointwise(a) if self.chance(0.5) else a
        return self.let(f"{a}.contiguous()", a.shape) if self.chance(0.7) else a

    def viewed(self, a):
        """A step on another view of the value, such as its heads."""
        *leading, width = a.shape
        rank, dim = len(a.shape), self.pick(range(len(a.shape) + 1))
        there, shape, back = self.pick(
            [
                (f"unflatten(-1, (2, {width // 2}))", (*leading, 2, width // 2), "{}.flatten(-2)"),
                (
                    f"unsqueeze({self.dim(dim, rank + 1)})",
                    (*a.shape[:dim], 1, *a.shape[dim:]),
                    f"{{}}.squeeze({self.dim(dim, rank + 1)})",
                ),
                ("unsqueeze(0).unsqueeze(-2)", (1, *leading, 1, width), "{}.squeeze((0, -2))"),
            ]
            + [
                (f"reshape(-1, {width})", (math.prod(leading), width), f"{{}}.reshape({a}.shape)")
                for _ in range(2)
                if "n" not in leading
            ]
            + [
                (f"contiguous().view(-1, {size})", (math.prod(a.shape) // size, size), f"{{}}.reshape({a}.shape)")
                for size in (16, leading[-1] if leading else 8)
                if "n" not in leading and size > 2
            ]
        )
        inner = self.pick([self.pointwise, self.reduction])(self.let(f"{a}.{there}", shape))
        return self.let(back.format(inner), a.shape)

    def resized(self, a):
        *leading, width = a.shape
        kind, rank = self.pick(["beside", "under", "gated", "sliced", "expanded"]), len(a.shape)
        if kind == "gated" and width % 32 == 0:
            return self.let(f"F.silu({a}.chunk(2, -1)[0]) * {a}.chunk(2, -1)[1]", (*leading, width // 2))
        if kind == "sliced" and width > 16 and width % 16 == 0:
            start = self.pick([0, 3, 16])
            return self.let(f"{a}[..., {start}:{start + width - 16}]", (*leading, width - 16))
        if kind == "expanded" and rank < 4:
            return self.let(f"{a}.expand(2, *{a}.shape)", (2, *a.shape))
        dim = 0 if kind == "under" and a.shape[0] != "n" else rank - 1
        others = [self.pick([a, self.pointwise(a)]) for _ in range(self.weighted({1: 5, 2: 1, 3: 1, 4: 1}))]
        shape = [size * (1 + len(others)) if d == dim else size for d, size in enumerate(a.shape)]
        return self.let(f"torch.cat([{', '.join(map(str, [a, *others]))}], {self.dim(dim, rank)})", shape)

    def long(self, a):
        """Past the limits on a region's size, on the tensors that it reads, and on what backward computes again."""
        if self.chance(0.5):
            return self.let(
                " + ".join(map(str, [a, *(self.activation(a.shape) for _ in range(self.pick([4, 8, 17])))])), a.shape
            )
        return self.let(str(a) + ".mul(1.01).add(0.01)" * self.pick([7, 9, 17, 25, 81]), a.shape)

    def steps(self, a, counts):
        weights = {self.pointwise: 28, self.masked: 6, self.reduction: 12, self.over_tokens: 5, self.near_miss: 10}
        weights |= {self.norm: 7, self.recurrent: 7, self.viewed: 7, self.resized: 6, self.long: 1}
        for _ in range(self.pick(counts)):
            a = self.weighted(weights | {self.permuted: 16 if len(a.shape) > 2 else 3})(a)
        return a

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
        kinds["attention"] = 2 * (len(leading) > 0 and leading[-1] in _WIDTHS)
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
            text = f"{product}.view({_sizes((*leading, outputs))}) * 0.5"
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
        return self.pick(_WIDTHS + _PADDED_WIDTHS)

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
