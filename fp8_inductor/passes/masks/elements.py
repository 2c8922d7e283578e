"""A tensor as a formula: what its element is at any index, for the ATen ops that masks are made of.

An element is a number, or a linear expression of indices and sizes. Booleans are always known, since the path splits
at each comparison.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fp8_inductor.passes.graph.nodes import size_expr
from fp8_inductor.passes.masks.paths import Integer, Path, Unproven

Index = tuple[Integer, ...]
Element = Callable[[Path, Index], Any]


@dataclass(frozen=True)
class Formula:
    shape: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    at: Element

    def broadcast(self, path: Path, index: Index, shape: Sequence[sympy.Expr]) -> Any:
        """The element at `index`, once this is expanded to `shape`."""
        skipped = len(shape) - len(self.shape)
        if any(own not in (1, size) for own, size in zip(self.shape, shape[skipped:], strict=True)):
            raise Unproven("its sizes are not known to match")
        return self.at(path, tuple(0 if own == 1 else i for own, i in zip(self.shape, index[skipped:], strict=True)))


@dataclass(frozen=True)
class Result:
    """An op, and what is known of its result before the rule runs."""

    op: Any
    shape: tuple[sympy.Expr, ...]
    dtype: torch.dtype


# A rule takes the result, a path and an index, and then the op's arguments, with a Formula for each tensor.
RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def number(given: Any) -> Any:
    """A plain number if it is one, or else a sympy expression."""
    given = size_expr(given) if isinstance(given, torch.SymInt) else given
    if not isinstance(given, bool | int | float | sympy.Expr):
        raise Unproven("it depends on a number that may change between calls")
    return int(given) if isinstance(given, sympy.Integer) else given


def whole(given: Any) -> Integer:
    given = number(given)
    if isinstance(given, float) and not given.is_integer():
        raise Unproven(f"it mixes positions with {given}")
    return given if isinstance(given, sympy.Expr) else int(given)


def exact(path: Path, given: Integer, dtype: torch.dtype) -> Integer:
    """`given`, if the dtype holds it without rounding or wrapping."""
    if dtype == torch.int64:  # No tensor has a size near 2**40.
        terms = sympy.sympify(given).as_coefficients_dict().items()
        fits = all(abs(factor) < (1 << 62 if term == 1 else 1 << 20) for term, factor in terms)
    elif dtype.is_floating_point:
        most = round(2 / torch.finfo(dtype).eps)
        fits = path.at_most(given, most) and path.at_most(-most, given)
    else:
        fits = path.at_most(given, torch.iinfo(dtype).max) and path.at_most(torch.iinfo(dtype).min, given)
    if not fits:
        raise Unproven(f"it holds positions that do not fit {dtype}")
    return number(given)


@functools.lru_cache(typed=True)
def _rounded(given: bool | int | float, dtype: torch.dtype) -> Any:
    return torch.tensor(given, dtype=torch.float64 if isinstance(given, float) else None, device="cpu").to(dtype).item()


def converted(path: Path, given: Any, dtype: torch.dtype) -> Any:
    if not isinstance(given := number(given), sympy.Expr):
        return _rounded(given, dtype)
    return not path.equal(given, 0) if dtype == torch.bool else exact(path, given, dtype)


def _put(index: Index, dim: int, place: Integer) -> Index:
    changed = list(index)
    changed[dim] = place
    return tuple(changed)


def _wrapped(path: Path, place: Integer, size: Integer) -> Integer:
    return place if path.at_most(0, place) else place + size


# Tensors that are made from nothing


@rule("arange")
def _arange(out: Result, path: Path, index: Index, *ends: Any, step: Any = 1, **_: Any) -> Any:
    start, step = whole(ends[0]) if len(ends) > 1 else 0, whole(ends[2] if len(ends) > 2 else step)
    if not isinstance(step, int):
        raise Unproven("it counts in steps that may change between calls")
    exact(path, start, out.dtype), exact(path, step * index[0], out.dtype)
    return exact(path, start + step * index[0], out.dtype)


@rule("ones ones_like new_ones")
def _ones(out: Result, path: Path, *_: Any, **__: Any) -> Any:
    return converted(path, 1, out.dtype)


@rule("zeros zeros_like new_zeros zero")
def _zeros(out: Result, path: Path, *_: Any, **__: Any) -> Any:
    return converted(path, 0, out.dtype)


@rule("full full_like new_full fill scalar_tensor")
def _full(out: Result, path: Path, index: Index, *args: Any, **_: Any) -> Any:
    return converted(path, args[-1].at(path, ()) if isinstance(args[-1], Formula) else args[-1], out.dtype)


# Of these, the first argument gives only sizes, a dtype and a device.
IGNORE_THEIR_INPUT = frozenset(
    {"ones_like", "new_ones", "zeros_like", "new_zeros", "zero", "full_like", "new_full", "fill"}
)

# Ops that move elements


@rule("alias detach clone _to_copy expand")
def _copy(out: Result, path: Path, index: Index, source: Formula, *_: Any, **__: Any) -> Any:
    return converted(path, source.broadcast(path, index, out.shape), out.dtype)


@rule("view _unsafe_view _reshape_alias unsqueeze squeeze")
def _reshape(out: Result, path: Path, index: Index, source: Formula, *_: Any) -> Any:
    """Dims that match from the end keep their index. Any other may have any index, which covers the true one."""
    theirs = [(size, place) for size, place in zip(out.shape, index, strict=True) if size != 1]
    found = []
    for size in reversed(source.shape):
        if size != 1 and not (theirs and theirs[-1][0] == size):
            theirs = []
        found.append(theirs.pop()[1] if size != 1 and theirs else path.index(size))
    return source.at(path, tuple(reversed(found)))


@rule("repeat")
def _repeat(out: Result, path: Path, index: Index, source: Formula, _: Any) -> Any:
    dims = range(-len(source.shape), 0)
    return source.at(
        path, tuple(index[d] if out.shape[d] == source.shape[d] else path.index(source.shape[d]) for d in dims)
    )


@rule("permute")
def _permute(out: Result, path: Path, index: Index, source: Formula, dims: Sequence[int]) -> Any:
    places = {dim % len(dims): place for dim, place in zip(dims, index, strict=True)}
    return source.at(path, tuple(places[dim] for dim in range(len(dims))))


@rule("transpose t")
def _transpose(out: Result, path: Path, index: Index, source: Formula, a: int = 0, b: int = -1) -> Any:
    return source.at(path, index and _put(_put(index, a, index[b]), b, index[a]))


@rule("flip")
def _flip(out: Result, path: Path, index: Index, source: Formula, dims: Sequence[int]) -> Any:
    for dim in dims if index else ():
        index = _put(index, dim, out.shape[dim] - 1 - index[dim])
    return source.at(path, index)


@rule("slice")
def _slice(
    out: Result, path: Path, index: Index, x: Formula, dim: int = 0, start: Any = None, _: Any = None, step: Any = 1
) -> Any:
    first = _wrapped(path, whole(0 if start is None else start), x.shape[dim])
    return x.at(path, _put(index, dim, (first if path.at_most(0, first) else 0) + whole(step) * index[dim]))


@rule("select")
def _select(out: Result, path: Path, index: Index, source: Formula, dim: int, place: Any) -> Any:
    dim %= len(source.shape)
    return source.at(path, (*index[:dim], _wrapped(path, whole(place), source.shape[dim]), *index[dim:]))


@rule("cat")
def _cat(out: Result, path: Path, index: Index, parts: Sequence[Formula], dim: int = 0) -> Any:
    *earlier, found = (part for part in parts if 0 not in part.shape)
    place = index[dim]
    for part in earlier:
        if path.at_most(place + 1, part.shape[dim]):
            found = part
            break
        place -= part.shape[dim]
    return converted(path, found.at(path, _put(index, dim, place)), out.dtype)


@rule("index")
def _index(out: Result, path: Path, index: Index, source: Formula, given: Sequence[Formula | None]) -> Any:
    dims = [dim for dim, each in enumerate(given) if each]
    first, last = dims[0], dims[-1] + 1
    if len(dims) != last - first or any(each.dtype not in (torch.int64, torch.int32) for each in filter(None, given)):
        raise Unproven("it is indexed by a mask, or in dims that lie apart")
    end = len(index) - (len(source.shape) - last)
    places = [each.broadcast(path, index[first:end], out.shape[first:end]) for each in filter(None, given)]
    places = [_wrapped(path, place, size) for place, size in zip(places, source.shape[first:last], strict=True)]
    return source.at(path, (*index[:first], *places, *index[end:]))


@rule("tril")
def _tril(out: Result, path: Path, index: Index, source: Formula, diagonal: Any = 0) -> Any:
    return source.at(path, index) if path.at_most(index[-1] - index[-2], whole(diagonal)) else _zeros(out, path)


@rule("triu")
def _triu(out: Result, path: Path, index: Index, source: Formula, diagonal: Any = 0) -> Any:
    return source.at(path, index) if path.at_most(whole(diagonal), index[-1] - index[-2]) else _zeros(out, path)


@rule("cumsum")
def _cumsum(out: Result, path: Path, index: Index, source: Formula, dim: int, **_: Any) -> Any:
    """Of one number all along the dim, such as the count of sequences that begin inside a row which holds just one."""

    def term(inner: Path) -> Any:
        return converted(inner, source.at(inner, _put(index, dim, inner.index(out.shape[dim]))), out.dtype)

    terms = {outcome for _, outcome in path.cases(term)} if index and out.dtype != torch.bool else set()
    if len(terms) != 1 or not isinstance(step := terms.pop(), int | float):
        raise Unproven("it holds a running sum of numbers that differ")
    return exact(path, whole(step) * (index[dim] + 1), out.dtype)
