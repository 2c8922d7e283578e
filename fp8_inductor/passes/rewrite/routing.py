"""Fuses the routing around converted experts. Each rewrite holds on its own, so any may find nothing to do."""

import operator

import torch
from torch import fx

from fp8_inductor.internals import stable_topological_sort, statically_known_true
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.tuning import FEW_TOKENS
from fp8_inductor.kernels.matmul.picked import picked_mm
from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import CONVERT, argument, aten, first_input, hint, shape, value
from fp8_inductor.passes.match.expert_ids import limit_of
from fp8_inductor.passes.match.routes import SORTS
from fp8_inductor.passes.rewrite.halves import cast_halves, slice_first
from fp8_inductor.passes.rewrite.saving import Saving
from fp8_inductor.passes.rewrite.scatters import Scatters
from fp8_inductor.passes.rewrite.tokens import GROUPED, cast_once

_SORTED_IN_ONE_BLOCK = 4096  # by ATen, in a single launch
_MOST_SORTED_SCORES = 256  # of one token, by a kernel of Inductor's


def has_experts(graph: fx.Graph) -> bool:
    return any(node.target in (*GROUPED, picked_mm) for node in graph.nodes)


def _sort_few_scores(top: fx.Node) -> None:
    """ATen's top-k is two slow launches, and Inductor's sort joins the softmax's kernel. On a GPU both take the first
    of equal scores. Scores in half precision stay, since a fused kernel would rank them before they are rounded."""
    scores, count = value(first_input(top)), argument(top, 1)
    if not (scores.is_cuda and scores.dtype == torch.float32 and scores.dim() and isinstance(count, int)):
        return
    is_along_rows = argument(top, 2, "dim", -1) in (-1, scores.dim() - 1)
    limits = scores.size(-1) <= _MOST_SORTED_SCORES, scores.numel() <= FEW_TOKENS * scores.size(-1)
    if is_along_rows and all(map(statically_known_true, limits)):
        build = Builder(top, "sort few scores")
        ranked = build(aten.sort.stable, first_input(top), stable=True, descending=argument(top, 3, "largest", True))
        for user in list(top.users):
            first = build(aten.slice.Tensor, build(operator.getitem, ranked, user.args[1]), -1, 0, count)
            user.replace_all_uses_with(build(aten.clone.default, first, memory_format=torch.contiguous_format))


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


def _fuse_around_groups(graph: fx.Graph) -> None:
    Scatters(graph).run()
    stable_topological_sort(graph)
    products = [node for node in graph.nodes if node.target in GROUPED]
    slice_first(graph, set(products))
    for cast in dict.fromkeys(each for node in products for each in node.all_input_nodes if each.target is ops.cast):
        cast_halves(cast)
        cast_once(cast)


def fuse_routing(graph: fx.Graph) -> None:
    """Like a conversion's rewrite, it erases no node."""
    if any(node.target in GROUPED for node in graph.nodes):
        _fuse_around_groups(graph)
    for node in list(graph.nodes):
        _sort_narrow_keys(node)
    for top in graph.find_nodes(op="call_function", target=aten.topk.default):  # last: the others look for these
        _sort_few_scores(top)
    Saving().tag(graph)  # for what now reads an input that forward changes
