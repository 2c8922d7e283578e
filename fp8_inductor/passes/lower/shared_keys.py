"""Hands cuDNN's attention a cache as it lies. Beside a mask, transformers would copy it for each head and each token.

before                                               after
o = cudnn_attention(q, repeat(k), repeat(v), m)      o = cudnn_attention(q, k, v, m)

It waits until torch has picked the kernel, since the others take no grouped queries beside a mask.
"""

from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.passes.graph.nodes import op, same, shape, value
from fp8_inductor.passes.match.attention import match_fused_attention


def _is_aligned(node: fx.Node) -> bool:
    *strides, last = value(node).stride()
    return same(last, 1) and all(statically_known_true(n % 8 == 0) for n in (*strides, value(node).storage_offset()))


def share_keys(graph: fx.Graph) -> None:
    for found in match_fused_attention(graph):
        decodes = same(shape(found.query)[-2], 1) and not (found.has_other_uses or found.dropout)
        is_cudnns = op(found.node) == "_scaled_dot_product_cudnn_attention"
        if decodes and is_cudnns and _is_aligned(found.key) and _is_aligned(found.value):
            found.node.args = (found.query, found.key, found.value, *found.node.args[3:])
