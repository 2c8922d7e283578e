"""Range rules for matmuls and for whole layers, whose primitives taken one by one would prove little or nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from fp8_inductor.passes.bound import margins
from fp8_inductor.passes.bound.leaves import Kind, Leaf
from fp8_inductor.passes.bound.op_rules import product
from fp8_inductor.passes.bound.scope import Scope, Survey
from fp8_inductor.passes.bound.terms import AtMostOne, Fact
from fp8_inductor.passes.graph.nodes import argument, is_float, is_reshape, op, size_exprs, uncast
from fp8_inductor.passes.match.activations import Activation
from fp8_inductor.passes.match.dropout import mask_gain
from fp8_inductor.passes.match.norms import Deviation, NormBackward, match_affine_norm, match_norm, match_norm_backward
from fp8_inductor.passes.match.softmax import Attention, Softmax, match_attention, match_softmax, match_softmax_backward

# The largest magnitude of each derivative, rounded up.
SLOPES = {"gelu": 1.129, "silu": 1.1, "sigmoid": 0.25, "tanh": 1.0, "relu": 1.0}


def norm(scope: Scope, deviation: Deviation) -> Fact | None:
    """|u| / sqrt(mean(u^2) + eps) <= sqrt(N)"""
    fact = scope.survey.size(deviation.width, 0.5)
    if deviation.centered:  # The mean is rounded.
        fact = fact.plus_slack(scope.survey.size(deviation.width, -0.5))
    return scope.rounded(fact, 6).because(deviation.name)


def norm_backward(scope: Scope, found: NormBackward) -> Fact | None:
    """|dx| <= rstd * max|gamma| * row_norm(dy), because dx is rstd times a projection of dy * gamma"""
    if not scope.rows:
        return None
    survey, deviation, grad = scope.survey, found.deviation, found.grad
    fact = survey.term(Leaf(deviation.node, "value"), "rstd" if deviation.power < 0 else "std")
    fact = replace(fact, expr=fact.expr**-deviation.power)
    if op(grad) == "mul":
        dy, gamma = sorted(map(uncast, grad.args), key=lambda factor: factor in survey.weights)
        is_affine = gamma in survey.weights and is_float(dy) and size_exprs(dy) == size_exprs(grad)
        if is_affine and (scale := scope.whole(gamma)):
            fact, grad = fact * scale, dy
    fact *= scope.rounded(survey.rows(grad, "row_norm", "grad")).widened(margins.FP8_ROW_NORM)
    fact = fact.widened(margins.OFF_CENTRE_BACKWARD if deviation.centered else 1)
    # Residuals are measured, or the bound would grow with every layer above.
    for residual in found.residuals:
        if not (largest := scope.measured(residual, "residual")):
            return None
        fact += largest
    return scope.rounded(fact, 16).because(f"{deviation.name} backward")


def softmax(scope: Scope, found: Softmax) -> Fact | None:
    """exp(x - max(x)) / sum <= 1 / sum. Without rows, the interval [0, 1] is all there is."""
    if not (scope.rows and found.shifted and found.dims == (-1,)):
        return None
    total = scope.survey.term(Leaf(found.total, "value"), "sum(exp)")
    return scope.rounded(Fact(AtMostOne(1 / total.expr)), 3).because("softmax")


def softmax_backward(scope: Scope, grad: fx.Node) -> Fact | None:
    """|y (g - sum(g y))| <= 2 y (1 - y) max|g| <= max|g| / 2"""
    fact = scope.operand(grad) or scope.measured(grad, "grad")
    return fact and scope.rounded(fact * Fact.number(0.5), 16).because("softmax backward")


def activation(scope: Scope, found: Activation) -> Fact | None:
    """|f(x)| <= |x| for GELU, SiLU and ReLU, and <= 1 for sigmoid and tanh. |f'(x)| <= the largest slope."""
    if found.derivative or found.name in ("sigmoid", "tanh"):
        peak = SLOPES[found.name] if found.derivative else 1.0
        fact = product(scope, found.factors, may_measure=True)
    else:
        peak = 1.0
        is_gated = any(mask_gain(factor) is None for factor in found.factors)
        fact = product(scope, (found.input, *found.factors), may_measure=is_gated)
    if fact is None:
        return None
    fact = scope.rounded(fact * Fact.number(peak * abs(found.gain)), 12 if found.derivative else 6)
    return fact.because(f"{found.name} backward" if found.derivative else found.name)


def attention(scope: Scope, found: Attention) -> Fact | None:
    """|sum(p v)| <= sum(p) max|v|"""
    values = scope.whole(found.values)
    if values is None:
        return None
    fact = values * Fact.number(found.gain)
    if not found.fused:
        keys = scope.survey.size(size_exprs(found.values)[-2])
        fact = fact.plus_slack(fact * keys * Fact.number(margins.FP8_UNDERFLOW)).widened(margins.FP8_MATMUL)
    return scope.rounded(fact, 6).because("attention")


def matmul(scope: Scope, weight: tuple[fx.Node, int]) -> Fact | None:
    """|x @ W + b| <= row_norm(x) * (the largest norm of W along the inner dim) + max|b|"""
    node, survey = scope.node, scope.survey
    left = argument(node, 1 if op(node) == "addmm" else 0)
    if 0 in size_exprs(weight[0]):
        return None
    fact: Fact | None
    if scope.rows:
        fact = survey.rows(left, "row_norm", "grad" if scope.is_gradient else "input") * _weight_norm(survey, *weight)
    else:
        fact = _matmul_of_bounded(scope, left, weight)
    if fact is None:
        return None
    fact = replace(fact.widened(margins.FP8_MATMUL), cauchy_schwarz=fact.cauchy_schwarz + 1)
    if op(node) == "addmm":
        bias = scope.operand(node.args[0])
        alpha, beta = (scope.whole(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        if not (bias and alpha and beta):
            return None
        fact = alpha * fact + beta * bias
    return scope.rounded(fact, 4).because("matmul")


def _matmul_of_bounded(scope: Scope, left: fx.Node, weight: tuple[fx.Node, int]) -> Fact | None:
    """With no measurement: row_norm(x) <= sqrt(K) max|x|. After a norm, its gamma and beta fold into the weight."""
    survey, largest = scope.survey, scope.whole(left)
    if largest is None:
        return None
    root = survey.size(size_exprs(left)[-1], 0.5)
    plain = root * largest * _weight_norm(survey, *weight)
    found = match_affine_norm(left)
    if not found or not survey.weights.issuperset(filter(None, (found.weight, found.bias))):
        return plain.plus_slack(plain * root * Fact.number(margins.FP8_UNDERFLOW))
    fact = root * _weight_norm(survey, *weight, found.weight)
    fact = fact.widened(margins.OFF_CENTRE_NORM if found.deviation.centered else 1)
    if found.bias:
        fact += root * _weight_norm(survey, *weight, found.bias)
    fact = replace(fact, steps=largest.steps).widened(margins.ROUNDING**10)
    return fact.plus_slack(plain * Fact.number(margins.FP8_UNDERFLOW))


def _weight_norm(survey: Survey, weight: fx.Node, dim: int, gain: fx.Node | None = None) -> Fact:
    plain: Kind = "max_row_norm" if dim == -1 else "max_col_norm"
    if gain is None:
        return survey.term(Leaf(weight, plain), f"{plain}({survey.name(weight)})")
    scaled: Kind = "max_scaled_row_norm" if dim == -1 else "max_scaled_col_norm"
    return survey.term(Leaf(weight, scaled, gain), f"{plain}({survey.name(weight)}*{survey.name(gain)})")


def match_weight(node: fx.Node, survey: Survey) -> tuple[fx.Node, int] | None:
    """For a matmul whose right operand is a weight or a graph input: that tensor, and its inner dim (-1 or -2)."""
    if op(node) not in ("mm", "addmm", "bmm"):
        return None
    source, dim = argument(node, 2 if op(node) == "addmm" else 1), -2
    found = source, dim
    while True:
        source = uncast(source)
        if dim >= -2 and len(size_exprs(source)) >= 2:
            found = source, dim
        if (inner := _dim_before(source, dim)) is None:
            break
        source, dim = argument(source, 0), inner
    return found if is_float(found[0]) and (found[0] in survey.weights or found[0].op == "placeholder") else None


def _dim_before(node: fx.Node, dim: int) -> int | None:
    """The dim of a view's input, counted from the end, that becomes `dim`."""
    if op(node) not in ("permute", "expand") and not is_reshape(node):
        return None
    before, after = size_exprs(argument(node, 0)), size_exprs(node)
    if op(node) == "permute":
        return argument(node, 1)[dim] % len(before) - len(before)
    if op(node) == "expand":
        return dim if -dim <= len(before) and before[dim] == after[dim] else None
    old, new = ([index for index in range(-len(sizes), 0) if sizes[index] != 1] for sizes in (before, after))
    if dim in new and [before[index] for index in old] == [after[index] for index in new]:
        return old[new.index(dim)]
    return None


# A matcher and the rule for its record. The first that matches decides, and the op's own rule is not tried.
LAYERS: dict[str, tuple[Callable[[Scope], Any], Callable[[Scope, Any], Fact | None]]] = {
    "matmul": (lambda scope: match_weight(scope.node, scope.survey), matmul),
    "attention": (lambda scope: match_attention(scope.node), attention),
    "softmax": (lambda scope: match_softmax(scope.node), softmax),
    "norm": (lambda scope: match_norm(scope.node), norm),
    "softmax_backward": (lambda scope: scope.is_gradient and match_softmax_backward(scope.node), softmax_backward),
    "norm_backward": (lambda scope: scope.is_gradient and match_norm_backward(scope.node), norm_backward),
    "activation": (lambda at: uncast(at.node) is at.node and at.survey.activation(at.node), activation),
}
