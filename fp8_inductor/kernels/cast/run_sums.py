"""`routing.sum_runs` in one launch, without atomics: a program adds up some columns of one expert's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.triton_or_stub import tl, triton

# Narrow and tall, so that an expert with most of the tokens still keeps many multiprocessors busy.
_ROWS, _BLOCK, _WARPS = 256, 64, 8


@triton.jit
def first_at_least(ids: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    low = tl.zeros(wanted.shape, tl.int64)
    high = low + rows
    while tl.max(high - low, 0) > 0:
        middle = (low + high) // 2
        is_open = low < high
        is_before = is_open & (tl.load(ids + middle, is_open, 0) < wanted)
        low = tl.where(is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
    return low


@triton.jit
def add_runs(
    out: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    expert = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    column_ok = (column < WIDTH) | (WIDTH % BLOCK == 0)
    # The start and the end of its run, and of the run that counts it from the end.
    edge = tl.arange(0, 4)
    edges = first_at_least(ids, rows, expert + edge % 2 - edge // 2 * COUNT)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for run in tl.static_range(2):
        stop = tl.sum(tl.where(edge == 2 * run + 1, edges, 0), 0)
        for first in range(tl.sum(tl.where(edge == 2 * run, edges, 0), 0), stop, ROWS):
            row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
            total += tl.load(x + row * WIDTH + column, (row < stop) & column_ok, 0.0).to(tl.float32)
    tl.store(out + expert * WIDTH + column, tl.sum(total, 0)[None, :], column_ok)


def run(inputs: Sequence[Any], launcher: Launcher, count: int, dtype: torch.dtype) -> list[Any]:
    """`inputs` are the rows and their ids, both contiguous."""
    rows, width = launcher.layout(inputs[0]).sizes
    out = launcher.empty((count, width), dtype)
    constants = {"COUNT": count, "WIDTH": int(width), "ROWS": _ROWS, "BLOCK": _BLOCK}
    config = LaunchConfig(constants, (count * ceil_div(width, _BLOCK),), _WARPS)
    launch_fixed("fp8_run_sums", add_runs, launcher, config, out, *inputs, rows)
    return [out]
