"""Draws the steps around a module's linears: elementwise ops, reductions, norms, views and near misses."""

import itertools
import math

from tests.fuzz import ops
from tests.fuzz.draft import WIDTHS, Draft

_SMALL_FLOATS = (0.5, -0.75, 1.25, 2, -1)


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


class Steps(Draft):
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
            if order[-1] == rank - 1 or (turns_last and a.shape[order[-1]] in WIDTHS)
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
