"""The number of tokens at which to judge a graph with dynamic sizes.

Such a graph serves every later batch, and its example may be any of them. So batches are split in two at the length
from which FP8 pays, and each side gets a graph of its own. This is the only place where the passes add a guard.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from fp8_inductor.kernels.cards.tuning import FEW_TOKENS
from fp8_inductor.passes.graph.nodes import Size, depends_on_data, extent, hint, size_expr

_LONG = 16384  # tokens, past which the cost rule's answers hardly change
_LARGEST_SYMBOL = 1 << 20

Measure = Callable[[Size], int]


def _is_dynamic(size: Size) -> bool:
    return not isinstance(extent(size), int) and not depends_on_data(size)


@functools.lru_cache
def _evaluate(expression: sympy.Expr, each: int) -> int:
    return max(1, int(expression.subs(dict.fromkeys(expression.free_symbols, each))))


def _with_symbols_at(each: int) -> Measure:
    """No example enters here, so that every compile of a function splits at the same length."""
    return lambda size: _evaluate(size_expr(size), each) if _is_dynamic(size) else hint(size)


def _ladder(tokens: Size) -> list[Measure]:
    """Ever longer batches, up to a long one."""
    steps = dict.fromkeys(round(2 ** (step / 2)) for step in range(2, 2 * _LARGEST_SYMBOL.bit_length()))
    measures = [_with_symbols_at(each) for each in steps]
    return measures[: 1 + len(list(itertools.takewhile(lambda measure: measure(tokens) < _LONG, measures)))]


def has_promised_range(shape_env: Any) -> bool:
    """With `mark_dynamic(min=, max=)` the user asks for one graph, and a guard inside that range is an error."""
    contexts: list[Any] = [fake.symbolic_context for fake in shape_env.tracked_fakes or ()]
    constraints = [each for context in contexts for each in getattr(context, "constraint_sizes", None) or ()]
    return any(hasattr(constraint, "vr") for constraint in constraints)


class Lengths:
    """One for each graph. The first conversion with dynamic work settles which side the graph is for."""

    def __init__(self) -> None:
        self.measure: Measure = hint
        self.note = ""
        self._is_settled = False

    def settle(self, counts: Sequence[Size], converted_at: Callable[[Measure], int]) -> None:
        """`counts` are linears' tokens, and `converted_at` gives the work in FP8 for a way of measuring them."""
        dynamic = [size for size in counts if _is_dynamic(size)]
        if self._is_settled or not dynamic:
            return
        tokens = max(dynamic, key=lambda size: _with_symbols_at(_LONG)(size))
        ladder = _ladder(tokens)
        most = converted_at(ladder[-1])
        if not most:
            return
        pays = next(measure(tokens) for measure in ladder if 2 * converted_at(measure) >= most)
        split, self._is_settled = max(pays, FEW_TOKENS + 1), True  # Few tokens have a kernel of their own.
        if not has_promised_range(tokens.node.shape_env) and bool(tokens < split):
            self.note = (
                f"A graph serves only batches of fewer than {split} tokens. Longer ones get a graph of their own."
            )
        else:
            self.measure = lambda size: max(hint(size), ladder[-1](size))
