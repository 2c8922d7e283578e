"""Writes an epilogue for the warp-specialised matmul of `ping_pong`."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import Launcher, Output, Program, Value, is_static
from fp8_inductor.kernels.codegen.signature import indent
from fp8_inductor.kernels.matmul.tile_writer import TileWriter

_TILE, _HALF = 128, 64
_SHARED_MEMORY = 224 << 10  # what is left beside barriers and conversions of layout
_SUM_SCRATCH = 4 << 10
_FEWEST_STAGES, _MOST_STAGES = 4, 6


def _stages(program: Program) -> int:
    """How many steps of operands fit in shared memory, beside each group's tiles of inputs and halves of outputs."""
    written = sum(output.dtype.itemsize for output in program.outputs if output.kind == "full")
    room = _SHARED_MEMORY - _SUM_SCRATCH * program.has_column_sums
    return min(_MOST_STAGES, (room - 2 * _TILE * (program.bytes_read * _TILE + written * _HALF)) // (2 * _TILE * _TILE))


def takes(program: Program) -> bool:
    return len(program.values("dot")) == 1 and _stages(program) >= _FEWEST_STAGES


class WarpSpecializedWriter(TileWriter):
    """What the epilogue needs from memory is asked for in `before`, and arrives during the main loop."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher) -> None:
        super().__init__(program, inputs, launcher)
        self.lines += self._rows_at("lane")
        self.spread: dict[str, str] = {}
        self.for_columns = False  # whether the value being written varies by column
        self.part = 0
        self.loads: dict[Value, str] = {}  # descriptors, by what they load
        self.stores: dict[str, str] = {}  # by the pointer that they store to
        self.halves: list[str] = []  # this part's data for each of `stores`

    def _rows_at(self, numbers: str) -> list[str]:
        exact = is_static(self.program.rows) and self.program.rows % _TILE == 0
        return [f"row = {numbers}[:, None].to({self.index_type})", f"row_ok = (row < {self.rows}) | {exact}"]

    def row_lines(self) -> list[str]:
        lane = "lane = top + tl.arange(0, TILE, tl.SliceLayout(1, PART))"
        return [lane, *self._rows_at("(top + tl.arange(0, TILE, TALL))")]

    def name(self, value: Value) -> str:
        """A row's own values are worked out one to a thread. In the accumulator's layout, each would be 16 times."""
        name = super().name(value)
        if not (self.for_columns and value.rows and not value.columns):
            return name
        if name not in self.spread:
            each_row = f"tl.broadcast({name}, row)[0]"  # a guard's proven scale may be one number
            text = f"tl.convert_layout(tl.reshape({each_row}, (TILE,)), tl.SliceLayout(1, PART))[:, None]"
            self.spread[name] = self.assign(text, self.before)
        return self.spread[name]

    def key(self, value: Value) -> Hashable:
        return (value, self.part) if value.columns else value

    def place(self, value: Value) -> list[str]:
        return self.lines if value.columns else self.before

    def _tiles(self, pointer: str, stride: int) -> str:
        return self.assign(f"describe({pointer}, [{self.rows}, {self.program.width}], {stride}, HALF)", self.head)

    def _text(self, value: Value) -> str:
        if value.op == "dot":
            return f"tl.convert_layout(parts[{self.part}], PART)"
        outer, self.for_columns = self.for_columns, value.columns
        text = super()._text(value)
        self.for_columns = outer
        return text

    def load(self, value: Value) -> str:
        if value.columns and not value.rows:
            flat = self.assign(super().load(value).replace("column", f"flat{self.part}"), self.before)
            return f"tl.convert_layout(tl.reshape({flat}, (HALF,)), tl.SliceLayout(0, PART))[None, :]"
        if (stride := self.tile_stride(value)) is None:
            return super().load(value)
        if value not in self.loads:
            self.loads[value] = self._tiles(self.input(value.detail[0].index), stride)
        return f"loads[{[*self.loads].index(value)}][1].index({self.part}).load(PART)"

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if output.kind == "row":
            self.before += [] if self.part else [super().store(output, pointer, "tile_n == 0")]
        elif output.kind == "full" and output.dtype != torch.bool:
            self.stores[pointer] = self.stores.get(pointer) or self._tiles(pointer, self.program.width)
            self.halves.append(self.assign(self.converted(output), self.lines))
        else:
            return super().store(output, pointer, only)
        return ""

    def each_part(self) -> Iterator[None]:
        for self.part in range(2):
            start, flat = f"left + {self.part * _HALF}", f"flat{self.part}"
            self.before.append(f"{flat} = {start} + tl.arange(0, HALF, FLAT)[None, :]")
            self.before.append(f"{flat}_ok = {flat} < {self.program.width}")
            self.lines += self.column_lines(f"{start} + tl.arange(0, HALF, tl.SliceLayout(0, PART))")
            self.halves = []
            yield
            self.lines.append(f"store_halves(stores, {self.spell(self.halves)}, top, {start})")

    def launch_tiles(self) -> None:
        a, b = map(self.input, self.dots[0].detail)
        self.arguments = dict(sorted(self.arguments.items(), key=lambda item: item[0].startswith("size")))
        arguments = ", ".join(self.arguments)
        arriving = _TILE * _TILE * sum(value.dtype.itemsize for value in self.loads)
        multiply = f"parts = column_parts(multiply(*turn, loads, top, left, {arriving}), 2)"
        # Each group has buffers of its own: for both halves of what it loads, and for one of what it stores.
        loads = [f"buffered({tiles}, 2)" for tiles in self.loads.values()]
        state = (loads, [f"buffered({tiles}, 1)" for tiles in self.stores.values()], arguments)
        call = (a, b, self.rows, self.program.width, self.depth, "epilogue", (state, state), _stages(self.program))
        lines = [
            "from fp8_inductor.kernels.matmul.ping_pong import *",
            "@gluon.jit",
            f"def epilogue(turn, tile_m, tile_n, loads, stores, {arguments}):",
            *indent(["top, left = tile_m * TILE, tile_n * TILE", *self.before, multiply, *self.lines]),
            "@gluon.jit",
            f"def fp8_mm({arguments}):",
            *indent([*self.head, f"ping_pong_matmul{self.spell(call)}"]),
        ]
        self.launcher.launch_specialized("\n".join(lines) + "\n", self.arguments)
