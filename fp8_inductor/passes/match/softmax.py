"""Matches softmax, its backward, and attention in fused and written-out form."""

from dataclasses import dataclass

from torch import fx

from fp8_inductor.passes.graph.nodes import (
    argument,
    constant,
    is_float,
    is_reshape,
    is_rounding,
    keeps_dims,
    op,
    reduced_dims,
    same_rows,
    size_exprs,
    uncast,
    upstream,
)
from fp8_inductor.passes.match.dropout import undrop
from fp8_inductor.passes.match.polynomial import ARITHMETIC, atom, is_row_sum, read, row_sum

# Fused attention ops, and the position of `dropout_p` in each.
FUSED_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": 3,
    "_scaled_dot_product_flash_attention": 3,
    "_scaled_dot_product_efficient_attention": 5,
    "_scaled_dot_product_cudnn_attention": 5,
}


@dataclass(frozen=True)
class Softmax:
    """`exp(z) / total` over `dims`. If `shifted`, z is `x - max(x)`, so that the largest value is `1 / total`."""

    total: fx.Node
    dims: tuple[int, ...]
    shifted: bool


@dataclass(frozen=True)
class Attention:
    """Weighted sums of `values`. The weights add up to `gain` at most, which is over 1 with dropout."""

    values: fx.Node
    gain: float
    fused: bool


def match_softmax(node: fx.Node) -> Softmax | None:
    """Masks and scales come before the exponential, so they play no part in the match."""
    if op(node) != "div":
        return None
    powers, total = uncast(node.args[0]), uncast(node.args[1])
    if op(powers) != "exp" or op(total) != "sum" or uncast(total.args[0]) is not powers or not keeps_dims(total):
        return None
    dims, z = reduced_dims(total), uncast(powers.args[0])
    top = uncast(z.args[1]) if op(z) == "sub" and argument(z, 2, "alpha", 1) == 1 else None
    is_maximum = top is not None and op(top) == "amax" and reduced_dims(top) == dims and keeps_dims(top)
    shifted = top is not None and is_maximum and uncast(top.args[0]) is uncast(z.args[0])
    return Softmax(total, dims, shifted)


def _probability_gain(node: fx.Node) -> float | None:
    """The most that a row adds up to, if the rows are those of a softmax after any masking and dropout."""
    gain = 1.0
    while not (softmax := match_softmax(node)):
        if dropped := undrop(node):
            node, gain = dropped[0], gain * abs(dropped[1])
        elif is_rounding(node):
            node = argument(node, 0)
        elif is_reshape(node) and same_rows(node) is not node:
            node = same_rows(node)
        else:
            return None
    return gain if softmax.dims == (-1,) else None


def match_attention(node: fx.Node) -> Attention | None:
    if op(node) == "getitem" and node.args[1] == 0 and op(fused := argument(node, 0)) in FUSED_ATTENTION:
        dropout = constant(argument(fused, FUSED_ATTENTION[op(fused)], "dropout_p", 0.0))
        if dropout is not None and dropout < 1:
            return Attention(fused.args[2], 1 / (1 - dropout), fused=True)
    if op(node) in ("mm", "bmm") and (gain := _probability_gain(argument(node, 0))) is not None:
        return Attention(argument(node, 1), gain, fused=False)
    return None


def match_softmax_backward(node: fx.Node) -> fx.Node | None:
    """The g of `y * (g - sum(g * y))`, where y is a softmax over the last dim."""
    if op(node) not in ("fma", "sub", "add", "mul") or not is_float(node):
        return None
    for total in filter(is_row_sum, upstream(node, lambda other: op(other) in ARITHMETIC, limit=8)):
        product = uncast(total.args[0])
        if op(product) != "mul" or not all(map(is_float, product.args)):
            continue
        left, right = map(uncast, product.args)
        for grad, output in ((left, right), (right, left)):
            if _probability_gain(output) == 1 and size_exprs(grad) == size_exprs(output) == size_exprs(node):
                g, y = atom("g"), atom("y")
                if read(node, {grad: g, output: y}.get, "g", first=min(grad, output)) == g * y - y * row_sum(g * y):
                    return grad
    return None
