"""What must hold after each conversion. A failure here rolls it back, where a kernel might have run on regardless."""

from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT, FP8, Block, scale_shape
from fp8_inductor.passes.graph.nodes import same, shape, value


def _problem(data: fx.Node, scale: fx.Node, block: Block, rows: fx.Node | None) -> str:
    wanted, found = scale_shape((*shape(rows), shape(data)[-1]) if rows else shape(data), block), shape(scale)
    if value(data).dtype not in FP8 or value(scale).dtype != torch.float32:
        return f"is {value(data).dtype} under {value(scale).dtype} scales"
    if len(wanted) != len(found) or any(statically_known_true(a != b) for a, b in zip(wanted, found, strict=True)):
        return f"has scales of shape {list(found)}, where one for each {block} takes {list(wanted)}"
    if statically_known_true(shape(data)[-1] % ALIGNMENT != 0):
        return f"has rows of {shape(data)[-1]} bytes, which are not padded to a multiple of {ALIGNMENT}"
    return "does not lie row by row" if statically_known_true(value(data).stride(-1) != 1) else ""


def _operands(node: fx.Node) -> list[tuple[fx.Node, fx.Node, Block, fx.Node | None]]:
    """Each one's bytes, its scales, what one of those covers, and any rows that are gathered from it."""
    args: Any = node.args
    if node.target is ops.grouped_weight_grad:
        grad = ops.GroupedWeightGrad(*args)
        both = (grad.a, grad.a_scale, grad.a_rows), (grad.b, grad.b_scale, grad.b_rows)
        return [(data, scale, "tensor" if same(shape(scale)[0], 1) else "row", rows) for data, scale, rows in both]
    if node.target not in (ops.scaled_mm, ops.grouped_scaled_mm):
        return []
    mm = ops.ScaledMatmul(*args) if node.target is ops.scaled_mm else ops.GroupedMatmul(*args)
    return [(mm.a, mm.a_scale, mm.a_block, getattr(mm, "a_rows", None)), (mm.b, mm.b_scale, mm.b_block, None)]


def check_formats(graph: fx.Graph) -> None:
    """Each FP8 matmul's operands have the formats that it declares."""
    for node in graph.nodes:
        for data, scale, block, rows in _operands(node):
            if problem := _problem(data, scale, block, rows):
                raise TypeError(f"the operand {data} of {node} {problem}")
