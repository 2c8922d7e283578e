"""Matches dropout and masking, which zero or rescale a tensor."""

from typing import Any

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import COPY_OPS, constant, is_float, is_tensor, op, size_exprs, uncast, value


def is_mask(node: Any) -> bool:
    """Whether a node is a boolean tensor, or one cast to numbers."""
    while op(node) in COPY_OPS or op(node) == "convert_element_type":
        node = node.args[0]
    return is_tensor(node) and value(node).dtype == torch.bool


def mask_gain(node: Any) -> float | None:
    """The largest value of a constant, a mask, or a mask times a constant."""
    node = uncast(node)
    if op(node) == "mul" and is_mask(node.args[0]):
        return constant(node.args[1])
    return 1.0 if is_mask(node) else constant(node)


def undrop(node: fx.Node) -> tuple[fx.Node, float] | None:
    """For a step of a dropout or a masking, which zeroes or rescales a tensor: that tensor, and the gain."""
    if op(node) == "mul":
        for kept, other in (node.args, node.args[::-1]):
            gain = mask_gain(other)
            if gain is not None and is_float(kept) and size_exprs(kept) == size_exprs(node):  # type: ignore[arg-type]
                return kept, gain  # type: ignore[return-value]
    if op(node) == "where":
        for kept, other in (node.args[1:], node.args[:0:-1]):
            if constant(other) == 0 and is_float(kept) and size_exprs(kept) == size_exprs(node):  # type: ignore[arg-type]
                return kept, 1.0  # type: ignore[return-value]
    return None
