"""What a graph proves about the experts' numbers: that they are sorted, how large they are, and which go unused."""

import operator
from typing import Any

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    argument,
    aten,
    constant,
    extent,
    first_input,
    is_reshape,
    op,
    shape,
    value,
)
from fp8_inductor.passes.match.routes import INDEX_TYPES, Route, flat, gather_of, is_ascending, route_of, sort_of

_MOST_EXACT_IN_FP32 = 1 << 24


def sort_behind(ids: fx.Node) -> fx.Node | None:
    """The ascending sort whose values these are."""
    ids = flat(ids)
    sort = sort_of(ids, 0)
    if (gather := gather_of(ids)) and (route := route_of(gather.rows)) and route == Route(route.order):
        sort = route.order and first_input(route.order)
        sort = sort if sort and flat(first_input(sort)) is flat(gather.source) else None
    return sort if sort and is_ascending(sort) else None


def is_sorted(ids: fx.Node) -> bool:
    ids = flat(ids)
    if ids.target in (aten.clamp_max.default, aten.clamp_min.default) and constant(ids.args[1]) is not None:
        return is_sorted(first_input(ids))
    return sort_behind(ids) is not None


def limit_of(ids: fx.Node) -> int | None:
    """n, if each entry is one of 0 to n - 1."""
    ids = flat(ids)
    if ids.target is operator.getitem and ids.args[1] == 1 and (top := first_input(ids)).target is aten.topk.default:
        size = extent(shape(first_input(top))[argument(top, 2, "dim", -1)])
        return size if isinstance(size, int) else None
    if sort := sort_of(ids, 0):
        return limit_of(first_input(sort))
    gather = gather_of(ids)
    return limit_of(gather.source) if gather else None


def _at_least(mask: fx.Node) -> tuple[fx.Node, float] | None:
    """`ids` and `n`, if the mask is true only where ids >= n."""
    while is_reshape(mask):
        mask = first_input(mask)
    if mask.target not in (aten.ge.Scalar, aten.eq.Scalar, aten.gt.Scalar) or not isinstance(mask.args[1], int):
        return None
    ids = first_input(mask)
    return (ids, mask.args[1] + (op(mask) == "gt")) if value(ids).dtype in INDEX_TYPES else None


def is_never_true(mask: fx.Node) -> bool:
    """As transformers' mask for another rank's rows is, where a top-k has chosen among this rank's experts."""
    found = _at_least(mask)
    limit = found and limit_of(found[0])
    return bool(found and limit and limit <= found[1])


def _counted(ends: fx.Node) -> tuple[fx.Node, int] | None:
    """`ids` and `n`, if the last of the `ends` is at most the number of ids under n."""
    ends = flat(ends)
    counts = flat(first_input(ends)) if op(ends) == "cumsum" else ends
    counts = first_input(counts) if counts.target is CONVERT else counts
    if counts is ends or counts.target is not aten.histc.default:
        return None
    low, high = argument(counts, 2, "min", 0), argument(counts, 3, "max", 0)
    ids = first_input(counts)
    ids = first_input(ids) if ids.target is CONVERT and value(ids).dtype == torch.float32 else ids
    # With equal limits, histc takes the data's own.
    is_plain = isinstance(low, int) and isinstance(high, int) and low < high < _MOST_EXACT_IN_FP32
    return (flat(ids), high + 1) if is_plain else None


def _is_past(mask: fx.Node, ends: fx.Node) -> bool:
    """arange(rows) >= ends[-1]"""
    if mask.target is not aten.ge.Tensor or route_of(first_input(mask)) != Route():
        return False
    last: Any = mask.args[1]
    is_last = last.target is aten.select.int and last.args[2] in (-1, shape(ends)[0] - 1)
    return is_last and first_input(last) is ends


def hides_only_unused_rows(mask: fx.Node, ends: fx.Node) -> bool:
    """Whether a mask, with one entry for each row, is false for all the rows that belong to a group."""
    if _is_past(flat(mask), ends):
        return True
    hidden, counted = _at_least(mask), _counted(ends)
    if not hidden or not counted or not (sort := sort_behind(hidden[0])):
        return False
    same_ids = sort_behind(counted[0]) is sort or counted[0] is flat(first_input(sort))
    return same_ids and counted[1] <= hidden[1]
