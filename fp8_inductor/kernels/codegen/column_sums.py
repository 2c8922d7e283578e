"""Adds up the partial column sums that another kernel's programs have left, one row each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, Program, ceil_div, is_static
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def add_rows(
    outs: tl.tuple, partials: tl.tuple, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    column_ok = (column < WIDTH) | (WIDTH % BLOCK == 0)
    for i in tl.static_range(len(outs)):
        if tl.program_id(1) == i:
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, rows, ROWS):
                row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
                total += tl.load(partials[i] + row * WIDTH + column, (row < rows) & column_ok, 0.0)
            tl.store(outs[i] + column, tl.sum(total, 0)[None, :], column_ok)


def finished(program: Program, tensors: Sequence[Any], launcher: Launcher) -> list[Any]:
    """A program's results, from what its kernel wrote. All its column sums share one more launch."""
    summed = [i for i, output in enumerate(program.outputs) if output.kind == "column_sum"]
    totals = {i: launcher.empty(program.outputs[i].shape, program.outputs[i].dtype) for i in summed}
    if summed:
        count = launcher.layout(tensors[summed[0]]).sizes[0]
        rows = 128 if is_static(count) and count <= 128 else 256
        block = 32 if rows == 128 and program.width >= 4096 else 16
        grid = (ceil_div(program.width, block), len(summed))
        config = LaunchConfig({"ROWS": rows, "BLOCK": block}, grid, warps=rows // 32)
        partials = [tensors[i] for i in summed]
        launch_fixed("fp8_sums", add_rows, launcher, config, [*totals.values()], partials, count, program.width)
    return [totals.get(i, tensor) for i, tensor in enumerate(tensors)]
