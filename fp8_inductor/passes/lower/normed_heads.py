"""Takes Q and K from Inductor where each head is normed and then rotated in pairs, as in Flux.

    before                                after
    q = rotate_pairs(rms_norm(x))         q = fp8_normed_heads(x, gain, cos, sin)
    o = fused_attention(q, k, v)          o = fused_attention(q, k, v)

Inductor needs several passes for that, and gathers each pair's other half. Whether a gradient follows plays no part
here, so that a forward's bits do not depend on grad mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels.attention import reference, uncast
from fp8_inductor.kernels.attention.producers import DTYPES
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.codegen.program import Launcher
from fp8_inductor.passes.graph.nodes import depends_on_data, extent, first_input, hint, op, permutation, shape, value
from fp8_inductor.passes.lower.attention_inputs import producer_of
from fp8_inductor.passes.match.attention import FusedAttention, before_repeats
from fp8_inductor.passes.match.softmax import FUSED_ATTENTION

_PASSES_SAVED = 3.7  # over an operand's bytes: Inductor's time less ours, which is 4.0 on an H200 and 3.4 on an H100


def queries_and_keys(graph: fx.Graph) -> list[fx.Node]:
    """Under checkpointing, attention is an argument of an op that keeps the generator's state."""
    found: list[Any] = []
    for node in graph.nodes:
        call: tuple[Any, ...] = node.target, *node.args
        for position, held in enumerate(call[:3]):
            if getattr(getattr(held, "overloadpacket", None), "__name__", "") in FUSED_ATTENTION:
                found += map(before_repeats, call[position + 1 : position + 3])
    return list(dict.fromkeys(found))


def _fits(operand: fx.Node, device: torch.device) -> bool:
    held, sizes = value(operand), shape(operand)
    if held.device != device or held.dtype not in DTYPES or len(sizes) != 4:
        return False
    return extent(sizes[-1]) in reference.WIDTHS and not any(depends_on_data(n) or hint(n) == 0 for n in sizes)


def kernel_for(
    operand: fx.Node, device: torch.device
) -> tuple[Callable[[Sequence[Any], Launcher], list[Any]], list[fx.Node], list[fx.Node]] | None:
    """The kernel, its inputs, and the node that its result stands for. Backward keeps that node too."""
    if not _fits(operand, device):
        return None
    made, order = operand, tuple(range(4))
    while op(made) == "permute":
        made, order = first_input(made), tuple(order[permutation(made).index(dim)] for dim in range(4))
    inputs: dict[fx.Node, int] = {}
    source = producer_of(operand, inputs)
    if not ({"row_sum", "interleave"} <= source[0].ops and order[-1] == 3 and value(made).is_contiguous()):
        return None
    described = uncast.Operand(source, tuple(map(extent, shape(operand))), order, value(operand).dtype)
    return functools.partial(uncast.run, described), list(inputs), [made]


def seconds_saved(found: FusedAttention, target: Target) -> float:
    """For the report. The casts of 8-bit attention save the same passes, and training saves none."""
    if found.has_other_uses:
        return 0.0
    taken = [value(each) for each in (found.query, found.key) if kernel_for(each, value(each).device)]
    return _PASSES_SAVED * sum(hint(each.numel()) * int(each.dtype.itemsize) for each in taken) / target.bandwidth
