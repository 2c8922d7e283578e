"""Bounds as sympy expressions: their symbols, their arithmetic and their printed form."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sympy

from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.graph.nodes import Shape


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
        options = {each for expr in (self.expr, other.expr) for each in (expr.args if expr.func is Larger else [expr])}
        number = max((option for option in options if option.is_number), default=0)
        kept = sorted((option for option in options if not option.is_number or option == number != 0), key=_show)
        return self._either(other, Larger(*kept) if len(kept) > 1 else sympy.Add(*kept))

    def __mul__(self, other: Fact) -> Fact:
        margin, estimates = self.margin * other.margin, self.cauchy_schwarz + other.cauchy_schwarz
        return replace(self._either(other, self.expr * other.expr), margin=margin, cauchy_schwarz=estimates)

    def _either(self, other: Fact, expr: sympy.Expr) -> Fact:
        steps, estimates = dict.fromkeys(self.steps + other.steps), max(self.cauchy_schwarz, other.cauchy_schwarz)
        return Fact(expr, max(self.margin, other.margin), tuple(steps), estimates, self.cost + other.cost)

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
    return [arg for arg, _ in _shown_args(expr)]


def formula(expr: sympy.Expr) -> str:
    return _show(expr.replace(Slack, lambda _: sympy.S.Zero))


def _shown_args(expr: sympy.Expr) -> list[tuple[sympy.Expr, str]]:
    def rank(item: tuple[sympy.Expr, str]) -> tuple[bool, bool, bool, str]:
        arg, shown = item
        has_size = any(isinstance(term.meaning, Size) for term in terms(arg))
        return not arg.is_number, not has_size, not is_per_row(arg), shown

    return sorted(((arg, _show(arg)) for arg in expr.args), key=rank)


def _show(expr: sympy.Expr) -> str:
    if expr.is_number:
        return f"{float(expr):.4g}"
    if isinstance(expr, Term):
        return expr.name
    if isinstance(expr, AtMostOne):
        return _show(expr.args[0])
    if expr.is_Pow:
        base = _bracket(_show(expr.base))
        return f"1/{base}" if expr.exp == -1 else f"{base}^{expr.exp}"
    parts = [shown for _, shown in _shown_args(expr)]
    if expr.is_Add:
        return " + ".join(parts)
    if expr.is_Mul:
        return "*".join(_bracket(part) for part in parts if part != "1")
    return f"{'max' if isinstance(expr, Larger) else 'slack'}({', '.join(parts)})"


def _bracket(shown: str) -> str:
    return f"({shown})" if " + " in shown else shown
