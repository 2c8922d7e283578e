"""Matches LayerNorm and RMSNorm, forward and backward, on primitives."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import (
    argument,
    constant,
    is_float,
    keeps_dims,
    op,
    reduced_dims,
    same_rows,
    size_exprs,
    uncast,
    upstream,
    value,
)
from fp8_inductor.passes.match.polynomial import ARITHMETIC, RSTD, Polynomial, atom, is_row_sum, read, row_sum, size


@dataclass(frozen=True)
class Deviation:
    """`node` is the root mean square of `input` over `dims`, plus an epsilon, to the power `power` (1 or -1).

    If `centered`, the mean is taken off the input first.
    """

    node: fx.Node
    power: int
    input: fx.Node
    dims: tuple[int, ...]
    centered: bool
    correction: float = 0

    @property
    def name(self) -> str:
        return "layer_norm" if self.centered else "rms_norm"

    @property
    def width(self) -> sympy.Expr:
        return sympy.prod(size_exprs(self.input)[dim] for dim in self.dims)

    def measures(self, node: Any) -> bool:
        """Whether `node` is the tensor whose root mean square this is."""
        return (_centered(node, self.dims) if self.centered else uncast(node)) is self.input


@dataclass(frozen=True)
class AffineNorm:
    """`normalised * weight + bias` over the last dim, where `weight` and `bias` are vectors."""

    deviation: Deviation
    weight: fx.Node | None
    bias: fx.Node | None


@dataclass(frozen=True)
class NormBackward:
    """A norm's input gradient for the gradient `grad` of its normalised values, plus `residuals`."""

    deviation: Deviation
    grad: fx.Node
    residuals: tuple[fx.Node, ...]


def match_norm(node: fx.Node) -> Deviation | None:
    """Matches `u / sqrt(mean(u^2) + eps)`, where u is x or `x - mean(x)`."""
    if op(node) == "mul":
        readings = [(node.args[0], node.args[1], -1), (node.args[1], node.args[0], -1)]
    elif op(node) == "div":
        readings = [(node.args[0], node.args[1], 1)]
    else:
        return None
    for values, divisor, power in readings:
        deviation = _match_deviation(uncast(divisor))
        if deviation and deviation.power == power and deviation.measures(values):
            return deviation
    return None


def match_affine_norm(node: fx.Node) -> AffineNorm | None:
    node, bias = _split_vector(_unwrap(node), "add")
    node, weight = _split_vector(node, "mul")
    deviation = match_norm(node)
    return AffineNorm(deviation, weight, bias) if deviation and deviation.dims == (-1,) else None


def _unwrap(node: fx.Node) -> fx.Node:
    while (source := uncast(same_rows(node))) is not node:
        node = source
    return node


def _split_vector(node: fx.Node, name: str) -> tuple[fx.Node, fx.Node | None]:
    if op(node) == name and argument(node, 2, "alpha", 1) == 1:
        left, right = argument(node, 0), argument(node, 1)
        for rest, vector in ((left, right), (right, left)):
            are_floats = is_float(rest) and is_float(vector)
            if are_floats and size_exprs(rest) == size_exprs(node) != size_exprs(vector) == size_exprs(node)[-1:]:
                return _unwrap(rest), uncast(vector)
    return node, None


def _match_deviation(node: Any) -> Deviation | None:
    if not is_float(node):
        return None
    inner, sign = (uncast(node.args[0]), -1) if op(node) == "reciprocal" else (node, 1)
    if root := _match_root(inner):
        variance, eps = _split_epsilon(root[0])
    else:  # std + eps
        std, eps = _split_epsilon(inner)
        root = _match_root(std)
        if not root or root[1] != 1:
            return None
        variance, eps = root[0], eps * abs(eps)
    # Squares underflow. Only an epsilon that outweighs the loss keeps the quotient bounded.
    if not is_float(variance) or not eps >= (2**-23 if value(variance).dtype == torch.float16 else 2**-120):
        return None
    power = sign * root[1]
    if op(variance) == "mean" and keeps_dims(variance) and (values := _squared(variance.args[0])):
        dims = reduced_dims(variance)
        x = _centered(values, dims)
        return Deviation(node, power, x or values, dims, centered=x is not None)
    if source := _moment(variance, "var", 0):
        correction = source.kwargs.get("correction")
        correction = 1 if correction is None else constant(correction)
        if correction in (0, 1):
            return Deviation(node, power, uncast(source.args[0]), reduced_dims(source), True, correction or 0)
    return None


def _match_root(node: Any) -> tuple[Any, int] | None:
    exponent = constant(node.args[1]) if op(node) == "pow" else {"sqrt": 0.5, "rsqrt": -0.5}.get(op(node))
    return (uncast(node.args[0]), 1 if exponent == 0.5 else -1) if exponent in (0.5, -0.5) else None


def _split_epsilon(node: Any) -> tuple[Any, float]:
    if op(node) == "add" and argument(node, 2, "alpha", 1) == 1:
        for rest, eps in (node.args[:2], node.args[1::-1]):
            if (number := constant(eps)) is not None:
                return uncast(rest), number
            # Under dynamic=True, a module's float attribute arrives as an fp64 scalar input. It is taken as positive.
            eps = uncast(eps)
            if is_float(eps) and eps.op == "placeholder" and value(eps).dtype == torch.float64 and not size_exprs(eps):
                return uncast(rest), 1.0
    return node, 0.0


def _squared(node: Any) -> fx.Node | None:
    node = uncast(node)
    if op(node) == "pow" and constant(node.args[1]) == 2:
        return uncast(node.args[0])
    if op(node) == "mul" and uncast(node.args[0]) is uncast(node.args[1]):
        return uncast(node.args[0])
    return None


def _moment(node: Any, name: str, index: int) -> fx.Node | None:
    """The reduction that `node` comes from, if it is the op `name` or that output of `var_mean`."""
    if op(node) == "getitem" and node.args[1] == index and op(node.args[0]) == "var_mean":
        node = node.args[0]
    elif op(node) != name:
        return None
    return node if keeps_dims(node) else None


def _centered(node: Any, dims: tuple[int, ...]) -> fx.Node | None:
    """The x of `x - mean(x)`."""
    node = uncast(node)
    if op(node) == "sub" and argument(node, 2, "alpha", 1) == 1:
        x, mean = uncast(node.args[0]), _moment(uncast(node.args[1]), "mean", 1)
        if mean and uncast(mean.args[0]) is x and reduced_dims(mean) == dims:
            return x
    return None


def match_norm_backward(node: fx.Node) -> NormBackward | None:
    """Matches `rstd * (h - mean(h) - n * mean(h * n))` plus other tensors, where n holds the normalised values.

    RMSNorm has no `mean(h)`. Autograd interleaves these terms with those of a residual connection.
    """
    if op(node) not in ("add", "sub", "mul", "div") or not is_float(node):
        return None
    region = list(upstream(node, _is_linear, limit=200))
    deviations = [found for other in region if (found := _match_deviation(other)) and found.dims == (-1,)]
    # The residual gradient has sums of its own, from the norms above. Ours are the latest.
    sums = sorted(filter(is_row_sum, region), reverse=True)[:3]
    products = [product for total in sums if op(product := uncast(total.args[0])) == "mul"]
    grads = {_unnegated(factor) for product in products for factor in product.all_input_nodes}
    for grad in sorted(grads, reverse=True):
        for deviation in deviations[:4]:
            fits = is_float(grad) and size_exprs(grad) == size_exprs(deviation.input) == size_exprs(node)
            if fits and (backward := _identify_backward(node, deviation, grad)):
                return backward
    return None


def _is_linear(node: fx.Node) -> bool:
    return (op(node) in ARITHMETIC or is_row_sum(node)) and not _match_deviation(node)


def _unnegated(node: fx.Node) -> fx.Node:
    node = uncast(node)
    return uncast(node.args[0]) if op(node) == "neg" else node


def _identify_backward(node: fx.Node, deviation: Deviation, grad: fx.Node) -> NormBackward | None:
    h, u, rstd = atom("h"), atom("u"), atom(RSTD)

    def known(other: fx.Node) -> Polynomial | None:
        if other is deviation.node:
            return rstd**-deviation.power
        return h if other is grad else u if deviation.measures(other) else None

    terms = dict(read(node, known, "h", first=deviation.input).terms)
    residuals = []
    for term, weight in list(terms.items()):
        match list(term):
            case [(fx.Node() as residual, 1)] if abs(weight) == 1:
                residuals.append(residual)
                del terms[term]
    if deviation.width == deviation.correction:
        return None
    per_width = size(deviation.width) ** -1
    along = rstd**3 * row_sum(h * u) * size(deviation.width - int(deviation.correction)) ** -1
    plain = rstd * h - along * u
    centered = plain - rstd * row_sum(h) * per_width
    # Autograd also centres the second term when the variance was written as a mean of squares.
    forms = (centered, centered + along * row_sum(u) * per_width) if deviation.centered else (plain,)
    return NormBackward(deviation, grad, tuple(sorted(residuals))) if Polynomial(terms) in forms else None
