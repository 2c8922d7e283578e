"""Spells a permuted stack as the concatenation that it is, which a cast can read where its pieces lie.

The gradient of `qkv(x).view(B, N, 3, H, D).permute(2, 0, 3, 1, 4).unbind()` has this form.

before                                                  after
g = stack([dq, dk, dv]).permute(1, 3, 0, 2, 4)          g = cat([d.transpose(1, 2).view(B, N, H * D) for d in ...], -1)
g = g.contiguous().view(B, N, 3 * H * D)
"""

import math

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder, sizes_of
from fp8_inductor.passes.graph.nodes import RESHAPES, argument, aten, is_backward, permutation, same, shape, value


def _chain(cat: fx.Node) -> list[fx.Node]:
    """The view, permute, clone and view that alone use a concatenation, or nothing."""
    chain = [cat]
    for targets in (RESHAPES, {aten.permute.default}, {aten.clone.default}, RESHAPES):
        if len(chain[-1].users) != 1 or (user := next(iter(chain[-1].users))).target not in targets:
            return []
        chain.append(user)
    return chain[1:]


def _have_shape(nodes: list[fx.Node], sizes: tuple[int, ...]) -> bool:
    return all(len(shape(node)) == len(sizes) and all(map(same, shape(node), sizes)) for node in nodes)


def concatenate_stacks(graph: fx.Graph, device: torch.device) -> None:
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        is_wanted = is_backward(cat) and value(cat).device == device and argument(cat, 1, "dim", 0) == 0
        if not is_wanted or not (chain := _chain(cat)):
            continue
        (stack, permuted, _, result), pieces = chain, argument(cat, 0)
        if not same(shape(stack)[0], len(pieces)) or not _have_shape(pieces, shape(stack)[1:]):
            continue
        order = permutation(permuted)
        leading, trailing = shape(permuted)[: order.index(0)], shape(permuted)[order.index(0) :]
        is_static = all(isinstance(size, int) for size in trailing)
        if not (is_static and _have_shape([result], (*leading, math.prod(trailing))) and value(result).is_contiguous()):
            continue
        if any(value(piece).dtype != value(cat).dtype for piece in pieces):
            continue
        build, parts = Builder(result, "read a stack's pieces in place"), []
        for piece in pieces:
            turned = build(aten.permute.default, piece, [dim - 1 for dim in order if dim])
            if not value(turned).is_contiguous():
                turned = build(aten.clone.default, turned, memory_format=torch.contiguous_format)
            sizes = sizes_of(build, turned)[: len(leading)]
            parts.append(build(aten.view.default, turned, [*sizes, math.prod(trailing[1:])]))
        result.replace_all_uses_with(build(aten.cat.default, parts, -1))
        for node in reversed([cat, *chain]):
            graph.erase_node(node)
