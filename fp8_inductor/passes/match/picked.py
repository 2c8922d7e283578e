"""Finds batched matmuls in which each row meets one matrix of a stored stack: `bmm(stack[experts], x[..., None])`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    RESHAPES,
    argument,
    aten,
    extent,
    first_input,
    is_reshape,
    same,
    shape,
    value,
)
from fp8_inductor.passes.match.linears import Linear, Matrix, operands, stored_weight

_SAME_VALUES = RESHAPES | ALIASES | {aten.expand.default, aten.clone.default}


@dataclass(kw_only=True)
class Picked(Linear):
    """A batch of linears with one token each. Its `weight` is the whole stack."""

    experts: fx.Node
    tokens: fx.Node  # the input's elements in their order, before they were repeated
    repeats: int

    @property
    def is_batched(self) -> bool:
        return True


def _same_shape(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def _turned_back(matrix: Matrix) -> Matrix:
    """Through transposes, and the views with which `matmul` spells a `bmm`."""
    node = matrix.node
    if node.target in _SAME_VALUES and _same_shape(shape(node), shape(first_input(node))):
        return _turned_back(replace(matrix, node=first_input(node)))
    if node.target is aten.permute.default and [dim % 3 for dim in argument(node, 1)] == [0, 2, 1]:
        return _turned_back(Matrix(first_input(node), not matrix.transposed))
    return matrix


def _pick(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The stack and the vector of indices, if `node` is `stack[indices]`."""
    inputs = node.all_input_nodes
    if node.target is aten.index.Tensor:
        along_first = list(argument(node, 1)) == inputs[1:2]
    else:
        along_first = node.target is aten.index_select.default and argument(node, 1) == 0
    if not along_first or len(inputs) != 2:
        return None
    stack, indices = map(value, inputs)
    is_vector = indices.dim() == 1 and indices.dtype in (torch.int32, torch.int64) and indices.device == stack.device
    return (inputs[0], inputs[1]) if is_vector and stack.dim() == 3 and isinstance(extent(stack.size(0)), int) else None


def _unshaped(node: fx.Node) -> fx.Node:
    while is_reshape(node):
        node = first_input(node)
    return node


def _before_repeating(node: fx.Node, width: int) -> tuple[fx.Node, int]:
    """What `repeat_interleave` made these rows from, and how often it repeated each."""
    source = _unshaped(node)
    if source.target is aten.expand.default and len(after := shape(source)) >= 2:
        before, repeats = shape(first_input(source)), extent(after[-2])
        if same(after[-1], width) and isinstance(repeats, int) and _same_shape(before, (*after[:-2], 1, width)):
            return first_input(source), repeats
    return node, 1


def as_picked(linear: Linear) -> Picked | None:
    if linear.node.target is not aten.bmm.default or not same(linear.input.rows, 1) or linear.parameter is None:
        return None
    chosen = _turned_back(linear.weight)
    if not (pick := _pick(chosen.node)) or not isinstance(width := extent(linear.input.columns), int):
        return None
    tokens, repeats = _before_repeating(linear.input.node, width)
    parts: dict[str, Any] = vars(linear) | {"weight": Matrix(pick[0], chosen.transposed)}
    picked = Picked(**parts, experts=pick[1], tokens=tokens, repeats=repeats)
    return picked if stored_weight(picked) else None


def picks_from_a_stack(node: fx.Node) -> bool:
    """A quick test of a `bmm`, which every one that `as_picked` takes passes."""
    return any(same(x.rows, 1) and _pick(_turned_back(w).node) for x, w in (operands(node), operands(node)[::-1]))
