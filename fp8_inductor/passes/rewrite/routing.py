"""Fuses the routing around converted grouped matmuls. Each rewrite holds on its own, so any may find nothing to do."""

import operator

import torch
from torch import fx

from fp8_inductor.internals import stable_topological_sort
from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import CONVERT, first_input, hint, shape, value
from fp8_inductor.passes.match.expert_ids import limit_of
from fp8_inductor.passes.match.routes import SORTS
from fp8_inductor.passes.rewrite.halves import cast_halves, slice_first
from fp8_inductor.passes.rewrite.saving import Saving
from fp8_inductor.passes.rewrite.scatters import Scatters
from fp8_inductor.passes.rewrite.tokens import GROUPED, cast_once

_SORTED_IN_ONE_BLOCK = 4096  # by ATen, in a single launch


def has_experts(graph: fx.Graph) -> bool:
    return any(node.target in GROUPED for node in graph.nodes)


def _sort_narrow_keys(sort: fx.Node) -> None:
    """A radix sort makes a pass for each byte of its keys, and experts' numbers come as int64."""
    if (
        sort.target not in SORTS
        or len(shape(keys := first_input(sort))) != 1
        or hint(shape(keys)[0]) <= _SORTED_IN_ONE_BLOCK
    ):
        return
    limit = limit_of(keys)
    fitting = [dtype for dtype in (torch.uint8, torch.int16) if limit and limit - 1 <= torch.iinfo(dtype).max]
    if fitting:
        build = Builder(sort, "sort narrow keys")
        narrow = build(sort.target, build(CONVERT, keys, fitting[0]), *sort.args[1:], **sort.kwargs)
        values, order = (build(operator.getitem, narrow, result) for result in range(2))
        for user in list(sort.users):
            user.replace_all_uses_with(order if user.args[1] else build(CONVERT, values, value(keys).dtype))


def fuse_routing(graph: fx.Graph) -> None:
    """Like a conversion's rewrite, it erases no node."""
    Scatters(graph).run()
    stable_topological_sort(graph)
    products = [node for node in graph.nodes if node.target in GROUPED]
    slice_first(graph, set(products))
    for cast in dict.fromkeys(each for node in products for each in node.all_input_nodes if each.target is ops.cast):
        cast_halves(cast)
        cast_once(cast)
    for node in list(graph.nodes):
        _sort_narrow_keys(node)
    Saving().tag(graph)  # for what now reads an input that forward changes
