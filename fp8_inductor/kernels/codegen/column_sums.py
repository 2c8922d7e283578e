"""Adds up the partial column sums that other kernels' programs have left, one row each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, Output, Program, ceil_div, is_static
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def add_rows(outs: tl.tuple, partials: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # `partials` are (pointer, rows, width).
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    for i in tl.static_range(len(outs)):
        if (tl.program_id(1) == i) & (tl.program_id(0) * BLOCK < partials[i][2]):
            column_ok = (column < partials[i][2]) | (partials[i][2] % BLOCK == 0)
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, partials[i][1], ROWS):
                row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
                total += tl.load(
                    partials[i][0] + row * partials[i][2] + column, (row < partials[i][1]) & column_ok, 0.0
                )
            tl.store(outs[i] + column, tl.sum(total, 0)[None, :], column_ok)


def run(partials: Sequence[Any], launcher: Launcher, outputs: Sequence[Output]) -> list[Any]:
    """In one launch. `outputs` give the totals' shapes and dtypes."""
    totals = [launcher.empty(output.shape, output.dtype) for output in outputs]
    sizes = [launcher.layout(partial).sizes for partial in partials]
    widest = max(int(width) for _, width in sizes)
    rows = 128 if all(is_static(count) and count <= 128 for count, _ in sizes) else 256
    block = 32 if rows == 128 and widest >= 4096 else 16
    config = LaunchConfig({"ROWS": rows, "BLOCK": block}, (ceil_div(widest, block), len(totals)), warps=rows // 32)
    described = [(partial, *size) for partial, size in zip(partials, sizes, strict=True)]
    launch_fixed("fp8_sums", add_rows, launcher, config, totals, described)
    return totals


def finished(program: Program, tensors: Sequence[Any], launcher: Launcher) -> list[Any]:
    """A program's results, from what its kernel wrote. A sum that can wait is returned as its partial sums."""
    due = {i: output for i, output in enumerate(program.outputs) if output.kind == "column_sum" and not output.waits}
    totals = dict(zip(due, run([tensors[i] for i in due], launcher, [*due.values()]), strict=True)) if due else {}
    return [totals.get(i, tensor) for i, tensor in enumerate(tensors)]
