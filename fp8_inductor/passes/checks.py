"""What must hold after each conversion. A failure here rolls it back, where a kernel might have run on regardless."""

import torch
from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT, FP8, Block, scale_shape
from fp8_inductor.passes.graph.nodes import shape, value


def _problem(data: fx.Node, scale: fx.Node, block: Block) -> str:
    wanted, found = scale_shape(shape(data), block), shape(scale)
    if value(data).dtype not in FP8 or value(scale).dtype != torch.float32:
        return f"is {value(data).dtype} under {value(scale).dtype} scales"
    if len(wanted) != len(found) or any(statically_known_true(a != b) for a, b in zip(wanted, found, strict=True)):
        return f"has scales of shape {list(found)}, where one for each {block} takes {list(wanted)}"
    if statically_known_true(shape(data)[-1] % ALIGNMENT != 0):
        return f"has rows of {shape(data)[-1]} bytes, which are not padded to a multiple of {ALIGNMENT}"
    return "does not lie row by row" if statically_known_true(value(data).stride(-1) != 1) else ""


def check_formats(graph: fx.Graph) -> None:
    """Each FP8 matmul's operands have the formats that it declares."""
    for node in graph.nodes:
        if node.target in (ops.scaled_mm, ops.grouped_scaled_mm):
            a, a_scale, b, b_scale, *_, a_block, b_block = node.args
            for data, scale, block in ((a, a_scale, a_block), (b, b_scale, b_block)):
                if problem := _problem(data, scale, block):
                    raise TypeError(f"the operand {data} of {node} {problem}")
