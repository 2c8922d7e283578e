"""Steers two of torch's kernels around layouts that they get wrong."""

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import argument, aten, extent, first_input, hint, shape, value
from fp8_inductor.passes.match.linears import GROUPED

_CUDNN_BACKWARD, _DROPOUT = aten._scaled_dot_product_cudnn_attention_backward.default, 13


def pin_layouts(graph: fx.Graph) -> None:
    """Keeps the layouts that a grouped weight gradient in bf16 needs.

    Torch's kernel stops the device if the tokens lie along a row of either operand, unless each expert has a multiple
    of 8. Inductor does not know that, and chooses the layout of an operand that backward computes. Once the forward
    matmul is converted, backward often does compute one.
    """
    for node in graph.find_nodes(op="call_function", target=GROUPED):
        for operand in node.all_input_nodes if len(shape(node)) == 3 else ():
            strides = [*map(extent, value(operand).stride())]
            if operand.op == "call_function" and len(strides) == 2 and all(isinstance(n, int) for n in strides):
                pin = torch.ops.prims.inductor_force_stride_order.default
                node.replace_input_with(operand, Builder(node, "keep layout")(pin, operand, strides))


def _has_gaps(tensor: torch.Tensor) -> bool:
    last = sum((hint(size) - 1) * hint(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last >= hint(tensor.numel())


def part_cudnn_plans(graph: fx.Graph) -> None:
    """Gives attention's backward a plan of its own where its gradient is a slice, as in Flux's single blocks.

    Torch 2.11 caches cuDNN's plans under a key that leaves out the gradient's strides, so Flux's double blocks would
    read theirs out of bounds. The key has the bytes of the dropout rate, and -0.0 is still no dropout. A dense copy
    would not do: it would get any plan that eager mode has left for the slice.
    """
    for node in graph.find_nodes(op="call_function", target=_CUDNN_BACKWARD):
        if argument(node, _DROPOUT) == 0 and _has_gaps(value(first_input(node))):
            node.update_arg(_DROPOUT, -0.0)
