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
def streaming_matmul(
    outs: tl.tuple, a: tl.tensor, a_scales: tl.tensor, linears: tl.tuple, tokens: tl.tensor, K: tl.constexpr,
    EDGES: tl.constexpr, A_STEP: tl.constexpr, B_STEP: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Linear i has the column blocks from EDGES[i] to EDGES[i + 1]. It is (weight, scales) or (weight, scales, bias).
    block, index, first = tl.program_id(0) % EDGES[len(outs)], 0, 0
    for i in tl.static_range(1, len(outs)):
        if block >= EDGES[i]:
            index, first = i, EDGES[i]
    out, width = pick(outs, index)
    linear = pick(linears, index)
    row = (tl.program_id(0) // EDGES[len(outs)] * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (block - first) * BLOCK + tl.arange(0, BLOCK)
    channel = tl.minimum(column, width - 1)
    # Loaded first, so that their latency passes during the loop.
    row_scale = tl.load(a_scales + row * A_STEP, row < tokens)
    column_scale = tl.load(linear[1] + channel * B_STEP)[None, :]
    total = pointer_product(a + row * K, row < tokens, linear[0] + channel.to(tl.int64)[:, None] * K, K, DEPTH)
    result = total * column_scale * row_scale
    if len(linear) == 3:
        result += tl.load(linear[2] + channel).to(tl.float32)[None, :]
    tl.store(out + row * width + column[None, :], result, (row < tokens) & (column[None, :] < width))


def run(inputs: Sequence[Any], launcher: Launcher, tile: Tile, like: ScaledMatmul) -> list[Any]:
    """`inputs` are the input and its scales, then each linear's weight, scales and bias. All are contiguous.

    `like` is any one of the matmuls, for what they have in common.
    """
    tokens, depth = launcher.layout(inputs[0]).sizes
    step = 2 if like.bias is None else 3
    linears = [inputs[first : first + step] for first in range(2, len(inputs), step)]
    widths = [int(launcher.layout(linear[0]).sizes[0]) for linear in linears]
    outs = [(launcher.empty((tokens, width), like.dtype), width) for width in widths]
    edges = [0, *itertools.accumulate(ceil_div(width, tile.n) for width in widths)]
    constants = {"A_STEP": int(like.a_block == "row"), "B_STEP": int(like.b_block == "row"), **tile.constants}
    config = LaunchConfig(constants, (edges[-1] * ceil_div(tokens, tile.m),), tile.warps, tile.stages)
    launch_fixed("fp8_stream", streaming_matmul, launcher, config, outs, *inputs[:2], linears, tokens, depth, edges)
    return [tensor for tensor, _ in outs]
