"""Kernels that work tile by tile, for casts whose scale is known already. They can store either layout."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from fp8_inductor.kernels.codegen import column_sums
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher, Output, Program, ceil_div, is_static
from fp8_inductor.kernels.codegen.writer import Writer, column_mask
from fp8_inductor.kernels.formats import ALIGNMENT


def _tiles(program: Program) -> list[tuple[int, int, int]]:
    """Rows, columns and warps: the rule's choice, then others worth timing."""
    read, sums = program.bytes_read, program.has_column_sums
    if any(output.kind == "transposed" for output in program.outputs):
        tiles = [(128, 128, 4), (128, 64, 4)] if read == 1 else [(128, 64, 4)] if sums else [(64, 64, 4), (128, 64, 4)]
    elif program.gathers > 1:
        # Long stretches of few rows, and fewer the more rows are added up.
        tiles = [(2, 512, 4), (4, 512, 4), (1, 2048, 4)] if program.gathers > 4 else [(4, 512, 4), (8, 512, 4)]
    else:
        tiles = [(32, 128, 4), (16, 256, 4), (64, 128, 8)]
    # The number of partial sums follows from the tile's height, so that cannot vary.
    return [tile for tile in tiles if not sums or tile[0] == tiles[0][0]]


def kind(program: Program) -> Hashable | None:
    """Equal for programs that can share a launch under the rule's config. None for one that cannot."""
    return None if program.needs_whole_grid else _tiles(program)[0]


def _store_transposed(writer: Writer, output: Output, pointer: str, height: Extent) -> str:
    """Rows past the last, up to the next multiple of 16, are stored as zeros."""
    is_whole = is_static(height) and height % ALIGNMENT == 0
    data = writer.name(output.value) if is_whole else writer.zeroed(output, "row_ok")
    length = f"(({writer.extent(height)} + {ALIGNMENT - 1}) // {ALIGNMENT} * {ALIGNMENT})"
    where = f"{pointer} + (batch * {writer.program.width} + column) * {length} + local"
    return f"tl.store({where}, {data}, (local < {length}) & column_ok)"


def run(program: Program, inputs: Sequence[Any], launcher: Launcher, height: Extent, first: Extent = 0) -> list[Any]:
    """`height` is the number of rows in each matrix of a batch."""
    writer = Writer(program, inputs, launcher, first)
    batches = math.prod(next((out.shape[:-2] for out in program.outputs if out.kind == "transposed"), ()))
    tiles = _tiles(program)[: None if launcher.tune else 1]
    # A batch lies along the grid's first axis too: the others end at 65535.
    configs = [
        LaunchConfig({"ROWS": r, "BLOCK": c}, (batches * ceil_div(height, r) * ceil_div(program.width, c),), warps)
        for r, c, warps in tiles
    ]
    if is_static(padded := batches * (height + ALIGNMENT) * program.width) and padded >= 2**31:
        writer.index_type = "tl.int64"  # padding can make a batch of short matrices many times as large
    across = f"(({program.width} + BLOCK - 1) // BLOCK)"
    writer.holds_first_row = f"{writer.number_in_grid} < {across}"
    rows = writer.extent(height)
    down = f"(({rows} + ROWS - 1) // ROWS)"
    writer.lines += [
        f"band = {writer.number_in_grid} // {across}",
        f"batch = {'tl.full((), 0, tl.int32)' if batches == 1 else f'(band // {down})'}.to({writer.index_type})",
        f"local = {'band' if batches == 1 else f'band % {down}'} * ROWS + tl.arange(0, ROWS)[:, None]",
        f"column = {writer.number_in_grid} % {across} * BLOCK + tl.arange(0, BLOCK)[None, :]",
        f"row = batch * {rows} + local",
        f"row_ok = local < {rows}",
        column_mask(program.width, "BLOCK"),
    ]
    tensors = [writer.allocate(output, batches * ceil_div(height, tiles[0][0])) for output in program.outputs]
    for output, tensor in zip(program.outputs, tensors, strict=True):
        pointer = writer.argument("out", tensor)
        if output.kind == "transposed":
            line = _store_transposed(writer, output, pointer, height)
        elif output.kind == "column_sum":
            where = f"{pointer} + band.to({writer.index_type}) * {program.width} + column"
            line = f"tl.store({where}, {writer.column_sum(output)}[None, :], column_ok)"
        else:
            line = writer.store(output, pointer)
        writer.lines += [line, *writer.zero_rows(output, pointer)]
    writer.launch("fp8_tiles", writer.lines, configs)
    return column_sums.finished(program, tensors, launcher)
