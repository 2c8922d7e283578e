"""`reference.common_scale` for many weights in one launch: apart, each would take as long as a kernel's start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import Choice, Launcher, Program
from fp8_inductor.kernels.codegen.writer import Writer, indent

MOST_WEIGHTS = 16


def run(scales: Sequence[Any], launcher: Launcher, lengths: Sequence[int]) -> list[Any]:
    """`scales` are contiguous, [rows, 1]."""
    writer = Writer(Program(1, 1, 1, ()), scales, launcher)
    results = [launcher.empty((length, 1), torch.float32) for length in lengths]
    body = []
    for i, (result, length) in enumerate(zip(results, lengths, strict=True)):
        lines = [f"source, count = {writer.input(i)}, tl.full((), {writer.layouts[i].sizes[0]}, tl.int32)"]
        lines += [f"out, length = {writer.argument('out', result)}, tl.full((), {length}, tl.int32)"]
        body += [f"if tl.program_id(0) == {i}:", *indent(lines)] if i else lines
    body += [
        "index = tl.arange(0, BLOCK)",
        "top = tl.zeros((BLOCK,), tl.float32)",
        "for start in range(0, count, BLOCK):",
        "    top = larger(top, tl.load(source + start + index, start + index < count, other=0.0))",
        "largest = tl.reduce(top, 0, larger)",
        "for start in range(0, length, BLOCK):",
        "    tl.store(out + start + index, largest, start + index < length)",
    ]
    writer.launch("fp8_common", body, [Choice({"BLOCK": 8192}, 16, 1, (len(scales),))])
    return results
