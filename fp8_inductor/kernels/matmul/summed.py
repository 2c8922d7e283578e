"""The sum of several scaled matmuls in one accumulator: the input gradient of linears that share their input.

Each term keeps its own scales. Between two terms, the accumulator moves from one's scale to the next's.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Choice, Launcher, Program
from fp8_inductor.kernels.codegen.writer import Writer, indent
from fp8_inductor.kernels.formats import Block

TILE = Tile(128, 256, 128, 3, 8)
# The least that a term's scale counts as, beside the largest. It keeps the accumulator finite.
_LEAST_SHARE = 2.0**-64


def _largest(names: Sequence[str]) -> str:
    return functools.reduce("larger({}, {})".format, names)


def _shares(writer: Writer, blocks: Sequence[Block]) -> list[str]:
    """Each term's scale is `share x a_top x b_top`. Multiplied out, tiny scales would underflow."""
    terms = range(len(blocks))
    lines = ["row = top + tl.arange(0, ROWS)"]
    for i in terms:
        step = int(blocks[i] == "row")
        lines.append(f"a_scale{i} = tl.load({writer.input(4 * i + 1)} + row * {step}, row < {writer.rows}, other=1.0)")
        lines.append(f"b_scale{i} = tl.load({writer.input(4 * i + 3)})")
    lines += [f"{side}_top = {_largest([f'{side}_scale{i}' for i in terms])}" for side in "ab"]
    ratios = "tl.div_rn(a_scale{0}, a_top) * tl.div_rn(b_scale{0}, b_top)"
    return lines + [f"share{i} = larger({ratios.format(i)}, {_LEAST_SHARE!r})" for i in terms]


def run(inputs: Sequence[Any], launcher: Launcher, dtype: torch.dtype, blocks: Sequence[Block]) -> list[Any]:
    """`inputs` are each term's a, a_scale, b and b_scale, all contiguous. A `b_scale` is one number throughout."""
    rows, width = launcher.layout(inputs[0]).sizes[0], int(launcher.layout(inputs[2]).sizes[0])
    writer = Writer(Program(rows, 0, width, ()), inputs, launcher)
    terms = range(len(inputs) // 4)
    result = launcher.empty((rows, width), dtype)

    def describe(pointer: str, height: object, length: object, block: str) -> str:
        return f"tl.make_tensor_descriptor({pointer}, [{height}, {length}], [{length}, 1], [{block}])"

    head = [f"out_tiles = {describe(writer.argument('out', result), writer.rows, width, 'ROWS, BLOCK')}"]
    tile = [
        f"tile_m, tile_n = swizzled(tile, tiles_m, tiles_n, {TILE.swizzle})",
        "top = tile_m * ROWS",
        "left = tile_n * BLOCK",
        *_shares(writer, blocks),
        "total = tl.zeros((ROWS, BLOCK), tl.float32)",
    ]
    for i in terms:
        depth = writer.extent(writer.layouts[4 * i].sizes[1])
        head.append(f"a_tiles{i} = {describe(writer.input(4 * i), writer.rows, depth, 'ROWS, DEPTH')}")
        head.append(f"b_tiles{i} = {describe(writer.input(4 * i + 2), width, depth, 'BLOCK, DEPTH')}")
        tile += [f"total *= tl.div_rn(share{i - 1}, share{i})[:, None]"] if i else []
        tile += [
            f"for k in range(0, {depth}, DEPTH):",
            f"    total = tl.dot(a_tiles{i}.load([top, k]), tl.trans(b_tiles{i}.load([left, k])), total)",
        ]
    tile += [
        f"result = total * share{terms[-1]}[:, None] * b_top * a_top[:, None]",
        f"out_tiles.store([top, left], result.to({TRITON_TYPES[dtype]}))",
    ]
    body = [
        *head,
        f"tiles_m = tl.cdiv({writer.rows}, ROWS)",
        f"tiles_n = tl.cdiv({width}, BLOCK)",
        # With one stage, the store reuses the main loops' shared memory.
        "for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), num_stages=1):",
        *indent(tile),
    ]
    constants = {"ROWS": TILE.m, "BLOCK": TILE.n, "DEPTH": TILE.k}
    writer.launch("fp8_mm_sum", body, [Choice(constants, TILE.warps, TILE.stages, (launcher.multiprocessors,))])
    return [result]
