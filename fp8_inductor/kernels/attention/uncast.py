"""Computes an operand of torch's own fused attention, in its dtype, in one pass from its producer's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8_inductor.kernels.attention import producers
from fp8_inductor.kernels.attention.casts import HEADS_AT_ONCE, RUN, STAGES, WARPS, share_of
from fp8_inductor.kernels.attention.producers import Producer
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import Signature
from fp8_inductor.kernels.triton_or_stub import tl, triton


class Operand(NamedTuple):
    source: Producer
    sizes: tuple[Extent, ...]  # batch, heads, tokens, width
    order: tuple[int, ...]  # of those dims in the result, which is contiguous. The width stays last
    dtype: torch.dtype


@triton.jit
def write_operand(
    program: tl.tensor, out: tl.tensor, strides: tl.tuple, shared_of: tl.constexpr, halves_of: tl.constexpr,
    inputs: tl.tuple, heads: tl.tensor, length: tl.tensor, HALF: tl.constexpr, RUN: tl.constexpr,
    AT_ONCE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    batch, tile, first, stop = share_of(program, heads, (length + RUN - 1) // RUN, AT_ONCE)
    token = tile * RUN + tl.arange(0, RUN)[:, None]
    shared = shared_of(batch, token, *inputs)
    for head in tl.range(first, stop, num_stages=STAGES):
        low, high = halves_of(shared, batch, head.to(tl.int64), token, *inputs)
        row = batch * strides[0] + head.to(tl.int64) * strides[1] + token * strides[2]
        where = out + row + tl.arange(0, HALF)[None, :]
        tl.store(where, low, token < length)
        tl.store(where + HALF, high, token < length)


def run(operand: Operand, inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    source, sizes, order, dtype = operand
    batch, heads, tokens, width = sizes
    signature, result = Signature(launcher), launcher.empty([sizes[dim] for dim in order], dtype)
    strides = [launcher.layout(result).strides[order.index(dim)] for dim in range(3)]
    program = producers.write(signature, "operand", source, inputs, int(width))
    arguments = signature.spell(result, "out"), strides, *program, heads, tokens, int(width) // 2
    grid = (batch * ceil_div(heads, HEADS_AT_ONCE) * ceil_div(tokens, RUN),)
    call = signature.call(write_operand, "tl.program_id(0)", *arguments, RUN, HEADS_AT_ONCE, STAGES)
    signature.launch("fp8_normed_heads", [call], [LaunchConfig({}, grid, WARPS)])
    return [result]
