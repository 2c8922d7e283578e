"""The matmul for few tokens, whose time is that of reading the weights. Linears that share an input share a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Choice, Launcher, Program, ceil_div
from fp8_inductor.kernels.codegen.writer import Writer, indent
from fp8_inductor.kernels.formats import Block

_WARPGROUP_ROWS = 64


def run(
    inputs: Sequence[Any],
    launcher: Launcher,
    tile: Tile,
    dtype: torch.dtype,
    has_bias: bool,
    formats: Sequence[Block] = ("row", "row"),
) -> list[Any]:
    """`inputs` are the input and its scales, then each linear's weight, scales and bias. All are contiguous."""
    tokens, depth = launcher.layout(inputs[0]).sizes
    writer = Writer(Program(tokens, 0, 1, ()), inputs, launcher)
    results, selection, blocks = [], [], 0
    for first in range(2, len(inputs), 3 if has_bias else 2):
        width = int(writer.layouts[first].sizes[0])
        results.append(launcher.empty((tokens, width), dtype))
        lines = [
            f"block = tl.program_id(0) % BLOCKS - {blocks}",
            f"width = tl.full((), {width}, tl.int32)",
            # A stored weight's buffer is uint8.
            f"weight = {writer.input(first)}.to(tl.pointer_type({TRITON_TYPES[inputs[first].dtype]}))",
            f"scales = {writer.input(first + 1)}",
            f"scale_step = tl.full((), {int(formats[1] == 'row')}, tl.int32)",
            *([f"bias = {writer.input(first + 2)}"] if has_bias else []),
            f"out = {writer.argument('out', results[-1])}",
        ]
        selection += [f"if tl.program_id(0) % BLOCKS >= {blocks}:", *indent(lines)] if blocks else lines
        blocks += int(ceil_div(width, tile.n))
    # The tensor cores want 64 rows on the left, which the weights can give where the tokens cannot.
    turned = tile.m < _WARPGROUP_ROWS <= tile.n
    body = [
        *selection,
        "row = (tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]",
        f"row_ok = row < {writer.rows}",
        "column = block * BLOCK + tl.arange(0, BLOCK)",
        "channel = tl.minimum(column, width - 1)",
        # Loaded first, so that their latency passes during the loop.
        f"row_scale = tl.load({writer.input(1)} + row * {int(formats[0] == 'row')}, row_ok)",
        "column_scale = tl.load(scales + channel * scale_step)[None, :]",
        f"total = tl.zeros({'(BLOCK, ROWS)' if turned else '(ROWS, BLOCK)'}, tl.float32)",
        f"for k in range(0, {depth}, DEPTH):",
        "    inner = k + tl.arange(0, DEPTH)[None, :]",
        f"    inner_ok = (inner < {depth}) | ({depth} % DEPTH == 0)",
        f"    a = tl.load({writer.input(0)} + row * {depth} + inner, row_ok & inner_ok, other=0.0)",
        f"    b = tl.load(weight + channel.to(tl.int64)[:, None] * {depth} + inner, inner_ok, other=0.0)",
        f"    total = tl.dot({'b, tl.trans(a)' if turned else 'a, tl.trans(b)'}, total)",
        f"result = {'tl.trans(total)' if turned else 'total'} * column_scale * row_scale",
        *(["result += tl.load(bias + channel).to(tl.float32)[None, :]"] if has_bias else []),
        "tl.store(out + row * width + column[None, :], result, row_ok & (column[None, :] < width))",
    ]
    constants = {"ROWS": tile.m, "BLOCK": tile.n, "DEPTH": tile.k, "BLOCKS": blocks}
    writer.launch(
        "fp8_stream", body, [Choice(constants, tile.warps, tile.stages, (blocks * ceil_div(tokens, tile.m),))]
    )
    return results
