"""Constant intervals: what is known of a tensor's values with no measurement at all."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import (
    COPY_OPS,
    SELECTION_OPS,
    SPLIT_OPS,
    argument,
    constant,
    is_float,
    is_tensor,
    op,
    uncast,
    value,
)
from fp8_inductor.passes.match.softmax import match_attention, match_softmax


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


ANYTHING = Interval(-math.inf, math.inf)
NON_NEGATIVE = Interval(0.0, math.inf)
UNIT = Interval(0.0, 1.0)
IMAGES = {"sigmoid": UNIT, **dict.fromkeys(("tanh", "erf", "sin", "cos", "sign"), Interval(-1.0, 1.0))}
_UNCHANGED = COPY_OPS | SELECTION_OPS | {"convert_element_type", "_to_copy", "amax", "amin"}
# Values keep so far from an epsilon, or from a clamp against overflow, that a scale made of either flushes them.
SMALLEST_FLOOR = 0.25
LARGEST_CLAMP = 1024


def intervals(graph: fx.Graph) -> dict[fx.Node, Interval]:
    """An interval for every floating or boolean tensor. NaNs are outside the claim."""
    found: dict[fx.Node, Interval] = {}

    def of(arg: Any) -> Interval:
        if isinstance(arg, fx.Node) and arg in found:
            return found[arg]
        number = constant(arg)
        return ANYTHING if number is None or math.isnan(number) else Interval(number, number)

    for node in graph.nodes:
        if is_float(node):
            low, high = _without_epsilon(_interval(node, of))
            dtype = value(node).dtype
            found[node] = Interval(-_round_up(-low, dtype), _round_up(high, dtype)) if low <= high else ANYTHING
        elif is_tensor(node) and value(node).dtype == torch.bool:
            found[node] = UNIT
    return found


def _without_epsilon(interval: Interval) -> Interval:
    """Moves an end that only keeps a divisor from zero, as in `norm + 1e-6`, to zero. No quotient then rests on it."""
    low, high = interval
    if 0 < low < SMALLEST_FLOOR * min(high, 1):
        return Interval(0.0, high)
    return Interval(low, 0.0) if 0 < -high < SMALLEST_FLOOR * min(-low, 1) else interval


def _round_up(number: float, dtype: torch.dtype) -> float:
    """Rounding is monotonic, so an interval whose ends the dtype can hold is closed under it."""
    if number == 0 or math.isinf(number) or dtype == torch.float64:
        return number
    info = torch.finfo(dtype)
    if abs(number) > info.max:
        return math.inf if number > 0 else -info.max
    step = max(math.ldexp(0.5, math.frexp(number)[1]), info.smallest_normal) * info.eps
    return math.ceil(number / step) * step


def _interval(node: fx.Node, of: Callable[[Any], Interval]) -> Interval:
    name = op(node)

    def operand(index: int, keyword: str = "", default: float | None = None) -> Interval:
        arg = argument(node, index, keyword)
        return of(default if arg is None else arg)

    def limit(index: int, keyword: str = "", default: float | None = None) -> Interval:
        low, high = operand(index, keyword, default)
        return Interval(low if low >= -LARGEST_CLAMP else -math.inf, high if high <= LARGEST_CLAMP else math.inf)

    if name in IMAGES:
        return IMAGES[name]
    if name in _UNCHANGED:
        return operand(0)
    if match_softmax(node):
        return UNIT
    if attention := match_attention(node):
        return _sign(of(attention.values), *(() if attention.fused else (operand(0),)))
    match name:
        case "getitem" if op(node.args[0]) in SPLIT_OPS:
            return of(argument(node, 0).args[0])
        case "scalar_tensor" | "full":
            return operand(0 if name == "scalar_tensor" else 1)
        case "neg":
            return _times(operand(0), of(-1))
        case "abs":
            return _absolute(operand(0))
        case "add" | "sub":
            other = _times(_times(operand(1), operand(2, "alpha", 1)), of(1 if name == "add" else -1))
            return Interval(operand(0).low + other.low, operand(0).high + other.high)
        case "mul" if uncast(node.args[0]) is uncast(node.args[1]):
            return _times(_absolute(operand(0)), _absolute(operand(1)))
        case "mul":
            return _times(operand(0), operand(1))
        case "pow" if constant(node.args[1]) == 2:
            return _times(_absolute(operand(0)), _absolute(operand(0)))
        case "div":
            return _times(operand(0), _reciprocal(operand(1)))
        case "reciprocal":
            return _reciprocal(operand(0))
        case "exp":
            return Interval(0.0, math.exp(operand(0).high) if operand(0).high < 700 else math.inf)
        case "sqrt":
            return Interval(*(math.sqrt(max(end, 0.0)) for end in operand(0)))
        case "rsqrt" | "var":
            return NON_NEGATIVE
        case "relu":
            return _ends(max, operand(0), of(0))
        case "clamp_min" | "maximum":
            return _ends(max, limit(0), limit(1))
        case "clamp_max" | "minimum":
            return _ends(min, limit(0), limit(1))
        case "clamp":
            return _ends(min, _ends(max, operand(0), limit(1, "min", -math.inf)), limit(2, "max", math.inf))
        case "where":
            return _hull(operand(1), operand(2))
        case "cat":
            return _hull(*map(of, argument(node, 0)))
        case "constant_pad_nd":
            return _hull(operand(0), operand(2, "value", 0))
        case "sum" | "mean":
            return _sign(operand(0))
        case "mm" | "bmm":
            return _sign(operand(0), operand(1))
    return ANYTHING


def _times(left: Interval, right: Interval) -> Interval:
    products = [a * b if a and b else 0.0 for a in left for b in right]
    return Interval(min(products), max(products))


def _reciprocal(interval: Interval) -> Interval:
    if interval.low > 0 or interval.high < 0:
        return Interval(1 / interval.high, 1 / interval.low)
    return _sign(interval)


def _absolute(interval: Interval) -> Interval:
    return Interval(max(interval.low, -interval.high, 0.0), interval.magnitude)


def _ends(pick: Callable[[float, float], float], left: Interval, right: Interval) -> Interval:
    return Interval(pick(left.low, right.low), pick(left.high, right.high))


def _hull(*parts: Interval) -> Interval:
    return Interval(min(part.low for part in parts), max(part.high for part in parts))


def _sign(*parts: Interval) -> Interval:
    return NON_NEGATIVE if all(part.low >= 0 for part in parts) else ANYTHING
