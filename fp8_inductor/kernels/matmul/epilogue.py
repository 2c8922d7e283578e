"""Matmuls that finish their result in registers: bias, activation or its derivative, column sums, and the cast.

Two matmuls of one input, as in a gated activation, run side by side. A tile never holds a whole row, so the cast needs
a proven scale. Under a guard the kernel also records each row's true maximum, and a second launch, which otherwise
only writes the scales, does again the rows whose bound was too loose.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import Choice, Extent, Launcher, Output, Program, Value, ceil_div, walk
from fp8_inductor.kernels.codegen.writer import Writer, column_mask, indent
from fp8_inductor.kernels.launch.gluon import Unbuildable
from fp8_inductor.kernels.matmul import warp_specialized

log = logging.getLogger("fp8_inductor")

_ROWS = 128
_DEPTH = 128
_SWIZZLE = 16


class _TileWriter(Writer):
    """Reaches whole tiles through TMA descriptors, where their layout allows."""

    holds_first_row = "top == 0"

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, tma: bool) -> None:
        super().__init__(program, inputs, launcher)
        self.tma = tma
        self.head: list[str] = []
        self.dots = sorted(program.values("dot"), key=lambda dot: dot.detail)
        self.depth = self.layouts[self.dots[0].detail[0]].sizes[-1]
        self.tile = (_ROWS, 128 // len(self.dots))
        self.before: list[str] = []
        self.names.update({dot: f"parts{i}[part]" for i, dot in enumerate(self.dots)})

    def descriptor(self, pointer: str, rows: object, columns: object, stride: object, block: str) -> str:
        text = f"tl.make_tensor_descriptor({pointer}, [{rows}, {columns}], [{stride}, 1], [{block}])"
        return self.assign(text, self.head)

    def load(self, value: Value) -> str:
        stride = self.tile_stride(value) if self.tma else None
        if stride is None:
            return super().load(value)
        tiles = self.descriptor(self.input(value.detail[0].index), self.rows, self.program.width, stride, "ROWS, PART")
        return f"{tiles}.load([top, left + part * PART])"

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if not self.tma or output.kind != "full" or output.dtype == torch.bool:
            return super().store(output, pointer, only)
        tiles = self.descriptor(pointer, self.rows, self.program.width, self.program.width, "ROWS, PART")
        return f"{tiles}.store([top, left + part * PART], {self.converted(output)})"

    def _operand(self, index: int, rows: object, first: str, block: str) -> str:
        if self.tma:
            tiles = self.descriptor(self.input(index), rows, self.depth, self.depth, f"{block}, DEPTH")
            return f"{tiles}.load([{first}, k])"
        # Rows past the end read the last one again: their results are never stored.
        row = f"tl.minimum({first} + tl.arange(0, {block}), {rows} - 1).to(tl.int64)[:, None]"
        inner = "(k + tl.arange(0, DEPTH)[None, :])"
        return f"tl.load({self.input(index)} + {row} * {self.depth} + {inner}, {inner} < {self.depth}, other=0.0)"

    def products(self) -> list[str]:
        """The main loop, for the tile at (`top`, `left`)."""
        step = [f"a = {self._operand(self.dots[0].detail[0], self.rows, 'top', 'ROWS')}"]
        for i, dot in enumerate(self.dots):
            b = self._operand(dot.detail[1], self.program.width, "left", "BLOCK")
            step.append(f"sum{i} = tl.dot(a, tl.trans({b}), sum{i})")
        each = range(len(self.dots))
        return [
            *(f"sum{i} = tl.zeros((ROWS, BLOCK), tl.float32)" for i in each),
            f"for k in range(0, {self.depth}, DEPTH):",
            *indent(step),
        ]

    def row_lines(self) -> list[str]:
        return [
            "lane = top + tl.arange(0, ROWS)",
            f"row = lane[:, None].to({self.index_type})",
            f"row_ok = row < {self.rows}",
        ]

    def over_parts(self, write: Callable[[], None]) -> None:
        """`write` adds the lines for one part of a tile's columns."""
        outer, self.lines = self.lines, []
        write()
        start = ["across = left + part * PART + tl.arange(0, PART)", "column = across[None, :]"]
        start.append(column_mask(self.program.width, "BLOCK"))
        self.lines = [
            *outer,
            *(f"parts{i} = column_parts(sum{i}, BLOCK // PART)" for i in range(len(self.dots))),
            "for part in tl.static_range(BLOCK // PART):",
            *indent(start + self.lines),
        ]

    def choice(self, warps: int, grid: tuple[Extent, ...]) -> Choice:
        height, block = self.tile
        return Choice({"ROWS": height, "BLOCK": block, "DEPTH": _DEPTH, "PART": block // 2}, warps, 3, grid)

    def launch_tiles(self) -> None:
        """Two programs to a multiprocessor, so that one's epilogue runs beside the other's main loop."""
        tile = [f"tile_m, tile_n = swizzled(tile, tiles_m, tiles_n, {_SWIZZLE})", "top = tile_m * ROWS"]
        tile += ["left = tile_n * BLOCK", *self.products(), *self.row_lines(), *self.before, *self.lines]
        body = [
            *self.head,
            f"tiles_m = tl.cdiv({self.rows}, ROWS)",
            f"tiles_n = tl.cdiv({self.program.width}, BLOCK)",
            # With one stage, the stores reuse the main loop's shared memory.
            "for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), num_stages=1):",
            *indent(tile),
        ]
        self.launch("fp8_mm", body, [self.choice(4, (2 * self.launcher.multiprocessors,))])


def _peak(guard: Value) -> Value:
    """The row maximum behind a guard's measured scale."""
    return guard.args[1].args[0]


def _redo(
    program: Program, inputs: Sequence[Any], launcher: Launcher, late: list[tuple[Output, Any]], peaks: dict[Value, Any]
) -> None:
    writer = _TileWriter(program, inputs, launcher, tma=False)
    changed = []
    for guard, (tensor, proven) in peaks.items():
        # Read and not worked out again: a last bit's difference could double a power of 2.
        writer.names[guard.args[0]] = writer.assign(
            f"tl.load({writer.argument('proven', proven)} + row, row_ok)", writer.lines
        )
        count = launcher.layout(tensor).sizes[0]
        writer.lines += [
            "peak = tl.zeros((ROWS, 16), tl.int32)",
            f"for start in range(0, {count}, 16):",
            "    tile = start + tl.arange(0, 16)[None, :]",
            f"    where = {writer.argument('peaks', tensor)} + tile * {writer.rows} + row",
            f"    peak = tl.maximum(peak, tl.load(where, row_ok & (tile < {count}), other=0))",
        ]
        peak = writer.assign("tl.max(peak, 1).to(tl.float32, bitcast=True)[:, None]", writer.lines)
        writer.names[_peak(guard)] = peak
        # A row of zeros has the same bytes under any scale.
        changed.append(f"(({writer.name(guard)} != {writer.name(guard.args[0])}) & ({peak} != 0.0))")
    pointers = [(output, writer.argument("out", tensor)) for output, tensor in late]
    scales = [writer.store(out, pointer, "tl.program_id(1) == 0") for out, pointer in pointers if out.kind != "full"]
    check = [*writer.lines, *scales, f"redo = row_ok & ({' | '.join(changed)})"]

    def write() -> None:
        stores = [writer.store(out, pointer, "redo") for out, pointer in pointers if out.kind == "full"]
        writer.lines += stores

    writer.lines = writer.products()
    writer.over_parts(write)
    loop = f"for left in range(tl.program_id(1) * BLOCK, {program.width}, tl.num_programs(1) * BLOCK):"
    body = ["top = tl.program_id(0) * ROWS", *writer.row_lines(), *check]
    body += ["if tl.max(tl.max(redo.to(tl.int32), 1), 0) > 0:", *indent([loop, *indent(writer.lines)])]
    shares = min(
        ceil_div(program.width, writer.tile[1]),
        ceil_div(4 * launcher.multiprocessors, ceil_div(program.rows_hint, _ROWS)),
    )
    writer.launch("fp8_redo", body, [writer.choice(8, (ceil_div(program.rows, _ROWS), shares))])


def _run(writer: _TileWriter | warp_specialized.WarpSpecializedWriter) -> list[Any]:
    program, inputs, launcher = writer.program, writer.inputs, writer.launcher
    height, block = writer.tile
    guards = program.values("guard")
    by_tile = (ceil_div(program.width, block), program.rows)
    peaks = {
        guard: (launcher.empty(by_tile, torch.int32), launcher.empty((program.rows,), torch.float32))
        for guard in guards
    }
    tensors, stored, late = [], [], []
    for output in program.outputs:
        guarded = any(value in guards for value in walk([output.value]))
        if guarded and output.kind != "full":
            tensors.append(launcher.empty(output.shape, output.dtype))
        else:
            tensor, pointer = writer.allocate(output, ceil_div(program.rows, height))
            tensors.append(tensor)
            stored.append((output, pointer))
        if guarded:
            late.append((output, tensors[-1]))
    for guard, (_, proven) in peaks.items():
        stored.append((Output(guard, "row", (program.rows,), torch.float32), writer.argument("out", proven)))
    writer.before += [f"peak{i} = lane * 0" for i in range(len(guards))]

    def write() -> None:
        for i, guard in enumerate(guards):
            writer.names[guard] = writer.name(guard.args[0])
            largest = f"tl.reduce({writer.masked(_peak(guard))}, 1, larger).to(tl.int32, bitcast=True)"
            writer.lines.append(f"peak{i} = tl.maximum(peak{i}, {largest})")
        for output, pointer in stored:
            if output.kind == "column_sum":
                total = f"tl.sum(tl.where(row_ok, {writer.number(output.value)}, 0.0), 0)"
                line = f"tl.store({pointer} + tile_m * {program.width} + across, {total}, across < {program.width})"
            else:
                line = writer.store(output, pointer)
            writer.lines.append(line)

    writer.over_parts(write)
    for i, (tensor, _) in enumerate(peaks.values()):
        where = f"{writer.argument('out', tensor)} + tile_n * {writer.rows} + lane"
        writer.lines.append(f"tl.store({where}, peak{i}, lane < {writer.rows})")
    writer.launch_tiles()
    if guards:
        _redo(program, inputs, launcher, late, peaks)
    return writer.finish(tensors)


def run(program: Program, inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    if warp_specialized.takes(program) and launcher.specializes:
        try:
            return _run(warp_specialized.WarpSpecializedWriter(program, inputs, launcher))
        except Unbuildable:
            log.info("A matmul runs without warp specialisation", exc_info=True)
    return _run(_TileWriter(program, inputs, launcher, tma=True))
