"""The sum of several scaled matmuls in one accumulator: the input gradient of linears that share their input.

Each term keeps its own scales. Between two terms, the accumulator moves from one's scale to the next's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.functions import larger, swizzled
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.formats import Block
from fp8_inductor.kernels.matmul.loops import add_tma_products, describe
from fp8_inductor.kernels.triton_or_stub import tl, triton

TILE = Tile(128, 256, 128, stages=3, warps=8)


@triton.jit
def summed_matmul(
    out: tl.tensor, terms: tl.tuple, M: tl.tensor, N: tl.constexpr, SWIZZLE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # A term is (a, a's scales, b, b's scale, K, the step from one of a's scales to the next).
    out_tiles = describe(out, M, N, (ROWS, BLOCK))
    a_tiles = [tl.make_tensor_descriptor(term[0], [M, term[4]], [term[4], 1], [ROWS, DEPTH]) for term in terms]
    b_tiles = [tl.make_tensor_descriptor(term[2], [N, term[4]], [term[4], 1], [BLOCK, DEPTH]) for term in terms]
    tiles_m, tiles_n = tl.cdiv(M, ROWS), tl.cdiv(N, BLOCK)
    # With one stage, the store reuses the main loops' shared memory.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), num_stages=1):
        tile_m, tile_n = swizzled(tile, tiles_m, tiles_n, SWIZZLE)
        top, left = (tile_m * ROWS).to(tl.int32), (tile_n * BLOCK).to(tl.int32)
        row = top + tl.arange(0, ROWS)
        a_scales = [tl.load(term[1] + row * term[5], row < M, other=1.0) for term in terms]
        b_scales = [tl.load(term[3]) for term in terms]
        a_top, b_top = a_scales[0], b_scales[0]
        for i in tl.static_range(1, len(terms)):
            a_top, b_top = larger(a_top, a_scales[i]), larger(b_top, b_scales[i])
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        shares = ()
        for i in tl.static_range(len(terms)):
            # A term's scale is share x a_top x b_top: multiplied out, tiny scales would underflow.
            # The floor keeps the accumulator finite.
            shares += (larger(tl.div_rn(a_scales[i], a_top) * tl.div_rn(b_scales[i], b_top), 2.0**-64),)
        for i in tl.static_range(len(terms)):
            if i > 0:
                total *= tl.div_rn(shares[i - 1], shares[i])[:, None]
            (total,) = add_tma_products((total,), a_tiles[i], (b_tiles[i],), (top, left), terms[i][4], True)
        result = total * shares[len(terms) - 1][:, None] * b_top * a_top[:, None]
        out_tiles.store([top, left], result.to(out_tiles.dtype))


def run(inputs: Sequence[Any], launcher: Launcher, dtype: torch.dtype, blocks: Sequence[Block]) -> list[Any]:
    """`inputs` are each term's a, a_scale, b and b_scale, all contiguous. A `b_scale` is one number throughout."""
    rows, width = (launcher.layout(inputs[i]).sizes[0] for i in (0, 2))
    terms = [
        (*inputs[4 * i : 4 * i + 4], launcher.layout(inputs[4 * i]).sizes[1], int(block == "row"))
        for i, block in enumerate(blocks)
    ]
    result = launcher.empty((rows, width), dtype)
    config = LaunchConfig(TILE.constants, (launcher.multiprocessors,), TILE.warps, TILE.stages)
    launch_fixed("fp8_mm_sum", summed_matmul, launcher, config, result, terms, rows, width, TILE.swizzle)
    return [result]
