"""Kernels that hold whole rows: a norm, a softmax, an activation or their backward, with the casts of the results.

Each input is read once and each output written once. Column sums, which are the gradients of biases and of a norm's
affine terms, build up in registers on the way. Triton's blocks are powers of 2, so a row such as 7 x 2048 is held as
seven chunks. A row too wide for registers is read once per reduction instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fp8_inductor.kernels.codegen.program import Choice, Launcher, Output, Program, Value, ceil_div, is_static
from fp8_inductor.kernels.codegen.writer import Writer, column_mask, indent

WIDEST_BLOCK = 32768
WIDEST_WITH_SUMS = 16384
_STEP = 4096  # of the loop over a row that is too wide
_NARROWEST_CHUNK = 128
_SCRATCH = 32_448  # bytes of shared memory kept for reductions and conversions of layout


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _chunks(width: int) -> tuple[int, int]:
    """Their number and size: those that hold the least past the row's end."""
    if width > WIDEST_BLOCK:
        return 1, _STEP
    whole = _next_power_of_2(width)
    sizes = [whole, *(size for size in (whole // 2, whole // 4, whole // 8) if size >= _NARROWEST_CHUNK)]
    return min(((-(-width // size), size) for size in sizes), key=math.prod)


def _combine(reduction: Value, a: str, b: str) -> str:
    return f"{a} + {b}" if reduction.op == "row_sum" else f"larger({a}, {b})"


class _RowWriter(Writer):
    """Holds a row in registers. With `hoist`, what does not vary by row goes before the loop over rows."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, hoist: bool) -> None:
        super().__init__(program, inputs, launcher)
        self.hoist = hoist
        self.head: list[str] = []
        self.count, self.size = _chunks(program.width)

    def place(self, value: Value) -> list[str]:
        return self.head if self.hoist and not value.rows else self.lines

    def key(self, value: Value) -> Hashable:
        return (value, self.column) if value.columns else value

    def pointer(self, value: Value, name: str) -> str:
        # Left as one row, a vector gets a layout of its own, and Triton may then do the whole kernel's work in that.
        # Beside column sums it measures faster left alone.
        sums = any(output.kind == "column_sum" for output in self.program.outputs)
        return name + (" + tl.zeros((ROWS, 1), tl.int32)" if value.columns and not value.rows and not sums else "")

    def each_chunk(self) -> Iterator[None]:
        outer = self.column, self.column_ok, self.span
        for start in range(0, self.count * self.size, self.size):
            self.column, self.span = f"(column + {start})" if start else "column", range(start, start + self.size)
            if start and self.span.stop > self.program.width:
                self.column_ok = f"({self.column} < {self.program.width})"
            yield
        self.column, self.column_ok, self.span = outer

    def reduce(self, value: Value) -> str:
        parts = [self.masked(value) for _ in self.each_chunk()]
        return self.fold(value, functools.reduce(functools.partial(_combine, value), parts))

    def start(self) -> None:
        """All loads are issued before the first reduction, which no load can pass."""
        for _ in self.each_chunk():
            for load in self.program.values("load"):
                if load.rows:
                    self.name(load)
        for _ in self.each_chunk():
            for reduction in self.program.values("row_sum", "row_max"):
                if not reduction.args[0].waits:
                    self.name(reduction.args[0])

    def store_columns(self, outputs: Sequence[tuple[Output, str]]) -> None:
        for pair in outputs:
            for _ in self.each_chunk():
                line = self.store(*pair)
                self.lines.append(line)


class _WideRowWriter(_RowWriter):
    """The columns get loops of their own."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, hoist: bool) -> None:
        super().__init__(program, inputs, launcher, hoist)
        self.inner: list[str] = []

    def place(self, value: Value) -> list[str]:
        return self.inner if value.columns else self.lines

    def _over_columns(self, write: Callable[[], list[str]]) -> None:
        """Adds a loop over the row around the lines that `write` returns, and the values that they need."""
        outer = self.inner, self.column
        self.inner, self.column = [], self.assign("0", [])
        last = write()
        start = [f"{self.column} = start + tl.arange(0, BLOCK)[None, :]"]
        start.append(column_mask(self.program.width, "BLOCK", self.column))
        self.lines += [f"for start in range(0, {self.program.width}, BLOCK):", *indent(start + self.inner + last)]
        self.inner, self.column = outer

    def reduce(self, value: Value) -> str:
        lowest = value.op == "row_max" and value.args[0].op != "abs"
        start = 'float("-inf")' if lowest else "0.0"
        running = self.assign(f"tl.full((ROWS, BLOCK), {start}, tl.float32)", self.lines)
        self._over_columns(lambda: [f"{running} = {_combine(value, running, self.masked(value))}"])
        return self.fold(value, running)

    def start(self) -> None:
        pass

    def store_columns(self, outputs: Sequence[tuple[Output, str]]) -> None:
        self._over_columns(lambda: [self.store(*pair) for pair in outputs])


def _floor_power_of_2(n: int) -> int:
    return 1 << max(0, n.bit_length() - 1)


def _staged_bytes(program: Program) -> int:
    """What one row takes in each stage of a pipeline. A chunk across a concatenation's seam loads every piece."""
    count, block = _chunks(program.width)
    total = 0
    for load in program.values("load"):
        seams = [source.start for source in load.detail if source.start]
        for start in range(0, count * block, block) if load.is_full else ():
            split = seams and any(start < seam < start + block for seam in (*seams, program.width))
            total += block * load.dtype.itemsize * (len(load.detail) if split else 1)
    return total


def _choices(program: Program, launcher: Launcher) -> list[Choice]:
    """The rule's choice, then others worth timing. docs/performance.md says how the rule was measured."""
    count, block = _chunks(program.width)
    held = count * block
    read = sum(load.dtype.itemsize for load in program.values("load") if load.is_full)
    few = _floor_power_of_2(program.rows_hint // (2 * launcher.multiprocessors))

    def choice(elements: int, per_thread: int, stages: int = 1, resident: int = 0) -> Choice:
        rows = min(_floor_power_of_2(elements // held), few)
        warps = min(32, _next_power_of_2(-(-rows * held // (32 * per_thread))))
        programs = ceil_div(program.rows, rows)
        if resident:
            programs = min(resident * launcher.multiprocessors, ceil_div(program.rows_hint, rows))
        per_stage = rows * max(1, resident * held * read, _staged_bytes(program))
        stages = min(stages, 1 + (launcher.shared_memory - _SCRATCH) // per_stage)
        return Choice({"ROWS": rows, "BLOCK": block, "STAGES": stages}, warps, 1, (programs,))

    if any(output.kind == "column_sum" for output in program.outputs):
        # Programs stay, to keep their sums in registers. Enough of them keep about 32 KB of loads in flight.
        resident = min(8, max(_floor_power_of_2(32768 // max(1, held * read)), min(2, 8192 // held)))
        if held < 512:
            return [choice(256, 8, 3, 8) if program.rows_hint * held > 1 << 20 else choice(1024, 16, 3, 8)]
        if program.rows_hint < 32 * launcher.multiprocessors:
            return [choice(0, 16, 3, min(4, resident))]
        return [choice(0, 32 if read <= 4 and len(program.values("row_sum")) > 1 else 16, 3, resident)]
    if 8192 < program.width <= WIDEST_BLOCK and read >= 4:
        # One such row fills a multiprocessor's registers, so the next must load while it is worked on.
        return [choice(0, 64, 3, 1)]
    narrow = 8 if program.rows_hint * held <= 1 << 19 else 16
    first = choice(1024, narrow) if held < 512 else choice(1536, 64 if held >= 8192 else 48)
    if not launcher.tune:
        return [first]
    others = [choice(elements, per_thread) for elements in (1024, 4096) for per_thread in (16, 32, 64)]
    return [first, *(other for i, other in enumerate(others) if other != first and other not in others[:i])]


def run(program: Program, inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    choices = _choices(program, launcher)
    persistent = choices[0].grid[0] != ceil_div(program.rows, choices[0].constants["ROWS"])
    writer = (_WideRowWriter if program.width > WIDEST_BLOCK else _RowWriter)(program, inputs, launcher, persistent)
    writer.start()
    tensors, tail, by_column = [], [], []
    for output in program.outputs:
        tensor, pointer = writer.allocate(output, choices[0].grid[0])
        tensors.append(tensor)
        if output.kind == "column_sum":
            for _ in writer.each_chunk():
                running = writer.assign("tl.zeros((ROWS, BLOCK), tl.float32)", writer.head)
                line = f"{running} += tl.where(row_ok, {writer.number(output.value)}, 0.0)"
                writer.lines.append(line)
                where = f"{pointer} + tl.program_id(0) * {program.width} + {writer.column}"
                tail.append(f"tl.store({where}, tl.sum({running}, 0)[None, :], {writer.column_ok})")
        elif output.kind in ("row", "scalar"):
            line = writer.store(output, pointer)
            writer.lines.append(line)
        elif program.width > WIDEST_BLOCK:
            by_column.append((output, pointer))
        else:
            writer.store_columns([(output, pointer)])
    if by_column:
        writer.store_columns(by_column)
    exact = f" | ({writer.rows} % ROWS == 0)" if is_static(program.rows) else ""
    rows = [
        f"row = (first + tl.arange(0, ROWS)[:, None]).to({writer.index_type})",
        f"row_ok = (row < {writer.rows}){exact}",
    ]
    first_chunk = writer.size if writer.count > 1 else program.width
    columns = ["column = tl.arange(0, BLOCK)[None, :]", column_mask(first_chunk, "BLOCK")]
    body = [*columns, *writer.head]
    if persistent:
        each = f"tl.range(tl.program_id(0) * ROWS, {writer.rows}, tl.num_programs(0) * ROWS, num_stages=STAGES)"
        body += [f"for first in {each}:", *indent(rows + writer.lines)]
    else:
        body += ["first = tl.program_id(0) * ROWS", *rows, *writer.lines]
    writer.launch("fp8_rows", body + tail, choices)
    return writer.finish(tensors)
