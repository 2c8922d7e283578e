"""Finds each expert's bias, where a model adds it row by row after a grouped matmul.

ids  = sort(choices)
ends = cumsum(histc(ids, E, 0, E - 1))
y    = grouped_mm(x, w, ends) + bias[ids]
"""

from typing import NamedTuple

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import CONVERT, Size, argument, aten, first_input, op, same, shape, value
from fp8_inductor.passes.match.expert_ids import sort_behind
from fp8_inductor.passes.match.routes import INDEX_TYPES, flat, gather_of


class ExpertBias(NamedTuple):
    bias: fx.Node  # [experts, outputs]
    total: fx.Node  # the sum that the matmul can write itself


def _through_fp32(node: fx.Node) -> fx.Node:
    """A CPU counts only floats, in which experts' numbers and their counts are exact."""
    node = flat(node)
    is_exact = node.target is CONVERT and {value(node).dtype, value(first_input(node)).dtype} <= {
        torch.float32,
        *INDEX_TYPES,
    }
    return flat(first_input(node)) if is_exact else node


def _counted(ends: fx.Node, groups: int) -> fx.Node | None:
    """The whole numbers of which `ends` adds up the counts. With equal limits, histc would take the data's own."""
    if op(ends := _through_fp32(ends)) != "cumsum" or op(counts := _through_fp32(first_input(ends))) != "histc":
        return None
    limits = [argument(counts, i + 1, name, 0) for i, name in enumerate(("bins", "min", "max"))]
    ids = _through_fp32(first_input(counts))
    return ids if groups > 1 and limits == [groups, 0, groups - 1] and value(ids).dtype in INDEX_TYPES else None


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
    gather, counted = gather_of(rows), _counted(argument(matmul, 2, "offs"), groups)
    if not (gather and counted and (sort := sort_behind(_unclamped(flat(gather.rows), groups)))):
        return None
    sizes = [*shape(gather.source), *shape(rows)], [groups, shape(matmul)[1], *shape(matmul)]
    fits = len(sizes[0]) == 4 and all(map(same, *sizes)) and value(rows).dtype == value(matmul).dtype
    same_ids = sort_behind(counted) is sort or counted is flat(first_input(sort))
    return ExpertBias(gather.source, total) if fits and same_ids else None
