"""The guard of a cast in an epilogue. The matmul casts under the proven scale, and records each row's true maximum.

A second launch writes the scales, and computes again the rows whose bound was too loose. Usually there are none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import LaunchConfig, Output, Value, ceil_div
from fp8_inductor.kernels.codegen.signature import indent
from fp8_inductor.kernels.matmul.loops import pointer_product
from fp8_inductor.kernels.matmul.tile_writer import TileWriter
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def largest_peak(peaks: tl.tensor, row: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    bits = tl.zeros((row.shape[0], 16), tl.int32)
    for start in range(0, TILES, 16):
        tile = start + tl.arange(0, 16)[None, :]
        bits = tl.maximum(bits, tl.load(peaks + tile * rows + row, (row < rows) & (tile < TILES), other=0))
    return tl.max(bits, 1).to(tl.float32, bitcast=True)[:, None]


class Guard:
    """What the matmul leaves for the second launch: each row's proven scale, and its maximum in each tile."""

    def __init__(self, value: Value, writer: TileWriter) -> None:
        self.value, self.proven, self.peak = value, value.args[0], value.args[1].args[0]
        rows, self.tiles = writer.program.rows, ceil_div(writer.program.width, writer.tile.n)
        self.peaks = writer.launcher.empty((self.tiles, rows), torch.int32)
        self.scales = writer.launcher.empty((rows,), torch.float32)
        self.output = Output(value, "row", (rows,), torch.float32)
        self.running = writer.assign("lane * 0", writer.before)

    def measure_part(self, writer: TileWriter) -> None:
        writer.names[self.value] = writer.name(self.proven)
        largest = f"tl.reduce({writer.masked(self.peak)}, 1, larger).to(tl.int32, bitcast=True)"
        writer.lines.append(f"{self.running} = tl.maximum({self.running}, {largest})")

    def store_peaks(self, writer: TileWriter) -> None:
        where = f"{writer.argument('out', self.peaks)} + tile_n * {writer.rows} + lane"
        writer.lines.append(f"tl.store({where}, {self.running}, lane < {writer.rows})")

    def has_failed(self, writer: TileWriter) -> str:
        """In the second launch: whether a row's scale is another than the one that it was cast under."""
        # Read and not worked out again: a last bit's difference could double a power of 2.
        proven = writer.assign(f"tl.load({writer.spell(self.scales)} + row, row_ok)", writer.lines)
        peak = writer.assign(writer.call(largest_peak, self.peaks, "row", writer.rows, self.tiles), writer.lines)
        writer.names |= {self.proven: proven, self.peak: peak}
        # A row of zeros has the same bytes under any scale.
        return f"(({writer.name(self.value)} != {proven}) & ({peak} != 0.0))"


def _product(writer: TileWriter, dot: Value) -> str:
    a, b = (writer.spell(writer.inputs[index]) for index in dot.detail)
    # Columns past the end read the last one again: their results are never stored.
    channel = f"tl.minimum(left + tl.arange(0, BLOCK), {writer.program.width} - 1).to(tl.int64)[:, None]"
    starts = f"{a} + row.to(tl.int64) * {writer.depth}", f"{b} + {channel} * {writer.depth}"
    return writer.call(pointer_product, starts[0], "row_ok", starts[1], writer.depth, "DEPTH")


def redo(writer: TileWriter, guards: Sequence[Guard], guarded: Sequence[tuple[Output, Any]]) -> None:
    """The second launch. Several programs share a band of rows, and take its tiles in turn."""
    program, tile = writer.program, writer.tile
    pointers = [(output, writer.argument("out", tensor)) for output, tensor in guarded]
    failed = " | ".join(guard.has_failed(writer) for guard in guards)
    scales = [writer.store(out, pointer, "tl.program_id(1) == 0") for out, pointer in pointers if out.kind != "full"]
    check = ["top = tl.program_id(0) * ROWS", *writer.before, *writer.lines, *scales, f"redo = row_ok & ({failed})"]

    writer.lines = [f"totals = {writer.spell([_product(writer, dot) for dot in writer.dots])}"]
    for _ in writer.each_part():
        writer.lines += [writer.store(out, pointer, "redo") for out, pointer in pointers if out.kind == "full"]
    loop = f"for left in range(tl.program_id(1) * BLOCK, {program.width}, tl.num_programs(1) * BLOCK):"
    body = [*check, "if tl.max(tl.max(redo.to(tl.int32), 1), 0) > 0:", *indent([loop, *indent(writer.lines)])]

    enough = ceil_div(4 * writer.launcher.multiprocessors, ceil_div(program.rows_hint, tile.m))
    grid = (ceil_div(program.rows, tile.m), min(ceil_div(program.width, tile.n), enough))
    writer.launch("fp8_redo", body, [LaunchConfig(tile.constants, grid, warps=8, stages=tile.stages)])
