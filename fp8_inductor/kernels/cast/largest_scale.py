"""`reference.common_scale` for many weights in one launch: apart, each would take as long as a kernel's start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.functions import larger, pick
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.triton_or_stub import tl, triton

MOST_WEIGHTS = 16


@triton.jit
def spread_largest(outs: tl.tuple, scales: tl.tuple, BLOCK: tl.constexpr) -> None:
    out, length = pick(outs, tl.program_id(0))
    source, count = pick(scales, tl.program_id(0))
    index = tl.arange(0, BLOCK)
    top = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        top = larger(top, tl.load(source + start + index, start + index < count, other=0.0))
    largest = tl.reduce(top, 0, larger)
    for start in range(0, length, BLOCK):
        tl.store(out + start + index, largest, start + index < length)


def run(scales: Sequence[Any], launcher: Launcher, lengths: Sequence[int]) -> list[Any]:
    """`scales` are contiguous, [rows, 1]."""
    outs = [(launcher.empty((length, 1), torch.float32), length) for length in lengths]
    counted = [(each, launcher.layout(each).sizes[0]) for each in scales]
    config = LaunchConfig({"BLOCK": 8192}, (len(scales),), warps=16)
    launch_fixed("fp8_largest_scale", spread_largest, launcher, config, outs, counted)
    return [tensor for tensor, _ in outs]
