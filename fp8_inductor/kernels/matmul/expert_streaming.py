"""The matmuls of experts that have few tokens each. Their time is that of reading the weights of the chosen ones.

One program takes some rows of one expert and a band of its channels. It finds that expert from the ends of sorted
groups, or from its row's own index. Nothing is padded, and an expert with no tokens is never read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher, ceil_div, is_static
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.formats import BLOCK, Block
from fp8_inductor.kernels.matmul.streaming import one_token_product
from fp8_inductor.kernels.matmul.table import Kernel, Picker, Problem
from fp8_inductor.kernels.triton_or_stub import tl, triton

FEW_ROWS_EACH = 64  # on average. With more, the tensor cores' time is no longer hidden behind the weights'
STREAMED = Kernel("streaming experts {tile}", ("a Hopper GPU", "Triton", "our own kernels"))


class Operands(NamedTuple):
    """All contiguous. Sorted rows come with `ends` and a scale for each. Otherwise `experts` has each row's."""

    a: Any
    a_scale: Any
    b: Any
    b_scale: Any
    ends: Any = None
    experts: Any = None
    a_rows: Any = None  # the row of `a` that each sorted row is
    bias: Any = None


@dataclass(frozen=True)
class Form:
    tile: Tile
    dtype: torch.dtype
    a_block: Block
    b_block: Block
    fast: bool = False
    repeats: int = 1  # neighbouring rows that are one row of `a`


@triton.jit
def rows_of_group(
    ends: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    # Each group is cut into tiles of its own. Returns a tile's expert, first row and group's end: zeros past the last.
    each = tl.arange(0, SLOTS)
    stops = tl.load(ends + each, each < EXPERTS, other=0).to(tl.int32)
    starts = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), other=0).to(tl.int32)
    tiles = tl.cdiv(stops - starts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    first = tl.max(tl.where(mine, starts + within * ROWS, 0), 0)
    return tl.max(tl.where(mine, each, 0), 0), first, tl.max(tl.where(mine, stops, 0), 0)


@triton.jit
def expert_product(
    a: tl.tensor, a_ok: tl.tensor, b: tl.tensor, block_scales: tl.tensor, K: tl.constexpr,
    DEPTH: tl.constexpr, FAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # `a` and `b` point to the starts of rows, as [rows, 1]. The weights go on the left, where 64 rows are needed.
    total = tl.zeros((b.shape[0], a.shape[0]), tl.float32)
    for step in range(tl.cdiv(K, DEPTH)):
        inner = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        inner_ok = (inner < K) | (K % DEPTH == 0)
        weights, tokens = tl.load(b + inner, inner_ok, other=0.0), tl.load(a + inner, a_ok & inner_ok, other=0.0)
        if block_scales is None:
            total = tl.dot(weights, tl.trans(tokens), total, max_num_imprecise_acc=None if FAST else DEPTH)
        else:
            total += tl.dot(weights, tl.trans(tokens)) * tl.load(block_scales + step)
    return tl.trans(total)


@triton.jit
def streamed_experts(
    out: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, ends: tl.tensor,
    experts: tl.tensor, a_rows: tl.tensor, bias: tl.tensor, count: tl.tensor,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, REPEATS: tl.constexpr,
    A_STEP: tl.constexpr, B_STEP: tl.constexpr, IN_BLOCKS: tl.constexpr, FAST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, band = tl.program_id(0) // tl.cdiv(N, BLOCK), tl.program_id(0) % tl.cdiv(N, BLOCK)
    if ends is None:
        named = tl.load(experts + tile)
        expert = tl.minimum(tl.maximum(tl.where(named < 0, named + EXPERTS, named), 0), EXPERTS - 1)
        first, stop = tile, tile + 1
    else:
        expert, first, stop = rows_of_group(ends, tile, EXPERTS, SLOTS, ROWS)
    if first < stop:
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        row_ok = row < tl.minimum(stop, count)
        source = row // REPEATS if a_rows is None else tl.load(a_rows + row, row_ok, other=0).to(tl.int64)
        column = band * BLOCK + tl.arange(0, BLOCK)
        channel = expert.to(tl.int64) * N + tl.minimum(column, N - 1)
        # Loaded first, so that their latency passes during the loop.
        row_scale = tl.load(a_scales + row // REPEATS * A_STEP, row_ok)
        if ends is None:  # An expert that does not exist gives NaN.
            row_scale = tl.where((named >= -EXPERTS) & (named < EXPERTS), row_scale, float("nan"))
        tokens, weights = a + source * K, b + channel[:, None] * K
        if IN_BLOCKS:  # whose side is DEPTH
            blocks = b_scales + (expert * tl.cdiv(N, DEPTH) + band * BLOCK // DEPTH) * tl.cdiv(K, DEPTH)
            result = expert_product(tokens, row_ok, weights, blocks, K, DEPTH, FAST) * row_scale
        else:
            column_scale = tl.load(b_scales + channel * B_STEP + expert * (1 - B_STEP))[None, :]
            if ROWS == 1:
                total = one_token_product(tokens, weights, K, DEPTH)
            else:
                total = expert_product(tokens, row_ok, weights, None, K, DEPTH, FAST)
            result = total * column_scale * row_scale
        if bias is not None:
            result += tl.load(bias + channel).to(tl.float32)[None, :]
        tl.store(out + row * N + column[None, :], result, row_ok & (column[None, :] < N))


def is_few(rows: Any, experts: Any) -> bool:
    """In every call: a short example says nothing of the batches that a dynamic graph will serve."""
    return isinstance(experts, int) and bool(statically_known_true(rows <= FEW_ROWS_EACH * experts))


def can_stream(target: Target | None, picker: Picker) -> bool:
    return not STREAMED.refusal(Problem((0, 0, 0)), target, picker)


def tile_for(rows_each: float, block: Block) -> Tile:
    """For experts with so many rows on average. A tile has room for twice as many, since groups are uneven."""
    if rows_each > FEW_ROWS_EACH:
        return Tile(128, 128, BLOCK, 4, 8, tma=False)
    height = next((height for height in (16, 32) if 2 * rows_each <= height), 64)
    if block == "block" or height == 64:
        return Tile(height, 64, BLOCK, 6 if height == 16 else 4, 4, tma=False)
    return Tile(height, 64, 256, 4, 4, tma=False)


def _config(count: Extent, stack: Sequence[Extent], is_sorted: bool, form: Form) -> LaunchConfig:
    (experts, n, k), tile = map(int, stack), form.tile
    tiles = count
    if is_sorted:  # Each expert that has a row may end in a tile that is not full.
        tiles = ceil_div(count, tile.m) + experts
        tiles = min(tiles, count) if is_static(count) else tiles
    constants = {"EXPERTS": experts, "SLOTS": 1 << (experts - 1).bit_length(), "N": n, "K": k, "REPEATS": form.repeats}
    constants |= {"A_STEP": int(form.a_block == "row"), "B_STEP": int(form.b_block == "row")}
    constants |= {"IN_BLOCKS": int(form.b_block == "block"), "FAST": int(form.fast), **tile.constants}
    return LaunchConfig(constants, (tiles * ceil_div(n, tile.n),), tile.warps, tile.stages)


def _one_for_each_row(operands: Operands) -> Any:
    return next(each for each in (operands.experts, operands.a_rows, operands.a) if each is not None)


def run(inputs: Sequence[Any], launcher: Launcher, names: Sequence[str], form: Form) -> list[Any]:
    """`names` says which of the `Operands` the inputs are."""
    operands = Operands(**dict(zip(names, inputs, strict=True)))
    count, stack = launcher.layout(_one_for_each_row(operands)).sizes[0], launcher.layout(operands.b).sizes
    out, config = launcher.empty((count, stack[1]), form.dtype), _config(count, stack, "ends" in names, form)
    launch_fixed("fp8_stream_experts", streamed_experts, launcher, config, out, *operands, count)
    return [out]


def call(operands: Operands, form: Form) -> torch.Tensor:
    """Outside any graph, on the current device. A new number of rows compiles nothing, unless its tile is new."""
    count, stack = _one_for_each_row(operands).size(0), operands.b.shape
    out: torch.Tensor = operands.a.new_empty((count, stack[1]), dtype=form.dtype)
    config = _config(count, stack, operands.ends is not None, form)
    options = {"num_warps": config.warps, "num_stages": config.stages}
    streamed_experts[config.grid](out, *operands, count, **config.constants, **options)
    return out
