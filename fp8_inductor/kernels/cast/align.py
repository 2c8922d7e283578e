"""`reference.align` in one launch. Every program finds the largest products for itself, then writes its own tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import launch_fixed
from fp8_inductor.kernels.triton_or_stub import tl, triton

_BLOCK = 8192
_MOST_PROGRAMS = 16


@triton.jit
def scale_products(scales: tl.tuple, entry: tl.tensor, token: tl.tensor, ok: tl.tensor) -> tl.tuple:
    loaded = [tl.load(each[0] + entry * each[1] + token * each[2], ok, other=0.0) for each in scales]
    return [loaded[0] * each for each in loaded[1:]]


@triton.jit
def align_scales(outs: tl.tuple, scales: tl.tuple, tokens: tl.tensor, PER: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # `scales` are (pointer, stride of an entry, stride of a token), and `outs` are (factors, common scale).
    # An entry of a batch has PER programs. They all lie along the grid's first axis: the others end at 65535.
    entry = (tl.program_id(0) // PER).to(tl.int64)
    SMALLEST: tl.constexpr = 1 << 23  # the bits of the smallest scale
    bits = [tl.full((BLOCK,), SMALLEST, tl.int32) for _ in scales[1:]]
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        products = scale_products(scales, entry, token, token < tokens)
        greater = ()
        for i in tl.static_range(len(products)):
            # Magnitudes order as their bits do, with NaN on top.
            greater += (tl.maximum(bits[i], tl.abs(products[i]).to(tl.int32, bitcast=True)),)
        bits = greater
    tops = [tl.max(each, 0).to(tl.float32, bitcast=True) for each in bits]
    tl.store(outs[0][1] + entry, 1.0)
    for i in tl.static_range(len(tops)):
        tl.store(outs[i + 1][1] + entry, tops[i])
    for start in range(tl.program_id(0) % PER * BLOCK, tokens, PER * BLOCK):
        token = start + tl.arange(0, BLOCK)
        products = scale_products(scales, entry, token, token < tokens)
        least = tl.full((BLOCK,), SMALLEST, tl.int32).to(tl.float32, bitcast=True)
        for i in tl.static_range(len(tops)):
            least = tl.maximum(least, tl.div_rn(products[i], tops[i]))
        exponent = ((least.to(tl.int32, bitcast=True) >> 23) + 128) >> 1
        tl.store(outs[0][0] + entry * tokens + token, (exponent << 23).to(tl.float32, bitcast=True), token < tokens)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        for i in tl.static_range(len(tops)):
            tl.store(outs[i + 1][0] + entry * tokens + token, tl.div_rn(products[i], tops[i]) * inverse, token < tokens)


def run(scales: Sequence[Any], launcher: Launcher) -> list[Any]:
    """`scales` holds the input's, then each gradient's."""
    *batch, tokens, _ = launcher.layout(scales[0]).sizes
    outs = [[launcher.empty((*batch, n, 1), torch.float32) for n in (tokens, 1)] for _ in scales]
    strided = [(each, *(0, *launcher.layout(each).strides)[-3:-1]) for each in scales]
    programs = max(1, min(_MOST_PROGRAMS, ceil_div(tokens, _BLOCK))) if isinstance(tokens, int) else 4
    config = LaunchConfig({"PER": programs, "BLOCK": _BLOCK}, (programs * (batch[0] if batch else 1),), warps=32)
    launch_fixed("fp8_align", align_scales, launcher, config, outs, strided, tokens)
    return [tensor for pair in outs for tensor in pair]
