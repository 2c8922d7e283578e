"""Turns the scatters, sums and masks around grouped matmuls into gathers that kernels can fuse. p is a permutation.

before                                          after
empty[p] = v                                    take_rows(v, inverse(p))
zeros[p // k] += v * w                          sum_rows(v, inverse(p).view(-1, k), w[inverse(p)])
(where(m, 0, y) * w)[q].view(-1, k, n).sum(1)   sum_rows(y, where(m[q], -1, q).view(-1, k), w[q])
(y[q] * g).sum(-1)                              (y * g[inverse(q)]).sum(-1)[q]
zeros[sorted ids] += v                          sum_runs(v, ids)

Each gives the same values, except that sums are taken in fp32 and in a fixed order.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder, as_fp32
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    HALVES,
    argument,
    aten,
    depends_on_data,
    extent,
    first_input,
    hint,
    is_backward,
    is_rounding,
    is_tensor,
    permutation,
    reduced_dims,
    same,
    shape,
    size_expr,
    value,
)
from fp8_inductor.passes.match.expert_ids import is_never_true, is_sorted
from fp8_inductor.passes.match.routes import Route, count, gather_of, is_zeros, route_into, same_shape, scatter_of
from fp8_inductor.passes.rewrite.casts import swap
from fp8_inductor.passes.rewrite.routes import Routed, Routes, as_matrix, is_narrow, is_one_row, reshaped

_FLOATS = (torch.float32, *HALVES)
_MOST_CHOICES = 16
_MOST_STEPS = 12


class _Term(NamedTuple):
    """Rows in the order of the choices, each with its weight. A mask comes with the value that hides a row."""

    rows: Routed
    weight: Routed | None = None
    masks: tuple[tuple[Routed, bool, bool], ...] = ()  # and with whether it hides the weight too


def _is_rows(node: fx.Node) -> bool:
    """Floats, in rows of a fixed width."""
    is_known = is_tensor(node) and bool(shape(node)) and not depends_on_data(count(node)) and hint(count(node)) > 0
    return is_known and value(node).dtype in _FLOATS and isinstance(extent(shape(node)[-1]), int)


def _as(build: Builder, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if value(node).dtype == dtype else build(CONVERT, node, dtype)


class Scatters:
    """Each rule returns a node with the same entries in the same order, or None."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._routes = graph, Routes(graph)
        self._sizes: dict[Any, fx.Node] = {}  # the first node that gives each dynamic size
        self._combines: set[Any] = set()  # autograd's numbers for the batched matmuls that were sums over choices

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if isinstance(value(node), torch.SymInt):
                self._sizes.setdefault(size_expr(value(node)), node)
            if node.op != "call_function" or not _is_rows(node) or (sizes := self._sizes_like(node)) is None:
                continue
            build = Builder(node, "route tokens")
            rules = self._unmasked, self._gather, self._scatter, self._sum_of_choices, self._row_sum, self._thin_matmul
            if new := next(filter(None, (rule(build, node) for rule in rules)), None):
                node.replace_all_uses_with(new if same_shape(shape(new), shape(node)) else reshaped(build, new, sizes))

    def _sizes_like(self, node: fx.Node) -> list[Any] | None:
        sizes = [n if isinstance(n := extent(size), int) else self._sizes.get(n, -1) for size in shape(node)]
        return sizes if sizes.count(-1) <= 1 else None

    def _unmasked(self, _: Builder, node: fx.Node) -> fx.Node | None:
        if node.target is not aten.where.self or not is_never_true(first_input(node)):
            return None
        kept: Any = node.args[2]
        is_alike = same_shape(shape(kept), shape(node)) and value(kept).dtype == value(node).dtype
        is_inner = kept.op == "call_function" and all(user.op != "output" for user in node.users)
        return kept if is_alike and is_inner and value(kept).is_contiguous() else None

    def _gather(self, build: Builder, node: fx.Node) -> fx.Node | None:
        gather = gather_of(node)
        if not gather or len(shape(gather.source)) != 2 or is_narrow(node):
            return None
        route = route_into(*gather)
        return self._routes.rows(build, gather.source, route) if route and route.order else None

    def _scatter(self, build: Builder, node: fx.Node) -> fx.Node | None:
        if not (scatter := scatter_of(node)):
            return None
        base, index, values, adds = scatter
        route, is_wide = route_into(base, index), len(shape(base)) == 2 and not is_narrow(base)
        if route and route.is_permutation:
            values = values if len(shape(base)) == 2 else reshaped(build, values, [-1, 1])
            new = self._routes.rows(build, values, route.back)
            new = new if len(shape(base)) == 2 else reshaped(build, new, [-1])
        elif route and route.order and adds and is_wide and route.repeats <= _MOST_CHOICES:
            new = self._sum(build, self._terms(_Term((values, route.back))), route.repeats, value(node).dtype)
        elif adds and is_wide and is_sorted(index) and isinstance(rows := extent(shape(base)[0]), int):
            new = build(ops.sum_runs, as_matrix(build, values), reshaped(build, index, [-1]), rows)
        else:
            return None
        return build(aten.add.Tensor, base, new) if adds and not is_zeros(base) else new

    def _sum_of_choices(self, build: Builder, node: fx.Node, dtype: torch.dtype | None = None) -> fx.Node | None:
        if node.target is not aten.sum.dim_IntList or reduced_dims(node) != (-2,) or is_narrow(node):
            return None
        source = first_input(node)
        choices = extent(shape(source)[-2])
        if not _is_rows(source) or not isinstance(choices, int) or choices > _MOST_CHOICES:
            return None
        terms = self._terms(_Term((source, Route())))
        is_routed = all(term.rows[1].is_permutation for term in terms)
        return self._sum(build, terms, choices, dtype or value(node).dtype) if is_routed else None

    def _terms(self, term: _Term, steps: int = _MOST_STEPS) -> list[_Term]:
        """The same rows as a sum of terms, with all the views, gathers, weights and masks taken off that can be."""
        inner = self._one_step_back(term) if steps else []
        return [each for part in inner for each in self._terms(part, steps - 1)] or [term]

    def _one_step_back(self, term: _Term) -> list[_Term]:
        node, route = term.rows
        if further := self._routes.behind(node, route):
            return [term._replace(rows=further)] if further[1].repeats == 1 else []
        operands = self._routes.operands(node, route)
        if not operands or node.kwargs:
            return []
        wide = [n for n in operands if same_shape(shape(n), shape(node)) and _is_rows(n)]
        narrow = [(n, own) for n, own in operands.items() if is_narrow(n) and not is_one_row(n)]
        inner = [term._replace(rows=(source, route)) for source in wide]
        if node.target is aten.where.self and len(wide) == 1 and [n for n, _ in narrow] == [node.args[0]]:
            hides = node.args[2] is wide[0]
            mask = (narrow[0], hides, term.weight is None)
            return [inner[0]._replace(masks=(*term.masks, mask))] if is_zeros(node.args[1 if hides else 2]) else []
        # Like Inductor, a kernel rounds nothing on the way unless it is asked to.
        if inductor_config.emulate_precision_casts and value(node).dtype in HALVES:
            return []
        if node.target is aten.mul.Tensor and len(wide) == len(narrow) == 1 and term.weight is None:
            is_float = value(narrow[0][0]).dtype in _FLOATS
            return [inner[0]._replace(weight=narrow[0])] if is_float else []
        is_sum = node.target is aten.add.Tensor and len(wide) == 2 and term.weight is None
        return inner if is_rounding(node) or is_sum else []

    def _sum(self, build: Builder, terms: list[_Term], choices: int, dtype: torch.dtype) -> fx.Node:
        def by_token(column: fx.Node) -> fx.Node:
            return reshaped(build, column, [-1, choices])

        def masked(mask: fx.Node, hides: bool, number: int, kept: fx.Node) -> fx.Node:
            like = {"dtype": value(kept).dtype, "device": value(kept).device}
            filler = build(aten.scalar_tensor.default, number, **like)
            return build(aten.where.self, mask, *((filler, kept) if hides else (kept, filler)))

        total = None
        for (node, route), weight, masks in terms:
            matrix = as_matrix(build, node)
            index = by_token(self._routes.index(build, route, matrix))
            weights = weight and by_token(self._routes.rows(build, *weight))
            for routed, hides, covers_weight in masks:
                mask = by_token(self._routes.rows(build, *routed))
                index = masked(mask, hides, -1, index)
                weights = masked(mask, hides, 0, weights) if weights and covers_weight else weights
            part = build(ops.sum_rows, matrix, index, weights, dtype if len(terms) == 1 else torch.float32)
            total = build(aten.add.Tensor, total, part) if total else part
        assert total is not None
        return _as(build, total, dtype)

    def _row_sum(self, build: Builder, node: fx.Node) -> fx.Node | None:
        if node.target is not aten.sum.dim_IntList or reduced_dims(node) != (-1,) or not _is_rows(first_input(node)):
            return None
        source, route = first_input(node), self._permutation_behind(first_input(node))
        if is_narrow(source) or route is None or not self._routes.is_cheap(source, route.back):
            return None
        sums = build(node.target, self._routes.rows(build, source, route.back), [-1], True, **node.kwargs)
        return self._routes.rows(build, sums, route)

    def _thin_matmul(self, build: Builder, node: fx.Node) -> fx.Node | None:
        """A sum over choices that is spelt [tokens, 1, k] @ [tokens, k, n], as einsum has it, and its gradients."""
        if node.target is not aten.bmm.default:
            return None
        left, right = first_input(node), argument(node, 1)
        if not is_backward(node) and same(shape(left)[1], 1) and self._permutation_behind(right):
            self._combines.add(node.meta.get("seq_nr"))
            dim, factors = -2, (swap(build, left), right)
        elif not is_backward(node) or node.meta.get("seq_nr") not in self._combines:
            return None
        elif same(shape(left)[2], 1):
            return build(aten.mul.Tensor, left, right)
        elif right.target is aten.permute.default and permutation(right) == [0, 2, 1]:
            dim, factors = -1, (left, first_input(right))
        else:
            return None
        total = build(aten.sum.dim_IntList, build(aten.mul.Tensor, *(as_fp32(build, each) for each in factors)), [dim])
        return _as(
            build,
            self._sum_of_choices(build, total, value(node).dtype) or self._row_sum(build, total) or total,
            value(node).dtype,
        )

    def _permutation_behind(self, node: fx.Node, steps: int = _MOST_STEPS) -> Route | None:
        """That of a gather which elementwise ops lead from to `node`."""
        if is_narrow(node) or not steps:
            return None
        if further := self._routes.behind(node, Route()):
            source, route = further
            return self._permutation_behind(source, steps - 1) if route == Route() else _if_permutation(route)
        operands = self._routes.operands(node, Route()) or {}
        whole = [source for source, route in operands.items() if route == Route() and not is_one_row(source)]
        return next(filter(None, (self._permutation_behind(source, steps - 1) for source in whole)), None)


def _if_permutation(route: Route) -> Route | None:
    return route if route.is_permutation else None
