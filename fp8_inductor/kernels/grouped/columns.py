"""Casts a stack of [in, out] weights for forward: a measured scale for each column, and the bytes transposed.

A program reads its strip of columns twice, and the second time finds it in L2. As two kernels, the weights would come
from memory twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.functions import larger
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.triton_or_stub import tl, triton

_ROWS, _COLUMNS, _WARPS, _RESIDENT = 512, 32, 8, 1


@triton.jit
def cast_columns(
    outs: tl.tuple, stack: tl.tensor, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    for strip in range(tl.program_id(0), COUNT * ACROSS, tl.num_programs(0)):
        matrix, column = (strip // ACROSS).to(tl.int64), strip % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        source, out = stack + matrix * (HEIGHT * WIDTH), outs[0] + matrix * (HEIGHT * WIDTH)
        top = tl.zeros((ROWS, COLUMNS), stack.dtype.element_ty)
        for step in tl.range(STEPS, num_stages=3):
            row = step * ROWS + tl.arange(0, ROWS)[:, None]
            held = tl.load(source + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH), 0.0)
            top = larger(top, tl.abs(held)).to(top.dtype)
        bound = tl.reduce(top.to(tl.float32), 0, larger)[None, :]
        scale = tl.where(bound < float("inf"), tl.maximum(bound * (1 / 448), 1.1754943508222875e-38), float("nan"))
        tl.store(outs[1] + matrix * WIDTH + column, scale, column < WIDTH)
        factor = tl.div_rn(1.0, scale)
        for step in tl.range(STEPS, num_stages=3):
            row = (STEPS - 1 - step) * ROWS + tl.arange(0, ROWS)[:, None]
            inside = (row < HEIGHT) & (column < WIDTH)
            held = tl.load(source + row * WIDTH + column, inside, 0.0, eviction_policy="evict_first")
            data = (held.to(tl.float32) * factor).to(tl.float8e4nv)
            tl.store(out + column * HEIGHT + row, data, inside, eviction_policy="evict_first")


def run(inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    """The bytes, [count, out, in], and the scales, [count, 1, out], of one contiguous stack of a fixed size."""
    count, height, width = map(int, launcher.layout(inputs[0]).sizes)
    outs = [launcher.empty((count, width, height), E4M3), launcher.empty((count, 1, width), torch.float32)]
    programs = min(count * -(-width // _COLUMNS), _RESIDENT * launcher.multiprocessors)
    config = LaunchConfig({"ROWS": _ROWS, "COLUMNS": _COLUMNS}, (programs,), _WARPS)
    launch_fixed("fp8_columns", cast_columns, launcher, config, outs, inputs[0], count, height, width)
    return outs
