"""Whether a mask's formula is all true, or causal, at every index and every size that the graph serves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy

from fp8_inductor.passes.masks.elements import Formula
from fp8_inductor.passes.masks.paths import Path, Unproven

CAUSAL, ALL_TRUE = "causal", "all true"
# Added to a score, this leaves it no weight unless scores are near overflow themselves. -1e4 and -1e9 do not.
_HIDES = -1e30
_SHORTEST_WINDOW = 16  # A guard below this serves hardly any lengths, and may leave the size just one.
_NEITHER = "it is neither causal nor all true"


@dataclass(frozen=True)
class Proof:
    form: str
    guards: tuple[sympy.Basic, ...]  # on dynamic sizes, such as that a window covers the length


def _is_seen(element: Any) -> bool:
    if isinstance(element, bool):
        return element
    if isinstance(element, sympy.Expr):
        raise Unproven("it adds a bias that varies with the position")
    if element != 0 and not element <= _HIDES:
        raise Unproven(f"it adds {element:g}, which neither keeps a score as it is nor hides every score")
    return bool(element == 0)


class Prover:
    def __init__(self, shape_env: Any, may_guard: bool) -> None:
        self._env, self._may_guard = shape_env, may_guard

    def prove(self, mask: Formula) -> Proof:
        """Raises Unproven."""
        try:
            return Proof(ALL_TRUE, self._matches(mask, lambda *_: True))
        except Unproven:
            if len(mask.shape) < 2 or 1 in mask.shape[-2:]:
                raise
        # Where the lengths differ, some kernels put the diagonal at the top left and others refuse.
        if mask.shape[-2] != mask.shape[-1]:
            raise Unproven("it hides some keys, and the queries are not as many as the keys")
        return Proof(CAUSAL, self._matches(mask, lambda path, index: path.at_most(index[-1], index[-2])))

    def _range(self, size: sympy.Expr) -> tuple[Any, Any]:
        known = self._env.bound_sympy(size)
        least, most = (end if isinstance(end, sympy.Integer) else None for end in (known.lower, known.upper))
        return least, most

    def _matches(self, mask: Formula, wanted: Callable[..., bool]) -> tuple[sympy.Basic, ...]:
        def agrees(path: Path) -> bool:
            index = tuple(map(path.index, mask.shape))
            return wanted(path, index) == _is_seen(mask.at(path, index))

        guards = []
        for path, outcome in Path(self._range).cases(agrees):
            if outcome is not True:
                if (guard := self._guard_against(path)) is None:
                    raise outcome if isinstance(outcome, Unproven) else Unproven(_NEITHER)
                guards.append(guard)
        return tuple(dict.fromkeys(guards))

    def _guard_against(self, path: Path) -> sympy.Basic | None:
        """For a case that arises only at greater lengths than the example's."""
        for need in path.needs() if self._may_guard else ():
            offset, length = need.as_coeff_Add()
            grows = all(factor > 0 for factor in length.as_coefficients_dict().values())
            example = need.xreplace(self._env.backed_var_to_val)
            if grows and -offset > _SHORTEST_WINDOW and example.is_number and example < 0:
                return sympy.Le(length, -offset - 1)
        return None
