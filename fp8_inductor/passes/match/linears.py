"""Finds every linear, however it is spelt, with its forward, input-gradient and weight-gradient matmuls.

    forward  y  = x  @ w.T      x: [M, K]   w: [N, K]
    dgrad    dx = g  @ w        g: [M, N]
    wgrad    dw = g.T @ x

Nothing here changes the graph.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    RESHAPES,
    Size,
    aten,
    first_input,
    hint,
    identity,
    is_backward,
    is_rounding,
    origin,
    permutation,
    same,
    shape,
    value,
)
from fp8_inductor.passes.graph.source import module_name

# The position of each op's left operand.
MATMULS: dict[object, int] = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
GROUPED = aten._grouped_mm.default
_REGROUPINGS = RESHAPES | {aten.permute.default, aten.expand.default, aten.unsqueeze.default, aten.squeeze.dim}
_GATHERS = (aten.index.Tensor, aten.index_select.default)


@dataclass(frozen=True)
class Matrix:
    """A node's value, or its transpose over the last two dimensions."""

    node: fx.Node
    transposed: bool = False

    @property
    def T(self) -> Matrix:
        return Matrix(self.node, not self.transposed)

    @property
    def rows(self) -> Size:
        return shape(self.node)[-1 if self.transposed else -2]

    @property
    def columns(self) -> Size:
        return self.T.rows

    @property
    def identity(self) -> Hashable:
        """Equal for matrices that hold the same values in the same places."""
        return identity(self.node), self.transposed


@dataclass(frozen=True)
class Matmul:
    node: fx.Node
    role: str
    swapped: bool  # the node computes the transpose of its role's formula
    grad: Matrix | None = None


@dataclass
class Linear:
    module: str
    input: Matrix
    weight: Matrix
    parameter: Input | None  # what the weight is computed from, if only from parameters
    matmuls: list[Matmul] = field(default_factory=list)

    @property
    def node(self) -> fx.Node:
        return self.matmuls[0].node

    @property
    def batch(self) -> Size:
        return shape(self.node)[0] if len(shape(self.node)) == 3 else 1

    @property
    def is_batched(self) -> bool:
        """Whether each batch entry has a weight of its own. Otherwise a batch is only more tokens."""
        return not same(self.batch, 1) and not same(value(self.weight.node).stride(0), 0)

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """M, N and K of the forward matmul."""
        return self.input.rows * (1 if self.is_batched else self.batch), self.weight.rows, self.input.columns

    @property
    def is_padded(self) -> bool:
        """Whether a width is not one that an FP8 matmul takes as it is."""
        return any(hint(width) % ALIGNMENT for width in self.sizes[1:])

    def sizes_in(self, role: str) -> tuple[Size, Size, Size]:
        m, n, k = self.sizes
        return {"forward": (m, n, k), "dgrad": (m, k, n), "wgrad": (n, k, m)}[role]

    @property
    def names(self) -> list[str]:
        """What a glob is held against."""
        return [self.module, *([self.parameter.name] if self.parameter else [])]


def _swaps_last_two(node: fx.Node) -> bool:
    rank = len(shape(node))
    return node.target is aten.permute.default and permutation(node) == [*range(rank - 2), rank - 1, rank - 2]


def _matrix(node: fx.Node) -> Matrix:
    transposed = False
    while node.target in ALIASES or _swaps_last_two(node):
        transposed ^= node.target not in ALIASES
        node = first_input(node)
    return Matrix(node, transposed)


def operands(node: fx.Node) -> tuple[Matrix, Matrix]:
    """The two matrices of `left @ right.T`."""
    left, right = node.args[MATMULS.get(node.target, 0) :][:2]
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    return _matrix(left), _matrix(right).T


def _is_alike(a: tuple[Size, ...], b: tuple[Size, ...]) -> bool:
    return same(a[0], b[0]) and same(math.prod(a[1:]), math.prod(b[1:]))


def _stored_dims(node: fx.Node) -> list[int] | None:
    """The dims that hold each of a stored weight's own, if `node` is that weight with every element in place."""
    if node.target is ops.dequantize:
        return list(range(len(shape(node))))
    unchanged = node.target in ALIASES or node.target is aten.clone.default or is_rounding(node)
    if not (unchanged or node.target in _REGROUPINGS) or (dims := _stored_dims(first_input(node))) is None:
        return None
    if unchanged:
        return dims
    if node.target is aten.permute.default:
        return [permutation(node).index(dim) for dim in dims]
    before, after = shape(first_input(node)), shape(node)
    if node.target is aten.expand.default:
        return [dim + len(after) - len(before) for dim in dims]
    # A reshape keeps a dim whole if it has one of the same length, with as many elements inside it.
    places = [place for dim in dims for place in range(len(after)) if _is_alike(after[place:], before[dim:])]
    return places if len(places) == len(dims) else None


def stored_weight(linear: Linear) -> fx.Node | None:
    """The `dequantize` node, if the weight is stored in FP8 and used the way round that it is stored."""
    weight, rank = linear.weight, len(shape(linear.weight.node))
    wanted = [rank - 1, rank - 2] if weight.transposed else [rank - 2, rank - 1]
    source = origin(weight.node)
    usable = source.target is ops.dequantize and _stored_dims(weight.node) == [0] * linear.is_batched + wanted
    return source if usable else None


def _parameter(matrix: Matrix, weights: dict[fx.Node, Input]) -> Input | None:
    """What a weight comes from. Whole matrices picked from a stack of them, as experts are, are still weights."""
    source = origin(matrix.node)
    if source.target in _GATHERS and len(shape(stack := first_input(source))) > 2:
        is_whole = all(same(a, b) for a, b in zip(shape(source)[-2:], shape(stack)[-2:], strict=False))
        return weights.get(stack) if is_whole else None
    return weights.get(matrix.node)


def _forward(node: fx.Node, weights: dict[fx.Node, Input]) -> Linear:
    left, right = operands(node)

    def likeness(matrix: Matrix) -> tuple[bool, bool, bool]:
        return matrix.node in weights, bool(_parameter(matrix, weights)), origin(matrix.node).op == "placeholder"

    swapped = likeness(left) > likeness(right)
    x, w = (right, left) if swapped else (left, right)
    parameter = _parameter(w, weights)
    name = module_name(node)
    if parameter and (not name or parameter.name.startswith(name + ".")):
        # One module may hold several weights, so the parameter is the better name, unless it is the usual one.
        owner, _, leaf = parameter.name.rpartition(".")
        plain = leaf.startswith("weight") or leaf == "_weight"
        name = (name or owner or parameter.name) if plain else parameter.name
    return Linear(name or node.name, x, w, parameter, [Matmul(node, "forward", swapped)])


def _backward(node: fx.Node, linear: Linear) -> Matmul | None:
    """Tells the two gradients apart by which of the forward's operands they use again."""
    left, right = operands(node)
    for known, other, swapped in ((right, left, False), (left, right, True)):
        if known == linear.weight.T:
            return Matmul(node, "dgrad", swapped, other)
        if known == linear.input.T:
            return Matmul(node, "wgrad", swapped, other.T)
    return None


def bias(node: fx.Node) -> fx.Node | None:
    return first_input(node) if MATMULS.get(node.target) else None


def match(graph: fx.Graph, weights: dict[fx.Node, Input], targets: Collection[object] = MATMULS) -> list[Linear]:
    """The graph's linears. A backward matmul may belong to none."""
    linears = []
    by_sequence: dict[object, list[Linear]] = defaultdict(list)
    for node in graph.nodes:
        if node.target not in targets or not isinstance(value(node), torch.Tensor):
            continue
        siblings = by_sequence[node.meta.get("seq_nr")]
        if not is_backward(node):
            linears.append(_forward(node, weights))
            siblings.append(linears[-1])
            continue
        for linear in siblings:
            matmul = _backward(node, linear)
            if matmul and all(matmul.role != known.role for known in linear.matmuls):
                linear.matmuls.append(matmul)
                break
    return linears
