"""Keeps the layouts that a grouped weight gradient in bf16 needs.

Torch's kernel stops the device if the tokens lie along a row of either operand, unless each expert has a multiple of
8. Inductor does not know that, and chooses the layout of an operand that backward computes. Once the forward matmul is
converted, backward often does compute one.
"""

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import extent, shape, value
from fp8_inductor.passes.match.linears import GROUPED


def pin_layouts(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=GROUPED):
        for operand in node.all_input_nodes if len(shape(node)) == 3 else ():
            strides = [*map(extent, value(operand).stride())]
            if operand.op == "call_function" and len(strides) == 2 and all(isinstance(n, int) for n in strides):
                pin = torch.ops.prims.inductor_force_stride_order.default
                node.replace_input_with(operand, Builder(node, "keep layout")(pin, operand, strides))
