"""Takes a head's forward matmul into its loss's op where nothing else reads the logits, so that they are never whole.

before                                   after
y = mm(x, w.T), or scaled_mm             statistics, q = linear_softmax_rows(x, w, target)
statistics, q = softmax_rows(y, target)
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.loss.ops import linear_softmax_rows, softmax_rows
from fp8_inductor.kernels.matmul import table
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    argument,
    aten,
    first_input,
    is_checkpointed,
    is_reshape,
    same,
    shape,
    value,
)
from fp8_inductor.passes.lower.choose import KERNEL, arguments
from fp8_inductor.passes.match.linears import bias

_MATMULS = (aten.mm.default, aten.addmm.default, ops.scaled_mm)


def _keeps_logits(node: fx.Node) -> bool:
    """A slice from the start takes off padding: ours, or Inductor's."""
    if node.target is aten.slice.Tensor:
        return len(shape(node)) == 2 and not argument(node, 2, "start") and argument(node, 4, "step", 1) == 1
    is_widening = node.target is CONVERT and value(node).dtype == torch.float32
    return (is_reshape(node) or is_widening) and same(shape(node)[-1], shape(first_input(node))[-1])


def _is_run_again_alike(matmul: fx.Node, loss: fx.Node) -> bool:
    """Whether backward runs both again, if it does the loss."""
    keys = ("recompute", "ac_graph_id")
    return not is_checkpointed(loss) or all(matmul.meta.get(key) == loss.meta[key] for key in keys)


def _way_from_matmul(loss: fx.Node) -> list[fx.Node]:
    way = [first_input(loss)]
    while len(way[-1].users) == 1 and _keeps_logits(way[-1]):
        way.append(first_input(way[-1]))
    matmul = way[-1]
    if matmul.target not in _MATMULS or len(matmul.users) > 1 or matmul.kwargs or len(shape(matmul)) != 2:
        return []
    if matmul.target is ops.scaled_mm:
        is_plain = "block" not in (arguments(matmul).a_block, arguments(matmul).b_block)
    else:
        is_plain = (added := bias(matmul)) is None or shape(added) == shape(matmul)[1:]
    return way if is_plain and _is_run_again_alike(matmul, loss) else []


def _operands(build: Builder, matmul: fx.Node, loss: fx.Node) -> tuple[Any, ...]:
    if matmul.target is ops.scaled_mm:
        mm = arguments(matmul)
    else:
        x, wt = matmul.args[-2:]
        w = build(aten.permute.default, wt, [1, 0])
        mm = ops.ScaledMatmul(x, None, w, None, bias(matmul), value(matmul).dtype, False)
    if same(shape(mm.a)[0], shape(first_input(loss))[0]):
        return mm
    tokens = build(aten.sym_size.int, argument(loss, 1), 0)
    x, scale = (each and build(aten.slice.Tensor, each, 0, 0, tokens) for each in mm[:2])
    return mm._replace(a=x, a_scale=scale)


def chunk_heads(graph: fx.Graph, target_of: Callable[[torch.device], Target | None]) -> None:
    for loss in graph.find_nodes(op="call_function", target=softmax_rows):
        if not (way := _way_from_matmul(loss)):
            continue
        matmul, build = way[-1], Builder(loss, "head in chunks")
        chunked = build(linear_softmax_rows, *_operands(build, matmul, loss), *loss.args[1:])
        if matmul.target is ops.scaled_mm and target_of(value(matmul).device):
            chunked.meta |= {SERVES: matmul.meta[SERVES], KERNEL: table.KernelChoice(table.LIBRARY)}
        loss.replace_all_uses_with(chunked)
        for old in (loss, *way):
            graph.erase_node(old)
