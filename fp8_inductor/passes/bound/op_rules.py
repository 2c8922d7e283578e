"""A range rule for each primitive op. Its docstring is its inequality, and None means unbounded."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch.distributed as dist

from fp8_inductor.passes.bound.intervals import LARGEST_CLAMP
from fp8_inductor.passes.bound.scope import Scope
from fp8_inductor.passes.bound.terms import Fact, leaves
from fp8_inductor.passes.graph.nodes import (
    COPY_OPS,
    SELECTION_OPS,
    SPLIT_OPS,
    argument,
    constant,
    is_rounding,
    is_tensor,
    keeps_dims,
    op,
    reduced_dims,
    same_rows,
    size_exprs,
)
from fp8_inductor.passes.match.dropout import mask_gain

Rule = Callable[[Scope], "Fact | None"]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _hull(facts: Sequence[Fact | None]) -> Fact | None:
    known = [fact for fact in facts if fact]
    return reduce(operator.or_, known) if known and len(known) == len(facts) else None


@rule(*COPY_OPS, "neg", "abs", "relu")
def no_larger(scope: Scope) -> Fact | None:
    """|f(x)| <= |x|"""
    return scope.aligned(scope.node.args[0])


@rule("convert_element_type", "_to_copy")
def cast(scope: Scope) -> Fact | None:
    """|round(x)| <= |x|, up to the rounding"""
    node, source = scope.node, argument(scope.node, 0)
    if not is_rounding(node) or node.meta["val"].device != source.meta["val"].device:
        return None
    fact = scope.aligned(source)
    return fact and scope.rounded(fact)


@rule(*SELECTION_OPS, "getitem")
def selection(scope: Scope) -> Fact | None:
    """Every element is one of the input's. A bound per row survives only if the rows do."""
    node = scope.node
    if (source := same_rows(node)) is not node:
        return scope.aligned(source)
    if op(node) == "getitem":
        node = argument(node, 0)
        if op(node) not in SPLIT_OPS:
            return None
    source = argument(node, 0)
    if op(node) == "expand":
        return scope.operand(source)
    is_cut = op(node) in ("slice", "split", "split_with_sizes")
    keeps_rows = is_cut and size_exprs(source)[:-1] == size_exprs(scope.node)[:-1]
    return scope.aligned(source) if keeps_rows else scope.whole(source)


@rule("cat", "constant_pad_nd")
def concatenation(scope: Scope) -> Fact | None:
    """|cat(x, y)| <= max(|x|, |y|)"""
    node = scope.node
    if op(node) == "cat":
        parts = [part for part in argument(node, 0) if 0 not in size_exprs(part)]
        keeps_rows = all(size_exprs(part)[:-1] == size_exprs(node)[:-1] for part in parts)
    else:
        parts = [node.args[0], argument(node, 2, "value", 0)]
        keeps_rows = len(argument(node, 1)) <= 2
    return _hull([scope.aligned(part) if keeps_rows else scope.whole(part) for part in parts])


@rule("where", "maximum", "minimum", "clamp", "clamp_min", "clamp_max")
def choice(scope: Scope) -> Fact | None:
    """The result is one of the arguments."""
    node = scope.node
    if op(node) != "where" and math.isfinite(scope.survey.interval(node).magnitude):
        return None  # The limits themselves are the better bound.
    options = node.args[1:] if op(node) == "where" else (*node.args, *node.kwargs.values())
    if op(node) != "where" and any(abs(constant(option) or 0) > LARGEST_CLAMP for option in options):
        return None
    return _hull([scope.operand(option) for option in options if option is not None])


@rule("add", "sub")
def addition(scope: Scope) -> Fact | None:
    """|x + alpha y| <= |x| + |alpha| |y|. Of two gradients, one may be measured."""
    node = scope.node
    left, right = scope.operand(node.args[0]), scope.operand(node.args[1])
    if scope.is_gradient and (left or right):
        left = left or scope.measured(node.args[0], "residual")
        right = right or scope.measured(node.args[1], "residual")
    alpha = scope.whole(argument(node, 2, "alpha", 1))
    return scope.rounded(left + alpha * right).because("sum") if left and right and alpha else None


def product(scope: Scope, factors: Sequence[Any], may_measure: bool) -> Fact | None:
    """The product of the factors' bounds. One factor without a bound is measured if `may_measure`.

    Backward always may, and measures a forward factor rather than multiply two Cauchy-Schwarz estimates: the forward
    tensor exists long before the gradient does.
    """
    facts = [scope.operand(factor) for factor in factors]
    if scope.is_gradient:
        too_loose = sum(fact.cauchy_schwarz for fact in facts if fact) > 1
    elif facts.count(None) > may_measure:
        return None
    else:
        too_loose = False
    result = Fact.number(1)
    for factor, fact in zip(factors, facts, strict=True):
        is_gradient = is_tensor(factor) and factor in scope.survey.gradients
        if fact is None or (too_loose and fact.cauchy_schwarz and not is_gradient):
            fact = scope.measured(factor, "grad" if is_gradient else "factor")
        if fact is None:
            return None
        result *= fact
    return result


@rule("mul")
def multiplication(scope: Scope) -> Fact | None:
    """|x y| <= |x| |y|"""
    factors = scope.node.args
    # Measuring x to bound a dropout or a multiple of x would only be measuring the result.
    fact = product(scope, factors, may_measure=all(mask_gain(factor) is None for factor in factors))
    return fact and scope.rounded(fact).because("product")


@rule("div")
def division(scope: Scope) -> Fact | None:
    """|x / y| <= |x| / min|y|, where an epsilon does not count as min|y|"""
    divisor = argument(scope.node, 1)
    number = constant(divisor)
    low, high = scope.survey.interval(divisor) if number is None else (number, number)
    least = max(low, -high)
    fact = scope.operand(scope.node.args[0]) if least > 0 else None
    return fact and scope.rounded(fact * Fact.number(1 / least), 2).because("quotient")


@rule("pow")
def power(scope: Scope) -> Fact | None:
    """|x^n| <= |x|^n"""
    exponent = constant(scope.node.args[1])
    if exponent is None or exponent not in (1, 2, 3, 4) or not (fact := scope.operand(scope.node.args[0])):
        return None
    return scope.rounded(reduce(operator.mul, [fact] * int(exponent)), int(exponent)).because("power")


@rule("sum", "mean", "amax", "amin")
def reduction(scope: Scope) -> Fact | None:
    """A sum of n values is at most n times the largest. A mean or an extreme is at most the largest."""
    node, source = scope.node, argument(scope.node, 0)
    dims = reduced_dims(node)
    fact = scope.aligned(source) if dims == (-1,) and keeps_dims(node) else scope.whole(source)
    if fact and op(node) == "sum":
        fact *= scope.survey.size(sympy.Mul(*(size_exprs(source)[dim] for dim in dims)))
    return fact and scope.rounded(fact, 2).because(op(node))


@rule("all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor")
def collective(scope: Scope) -> Fact | None:
    """A gather keeps a bound, and a sum multiplies it by the group's size.

    The bound must hold on every rank. One with leaves need not: other ranks may hold other shards of a parameter.
    """
    node = scope.node
    fact = scope.whole(node.args[0])
    if fact is None or leaves(fact.expr):
        return None
    if op(node) == "all_gather_into_tensor":
        return fact
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    ranks = constant(node.args[2] if op(node) == "reduce_scatter_tensor" else world)
    if ranks is None or node.args[1] not in ("sum", "avg", "max", "min"):
        return None
    return scope.rounded(fact * Fact.number(ranks if node.args[1] == "sum" else 1), int(ranks)).because(op(node))
