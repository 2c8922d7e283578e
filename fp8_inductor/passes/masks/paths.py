"""Case analysis over integers: runs a function of symbolic indices once for each way that its comparisons can go.

A constraint is a linear expression that is at least 0. Any term that is not linear, such as a product of two sizes,
counts as a variable of its own. That and the elimination below can only find too many cases, never too few.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import sympy

_MOST_PATHS, _MOST_CONSTRAINTS = 256, 512
_ONE, _INDEX = sympy.S.One, "index"
TOO_INTRICATE = "it has too many cases to prove"

Integer = Any  # an int or a sympy expression
Constraint = frozenset[tuple[sympy.Expr, int]]  # terms and their coefficients
Ranges = Callable[[sympy.Expr], tuple[Any, Any]]  # the least and the most that a size can be
_Result = TypeVar("_Result")


class Unproven(Exception):
    """Its message is the reason, for the report."""


def _tightened(terms: dict[sympy.Expr, int]) -> Constraint:
    """Over the integers, 2x - 1 >= 0 is x - 1 >= 0."""
    divisor = math.gcd(*(factor for term, factor in terms.items() if term is not _ONE)) or 1
    return frozenset((term, factor // divisor) for term, factor in terms.items() if factor // divisor)


def _constraint(expression: Integer) -> Constraint:
    terms = sympy.sympify(expression).as_coefficients_dict()
    if not all(factor.is_Integer and term.is_integer for term, factor in terms.items()):
        raise Unproven(f"it compares {expression}, which need not be a whole number")
    return _tightened({term: int(factor) for term, factor in terms.items()})


def _variables(constraints: Iterable[Constraint]) -> list[sympy.Expr]:
    return sorted({term for each in constraints for term, _ in each if term is not _ONE}, key=sympy.default_sort_key)


def _is_index(term: sympy.Expr) -> bool:
    return any(symbol.name.startswith(_INDEX) for symbol in term.free_symbols)


def _eliminated(constraints: set[Constraint], variables: Iterable[sympy.Expr]) -> set[Constraint]:
    """What follows without these variables (Fourier and Motzkin): each lower bound is at most each upper bound."""
    for variable in variables:
        rows = [dict(each) for each in constraints]
        constraints = {frozenset(row.items()) for row in rows if variable not in row}
        lower, upper = ([row for row in rows if sign * row.get(variable, 0) > 0] for sign in (1, -1))
        if len(lower) * len(upper) > _MOST_CONSTRAINTS:
            raise Unproven(TOO_INTRICATE)
        for low, high in itertools.product(lower, upper):
            summed = {t: low[variable] * high.get(t, 0) - high[variable] * low.get(t, 0) for t in low.keys() | high}
            constraints.add(_tightened(summed))
    return constraints


def _is_possible(constraints: set[Constraint]) -> bool:
    return all(factor >= 0 for each in _eliminated(constraints, _variables(constraints)) for _, factor in each)


class Path:
    """One case: what is assumed of the indices and the sizes so far."""

    def __init__(self, ranges: Ranges, constraints: Iterable[Constraint] = (), indices: int = 0) -> None:
        self._ranges, self._constraints, self._indices = ranges, set(constraints), indices
        self._script: list[bool] = []
        self._taken: list[bool] = []
        self._forks: list[list[bool]] = []

    def _with(self, expression: Integer) -> set[Constraint]:
        added = {_constraint(expression)}
        for size in itertools.filterfalse(_is_index, _variables(added)):
            least, most = self._ranges(size)
            added |= {_constraint(sign * (size - end)) for sign, end in ((1, least), (-1, most)) if end is not None}
        return self._constraints | added

    def index(self, size: Integer) -> Integer:
        """Any index below `size`."""
        if size == 1:
            return 0
        self._indices += 1
        index = sympy.Symbol(f"{_INDEX}{self._indices}", integer=True)
        self._constraints = self._with(index) | self._with(size - 1 - index)
        return index

    def at_most(self, a: Integer, b: Integer) -> bool:
        """Whether a <= b in this case. If it can go both ways, the other becomes a case of its own."""
        gap = sympy.sympify(b - a)
        if gap.is_number:
            return bool(gap >= 0)
        outcomes = {True: self._with(gap), False: self._with(-gap - 1)}
        if len(self._taken) < len(self._script):
            holds = self._script[len(self._taken)]
        elif (holds := _is_possible(outcomes[True])) and _is_possible(outcomes[False]):
            self._forks.append([*self._taken, False])
        self._taken.append(holds)
        self._constraints = outcomes[holds]
        return holds

    def equal(self, a: Integer, b: Integer) -> bool:
        return self.at_most(a, b) and self.at_most(b, a)

    def cases(self, run: Callable[[Path], _Result]) -> Iterator[tuple[Path, _Result | Unproven]]:
        """Every case within this one, with what `run` gives or raises there."""
        scripts: list[list[bool]] = [[]]
        for _ in range(_MOST_PATHS):
            path = Path(self._ranges, self._constraints, self._indices)
            path._script = scripts.pop()
            outcome: _Result | Unproven
            try:
                outcome = run(path)
            except Unproven as error:
                outcome = error
            yield path, outcome
            scripts += path._forks
            if not scripts:
                return
        raise Unproven(TOO_INTRICATE)

    def needs(self) -> list[sympy.Expr]:
        """Expressions of the sizes alone, each of which is at least 0 wherever this case can arise."""
        left = _eliminated(self._constraints, filter(_is_index, _variables(self._constraints)))
        return sorted((sympy.Add(*(term * factor for term, factor in each)) for each in left), key=str)
