"""`reference.align` in one launch. Every program finds the largest products for itself, then writes its own tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import Choice, Launcher, Program, ceil_div
from fp8_inductor.kernels.codegen.writer import Writer, indent
from fp8_inductor.kernels.reference import SMALLEST_SCALE

_BLOCK = 8192
_MOST_PROGRAMS = 16


def run(scales: Sequence[Any], launcher: Launcher) -> list[Any]:
    """`scales` holds the input's, then each gradient's."""
    *batch, tokens, _ = launcher.layout(scales[0]).sizes
    writer = Writer(Program(tokens, 0, 1, ()), scales, launcher)
    results = [launcher.empty((*batch, n, 1), torch.float32) for _ in scales for n in (tokens, 1)]
    pointers = [writer.argument("out", tensor) for tensor in results]
    factors, commons = pointers[0::2], pointers[1::2]
    grads = range(1, len(scales))
    programs = max(1, min(_MOST_PROGRAMS, ceil_div(tokens, _BLOCK))) if isinstance(tokens, int) else 4

    def load(i: int) -> str:
        strides = writer.layouts[i].strides
        skip = f" + entry * {writer.extent(strides[0])}" if batch else ""
        return f"tl.load({writer.input(i)}{skip} + token * {writer.extent(strides[-2])}, ok, other=0.0)"

    def store(i: int, factor: str) -> str:
        return f"tl.store({factors[i]} + entry * {writer.rows} + token, {factor}, ok)"

    products = ["token = start + tl.arange(0, BLOCK)", f"ok = token < {writer.rows}", f"scale = {load(0)}"]
    products += [f"product{i} = scale * {load(i)}" for i in grads]
    least = functools.reduce("tl.maximum({}, {})".format, [f"shift{i}" for i in grads], repr(SMALLEST_SCALE))
    # As magnitudes, the products order as their bits do, with NaN on top.
    body = [
        # A batch lies along the grid's first axis too: the others end at 65535.
        f"entry = (tl.program_id(0) // {programs}).to({writer.index_type})",
        *(f"bits{i} = tl.full((BLOCK,), {1 << 23}, tl.int32)" for i in grads),
        f"for start in range(0, {writer.rows}, BLOCK):",
        *indent(products),
        *indent([f"bits{i} = tl.maximum(bits{i}, tl.abs(product{i}).to(tl.int32, bitcast=True))" for i in grads]),
        *(f"top{i} = tl.max(bits{i}, 0).to(tl.float32, bitcast=True)" for i in grads),
        *(f"tl.store({commons[i]} + entry, top{i})" for i in grads),
        f"tl.store({commons[0]} + entry, 1.0)",
        f"for start in range(tl.program_id(0) % {programs} * BLOCK, {writer.rows}, {programs} * BLOCK):",
        *indent(products),
        *indent([f"shift{i} = tl.div_rn(product{i}, top{i})" for i in grads]),
        f"    exponent = (({least}.to(tl.int32, bitcast=True) >> 23) + 128) >> 1",
        "    " + store(0, "(exponent << 23).to(tl.float32, bitcast=True)"),
        "    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)",
        *indent([store(i, f"shift{i} * inverse") for i in grads]),
    ]
    writer.launch("fp8_align", body, [Choice({"BLOCK": _BLOCK}, 32, 1, (programs * (batch[0] if batch else 1),))])
    return results
