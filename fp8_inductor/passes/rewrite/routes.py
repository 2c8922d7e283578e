"""Builds the rows of a tensor in a route's order, out of the least that has to be gathered.

before                                          after
take(view(expand(g) * w), p)                    take(g, p // k) * w[p]
take(take(y, inverse(p)), p)                    y
"""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder, sizes_of
from fp8_inductor.passes.graph.mutation import mutated_inputs
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    HALVES,
    aten,
    first_input,
    is_backward,
    is_pointwise,
    is_tensor,
    same,
    shape,
    value,
)
from fp8_inductor.passes.match.routes import Route, gather_of, repeats_in, reshaped_from, route_into, same_shape

_DEEPEST = 12
Routed = tuple[fx.Node, Route]


def is_narrow(node: fx.Node) -> bool:
    """Whether it has one value for each row."""
    return not shape(node) or same(shape(node)[-1], 1)


def is_one_row(node: fx.Node) -> bool:
    return same(math.prod(shape(node)[:-1]), 1)


def _widens(node: fx.Node) -> bool:
    return node.target is CONVERT and value(node).dtype == torch.float32 and value(first_input(node)).dtype in HALVES


def reshaped(build: Builder, node: fx.Node, sizes: list[Any]) -> fx.Node:
    if not value(node).is_contiguous():
        node = build(aten.clone.default, node, memory_format=torch.contiguous_format)
    return build(aten.view.default, node, sizes)


def as_matrix(build: Builder, node: fx.Node) -> fx.Node:
    return node if len(shape(node)) == 2 else reshaped(build, node, [-1, int(shape(node)[-1])])


class Routes:
    """A tensor counts as the matrix of its last dim. `(node, route)` stands for that matrix's rows at the route."""

    def __init__(self, graph: fx.Graph) -> None:
        self._mutated = mutated_inputs(graph)
        self._indices: dict[Route, fx.Node] = {}
        self._built: dict[Hashable, fx.Node] = {}

    def index(self, build: Builder, route: Route, matrix: fx.Node) -> fx.Node:
        """A route into a matrix, as a vector."""
        if route.order is None:
            rows = sizes_of(build, matrix)[0]
            length = rows * route.repeats if isinstance(rows, int) else build(operator.mul, rows, route.repeats)
            return self._divided(build, iota(build, length, matrix), route.repeats)
        if route not in self._indices:
            build, index = Builder(route.order, "route tokens"), route.order
            if route.repeats > 1:
                index = self._divided(build, self.index(build, route.back.back, matrix), route.repeats)
            elif route.inverse:
                sizes = sizes_of(build, index)
                empty = build(aten.empty.memory_format, sizes, dtype=torch.int64, device=value(index).device)
                index = build(aten.index_put.default, empty, [index], iota(build, sizes[0], index))
            self._indices[route] = index
        return self._indices[route]

    @staticmethod
    def _divided(build: Builder, index: fx.Node, by: int) -> fx.Node:
        return build(aten.div.Tensor_mode, index, by, rounding_mode="trunc") if by > 1 else index

    def may_look_through(self, node: fx.Node) -> bool:
        """Backward would see the new values of an input that forward changes."""
        return self._mutated.isdisjoint(node.all_input_nodes)

    def behind(self, node: fx.Node, route: Route) -> Routed | None:
        """The same rows, one view or gather further back."""
        if not self.may_look_through(node):
            return None
        source = node
        while self.may_look_through(source) and (earlier := reshaped_from(source)):
            if same_shape(shape(source := earlier)[-1:], shape(node)[-1:]):
                return source, route
        if (gather := gather_of(node)) and len(shape(gather.source)) == 2:
            own = route_into(*gather)
            both = own and own.at(route)
            return (gather.source, both) if both else None
        return None

    def operands(self, node: fx.Node, route: Route) -> dict[fx.Node, Route] | None:
        """Those of an elementwise op or a broadcast, each with its own route."""
        is_expand = node.target is aten.expand.default and same(shape(node)[-1], (1, *shape(first_input(node)))[-1])
        is_plain = is_pointwise(node) and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
        if not (is_expand or is_plain) or not self.may_look_through(node):
            return None
        found = {}
        for source in filter(is_tensor, node.all_input_nodes):
            times = 1 if is_one_row(source) else repeats_in(shape(source)[:-1], shape(node)[:-1])
            if times is None:
                return None
            found[source] = route.repeated(times)
        return found if not all(map(is_one_row, found)) else None

    def is_cheap(self, node: fx.Node, route: Route, depth: int = _DEEPEST) -> bool:
        """Whether all that must be gathered is small, or is read many times over."""
        if is_narrow(node) or not route.is_permutation:
            return True
        if depth and (further := self.behind(node, route)):
            return self.is_cheap(*further, depth - 1)
        operands = (self.operands(node, route) if depth else None) or {}
        return bool(operands) and all(is_one_row(n) or self.is_cheap(n, r, depth - 1) for n, r in operands.items())

    def rows(self, build: Builder, node: fx.Node, route: Route) -> fx.Node:
        # Nothing is shared with backward or across a checkpoint's edge, where it would have to be kept.
        key = node, route, is_backward(build.anchor), build.anchor.meta.get("ac_graph_id")
        if key not in self._built:
            self._built[key] = self._rows(build, node, route)
        return self._built[key]

    def _rows(self, build: Builder, node: fx.Node, route: Route) -> fx.Node:
        if route.is_permutation and not is_narrow(node) and self.is_cheap(node, route):
            return self._computed(build, node, route)
        if route != Route() and _widens(node) and self.may_look_through(node):
            return build(CONVERT, self.rows(build, first_input(node), route), value(node).dtype)
        matrix = as_matrix(build, node)
        if route == Route():
            return matrix
        index = self.index(build, route, matrix)
        if is_narrow(node):
            return build(aten.index.Tensor, matrix, [index])
        order = self.index(build, route.back, matrix) if route.order and route.repeats > 1 else None
        return build(ops.take_rows, matrix, index, order)

    def _computed(self, build: Builder, node: fx.Node, route: Route) -> fx.Node:
        if further := self.behind(node, route):
            return self.rows(build, *further)
        built = {}
        for source, own in (self.operands(node, route) or {}).items():
            if not is_one_row(source):
                built[source] = self.rows(build, source, own)
            elif len(shape(source)) > 2:
                built[source] = as_matrix(build, source)
        if node.target is aten.expand.default:
            return built[first_input(node)]
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: built.get(source, source))
        return build(node.target, *args, **kwargs)  # type: ignore[arg-type]


def iota(build: Builder, length: Any, like: fx.Node) -> fx.Node:
    options = {"dtype": torch.int64, "device": value(like).device, "requires_grad": False}
    return build(torch.ops.prims.iota.default, length, start=0, step=1, **options)
