"""Reads pointwise sub-graphs as polynomials, so that every spelling of a function has one normal form.

Torch decomposes an op differently by version and device, and users write their own. Multiplied out, they agree.
The indeterminates ("atoms") are names chosen by the matcher, nodes that were not read, symbolic sizes, and
functions of a polynomial.

Equal polynomials are equal over the reals. To keep them close in floating point too, a sum in which terms
cancel is never read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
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
    size_expr,
    size_exprs,
    uncast,
    value,
)

Monomial = frozenset[tuple[Hashable, int]]

ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "pow", "reciprocal", "fma", "expand"})
FUNCTIONS = frozenset({"sigmoid", "tanh", "erf", "exp"})
# The atom for a norm's reciprocal deviation. It is constant along a row, and may be divided by.
RSTD = "rstd"

_ONE: Monomial = frozenset()
_MAX_TERMS = 16
_MAX_DEPTH = 24


class _Unreadable(Exception):
    """The node stays an atom."""


class Polynomial:
    """A sum of monomials. Equality allows for constants that were typed to five digits or so."""

    def __init__(self, terms: Mapping[Monomial, float]) -> None:
        if len(terms) > _MAX_TERMS:
            raise _Unreadable
        self.terms = dict(terms)

    @staticmethod
    def of(item: Polynomial | float) -> Polynomial:
        return item if isinstance(item, Polynomial) else Polynomial({_ONE: float(item)})

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Polynomial) or self.terms.keys() != other.terms.keys():
            return False
        return all(math.isclose(weight, other.terms[term], rel_tol=2e-4) for term, weight in self.terms.items())

    def __add__(self, other: Polynomial | float) -> Polynomial:
        terms = dict(self.terms)
        for term, weight in Polynomial.of(other).terms.items():
            if terms.get(term, 0.0) * weight < 0:
                raise _Unreadable
            terms[term] = terms.get(term, 0.0) + weight
        return Polynomial(terms)

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        result = Polynomial({})
        for left, left_weight in self.terms.items():
            for right, right_weight in Polynomial.of(other).terms.items():
                powers = dict(left)
                for base, power in right:
                    powers[base] = powers.get(base, 0) + power
                term = frozenset(item for item in powers.items() if item[1])
                result += Polynomial({term: left_weight * right_weight})
        return result

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __pow__(self, power: int) -> Polynomial:
        return math.prod([self if power > 0 else _inverse(self)] * abs(power), start=Polynomial.of(1))

    @functools.cached_property
    def bases(self) -> set[Hashable]:
        """The names, nodes and sizes that occur, also inside functions. Nested functions share their arguments."""
        found: set[Hashable] = set()
        for term in self.terms:
            for base, _ in term:
                found |= base[1].bases if isinstance(base, tuple) else {base}
        return found


def atom(base: Hashable, power: int = 1) -> Polynomial:
    return Polynomial({frozenset({(base, power)}): 1.0})


def apply(function: str, inner: Polynomial) -> Polynomial:
    return atom((function, inner))


def size(length: sympy.Expr) -> Polynomial:
    return Polynomial.of(float(length)) if length.is_number else atom(length)


def row_sum(inner: Polynomial) -> Polynomial:
    """The sum over the last dim, with whatever is constant along a row taken out of it."""
    result = Polynomial({})
    for term, weight in inner.terms.items():
        outside = frozenset(item for item in term if _is_divisor(item[0]) or _function(item[0]) == "sum")
        if outside == term:
            raise _Unreadable
        result += Polynomial({outside: weight}) * apply("sum", Polynomial({term - outside: 1.0}))
    return result


def is_row_sum(node: fx.Node) -> bool:
    return op(node) in ("sum", "mean") and reduced_dims(node) == (-1,) and keeps_dims(node)


def _function(base: Hashable) -> str:
    return base[0] if isinstance(base, tuple) else ""


def _is_divisor(base: Hashable) -> bool:
    return isinstance(base, sympy.Expr) or base == RSTD


def _one_plus(poly: Polynomial) -> tuple[float, str, Polynomial, int] | None:
    """For exactly `1 + weight * function(inner) ** power`, those four parts."""
    if len(poly.terms) == 2 and poly.terms.get(_ONE) == 1:
        term = next(term for term in poly.terms if term)
        if len(term) == 1:
            ((base, power),) = term
            if isinstance(base, tuple):
                return poly.terms[term], base[0], base[1], power
    return None


def _inverse(poly: Polynomial) -> Polynomial:
    match _one_plus(poly):
        case (1, "exp", inner, 1):
            return apply("sigmoid", -inner)
    if len(poly.terms) == 1:
        ((term, weight),) = poly.terms.items()
        if weight and all(_is_divisor(base) for base, _ in term):
            return Polynomial({frozenset((base, -power) for base, power in term): 1 / weight})
    raise _Unreadable


def _fold_tail(poly: Polynomial) -> Polynomial:
    """Makes atoms of `1 - sigmoid` and `1 - tanh^2`. Derivatives are bounded only if these vanish exactly."""
    match _one_plus(poly):
        case (-1, "sigmoid", inner, 1):
            return apply("sigmoid", -inner)
        case (-1, "tanh", inner, 2):
            return apply("sech2", inner)
    return poly


def read(root: fx.Node, known: Callable[[fx.Node], Polynomial | None], subject: str, first: fx.Node) -> Polynomial:
    """`root` as a polynomial in the atoms that `known` gives to nodes, of which `first` is the earliest.

    A part that mixes in other tensors and does not involve the atom `subject` stays whole, as one atom.
    """
    memo: dict[fx.Node, Polynomial] = {}

    def visit(arg: Any, depth: int) -> Polynomial:
        arg = uncast(arg)
        if (number := constant(arg)) is not None:
            return Polynomial.of(number)
        if not isinstance(arg, fx.Node):
            raise _Unreadable
        if isinstance(value(arg), torch.SymInt):
            return size(size_expr(value(arg)))
        if arg not in memo:
            memo[arg] = known(arg) or expand(arg, depth) or atom(arg)
        return memo[arg]

    def expand(node: fx.Node, depth: int) -> Polynomial | None:
        if depth > _MAX_DEPTH or node < first or not is_float(node):
            return None
        try:
            poly = _read_op(node, lambda index: visit(node.args[index], depth + 1))
        except _Unreadable:
            return None
        bases = poly.bases
        return poly if subject in bases or not any(isinstance(base, fx.Node) for base in bases) else None

    return visit(root, 0)


def _read_op(node: fx.Node, operand: Callable[[int], Polynomial]) -> Polynomial:
    name = op(node)
    if name in FUNCTIONS:
        return apply(name, operand(0))
    if is_row_sum(node):
        total = row_sum(operand(0))
        return total if name == "sum" else total * size(size_exprs(argument(node, 0))[-1]) ** -1
    match name:
        case "add" | "sub" if argument(node, 2, "alpha", 1) == 1:
            return _fold_tail(operand(0) + operand(1) if name == "add" else operand(0) - operand(1))
        case "mul":
            return operand(0) * operand(1)
        case "div":
            return operand(0) * operand(1) ** -1
        case "fma":
            return operand(0) * operand(1) + operand(2)
        case "neg":
            return -operand(0)
        case "reciprocal":
            return operand(0) ** -1
        case "expand":
            return operand(0)
        case "pow" if (power := constant(node.args[1])) in (1, 2, 3):
            return operand(0) ** int(power)  # type: ignore[arg-type]
    raise _Unreadable
