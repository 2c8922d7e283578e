"""The scaled matmul: persistent, with TMA, and with scales and bias in its epilogue.

`lowering` makes an Inductor template of it. `run` launches it without Inductor, so tuning needs one compile per tile.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.functions import column_parts
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.matmul.loops import describe, persistent_matmul
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def scale_and_store(
    totals: tl.tuple, entry: tl.tensor, tile_m: tl.tensor, tile_n: tl.tensor, out: tl.tensor, a_scales: tl.tensor,
    b_scales: tl.tensor, bias: tl.tensor, M: tl.tensor, N: tl.tensor,
    A_ROWWISE: tl.constexpr, B_ROWWISE: tl.constexpr, PART: tl.constexpr, TMA_STORE: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = totals[0].shape[0]
    BLOCK: tl.constexpr = totals[0].shape[1]
    row = tile_m * ROWS + tl.arange(0, ROWS)
    a_scale = tl.load(a_scales + entry * M + row, row < M)[:, None] if A_ROWWISE else tl.load(a_scales + entry)
    parts = column_parts(totals[0], BLOCK // PART)
    for part in tl.static_range(BLOCK // PART):
        left = tile_n * BLOCK + part * PART
        column = left + tl.arange(0, PART)
        scale = tl.load(b_scales + entry * N + column, column < N)[None, :] if B_ROWWISE else tl.load(b_scales + entry)
        result = parts[part] * scale * a_scale
        if bias is not None:
            result += tl.load(bias + column, column < N).to(tl.float32)[None, :]
        if TMA_STORE:
            out.store([tile_m * ROWS, left], result.to(out.dtype))
        else:
            starts = out + (entry.to(tl.int64) * M + row[:, None]) * N
            tl.store(starts + column[None, :], result, (row[:, None] < M) & (column[None, :] < N))


@triton.jit
def scaled_matmul(
    out: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, bias: tl.tensor,
    sizes: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PART: tl.constexpr,
    SWIZZLE: tl.constexpr, PROGRAMS: tl.constexpr, FLATTEN: tl.constexpr, FAST: tl.constexpr,
    A_ROWWISE: tl.constexpr, B_ROWWISE: tl.constexpr, TMA_STORE: tl.constexpr,
) -> None:  # fmt: skip
    result = describe(out, sizes[1], sizes[2], (BLOCK_M, PART)) if TMA_STORE else out
    persistent_matmul(
        a, (b,), sizes, scale_and_store,
        (result, a_scales, b_scales, bias, sizes[1], sizes[2], A_ROWWISE, B_ROWWISE, PART, TMA_STORE),
        (BLOCK_M, BLOCK_N, BLOCK_K), SWIZZLE, PROGRAMS, FLATTEN, FAST,
    )  # fmt: skip


def constants(mm: ScaledMatmul, tile: Tile, multiprocessors: int, aligned_rows: bool) -> dict[str, int]:
    """In `scaled_matmul`'s order. `aligned_rows` says that the result's width is a multiple of 8."""
    return {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        # Tiles are sized for results of two bytes. A part of fp32 fits the same shared memory at half the width.
        "PART": tile.n // (tile.parts * mm.dtype.itemsize // 2),
        "SWIZZLE": tile.swizzle,
        "PROGRAMS": tile.resident * multiprocessors,
        "FLATTEN": tile.resident == 1,  # it takes shared memory that two programs cannot spare
        "FAST": mm.fast,
        "A_ROWWISE": mm.a_block == "row",
        "B_ROWWISE": mm.b_block == "row",
        "TMA_STORE": aligned_rows and len(mm.a.shape) == 2,
    }


def run(mm: ScaledMatmul, launcher: Launcher, tile: Tile) -> torch.Tensor:
    """`reference.scaled_mm`, of contiguous and aligned tensors."""
    (*batch, m, k), n = mm.a.shape, mm.b.size(-2)
    result: Any = launcher.empty((*batch, m, n), mm.dtype)
    held = constants(mm, tile, launcher.multiprocessors, n % 8 == 0)
    programs = min(held["PROGRAMS"], math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n))
    config = LaunchConfig(held, (programs,), tile.warps, tile.stages)
    launch_fixed("fp8_template", scaled_matmul, launcher, config, result, *mm[:5], (math.prod(batch), m, n, k))
    return result
