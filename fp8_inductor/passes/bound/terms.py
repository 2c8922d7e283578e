"""Bounds as sympy expressions: their symbols, their arithmetic and their printed form."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sympy

from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.bound.nodes import Shape


@dataclass(frozen=True)
class Size:
    """A tensor's size to a power. As a symbol, sympy does not turn `sqrt(4096)` into 64."""

    length: sympy.Expr
    power: float = 1


@dataclass(frozen=True)
class Broadcast:
    """A bound per row of a tensor of shape `source`, repeated for the rows of the larger shape `target`."""

    expr: sympy.Expr
    source: Shape
    target: Shape


class Term(sympy.Dummy):
    """A symbol that knows what it stands for."""

    meaning: Leaf | Size | Broadcast

    @staticmethod
    def of(meaning: Leaf | Size | Broadcast, name: str) -> Term:
        term = Term(name, positive=True)
        term.meaning = meaning
        return term


class Slack(sympy.Function):
    """An additive margin: computed with the bound, and left out of its formula."""

    is_number = False  # Or sympy would try to evaluate one of a constant.


class Larger(sympy.Function):
    """The largest argument. Sympy's own Max spends its time trying to order them."""


class AtMostOne(sympy.Function):
    """The smaller of its argument and 1, and 1 for a NaN."""


@dataclass(frozen=True)
class Fact:
    """`|tensor| <= expr * margin`, and how that was found."""

    expr: sympy.Expr
    margin: float = 1.0
    steps: tuple[str, ...] = ()
    cauchy_schwarz: int = 0
    # An upper estimate of the expression's size as a tree.
    cost: int = 1

    @staticmethod
    def number(number: float) -> Fact:
        return Fact(sympy.Integer(number) if number in (0, 1) else sympy.Float(number))

    def __add__(self, other: Fact) -> Fact:
        return self._either(other, self.expr + other.expr)

    def __or__(self, other: Fact) -> Fact:
        """A bound on a value that comes from one tensor or the other."""
        if self.expr.is_number and other.expr.is_number:
            return self._either(other, max(self.expr, other.expr))
        if self.expr == other.expr or other.expr == 0:
            return self._either(other, self.expr)
        return self._either(other, other.expr if self.expr == 0 else Larger(self.expr, other.expr))

    def __mul__(self, other: Fact) -> Fact:
        return replace(
            self._either(other, self.expr * other.expr),
            margin=self.margin * other.margin,
            cauchy_schwarz=self.cauchy_schwarz + other.cauchy_schwarz,
        )

    def _either(self, other: Fact, expr: sympy.Expr) -> Fact:
        return Fact(
            expr,
            max(self.margin, other.margin),
            tuple(dict.fromkeys(self.steps + other.steps)),
            max(self.cauchy_schwarz, other.cauchy_schwarz),
            self.cost + other.cost,
        )

    def widened(self, margin: float) -> Fact:
        return replace(self, margin=self.margin * margin)

    def plus_slack(self, slack: Fact) -> Fact:
        return replace(self, expr=self.expr + Slack(slack.expr * slack.margin), cost=self.cost + slack.cost)

    def because(self, rule: str) -> Fact:
        return replace(self, steps=(*self.steps, f"{rule}: {formula(self.expr)}"))


def terms(expr: sympy.Expr) -> list[Term]:
    return sorted(expr.free_symbols, key=lambda term: term.dummy_index)


def leaves(expr: sympy.Expr) -> tuple[Leaf, ...]:
    found: list[Leaf] = []
    for term in terms(expr):
        if isinstance(term.meaning, Broadcast):
            found += leaves(term.meaning.expr)
        elif isinstance(term.meaning, Leaf):
            found.append(term.meaning)
    return tuple(dict.fromkeys(found))


def is_per_row(expr: sympy.Expr) -> bool:
    return any(leaf.per_row for leaf in leaves(expr))


def ordered_args(expr: sympy.Expr) -> list[sympy.Expr]:
    """Numbers, sizes, per-row leaves and then the rest by name, the same in every process."""

    def rank(arg: sympy.Expr) -> tuple[bool, bool, bool, str]:
        has_size = any(isinstance(term.meaning, Size) for term in terms(arg))
        return not arg.is_number, not has_size, not is_per_row(arg), _show(arg)

    return sorted(expr.args, key=rank)


def formula(expr: sympy.Expr) -> str:
    return _show(expr.replace(Slack, lambda _: sympy.S.Zero))


def _show(expr: sympy.Expr) -> str:
    if expr.is_number:
        return f"{float(expr):.4g}"
    if isinstance(expr, Term):
        return expr.name
    if expr.is_Add:
        return " + ".join(map(_show, ordered_args(expr)))
    if expr.is_Mul:
        return "*".join(part for part in map(_bracket, ordered_args(expr)) if part != "1")
    if expr.is_Pow:
        return f"1/{_bracket(expr.base)}" if expr.exp == -1 else f"{_bracket(expr.base)}^{expr.exp}"
    if isinstance(expr, AtMostOne):
        return _show(expr.args[0])
    return f"{'max' if isinstance(expr, Larger) else 'slack'}({', '.join(map(_show, ordered_args(expr)))})"


def _bracket(expr: sympy.Expr) -> str:
    shown = _show(expr)
    return f"({shown})" if expr.is_Add or (isinstance(expr, Term) and " + " in shown) else shown
