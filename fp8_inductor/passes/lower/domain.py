"""Sees a graph's tensors as one domain of rows and columns, and says which nodes a kernel over it can compute."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.codegen.pointwise import ARITHMETIC, LOGIC, TRITON_TYPES
from fp8_inductor.kernels.formats import FP8
from fp8_inductor.passes.graph.builder import RULE
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    CONVERT,
    RESHAPES,
    Size,
    argument,
    aten,
    extent,
    first_input,
    is_pointwise,
    is_reshape,
    is_tensor,
    is_view,
    keeps_dims,
    op,
    reduced_dims,
    same,
    shape,
    value,
)
from fp8_inductor.passes.match.extremes import LEFT_TO_INDUCTOR

VIEWS = RESHAPES | ALIASES | {aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.permute.default}
COPIES = frozenset({aten.expand.default, aten.clone.default, CONVERT})
CONSTANTS = frozenset({aten.full.default, aten.scalar_tensor.default})
ROW_REDUCTIONS = frozenset({aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.any.dim})
OURS = frozenset({ops.scale_for, ops.guard, ops.cast, ops.rescale})
LAYOUTS = frozenset({ops.transpose, ops.pad, ops.join})  # which happen as a value is stored
GATHERS = frozenset({ops.take_rows, ops.sum_rows})  # which happen as a value is loaded
POWERS = (1, 2, 3, -1, -2, 0.5, -0.5)
_STEPS_FROM_VARIANCE = 4


def narrows(node: fx.Node) -> bool:
    return node.target is CONVERT and value(node).dtype.itemsize < value(first_input(node)).dtype.itemsize


def is_statistic(node: fx.Node) -> bool:
    """A mean or a variance, which ATen computes together."""
    return node.target is operator.getitem and first_input(node).target is aten.var_mean.correction


def is_stacking(concatenation: fx.Node) -> bool:
    return len(shape(concatenation)) == 2 and concatenation.args[1:] in ((), (0,), (-2,))


def is_alternation(node: fx.Node) -> bool:
    """The even or odd columns of a grouped matmul's bf16 result, as `slice_first` leaves them. They load in pairs."""
    if node.target is not aten.slice.Tensor or RULE not in node.meta or len(node.args) != 5 or len(shape(node)) != 2:
        return False
    source, (dim, start, _, step) = first_input(node), (argument(node, i) for i in range(1, 5))
    is_half = dim in (1, -1) and start in (0, 1) and step == 2 and same(2 * shape(node)[1], shape(source)[1])
    is_stored = not is_pointwise(source) and not is_view(source) and value(source).is_contiguous()
    return is_half and is_stored and value(node).dtype == torch.bfloat16


def reads_memory(node: fx.Node) -> bool:
    """Whether a kernel that computes a node loads its inputs, and never computes those."""
    return node.target in (ops.scaled_mm, aten.cat.default, *GATHERS) or is_alternation(node)


def _is_ours_to_compute(node: fx.Node) -> bool:
    is_logical_or = node.target is aten.sum.dim_IntList and value(node).dtype == torch.bool
    return value(node).dtype in TRITON_TYPES and not is_logical_or and LEFT_TO_INDUCTOR not in node.meta


def _is_elementwise(node: fx.Node) -> bool:
    name, target = op(node), node.target
    tensors = [value(source) for source in node.all_input_nodes if is_tensor(source)]
    if any(tensor.device != value(node).device for tensor in tensors):
        return False
    if target in COPIES:
        known = value(node).dtype not in (*FP8, torch.bool) or value(node).dtype == tensors[0].dtype
        return known and not tensors[0].dtype.is_complex
    if len(tensors) != len(node.all_input_nodes) or node.kwargs or any(t.dtype not in TRITON_TYPES for t in tensors):
        return False
    if target in OURS or target is aten.where.self:
        return True
    if target is aten.pow.Tensor_Scalar:
        return node.args[1] in POWERS
    if name in LOGIC:
        return len(tensors) == len(node.args) and all(tensor.dtype == torch.bool for tensor in tensors)
    if name not in ARITHMETIC or not all(isinstance(arg, fx.Node | int | float) for arg in node.args):
        return False
    arity = len({field for field in ("{0}", "{1}", "{2}") if field in ARITHMETIC[name]})
    return len(node.args) == arity and any(tensor.dtype.is_floating_point for tensor in tensors)


@dataclass(frozen=True, eq=False)
class Domain:
    rows: Size
    width: int
    _spans: dict[fx.Node, tuple[bool, bool] | None] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(node: fx.Node) -> Domain | None:
        *leading, width = shape(node)
        return Domain(math.prod(leading), int(width)) if isinstance(extent(width), int) and int(width) > 1 else None

    def span(self, node: fx.Node) -> tuple[bool, bool] | None:
        """Whether a tensor covers the rows, and the columns. None if it does not lie in the domain."""
        if node not in self._spans:
            self._spans[node] = self._span(node)
        return self._spans[node]

    def _span(self, node: fx.Node) -> tuple[bool, bool] | None:
        if not is_tensor(node):
            return None
        *leading, last = shape(node) or (1,)
        count = math.prod(leading)
        rows, columns = same(count, self.rows), same(last, self.width)
        return (rows, columns) if (rows or same(count, 1)) and (columns or same(last, 1)) else None

    def is_full(self, node: fx.Node) -> bool:
        return self.span(node) == (True, True)

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The tensors that a node is computed from."""
        return [first_input(first_input(node))] if is_statistic(node) else [*filter(is_tensor, node.all_input_nodes)]

    def is_elementwise(self, node: fx.Node) -> bool:
        span = self.span(node)
        if node.op != "call_function" or span is None or not _is_ours_to_compute(node):
            return False
        if node.target in CONSTANTS:
            return isinstance(node.args[-1], int | float)
        if node.target in VIEWS:
            return is_reshape(node) and self.span(first_input(node)) == span
        return _is_elementwise(node)

    def follows_column_variance(self, node: fx.Node, steps: int = _STEPS_FROM_VARIANCE) -> bool:
        """Whether a vector is made from the variances of columns, as a batch norm's rsqrt(variance + eps) is."""
        if self.span(node) != (False, True) or not steps:
            return False
        if is_statistic(node):
            return bool(node.args[1] == 0)
        return any(self.follows_column_variance(source, steps - 1) for source in node.all_input_nodes)

    def is_row_reduction(self, node: fx.Node) -> bool:
        reduction = first_input(node) if is_statistic(node) else node
        if (reduction is node and node.target not in ROW_REDUCTIONS) or not self.is_full(first_input(reduction)):
            return False
        known = _is_ours_to_compute(node) and value(first_input(reduction)).dtype in TRITON_TYPES
        return known and keeps_dims(reduction) and reduced_dims(reduction) == (-1,)

    def is_column_sum(self, node: fx.Node) -> bool:
        if node.target is not aten.sum.dim_IntList or not self.is_full(first_input(node)):
            return False
        sizes = shape(first_input(node))
        left = [dim for dim in range(-len(sizes), 0) if dim not in reduced_dims(node) and not same(sizes[dim], 1)]
        return left == [-1] and _is_ours_to_compute(node)

    def is_indirect_load(self, node: fx.Node) -> bool:
        return (node.target in GATHERS or is_alternation(node)) and self.is_full(node) and _is_ours_to_compute(node)

    def is_concatenation(self, node: fx.Node) -> bool:
        """Of tensors side by side, or matrices one under another, which a kernel can read where they lie."""
        if node.target is not aten.cat.default or not self.is_full(node):
            return False
        pieces = node.all_input_nodes
        plain = all(value(p).dtype == value(node).dtype and isinstance(shape(p)[-1], int) for p in pieces)
        plain = plain and all(shape(p)[-1] > 1 for p in pieces)
        if plain and is_stacking(node):
            plain = all(isinstance(shape(p)[0], int) and shape(p)[0] and value(p).is_contiguous() for p in pieces)
        beside = len(node.args) > 1 and node.args[1] in (-1, len(shape(node)) - 1)
        return plain and len(pieces) <= 4 and (beside or is_stacking(node))
