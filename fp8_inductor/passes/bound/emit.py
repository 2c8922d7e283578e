"""A finished bound, and the nodes that compute it."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

import sympy
import torch
from torch import fx

from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.bound.terms import AtMostOne, Broadcast, Larger, Size, Slack, Term, ordered_args
from fp8_inductor.passes.graph.builder import Builder, as_fp32
from fp8_inductor.passes.graph.nodes import Shape, aten, is_backward, is_tensor, size_expr, size_exprs, value

Measure = Callable[[Leaf], fx.Node | None]
_Part = fx.Node | float


@dataclass(frozen=True)
class Bound:
    """An upper bound on the magnitude of a tensor's finite values."""

    # In the user's parameter names, without the margin.
    formula: str
    leaves: tuple[Leaf, ...]
    # One number for each row (all dims but the last), or one for the whole tensor.
    per_row: bool
    # The derivation, a line per rule.
    steps: tuple[str, ...]
    # How many Cauchy-Schwarz estimates are multiplied together. Each is some bits above typical values.
    cauchy_schwarz: int
    margin: float
    expr: sympy.Expr = field(repr=False)
    shape: Shape = field(repr=False)
    device: torch.device = field(repr=False)

    def emit(self, build: Builder, measure: Measure) -> fx.Node:
        """The bound with its margin, in fp32, of shape `[*shape[:-1], 1]` if it is per row, else `[]`.

        `measure` may supply a leaf, a per-row one in any shape that has its rows in order. Only the leaves that it
        declines must come before the builder's anchor. The bounded tensor itself need not exist yet.
        """
        emitter = _Emitter(build, measure, self.device)
        return emitter.tensor(emitter.combine(sympy.Mul, [emitter.emit(self.expr, self.shape), self.margin]))


class _Emitter:
    """Parts that are known while compiling stay Python numbers."""

    def __init__(self, build: Builder, measure: Measure, device: torch.device) -> None:
        self.build = build
        self.measure = measure
        self.device = device
        self.measured: dict[Leaf, fx.Node] = {}

    def full(self, fill: float | fx.Node) -> fx.Node:
        return self.build(aten.full.default, [], fill, dtype=torch.float32, device=self.device)

    def tensor(self, part: _Part) -> fx.Node:
        return part if isinstance(part, fx.Node) else self.full(part)

    def emit(self, expr: sympy.Expr, like: Shape) -> _Part:
        """`expr` as a scalar, or with the rows of a tensor of shape `like`."""
        build = self.build
        if expr.is_number:
            return float(expr)
        if isinstance(expr, Term):
            return self.term(expr.meaning, like)
        if expr.is_Pow:
            return self.power(self.emit(expr.base, like), int(expr.exp))
        parts = [self.emit(arg, like) for arg in ordered_args(expr)]
        if isinstance(expr, Slack):
            return parts[0]
        if isinstance(expr, AtMostOne):
            return build(aten.where.self, build(aten.lt.Scalar, parts[0], 1.0), parts[0], self.full(1.0))
        if isinstance(expr, Larger):
            return reduce(partial(build, aten.maximum.default), map(self.tensor, parts))
        return self.combine(expr.func, parts)

    def combine(self, kind: type, parts: list[_Part]) -> _Part:
        fold, op = (sum, aten.add.Tensor) if kind is sympy.Add else (math.prod, aten.mul.Tensor)
        nodes: list[_Part] = [part for part in parts if isinstance(part, fx.Node)]
        numbers = [part for part in parts if not isinstance(part, fx.Node)]
        return reduce(partial(self.build, op), [*nodes, fold(numbers)] if numbers else nodes)

    def power(self, base: _Part, exponent: float) -> _Part:
        if exponent == 1:
            return base
        return self.build(aten.pow.Tensor_Scalar, base, exponent) if isinstance(base, fx.Node) else base**exponent

    def term(self, meaning: Leaf | Size | Broadcast, like: Shape) -> _Part:
        if isinstance(meaning, Size):
            length = self.size(meaning.length)
            return self.power(self.full(length) if isinstance(length, fx.Node) else float(length), meaning.power)
        if isinstance(meaning, Broadcast):
            rows = self.emit(meaning.expr, meaning.source)
            return self.as_rows(self.build(aten.expand.default, rows, self.row_sizes(meaning.target)), like)
        if meaning not in self.measured:
            self.measured[meaning] = as_fp32(self.build, self.measure(meaning) or meaning.emit(self.build))
        node = self.measured[meaning]
        if meaning.per_row:
            return self.as_rows(node, like)
        return self.build(aten.view.default, node, []) if size_exprs(node) else node

    def as_rows(self, node: fx.Node, like: Shape) -> fx.Node:
        if size_exprs(node) == (*like[:-1], 1):
            return node
        dense = self.build(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.build(aten.view.default, dense, self.row_sizes(like))

    def row_sizes(self, like: Shape) -> list[int | fx.Node]:
        return [*map(self.size, like[:-1]), 1]

    def size(self, length: sympy.Expr) -> int | fx.Node:
        """A size, taken from the first node that has it or else put together from its parts."""
        if length.is_number:
            return int(length)
        for node in self.build.anchor.graph.nodes:
            if node is self.build.anchor:
                break
            if is_backward(node) and not is_backward(self.build.anchor):  # as the incoming gradients are
                continue
            if isinstance(value(node), torch.SymInt) and size_expr(value(node)) == length:
                return node
            if is_tensor(node) and length in size_exprs(node):
                return self.build(aten.sym_size.int, node, size_exprs(node).index(length))
        if length.is_Pow:
            return self.build(operator.pow, self.size(length.base), int(length.exp))
        combine = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}.get(length.func.__name__)
        if combine is None:
            raise LookupError(f"no node before {self.build.anchor} has the size {length}")
        return reduce(partial(self.build, combine), map(self.size, length.args))
