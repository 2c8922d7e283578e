"""The matmul for few tokens, whose time is that of reading the weights. Linears that share an input share a launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.functions import pick
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.matmul.loops import pointer_product
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def one_token_product(a: tl.tensor, b: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    # As `pointer_product`, in fp32 and without tensor cores. A program then needs only a few of the weight's rows.
    total = tl.zeros((b.shape[0], DEPTH), tl.float32)
    for k in range(0, K, DEPTH):
        inner = k + tl.arange(0, DEPTH)[None, :]
        inner_ok = (inner < K) | (K % DEPTH == 0)
        weights = tl.load(b + inner, inner_ok, other=0.0, eviction_policy="evict_first")
        total += weights.to(tl.float32) * tl.load(a + inner, inner_ok, other=0.0).to(tl.float32)
    return tl.sum(total, 1)[None, :]


@triton.jit
def streaming_matmul(
    outs: tl.tuple, a: tl.tensor, a_scales: tl.tensor, linears: tl.tuple, tokens: tl.tensor, K: tl.constexpr,
    EDGES: tl.constexpr, A_STEP: tl.constexpr, B_STEP: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Linear i has the column blocks from EDGES[i] to EDGES[i + 1]. It is (weight, scales) or (weight, scales, bias).
    # Its output is (result, width), or (result, width, rows) where the weight lacks padding that the result has.
    PITCH: tl.constexpr = (K + 15) // 16 * 16  # The input is always padded.
    block, index, first = tl.program_id(0) % EDGES[len(outs)], 0, 0
    for i in tl.static_range(1, len(outs)):
        if block >= EDGES[i]:
            index, first = i, EDGES[i]
    output = pick(outs, index)
    out, width, rows = output[0], output[1], output[len(output) - 1]
    linear = pick(linears, index)
    row = (tl.program_id(0) // EDGES[len(outs)] * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (block - first) * BLOCK + tl.arange(0, BLOCK)
    channel = tl.minimum(column, rows - 1)
    # Loaded first, so that their latency passes during the loop.
    row_scale = tl.load(a_scales + row * A_STEP, row < tokens)
    column_scale = tl.load(linear[1] + channel * B_STEP)[None, :]
    inputs, weights = a + row * PITCH, linear[0] + channel.to(tl.int64)[:, None] * K
    if ROWS == 1:
        total = one_token_product(inputs, weights, K, DEPTH)
    else:
        total = pointer_product(inputs, row < tokens, weights, K, DEPTH)
    result = total * column_scale * row_scale
    if len(linear) == 3:
        result += tl.load(linear[2] + channel).to(tl.float32)[None, :]
    if len(output) == 3:
        result = tl.where(column[None, :] < rows, result, 0.0)
    tl.store(out + row * width + column[None, :], result, (row < tokens) & (column[None, :] < width))


def run(
    inputs: Sequence[Any], launcher: Launcher, tile: Tile, like: ScaledMatmul, widths: Sequence[int] = ()
) -> list[Any]:
    """`inputs` are the input and its scales, then each linear's weight, scales and bias. All are contiguous.

    `like` is any one of the matmuls, for what they have in common. `widths` are the results', if they are padded.
    """
    tokens, depth = launcher.layout(inputs[0]).sizes[0], launcher.layout(inputs[2]).sizes[1]
    step = 2 if like.bias is None else 3
    linears = [inputs[first : first + step] for first in range(2, len(inputs), step)]
    rows = [int(launcher.layout(linear[0]).sizes[0]) for linear in linears]
    widths = list(widths or rows)
    sizes = zip(widths) if widths == rows else zip(widths, rows, strict=True)
    outs = [(launcher.empty((tokens, each[0]), like.dtype), *each) for each in sizes]
    edges = [0, *itertools.accumulate(ceil_div(width, tile.n) for width in widths)]
    constants = {"A_STEP": int(like.a_block == "row"), "B_STEP": int(like.b_block == "row"), **tile.constants}
    config = LaunchConfig(constants, (edges[-1] * ceil_div(tokens, tile.m),), tile.warps, tile.stages)
    launch_fixed("fp8_stream", streaming_matmul, launcher, config, outs, *inputs[:2], linears, tokens, depth, edges)
    return [out[0] for out in outs]
