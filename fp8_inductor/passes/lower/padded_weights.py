"""Stored weights whose widths are no multiples of 16. They lie in memory as their checkpoint has them, unpadded.

The kernel for few tokens reads them as they are. Every other matmul needs rows that start on multiples of 16 bytes,
so there a tile kernel makes a padded copy first. In backward, the transpose pads them anyway.
"""

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.nodes import aten, first_input, origin, shape


def pads_stored_bytes(node: fx.Node) -> bool:
    return node.target is ops.pad and origin(first_input(node)).op == "placeholder"


def streamed_operands(matmul: fx.Node) -> list[fx.Node]:
    """The weight, its scales and any bias, from before their padding if the weight is stored."""
    weight, *rest = (each for each in matmul.args[2:5] if isinstance(each, fx.Node))
    if not pads_stored_bytes(weight):
        return [weight, *rest]
    # The kernel reads a scale and a bias only for the weight's own rows, and `padding` appends to those.
    rows = shape(first_input(weight))[0]
    is_padded = [each.target is aten.constant_pad_nd.default and rows < shape(weight)[0] for each in rest]
    return [
        first_input(weight),
        *(first_input(each) if pad else each for each, pad in zip(rest, is_padded, strict=True)),
    ]
