"""Several matmuls in one accumulator: the input gradients of siblings, and adapters' low-rank updates.

Each FP8 term keeps its own scales. Between two of them, the accumulator moves from one's scale to the next's. The
updates are added once it holds real values, and stay in their own dtype.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.functions import larger, swizzled
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.matmul.loops import add_tma_products, describe
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.kernels.triton_or_stub import tl, triton

TILE = Tile(128, 256, 128, stages=3, warps=8)


@triton.jit
def add_update(total: tl.tensor, update: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    # An update is (left, its strides, right, its strides, their rank, a factor).
    left, left_strides, right, right_strides = update[0], update[1], update[2], update[3]
    for first in range(0, update[4], 16):
        inner = first + tl.arange(0, 16).to(tl.int64)
        ok = (inner < update[4]) | (update[4] % 16 == 0)
        thin = tl.load(left + row[:, None] * left_strides[0] + inner[None, :] * left_strides[1], ok[None, :], 0.0)
        flat = tl.load(right + inner[:, None] * right_strides[0] + column[None, :] * right_strides[1], ok[:, None], 0.0)
        total = tl.dot((thin.to(tl.float32) * update[5]).to(thin.dtype), flat, total)
    return total


@triton.jit
def summed_matmul(
    out: tl.tensor, terms: tl.tuple, bias: tl.tensor, updates: tl.tuple, M: tl.tensor, N: tl.constexpr,
    SWIZZLE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # A term is (a, a's scales, b, b's scales, K, the steps from one of a's scales and of b's to the next).
    # Only a term that is alone may have scales that differ between b's rows.
    out_tiles = describe(out, M, N, (ROWS, BLOCK))
    a_tiles = [tl.make_tensor_descriptor(term[0], [M, term[4]], [term[4], 1], [ROWS, DEPTH]) for term in terms]
    b_tiles = [tl.make_tensor_descriptor(term[2], [N, term[4]], [term[4], 1], [BLOCK, DEPTH]) for term in terms]
    tiles_m, tiles_n = tl.cdiv(M, ROWS), tl.cdiv(N, BLOCK)
    # With one stage, the store reuses the main loops' shared memory.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), num_stages=1):
        tile_m, tile_n = swizzled(tile, tiles_m, tiles_n, SWIZZLE)
        top, left = (tile_m * ROWS).to(tl.int32), (tile_n * BLOCK).to(tl.int32)
        # What lies past an edge repeats the edge, and is never stored.
        row, column = top + tl.arange(0, ROWS), left + tl.arange(0, BLOCK)
        row = tl.minimum(row, M - 1)
        if N % BLOCK != 0:
            column = tl.minimum(column, N - 1)
        a_scales = [tl.load(term[1] + row * term[5]) for term in terms]
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        if len(terms) == 1:
            (total,) = add_tma_products((total,), a_tiles[0], (b_tiles[0],), (top, left), terms[0][4], True)
            total = total * tl.load(terms[0][3] + column * terms[0][6])[None, :] * a_scales[0][:, None]
        else:
            b_scales = [tl.load(term[3]) for term in terms]
            a_top, b_top = a_scales[0], b_scales[0]
            for i in tl.static_range(1, len(terms)):
                a_top, b_top = larger(a_top, a_scales[i]), larger(b_top, b_scales[i])
            shares = ()
            for i in tl.static_range(len(terms)):
                # A term's scale is share x a_top x b_top: multiplied out, tiny scales would underflow.
                # The floor keeps the accumulator finite.
                shares += (larger(tl.div_rn(a_scales[i], a_top) * tl.div_rn(b_scales[i], b_top), 2.0**-64),)
            for i in tl.static_range(len(terms)):
                if i > 0:
                    total *= tl.div_rn(shares[i - 1], shares[i])[:, None]
                (total,) = add_tma_products((total,), a_tiles[i], (b_tiles[i],), (top, left), terms[i][4], True)
            total = total * shares[len(terms) - 1][:, None] * b_top * a_top[:, None]
        if bias is not None:
            total += tl.load(bias + column).to(tl.float32)[None, :]
        for i in tl.static_range(len(updates)):
            total = add_update(total, updates[i], row.to(tl.int64), column.to(tl.int64))
        out_tiles.store([top, left], total.to(out_tiles.dtype))


def run(
    inputs: Sequence[Any], launcher: Launcher, likes: Sequence[ScaledMatmul], factors: Sequence[float]
) -> list[Any]:
    """`inputs` are each term's a, a_scale, b, b_scale and any bias, all contiguous; then each update's matrices.

    `likes` are the terms, for all but their tensors. Only the first may have a bias.
    """
    rest = iter(inputs)
    rows, width = (launcher.layout(inputs[i]).sizes[0] for i in (0, 2))
    terms = []
    for like in likes:
        operands = [*itertools.islice(rest, 4)]
        steps = int(like.a_block == "row"), int(like.b_block == "row")
        terms.append((*operands, launcher.layout(operands[0]).sizes[1], *steps))
    bias = None if likes[0].bias is None else next(rest)
    updates = []
    for factor, left, right in zip(factors, rest, rest, strict=True):
        thin, flat = launcher.layout(left), launcher.layout(right)
        updates.append((left, thin.strides, right, flat.strides, thin.sizes[1], factor))
    result = launcher.empty((rows, width), likes[0].dtype)
    config = LaunchConfig(TILE.constants, (launcher.multiprocessors,), TILE.warps, TILE.stages)
    launch_fixed("fp8_mm_sum", summed_matmul, launcher, config, result, terms, bias, updates, rows, width, TILE.swizzle)
    return [result]
