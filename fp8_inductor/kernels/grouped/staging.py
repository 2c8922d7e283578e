"""Lays a weight gradient's operands out for the tensor cores, which sum only along rows of bytes.

Each group's tokens are cut into blocks of 128, the last one filled up with zeros, and each block is stored transposed,
under its group's common scale. There are at most tokens / 128 + groups blocks, so no size goes to the host.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fp8_inductor.kernels.triton_or_stub import tl, triton

BLOCK = 128
_CHUNK = 4096  # scales that the plan reads at a time
_COLUMNS, _WARPS = 128, 4


class Staged(NamedTuple):
    a: Tensor  # [blocks, columns, 128]
    b: Tensor
    scale: Tensor  # of each group's product
    schedule: Tensor  # a counter at zero, then each group's number, first block and blocks, from the longest down


@triton.jit
def fp8_grouped_plan(
    a_scale: tl.tensor, b_scale: tl.tensor, ends: tl.tensor, out_scale: tl.tensor, out_schedule: tl.tensor,
    out_blocks: tl.tensor, groups: tl.tensor, length: tl.tensor, bound: tl.tensor,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    group, other = tl.program_id(0), tl.arange(0, GROUPS)
    starts = tl.minimum(tl.maximum(tl.load(ends + other - 1, (other > 0) & (other < groups), 0), 0), length)
    stops = tl.maximum(tl.minimum(tl.load(ends + other, other < groups, 0), length), starts)
    counts = (stops - starts + BLOCK - 1) // BLOCK
    start, end = tl.sum(tl.where(other == group, starts, 0)), tl.sum(tl.where(other == group, stops, 0))
    first, count = tl.sum(tl.where(other < group, counts, 0)), (end - start + BLOCK - 1) // BLOCK
    rank = tl.sum(((counts > count) | ((counts == count) & (other < group))).to(tl.int32))
    tl.store(out_schedule, 0, group == 0)
    tl.store(out_schedule + 1 + 3 * rank, group)
    tl.store(out_schedule + 2 + 3 * rank, first)
    tl.store(out_schedule + 3 + 3 * rank, count)
    # As integers, positive floats keep their order, and NaN is the largest.
    largest = tl.full((CHUNK,), 1 << 23, tl.int32)
    for top in range(start, end, CHUNK):
        row = top + tl.arange(0, CHUNK)
        product = tl.load(a_scale + row, row < end, 0.0) * tl.load(b_scale + row, row < end, 0.0)
        largest = tl.maximum(largest, product.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.store(out_scale + group, tl.max(largest).to(tl.float32, bitcast=True))
    # The last group also takes the spare blocks, which start after its end.
    stop = tl.where(group == groups - 1, bound, tl.minimum(first + count, bound))
    for top in range(first, stop, BLOCK):
        block = top + tl.arange(0, BLOCK)
        tl.store(out_blocks + 3 * block, start + (block - first) * BLOCK, block < stop)
        tl.store(out_blocks + 3 * block + 1, end, block < stop)
        tl.store(out_blocks + 3 * block + 2, group, block < stop)


@triton.jit
def _turn(
    q: tl.tensor, rows: tl.tensor, sources: tl.tensor, out: tl.tensor, width: tl.tensor, block: tl.tensor,
    left: tl.tensor, row: tl.tensor, row_ok: tl.tensor, factor: tl.tensor, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if rows is not None:
        row = tl.load(rows + row, row_ok, 0).to(tl.int32)
        row = tl.minimum(tl.maximum(row + tl.where(row < 0, sources, 0), 0), sources - 1)
    column = left + tl.arange(0, COLUMNS)[None, :]
    held = tl.load(q + row.to(tl.int64) * width + column, row_ok & (column < width), 0.0)
    moved = (held.to(tl.float32) * factor).to(held.dtype)
    where = out + (block.to(tl.int64) * width + column) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tl.store(where, moved, column < width)


@triton.jit
def fp8_grouped_blocks(
    a: tl.tensor, a_scale: tl.tensor, a_rows: tl.tensor, b: tl.tensor, b_scale: tl.tensor, b_rows: tl.tensor,
    scale: tl.tensor, blocks: tl.tensor, out_a: tl.tensor, out_b: tl.tensor, a_sources: tl.tensor, b_sources: tl.tensor,
    A_WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    A_TILES: tl.constexpr = (A_WIDTH + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = A_TILES + (B_WIDTH + COLUMNS - 1) // COLUMNS
    block, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    top, end, group = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
    if top < end:
        row = top + tl.arange(0, BLOCK)[:, None]
        row_ok = row < end
        # As `reference.align` splits it.
        shift = tl.load(a_scale + row, row_ok, 0.0) * tl.load(b_scale + row, row_ok, 0.0) / tl.load(scale + group)
        exponent = tl.maximum(shift.to(tl.int32, bitcast=True) >> 23, 1)
        root = ((exponent + 128) >> 1 << 23).to(tl.float32, bitcast=True)
        if tile < A_TILES:
            left = tile * COLUMNS
            _turn(a, a_rows, a_sources, out_a, A_WIDTH, block, left, row, row_ok, shift / root, BLOCK, COLUMNS)
        else:
            left = (tile - A_TILES) * COLUMNS
            _turn(b, b_rows, b_sources, out_b, B_WIDTH, block, left, row, row_ok, root, BLOCK, COLUMNS)


def stage(
    a: Tensor, a_scale: Tensor, a_rows: Tensor | None, b: Tensor, b_scale: Tensor, b_rows: Tensor | None, ends: Tensor
) -> Staged:
    """All are contiguous, and each scale has one value for each sorted row."""
    groups, length, widths = ends.size(0), a_scale.size(0), (a.size(1), b.size(1))
    bound = (length + min(groups, length) * (BLOCK - 1)) // BLOCK
    blocks = ends.new_empty((bound, 3))
    turned = (each.new_empty((bound, each.size(1), BLOCK)) for each in (a, b))
    staged = Staged(next(turned), next(turned), a_scale.new_empty(groups), ends.new_empty(1 + 3 * groups))
    plan = staged.scale, staged.schedule, blocks, groups, length, bound
    fp8_grouped_plan[(groups,)](
        a_scale, b_scale, ends, *plan, triton.next_power_of_2(groups), BLOCK, _CHUNK, num_warps=8
    )
    tiles = sum(-(-width // _COLUMNS) for width in widths)
    tensors = a, a_scale, a_rows, b, b_scale, b_rows, staged.scale, blocks, staged.a, staged.b
    fp8_grouped_blocks[(bound * tiles,)](*tensors, a.size(0), b.size(0), *widths, BLOCK, _COLUMNS, num_warps=_WARPS)
    return staged
