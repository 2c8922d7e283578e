"""The sum of several scaled matmuls in one accumulator: the input gradient of linears that share their input.

Each term keeps its own scales. Between two terms, the accumulator moves from one's scale to the next's.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.pointwise import TRITON_TYPES
from fp8_inductor.kernels.program import Choice, Host, Program, ceil_div
from fp8_inductor.kernels.tuning import Tile
from fp8_inductor.kernels.writer import Writer, indent

VARIANT = "A"
# The least that a term's scale counts as, beside the largest. It keeps the accumulator finite.
_LEAST_SHARE = 2.0**-64


def _largest(names: Sequence[str]) -> str:
    return functools.reduce("larger({}, {})".format, names)


def _shares(writer: Writer, terms: range) -> list[str]:
    """Each term's scale is `share x a_top x b_top`. Multiplied out, tiny scales would underflow."""
    lines = ["row = top + tl.arange(0, ROWS)"]
    for i in terms:
        step = int(writer.layouts[4 * i + 1].sizes[0] != 1)
        lines.append(f"a_scale{i} = tl.load({writer.input(4 * i + 1)} + row * {step}, row < {writer.rows}, other=1.0)")
        lines.append(f"b_scale{i} = tl.load({writer.input(4 * i + 3)})")
    lines += [f"{side}_top = {_largest([f'{side}_scale{i}' for i in terms])}" for side in "ab"]
    ratios = "tl.div_rn(a_scale{0}, a_top) * tl.div_rn(b_scale{0}, b_top)"
    return lines + [f"share{i} = larger({ratios.format(i)}, {_LEAST_SHARE!r})" for i in terms]


def run(inputs: Sequence[Any], host: Host, tile: Tile, dtype: torch.dtype) -> list[Any]:
    """`inputs` are each term's a, a_scale, b and b_scale, all contiguous. A `b_scale` is one number throughout."""
    rows, width = host.layout(inputs[0]).sizes[0], int(host.layout(inputs[2]).sizes[0])
    writer = Writer(Program(rows, 0, width, ()), inputs, host)
    terms = range(len(inputs) // 4)
    depths = [int(writer.layouts[4 * i].sizes[1]) for i in terms]
    result = host.empty((rows, width), dtype)

    def describe(pointer: str, height: object, length: int, block: str) -> str:
        return f"tl.make_tensor_descriptor({pointer}, [{height}, {length}], [{length}, 1], [{block}])"

    head = [f"out_tiles = {describe(writer.argument('out', result), writer.rows, width, 'ROWS, PART')}"]
    for i, depth in enumerate(depths):
        head.append(f"a_tiles{i} = {describe(writer.input(4 * i), writer.rows, depth, 'ROWS, DEPTH')}")
        head.append(f"b_tiles{i} = {describe(writer.input(4 * i + 2), width, depth, 'BLOCK, DEPTH')}")
    place = [
        "tile_m, tile_n = swizzled(tile, tiles_m, tiles_n, SWIZZLE)",
        "top = tile_m * ROWS",
        "left = tile_n * BLOCK",
    ]
    zero = "total = tl.zeros((ROWS, BLOCK), tl.float32)"
    store = [
        "parts = column_parts(total, BLOCK // PART)",
        "for part in tl.static_range(BLOCK // PART):",
        f"    result = parts[part] * (share{terms[-1]} * b_top)[:, None] * a_top[:, None]",
        f"    out_tiles.store([top, left + part * PART], result.to({TRITON_TYPES[dtype]}))",
    ]
    body = [*head, f"tiles_m = tl.cdiv({writer.rows}, ROWS)", f"tiles_n = tl.cdiv({width}, BLOCK)"]
    if VARIANT == "A":
        each = [*place, *_shares(writer, terms), zero]
        for i, depth in enumerate(depths):
            each += [f"total *= tl.div_rn(share{i - 1}, share{i})[:, None]"] if i else []
            each += [
                f"for k in range(0, {depth}, DEPTH):",
                f"    total = tl.dot(a_tiles{i}.load([top, k]), tl.trans(b_tiles{i}.load([left, k])), total)",
            ]
        body += [
            "for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), num_stages=1):",
            *indent(each + store),
        ]
    else:
        ends = list(itertools.accumulate(int(ceil_div(depth, tile.k)) for depth in depths))
        step = [
            f"step = count % {ends[-1]}",
            "if step == 0:",
            f"    next_m, next_n = swizzled(tl.program_id(0) + count // {ends[-1]} * tl.num_programs(0), tiles_m, tiles_n, SWIZZLE)",
            "a_tiles, b_tiles, k = a_tiles0, b_tiles0, step",
        ]
        for i in terms[1:]:
            step += [
                f"if step >= {ends[i - 1]}:",
                f"    a_tiles, b_tiles, k = a_tiles{i}, b_tiles{i}, step - {ends[i - 1]}",
            ]
        step += [
            "total = tl.dot(a_tiles.load([next_m * ROWS, k * DEPTH]), tl.trans(b_tiles.load([next_n * BLOCK, k * DEPTH])), total)"
        ]
        ratio = (
            "tl.div_rn(share0, share1)"
            if len(terms) == 2
            else f"tl.where(step == {ends[0] - 1}, tl.div_rn(share0, share1), tl.div_rn(share1, share2))"
        )
        last = f"step == {ends[-1] - 1}"
        end = [
            f"tile = tl.program_id(0) + count // {ends[-1]} * tl.num_programs(0)",
            *place,
            *_shares(writer, terms),
            f"total *= tl.where({last}, share{terms[-1]} * b_top, {ratio})[:, None]",
            f"if {last}:",
            *indent([l.replace(f" * (share{terms[-1]} * b_top)[:, None]", "") for l in store] + [zero]),
        ]
        step += [f"if {' | '.join(f'(step == {e - 1})' for e in ends)}:", *indent(end)]
        body += [
            zero,
            "next_m, next_n = 0, 0",
            f"for count in range(tl.cdiv(tiles_m * tiles_n - tl.program_id(0), tl.num_programs(0)) * {ends[-1]}):",
            *indent(step),
        ]
    constants = {
        "ROWS": tile.m,
        "BLOCK": tile.n,
        "DEPTH": tile.k,
        "PART": tile.n // tile.parts,
        "SWIZZLE": tile.swizzle,
    }
    grid = (tile.resident * host.multiprocessors,)
    writer.launch("fp8_mm_sum", body, [Choice(constants, tile.warps, tile.stages, grid)])
    return [result]
