"""Reads the indices that take tokens to their experts and back, and the gathers and scatters that use them.

A sort's indices are a permutation, whatever its keys hold. All that is said of an index here follows from that.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    Size,
    argument,
    aten,
    constant,
    first_input,
    is_reshape,
    is_tensor,
    op,
    permutation,
    same,
    shape,
    value,
)

INDEX_TYPES = (torch.int32, torch.int64)
SORTS = (aten.sort.default, aten.sort.stable)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


@dataclass(frozen=True)
class Route:
    """The index whose entry i is order[i] // repeats. Without an order it is i // repeats."""

    order: fx.Node | None = None  # the indices of a sort
    inverse: bool = False  # it is their inverse that is meant
    repeats: int = 1

    @property
    def is_permutation(self) -> bool:
        return self.order is not None and self.repeats == 1

    @property
    def back(self) -> Route:
        """Lists the entries that are 0, then those that are 1, and so on."""
        return Route(self.order, self.order is not None and not self.inverse)

    def repeated(self, times: int) -> Route:
        return replace(self, repeats=self.repeats * times)

    def at(self, inner: Route) -> Route | None:
        """self[inner], if that is a route."""
        if self.order is None:
            return inner.repeated(self.repeats)
        if inner == Route():
            return self
        return Route(repeats=self.repeats) if inner == self.back else None


class Gather(NamedTuple):
    """source[rows], of a vector or a matrix. The index is read flat."""

    source: fx.Node
    rows: fx.Node


class Scatter(NamedTuple):
    """base[rows] = values, or +=, of a vector or a matrix. The index is read flat."""

    base: fx.Node
    rows: fx.Node
    values: fx.Node
    adds: bool


def count(node: fx.Node) -> Size:
    return math.prod(shape(node))


def same_shape(a: tuple[Size, ...], b: tuple[Size, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_zeros(node: Any) -> bool:
    return op(node) in ("full", "scalar_tensor") and constant(node.args[-1]) == 0


def repeats_in(sizes: tuple[Size, ...], broadcast: tuple[Size, ...]) -> int | None:
    """How often in a row a broadcast repeats each entry, if that is all that it does."""
    sizes = (1,) * (len(broadcast) - len(sizes)) + sizes
    kept = next((dim for dim, pair in enumerate(zip(sizes, broadcast, strict=True)) if not same(*pair)), len(sizes))
    is_plain = all(same(size, 1) for size in sizes[kept:]) and all(isinstance(n, int) for n in broadcast[kept:])
    return math.prod(broadcast[kept:]) if is_plain else None


def reshaped_from(node: fx.Node) -> fx.Node | None:
    """A tensor with the same entries in the same order, one step back.

    That step may be a slice of everything, or its gradient, or permutes that undo each other, as einsum's do.
    """
    if is_reshape(node):
        return first_input(node)
    if op(node) in ("slice", "slice_scatter"):
        whole = argument(node, int(op(node) == "slice_scatter"))
        return whole if same_shape(shape(whole), shape(node)) else None
    dims = [dim for dim, size in enumerate(shape(node)) if not same(size, 1)] if op(node) == "permute" else []
    while op(node) == "permute":
        dims, node = [permutation(node)[dim] for dim in dims], first_input(node)
        if dims == sorted(dims):
            return node
    return None


def flat(index: fx.Node) -> fx.Node:
    """The earliest tensor with the same entries in the same order."""
    if index.target is CONVERT and _are_indices(index, first_input(index)):
        return flat(first_input(index))
    return flat(earlier) if (earlier := reshaped_from(index)) else index


def _are_indices(*nodes: Any) -> bool:
    return all(is_tensor(node) and value(node).dtype in INDEX_TYPES for node in nodes)


def _row_index(node: fx.Node, matrix: fx.Node) -> fx.Node | None:
    """The index by which an op picks whole rows of `matrix`, however it is spelt."""
    rank, index = len(shape(matrix)), argument(node, 1)
    if rank not in (1, 2):
        return None
    if isinstance(index, list | tuple):
        index = index[0] if len(index) == 1 else None
    elif index not in (0, -rank):
        return None
    elif op(node) in ("index_select", "index_add") or rank == 1:
        index = node.args[2]
    else:  # one for each element, which must be the same all along a row
        index = argument(node, 2)
        if not same(shape(index)[-1], shape(matrix)[-1]):
            return None
        while is_reshape(index) and same_shape(shape(index), shape(first_input(index))):
            index = first_input(index)
        is_spread = op(index) in ("expand", "repeat") and same_shape(shape(first_input(index)), (shape(index)[0], 1))
        index = first_input(index) if is_spread else None
    return index if _are_indices(index) and value(index).device == value(matrix).device else None


def gather_of(node: fx.Node) -> Gather | None:
    if node.target is ops.take_rows:
        return Gather(*node.args[:2]) if node.args[1] else None  # type: ignore[arg-type]
    if node.target not in (aten.index.Tensor, aten.index_select.default, aten.gather.default):
        return None
    index = _row_index(node, first_input(node))
    return Gather(first_input(node), index) if index else None


def scatter_of(node: fx.Node) -> Scatter | None:
    if node.target in _PUTS:
        values, adds = argument(node, 2), bool(argument(node, 3, "accumulate", False))
    elif node.target in (aten.scatter.src, aten.scatter_add.default, aten.index_add.default) and not node.kwargs:
        values, adds = argument(node, 3), node.target is not aten.scatter.src
    else:
        return None
    base = first_input(node)
    if (index := _row_index(node, base)) is None or value(values).dtype != value(base).dtype:
        return None
    row = shape(base)[1:]
    is_whole = same(count(values), count(index) * math.prod(row)) and same_shape(shape(values)[-1:][: len(row)], row)
    return Scatter(base, index, values, adds) if is_whole and value(values).device == value(base).device else None


def sort_of(node: fx.Node, result: int) -> fx.Node | None:
    """The sort of a vector, if `node` is its values (0) or its indices (1)."""
    is_result = node.target is operator.getitem and node.args[1] == result and first_input(node).target in SORTS
    return first_input(node) if is_result and len(shape(node)) == 1 else None


def is_ascending(sort: fx.Node) -> bool:
    return not argument(sort, 2, "descending", False)


def _divisor(node: fx.Node) -> int | None:
    is_division = node.target in (aten.div.Tensor_mode, aten.div.Scalar_mode) and node.kwargs.get("rounding_mode")
    divisor = node.args[1] if is_division or op(node) == "floor_divide" else None
    return divisor if isinstance(divisor, int) and divisor > 0 else None


def route_of(index: fx.Node) -> Route | None:
    index = flat(index)
    if not _are_indices(index):
        return None
    if op(index) == "iota":
        return Route() if (index.kwargs["start"], index.kwargs["step"]) == (0, 1) else None
    if sort := sort_of(index, 1):
        keys = route_of(first_input(sort))
        if keys and keys.is_permutation and is_ascending(sort):
            return keys.back
        return Route(min(user for user in sort.users if user.args[1] == 1))
    if divisor := _divisor(index):
        route = route_of(first_input(index))
        return route and route.repeated(divisor)
    if op(index) == "expand":
        route, times = route_of(first_input(index)), repeats_in(shape(first_input(index)), shape(index))
        return route.repeated(times) if route and times and route.order is None else None
    if (gather := gather_of(index)) and len(shape(gather.source)) == 1:
        outer, inner = route_of(gather.source), route_into(gather.source, gather.rows)
        return outer and inner and outer.at(inner)
    if (scatter := scatter_of(index)) and len(shape(index)) == 1 and (not scatter.adds or is_zeros(scatter.base)):
        outer, inner = route_of(scatter.values), route_into(scatter.base, scatter.rows)
        return outer.at(inner.back) if outer and inner and inner.is_permutation else None
    return None


def route_into(matrix: fx.Node, index: fx.Node) -> Route | None:
    """An index's route, if it names each row of `matrix`, all equally often."""
    route = route_of(index)
    return route if route and same(count(index), shape(matrix)[0] * route.repeats) else None
