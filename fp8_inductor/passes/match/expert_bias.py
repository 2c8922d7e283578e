"""Finds each expert's bias, where a model adds it row by row after a grouped matmul.

ids  = sort(choices)
ends = cumsum(histc(ids, E, 0, E - 1))
y    = grouped_mm(x, w, ends) + bias[ids]
"""

from typing import NamedTuple

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import Size, argument, aten, first_input, op, same, shape, value

# Every expert's number is exact in these.
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)


class ExpertBias(NamedTuple):
    bias: fx.Node  # [experts, outputs]
    total: fx.Node  # the sum that the matmul can write itself


def _unconverted(node: fx.Node) -> fx.Node:
    while op(node) in ("convert_element_type", "alias", "clone") and value(node).dtype in _EXACT:
        if value(first_input(node)).is_floating_point():
            break
        node = first_input(node)
    return node


def _counted(ends: fx.Node, groups: int) -> fx.Node | None:
    """The whole numbers of which `ends` adds up the counts."""
    if op(ends := _unconverted(ends)) != "cumsum":
        return None
    counts = first_input(ends)
    counts = first_input(counts) if op(counts) == "convert_element_type" and value(counts).dtype in _EXACT else counts
    if op(counts) != "histc" or groups == 1:
        return None
    if [argument(counts, i + 1, name, 0) for i, name in enumerate(("bins", "min", "max"))] != [groups, 0, groups - 1]:
        return None
    ids = _unconverted(first_input(counts))
    return None if value(ids).is_floating_point() else ids


def _sort_behind(node: fx.Node, result: int) -> fx.Node | None:
    """The ascending sort of a vector, if `node` is its values (0) or its order (1)."""
    if op(node) != "getitem" or node.args[1] != result or op(sort := first_input(node)) != "sort":
        return None
    descends = argument(sort, 2, "descending", False)
    return sort if len(shape(node)) == 1 and not descends else None


def _index_of(node: fx.Node) -> fx.Node | None:
    indices = argument(node, 1) if node.target is aten.index.Tensor else ()
    return indices[0] if len(indices) == 1 and len(shape(indices[0])) == 1 else None


def _is_sorted(ids: fx.Node, counted: fx.Node) -> bool:
    """Whether `ids` holds the counted numbers in ascending order."""
    sort = _sort_behind(ids, 0)
    if (order := _index_of(ids)) and (sort := _sort_behind(order, 1)) and first_input(sort) is not first_input(ids):
        return False
    return sort is not None and counted in (ids, _unconverted(first_input(sort)))


def _unclamped(ids: fx.Node, groups: int) -> fx.Node:
    """A larger number stands for another rank's expert, and its rows lie after the last group."""
    is_clamp = ids.target is aten.clamp_max.default and ids.args[1] == groups - 1
    return first_input(ids) if is_clamp else ids


def expert_bias(matmul: fx.Node, groups: Size) -> ExpertBias | None:
    if len(matmul.users) != 1 or not isinstance(groups, int):
        return None
    (total,) = matmul.users
    if total.target is not aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (rows,) = (node for node in total.all_input_nodes if node is not matmul)
    if not (ids := _index_of(rows)) or value(ids).dtype not in _EXACT or value(total).dtype != value(matmul).dtype:
        return None
    bias, counted = first_input(rows), _counted(argument(matmul, 2, "offs"), groups)
    sizes = [*shape(bias), *shape(ids)], [groups, *shape(matmul)[::-1]]
    fits = len(shape(bias)) == 2 and all(map(same, *sizes)) and value(bias).dtype == value(matmul).dtype
    if fits and counted and _is_sorted(_unconverted(_unclamped(ids, groups)), counted):
        return ExpertBias(bias, total)
    return None
