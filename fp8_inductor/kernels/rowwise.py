"""Kernels that hold whole rows: a norm, a softmax, an activation or their backward, with the casts of the results.

Each input is read once and each output written once. Column sums, which are the gradients of biases and of a norm's
affine terms, build up in registers on the way. A row too wide for registers is read once per reduction instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton

from fp8_inductor.kernels.program import Choice, Host, Program, Value, ceil_div, is_static
from fp8_inductor.kernels.writer import Writer, column_mask, indent

WIDEST_BLOCK = 32768
WIDEST_WITH_SUMS = 16384
_STEP = 4096  # of the loop over a row that is too wide


class _RowWriter(Writer):
    """What does not vary by row goes before the loop over rows. In a wide row, the columns get loops of their own."""

    def __init__(self, program: Program, inputs: Sequence[Any], host: Host) -> None:
        super().__init__(program, inputs, host)
        self.wide = program.width > WIDEST_BLOCK
        self.head: list[str] = []
        self.inner: list[str] = []

    def place(self, value: Value) -> list[str]:
        return self.inner if self.wide and value.columns else self.lines if value.rows else self.head

    def over_columns(self, write: Any) -> None:
        """Adds a loop over the row around the lines that `write` returns, and the values that they need."""
        outer, outer_names = self.inner, self.names
        self.inner = []
        self.names = {value: name for value, name in outer_names.items() if not value.columns}
        last = write()
        start = ["column = start + tl.arange(0, BLOCK)[None, :]", column_mask(self.program.width, "BLOCK")]
        self.lines += [f"for start in range(0, {self.program.width}, BLOCK):", *indent(start + self.inner + last)]
        outer_names.update({value: name for value, name in self.names.items() if not value.columns})
        self.inner, self.names = outer, outer_names

    def reduce(self, value: Value) -> str:
        if not self.wide:
            return super().reduce(value)
        lowest = value.op == "row_max" and value.args[0].op != "abs"
        start = 'float("-inf")' if lowest else "0.0"
        running = self.assign(f"tl.full((ROWS, BLOCK), {start}, tl.float32)", self.lines)
        step = "{0} + {1}" if value.op == "row_sum" else "larger({0}, {1})"
        self.over_columns(lambda: [f"{running} = {step.format(running, self.masked(value))}"])
        return self.fold(value, running)


def _choices(program: Program, host: Host) -> list[Choice]:
    """The rule's choice, then others worth timing. docs/performance.md says how the rule was measured."""
    block = _STEP if program.width > WIDEST_BLOCK else triton.next_power_of_2(program.width)
    sums = sum(output.kind == "column_sum" for output in program.outputs)
    loads = sum(load.is_full for load in program.values("load"))
    few = max(1, triton.next_power_of_2(program.rows_hint // (2 * host.multiprocessors) + 1) // 2)

    def choice(elements: int, per_thread: int, stages: int, resident: int) -> Choice:
        rows = max(1, min(elements // block, few))
        warps = max(1, min(32, rows * block // (32 * per_thread)))
        programs = ceil_div(program.rows, rows)
        if resident:
            programs = min(resident * host.multiprocessors, -(-program.rows_hint // rows))
        if stages * rows * block * loads * 2 > 200_000:
            stages = 1
        return Choice({"ROWS": rows, "BLOCK": block, "STAGES": stages}, warps, 1, (programs,))

    if sums:
        return [choice(2048, 16, 3, max(1, min(4, 8192 // block)))]
    first = choice(2048, 32 if loads == 1 else 16, 1, 0)
    if not host.tune:
        return [first]
    others = [choice(elements, per_thread, 1, 0) for elements in (1024, 4096) for per_thread in (16, 32, 64)]
    return [first, *(other for i, other in enumerate(others) if other != first and other not in others[:i])]


def run(program: Program, inputs: Sequence[Any], host: Host) -> list[Any]:
    writer = _RowWriter(program, inputs, host)
    choices = _choices(program, host)
    tensors, tail, by_column = [], [], []
    for output in program.outputs:
        tensor, pointer = writer.allocate(output, choices[0].grid[0])
        tensors.append(tensor)
        if output.kind == "column_sum":
            running = writer.assign("tl.zeros((ROWS, BLOCK), tl.float32)", writer.head)
            writer.lines.append(f"{running} += tl.where(row_ok, {writer.number(output.value)}, 0.0)")
            where = f"{pointer} + tl.program_id(0) * {program.width} + column"
            tail.append(f"tl.store({where}, tl.sum({running}, 0)[None, :], column_ok)")
        elif writer.wide and output.kind in ("full", "column"):
            by_column.append((output, pointer))
        else:
            line = writer.store(output, pointer)
            writer.lines.append(line)
    if by_column:
        writer.over_columns(lambda: [writer.store(*pair) for pair in by_column])
    exact = f" | ({writer.rows} % ROWS == 0)" if is_static(program.rows) else ""
    rows = [
        f"row = (first + tl.arange(0, ROWS)[:, None]).to({writer.index_type})",
        f"row_ok = (row < {writer.rows}){exact}",
    ]
    columns = [] if writer.wide else ["column = tl.arange(0, BLOCK)[None, :]", column_mask(program.width, "BLOCK")]
    loop = (
        f"for first in tl.range(tl.program_id(0) * ROWS, {writer.rows}, tl.num_programs(0) * ROWS, num_stages=STAGES):"
    )
    writer.launch("fp8_rows", [*columns, *writer.head, loop, *indent(rows + writer.lines), *tail], choices)
    return writer.finish(tensors)
