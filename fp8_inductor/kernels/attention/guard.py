"""Gives each row of attention's FP8 result its scale, and casts again those on which the proven one is too loose.

The forward kernel has kept every head of such a row in high precision, so nothing is computed twice.
"""

from __future__ import annotations

from typing import Any

import torch

from fp8_inductor.kernels.attention.casts import Sizes, define_scale_for
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import Signature
from fp8_inductor.kernels.reference import SLACK_BUDGET
from fp8_inductor.kernels.triton_or_stub import tl, triton

_ROWS, _HEADS, _COLUMNS = 8, 32, 1024  # at a time


@triton.jit
def guard_rows(
    data: tl.tensor, scales: tl.tensor, kept: tl.tensor, maxima: tl.tensor, bounds: tl.tensor, sizes: tl.tuple,
    scale_for: tl.constexpr, BUDGET: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, queries, heads, width = sizes
    row, top = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, HEADS), tl.int32)
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS)[None, :].to(tl.int64)
        each = tl.load(maxima + head * rows + row, (head < heads) & (row < rows), 0.0)
        top = tl.maximum(top, each.to(tl.int32, bitcast=True))
    measured = scale_for(tl.max(top, 1)[:, None].to(tl.float32, bitcast=True))
    proven = tl.load(bounds + row // queries, row < rows)
    is_tight = measured * BUDGET >= proven
    tl.store(scales + row, tl.where(is_tight, proven, measured), row < rows)
    is_loose = ~is_tight & (row < rows)
    if tl.max(is_loose.to(tl.int32)) > 0:
        inverse = tl.div_rn(tl.full((), 1.0, tl.float32), measured)
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            place, mask = row * width + column, is_loose & (column < width)
            tl.store(data + place, (tl.load(kept + place, mask).to(tl.float32) * inverse).to(tl.float8e4nv), mask)


def run(results: tuple[Any, ...], launcher: Launcher, sizes: Sizes, pow2: bool) -> Any:
    """The scales. `results` are the forward kernel's."""
    (kept, data, maxima, bounds), rows, signature = results, sizes.batch * sizes.queries, Signature(launcher)
    scales = launcher.empty((rows, 1), torch.float32)
    written = [signature.spell(each, "out") for each in (data, scales)]
    extents = rows, sizes.queries, sizes.heads, sizes.heads * sizes.width
    constants = define_scale_for(signature, pow2), SLACK_BUDGET, _ROWS, _HEADS, _COLUMNS
    call = signature.call(guard_rows, *written, kept, maxima, bounds, extents, *constants)
    signature.launch("fp8_attention_guard", [call], [LaunchConfig({}, (ceil_div(rows, _ROWS),), warps=4)])
    return scales
