"""Elementwise ops on the elements of formulas. Torch itself works out those on plain numbers, with its own rounding."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from fp8_inductor.passes.masks.elements import Formula, Index, Result, converted, exact, number, rule, whole
from fp8_inductor.passes.masks.paths import Integer, Path, Unproven


def _product(path: Path, a: Integer, b: Integer) -> Integer:
    if not (isinstance(a, int) or isinstance(b, int)):
        raise Unproven("it multiplies positions")
    return a * b


def _within(path: Path, a: Integer, b: Integer) -> None:
    if not (path.at_most(0, a) and path.at_most(a + 1, b)):
        raise Unproven("it divides the positions into chunks")


def _quotient(path: Path, a: Integer, b: Integer) -> Integer:
    _within(path, a, b)
    return 0


def _remainder(path: Path, a: Integer, b: Integer) -> Integer:
    _within(path, a, b)
    return a


# On positions: each takes the path, and then the op's arguments as integers.
_ON_POSITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda path, a, b, alpha=1: a + _product(path, b, whole(alpha)),
    "sub": lambda path, a, b, alpha=1: a - _product(path, b, whole(alpha)),
    "rsub": lambda path, a, b, alpha=1: b - _product(path, a, whole(alpha)),
    "mul": _product,
    "neg": lambda path, a: -a,
    "abs": lambda path, a: a if path.at_most(0, a) else -a,
    "minimum": lambda path, a, b: a if path.at_most(a, b) else b,
    "maximum": lambda path, a, b: b if path.at_most(a, b) else a,
    "floor_divide": _quotient,
    "remainder": _remainder,
    "le": lambda path, a, b: path.at_most(a, b),
    "lt": lambda path, a, b: path.at_most(a + 1, b),
    "ge": lambda path, a, b: path.at_most(b, a),
    "gt": lambda path, a, b: path.at_most(b + 1, a),
    "eq": lambda path, a, b: path.equal(a, b),
    "ne": lambda path, a, b: not path.equal(a, b),
}
_ON_NUMBERS = "bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_xor logical_not"


def name_of(op: Any) -> str:
    """Without its overload, and the same for the form that works in place."""
    return str(op.overloadpacket.__name__).removesuffix("_")


def _operand(out: Result, path: Path, index: Index, given: Any) -> Any:
    return number(given.broadcast(path, index, out.shape) if isinstance(given, Formula) else given)


@rule(" ".join([*_ON_POSITIONS, _ON_NUMBERS]))
def _elementwise(out: Result, path: Path, index: Index, *args: Any, **kwargs: Any) -> Any:
    operands, name = [_operand(out, path, index, each) for each in args], name_of(out.op)
    kwargs = {key: number(held) for key, held in kwargs.items()}
    if not any(isinstance(each, sympy.Expr) for each in (*operands, *kwargs.values())):
        tensors = [
            torch.full([1] * len(given.shape), each, dtype=given.dtype, device="cpu")
            if isinstance(given, Formula)
            else each
            for given, each in zip(args, operands, strict=True)
        ]
        try:
            return out.op(*tensors, **kwargs).item()
        except RuntimeError as error:
            raise Unproven(f"its {name} fails on the CPU") from error
    # Operands are promoted before the op, so each must be exact in the dtypes of all.
    dtypes = {each.dtype for each in args if isinstance(each, Formula)}
    if name not in _ON_POSITIONS or dtypes == {out.dtype} == {torch.bool}:
        raise Unproven(f"it applies {name} to positions")
    dtypes |= {torch.get_default_dtype() for each in args if isinstance(each, float)}
    operands = [whole(each) for each in operands]
    for dtype in sorted(dtypes - {torch.bool}, key=str):
        for each in operands:
            exact(path, each, dtype)
    return converted(path, _ON_POSITIONS[name](path, *operands, **kwargs), out.dtype)


@rule("where")
def _where(out: Result, path: Path, index: Index, condition: Formula, a: Any, b: Any) -> Any:
    chosen = a if _operand(out, path, index, condition) else b
    return converted(path, _operand(out, path, index, chosen), out.dtype)


@rule("masked_fill")
def _masked_fill(out: Result, path: Path, index: Index, source: Formula, condition: Formula, fill: Any) -> Any:
    return _where(out, path, index, condition, fill, source)
