"""A small language for what one kernel computes over a grid of rows and columns.

The fuse pass translates a region of the graph into a `Program`. `rowwise`, `tiled` and `epilogue` write its Triton.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import sympy
import torch

from fp8_inductor.internals import FloorDiv

Extent: TypeAlias = int | sympy.Expr


@dataclass(frozen=True)
class Source:
    """Where a load reads: all or, in a concatenation, some of the columns or rows."""

    index: int  # among the program's inputs
    leading: tuple[Extent, ...] | None = None  # what the input's leading sizes are broadcast to
    start: int = 0
    width: int = 0  # of the piece, where only some of the program's columns are computed from it
    top: int = 0  # its first row, among contiguous matrices that lie one under another
    transposed: bool = False  # an [N, 1] tensor that holds one value per column


@dataclass(frozen=True, eq=False)
class Value:
    """One step. Floats are computed in fp32, except that FP8 values stay as they are until they are used."""

    op: str  # "load", "constant", "dot", "row_sum", "row_max", "round", "beside", or a key of `pointwise.FORMULAS`
    args: tuple[Value, ...]
    dtype: torch.dtype
    rows: bool  # whether it varies from row to row
    columns: bool
    detail: Any = None  # a load's sources, a constant's number, a dot's inputs, the pieces' columns, an op's options

    @property
    def is_full(self) -> bool:
        return self.rows and self.columns

    @functools.cached_property
    def waits(self) -> bool:
        """Whether it needs the result of a reduction."""
        return self.op in ("row_sum", "row_max") or any(arg.waits for arg in self.args)


def apply(op: str, args: Sequence[Value], dtype: torch.dtype = torch.float32, detail: Any = None) -> Value:
    if op in ("row_sum", "row_max"):
        return Value(op, tuple(args), dtype, True, False)
    return Value(op, tuple(args), dtype, any(a.rows for a in args), any(a.columns for a in args), detail)


def constant(number: float, dtype: torch.dtype = torch.float32) -> Value:
    return Value("constant", (), dtype, False, False, number)


def walk(roots: Iterable[Value]) -> Iterator[Value]:
    """The roots and all that they are computed from, each once."""
    pending = list(roots)
    seen = set()
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            pending += value.args
            yield value


@dataclass(frozen=True)
class Output:
    value: Value
    kind: str  # "full", "row", "column", "scalar", "transposed" or "column_sum"
    shape: tuple[Extent, ...]  # a matrix in FP8 may be larger than its values, and is then padded with zeros
    dtype: torch.dtype
    waits: bool = False  # a column sum's last step is left to a later launch, which serves several


@dataclass(frozen=True)
class Program:
    rows: Extent
    rows_hint: int
    width: int
    outputs: tuple[Output, ...]

    def values(self, *ops: str) -> list[Value]:
        return [value for value in walk(output.value for output in self.outputs) if value.op in ops]

    @property
    def bytes_read(self) -> int:
        """For each element."""
        loads = [load for load in self.values("load") if load.is_full]
        return -(-sum(load.dtype.itemsize * (load.detail[0].width or self.width) for load in loads) // self.width)

    @property
    def has_column_sums(self) -> bool:
        return any(output.kind == "column_sum" for output in self.outputs)

    def rows_before_padding(self, output: Output) -> Extent | None:
        """None unless an output ends in rows of zeros."""
        rows = {"full": self.rows, "transposed": self.width}.get(output.kind)
        return None if len(output.shape) != 2 or output.shape[0] == rows else rows

    @property
    def needs_whole_grid(self) -> bool:
        """Whether its work is shared out by the size of its launch, which no other program can then join."""
        return self.has_column_sums or any(self.rows_before_padding(each) is not None for each in self.outputs)


@dataclass(frozen=True)
class Layout:
    sizes: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    aligned: bool  # starts on a multiple of 16 bytes


@dataclass(frozen=True)
class LaunchConfig:
    constants: dict[str, int]
    grid: tuple[Extent, ...]
    warps: int
    stages: int = 1


class Launcher(Protocol):
    """Whoever owns the tensors and launches the kernels: Inductor, or eager PyTorch."""

    multiprocessors: int
    shared_memory: int  # the most bytes that one program can have
    tune: bool  # try several configs in place of the rule's one

    @property
    def specializes(self) -> bool:
        """Whether it can launch Gluon."""

    def layout(self, tensor: Any) -> Layout: ...

    def empty(self, shape: Sequence[Extent], dtype: torch.dtype) -> Any: ...

    def launch(self, source: str, arguments: dict[str, Any], configs: Sequence[LaunchConfig]) -> None: ...

    def launch_specialized(self, source: str, arguments: dict[str, Any]) -> None: ...


def is_static(extent: Extent) -> bool:
    return isinstance(extent, int | sympy.Integer)


def ceil_div(extent: Extent, step: int) -> Extent:
    if is_static(extent):
        return -(-int(extent) // step)
    return FloorDiv(extent + step - 1, step)
