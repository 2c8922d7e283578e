"""Kernels that hold whole rows: a norm, a softmax, an activation or their backward, with the casts of the results.

Each input is read once and each output written once. Column sums, which are the gradients of biases and of a norm's
affine terms, build up in registers on the way. Triton's blocks are powers of 2, so a row such as 7 x 2048 is held as
seven chunks. A row too wide for registers is read once per reduction instead.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fp8_inductor.kernels.cast.row_configs import WIDEST_BLOCK, Card, chunks, configs_for, may_stay
from fp8_inductor.kernels.codegen import column_sums
from fp8_inductor.kernels.codegen.program import Extent, Launcher, Output, Program, Value, ceil_div, is_static, walk
from fp8_inductor.kernels.codegen.signature import indent
from fp8_inductor.kernels.codegen.writer import Writer, column_mask


def _combine(reduction: Value, a: str, b: str) -> str:
    return f"{a} + {b}" if reduction.op == "row_sum" else f"larger({a}, {b})"


class _RowWriter(Writer):
    """Holds a row in registers. With `hoist`, what does not vary by row goes before the loop over rows."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, first: Extent, hoist: bool) -> None:
        super().__init__(program, inputs, launcher, first)
        self.hoist = hoist
        self.head: list[str] = []
        self.count, self.size = chunks(program.width)

    def place(self, value: Value) -> list[str]:
        return self.head if self.hoist and not value.rows else self.lines

    def key(self, value: Value) -> Hashable:
        return (value, self.column) if value.columns else value

    def pointer(self, value: Value, name: str) -> str:
        # Left as one row, a vector gets a layout of its own, and Triton may then do the whole kernel's work in that.
        # Beside column sums it measures faster left alone.
        widen = value.columns and not value.rows and not self.program.has_column_sums
        return name + (" + tl.zeros((ROWS, 1), tl.int32)" if widen else "")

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
                if load.rows and not load.detail[0].width:
                    self.name(load)
            for join in self.program.values("beside"):
                for load in walk(piece for piece, _ in self.pieces_at_hand(join)):
                    if load.op == "load" and load.rows:
                        self.name(load)
        for _ in self.each_chunk():
            for reduction in self.program.values("row_sum", "row_max"):
                if not reduction.args[0].waits:
                    self.name(reduction.args[0])

    def store_columns(self, outputs: Sequence[tuple[Output, str]]) -> None:
        for pair in outputs:
            for _ in self.each_chunk():
                self.lines.append(self.store(*pair))


class _WideRowWriter(_RowWriter):
    """The columns get loops of their own."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, first: Extent, hoist: bool) -> None:
        super().__init__(program, inputs, launcher, first, hoist)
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


def kind(program: Program, card: Card) -> Hashable | None:
    """Equal for programs that can share a launch under the rule's config. None for one that cannot."""
    (config,) = configs_for(program, card, tune=False)
    if program.needs_whole_grid or may_stay(program, card):
        return None
    return chunks(program.width), config.constants["ROWS"], config.warps


def run(program: Program, inputs: Sequence[Any], launcher: Launcher, first: Extent = 0) -> list[Any]:
    configs = configs_for(program, launcher, launcher.tune)
    persistent = configs[0].grid[0] != ceil_div(program.rows, configs[0].constants["ROWS"])
    writing = _WideRowWriter if program.width > WIDEST_BLOCK else _RowWriter
    writer = writing(program, inputs, launcher, first, persistent)
    writer.start()
    tensors, tail, by_column = [writer.allocate(output, configs[0].grid[0]) for output in program.outputs], [], []
    for output, tensor in zip(program.outputs, tensors, strict=True):
        pointer = writer.argument("out", tensor)
        tail += writer.zero_rows(output, pointer)
        if output.kind == "column_sum":
            for _ in writer.each_chunk():
                running = writer.assign("tl.zeros((ROWS, BLOCK), tl.float32)", writer.head)
                writer.lines.append(f"{running} += tl.where(row_ok, {writer.number(output.value)}, 0.0)")
                where = f"{pointer} + tl.program_id(0) * {program.width} + {writer.column}"
                tail.append(f"tl.store({where}, tl.sum({running}, 0)[None, :], {writer.column_ok})")
        elif output.kind in ("row", "scalar"):
            writer.lines.append(writer.store(output, pointer))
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
    if program.order is not None:
        (step,) = writer.layouts[program.order].strides
        listed = f"{writer.input(program.order)} + row * {writer.extent(step)}"
        rows.append(f"row = tl.load({listed}, row_ok, 0).to({writer.index_type})")
    first_chunk = writer.size if writer.count > 1 else program.width
    columns = ["column = tl.arange(0, BLOCK)[None, :]", column_mask(first_chunk, "BLOCK")]
    body = [*columns, *writer.head]
    if persistent:
        each = f"tl.range(tl.program_id(0) * ROWS, {writer.rows}, tl.num_programs(0) * ROWS, num_stages=STAGES)"
        body += [f"for first in {each}:", *indent(rows + writer.lines)]
    else:
        body += [f"first = {writer.number_in_grid} * ROWS", *rows, *writer.lines]
    writer.launch("fp8_rows", body + tail, configs)
    return column_sums.finished(program, tensors, launcher)
