"""Casts Q, K and V for the forward kernel, each in the one pass that also computes it from its producer's inputs.

The first launch takes Q, V and the mean of K. The second takes K, and the bound on the result.

    Q   [batch x heads x tokens, width] in INT8, and a scale for each row, which includes softmax's
    K   [blocks x BLOCK, width] in INT8, and a scale for each run. Every head is padded to whole blocks
    V   [blocks x width, BLOCK] in e4m3, so each block is transposed, and a scale for each block

Four threads share a row of scores, two columns at a time. K's rows are dealt out so that each thread gets one run, and
needs one scale. V's columns are dealt out four at a time, which is how those threads hand P to the second matmul.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8_inductor.kernels.attention import producers, reference
from fp8_inductor.kernels.attention.producers import Producer
from fp8_inductor.kernels.codegen import pointwise
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher, ceil_div
from fp8_inductor.kernels.codegen.signature import Signature, indent
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.triton_or_stub import tl, triton

BLOCK, RUN, SAMPLE = reference.BLOCK, reference.RUN, reference.SAMPLE
WARPS, HEADS_AT_ONCE, STAGES = 8, 4, 3


class Sizes(NamedTuple):
    batch: Extent
    heads: Extent
    key_heads: Extent
    queries: Extent
    keys: Extent
    width: int


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    q_scales: Any
    k_scales: Any
    v_scales: Any


@triton.jit
def magnitudes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    # They order as their bits do, with NaN on top.
    return tl.maximum(tl.abs(low).to(tl.int32, bitcast=True), tl.abs(high).to(tl.int32, bitcast=True))


@triton.jit
def integer_scale(bits: tl.tensor) -> tl.tensor:
    scale = tl.maximum(bits.to(tl.float32, bitcast=True) * (1 / 127), 1.1754943508222875e-38)
    return tl.where(bits < 0x7F800000, scale, float("nan"))


@triton.jit
def store_integers(rows: tl.tensor, low: tl.tensor, high: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    # Adding 1.5 x 2^23 rounds a number, and leaves it in the last bits.
    HALF: tl.constexpr = low.shape[1]
    where, inverse = rows + tl.arange(0, HALF)[None, :], 1.0 / scale
    tl.store(where, (low * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), mask)
    tl.store(where + HALF, (high * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), mask)


@triton.jit
def share_of(program: tl.tensor, heads: tl.tensor, tiles: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tuple:
    # A program's batch entry, tile of tokens, and range of heads. Neighbours read the same tokens.
    across = (heads + AT_ONCE - 1) // AT_ONCE
    first = program % across * AT_ONCE
    batch, tile = program // across // tiles, program // across % tiles
    return batch.to(tl.int64), tile.to(tl.int64), first, tl.minimum(first + AT_ONCE, heads)


@triton.jit
def cast_queries(
    program: tl.tensor, out: tl.tensor, scales: tl.tensor, shared_of: tl.constexpr, halves_of: tl.constexpr,
    inputs: tl.tuple, heads: tl.tensor, length: tl.tensor, FACTOR: tl.constexpr, RUN: tl.constexpr,
    AT_ONCE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    batch, tile, first, stop = share_of(program, heads, (length + RUN - 1) // RUN, AT_ONCE)
    token = tile * RUN + tl.arange(0, RUN)[:, None]
    shared = shared_of(batch, token, *inputs)
    for head in tl.range(first, stop, num_stages=STAGES):
        low, high = halves_of(shared, batch, head.to(tl.int64), token, *inputs)
        scale, row = integer_scale(tl.max(magnitudes(low, high), 1)[:, None]), (batch * heads + head) * length + token
        store_integers(out + row * (2 * low.shape[1]), low, high, scale, token < length)
        tl.store(scales + row, scale * FACTOR, token < length)


@triton.jit
def mean_of_keys(
    program: tl.tensor, out: tl.tensor, shared_of: tl.constexpr, halves_of: tl.constexpr, inputs: tl.tuple,
    heads: tl.tensor, length: tl.tensor, HALF: tl.constexpr, RUN: tl.constexpr, SAMPLE: tl.constexpr,
) -> None:  # fmt: skip
    batch, head = (program // heads).to(tl.int64), (program % heads).to(tl.int64)
    lows, highs = tl.zeros((RUN, HALF), tl.float32), tl.zeros((RUN, HALF), tl.float32)
    for first in range(0, SAMPLE, RUN):
        token = (2 * (first + tl.arange(0, RUN)[:, None]) + 1).to(tl.int64) * length // (2 * SAMPLE)
        low, high = halves_of(shared_of(batch, token, *inputs), batch, head, token, *inputs)
        lows += tl.where(tl.abs(low) < float("inf"), low, 0.0)
        highs += tl.where(tl.abs(high) < float("inf"), high, 0.0)
    where = out + program.to(tl.int64) * (2 * HALF) + tl.arange(0, HALF)
    tl.store(where, tl.sum(lows, 0) * (1 / SAMPLE))
    tl.store(where + HALF, tl.sum(highs, 0) * (1 / SAMPLE))


@triton.jit
def cast_keys(
    program: tl.tensor, out: tl.tensor, scales: tl.tensor, means: tl.tensor, shared_of: tl.constexpr,
    halves_of: tl.constexpr, inputs: tl.tuple, heads: tl.tensor, length: tl.tensor, HALF: tl.constexpr,
    RUN: tl.constexpr, AT_ONCE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    runs, within = (length + 4 * RUN - 1) // (4 * RUN) * 4, tl.arange(0, RUN)[:, None]
    batch, run, first, stop = share_of(program, heads, runs, AT_ONCE)
    token, dealt = run * RUN + within, run // 4 * (4 * RUN) + within // 2 * 8 + run % 4 * 2 + within % 2
    shared = shared_of(batch, token, *inputs)
    for head in tl.range(first, stop, num_stages=STAGES):
        low, high = halves_of(shared, batch, head.to(tl.int64), token, *inputs)
        number = batch * heads + head
        mean = means + number * (2 * HALF) + tl.arange(0, HALF)[None, :]
        low = tl.where(token < length, low - tl.load(mean), 0.0)
        high = tl.where(token < length, high - tl.load(mean + HALF), 0.0)
        scale = integer_scale(tl.max(tl.max(magnitudes(low, high), 1), 0))
        store_integers(out + (number * runs * RUN + dealt) * (2 * HALF), low, high, scale, None)
        tl.store(scales + number * runs + run, scale)


@triton.jit
def cast_values(
    program: tl.tensor, out: tl.tensor, scales: tl.tensor, shared_of: tl.constexpr, halves_of: tl.constexpr,
    inputs: tl.tuple, heads: tl.tensor, length: tl.tensor, scale_for: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks, column = (length + BLOCK - 1) // BLOCK, tl.arange(0, BLOCK)[:, None]
    batch, block, head, _ = share_of(program, heads, blocks, 1)
    token = block * BLOCK + column % 16 // 4 * (BLOCK // 4) + column // 16 * 4 + column % 4
    low, high = halves_of(shared_of(batch, token, *inputs), batch, head.to(tl.int64), token, *inputs)
    low, high = tl.where(token < length, low, 0.0), tl.where(token < length, high, 0.0)
    scale = scale_for(tl.max(tl.max(magnitudes(low, high), 0), 0).to(tl.float32, bitcast=True))
    HALF: tl.constexpr = low.shape[1]
    number, inverse = (batch * heads + head) * blocks + block, tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    where = out + number * (2 * HALF * BLOCK) + tl.arange(0, HALF)[None, :] * BLOCK + column
    tl.store(where, (low * inverse).to(tl.float8e4nv))
    tl.store(where + HALF * BLOCK, (high * inverse).to(tl.float8e4nv))
    tl.store(scales + number, scale)


@triton.jit
def largest_of_each(program: tl.tensor, out: tl.tensor, scales: tl.tensor, count: tl.tensor) -> None:
    top, index = tl.zeros((2048,), tl.int32), tl.arange(0, 2048)
    for first in range(0, count, 2048):
        each = tl.load(scales + program.to(tl.int64) * count + first + index, first + index < count, 0.0)
        top = tl.maximum(top, tl.abs(each).to(tl.int32, bitcast=True))
    tl.store(out + program, tl.max(top, 0).to(tl.float32, bitcast=True))


def define_scale_for(signature: Signature, pow2: bool, decorator: str = "@triton.jit") -> str:
    """The name of a function that is `reference.scale_for` in e4m3."""
    body = f"return {pointwise.scale_for(E4M3, pow2, 'bound')}"
    signature.preamble += [decorator, "def scale_for(bound):", *indent([body])]
    return "scale_for"


def _launch(signature: Signature, name: str, sections: Sequence[tuple[Extent, Any, Sequence[Any]]]) -> None:
    """Each section is a number of programs, the function that they run, and its arguments after their number."""
    body: list[str] = []
    first: Extent = 0
    for count, function, args in sections:
        call = signature.call(function, f"tl.program_id(0) - {signature.extent(first)}", *args)
        first += count
        body += [f"{'elif' if body else 'if'} tl.program_id(0) < {signature.extent(first)}:", *indent([call])]
    signature.launch(name, body, [LaunchConfig({}, (first,), WARPS)])


def run(
    sources: Sequence[Producer], inputs: Sequence[Any], launcher: Launcher, sizes: Sizes, scale: float, bounded: bool
) -> tuple[Operands, Any]:
    """The operands, and if `bounded`, the largest of each batch entry's V scales."""
    batch, heads, key_heads, queries, keys, width = sizes
    rows, blocks = batch * heads * queries, batch * key_heads * ceil_div(keys, BLOCK)
    data = ((rows, width), torch.int8), ((blocks * BLOCK, width), torch.int8), ((blocks * width, BLOCK), E4M3)
    scales = (((count,), torch.float32) for count in (rows, blocks * (BLOCK // RUN), blocks))
    made = Operands(*(launcher.empty(*each) for each in (*data, *scales)))
    means = launcher.empty((batch * key_heads, width), torch.float32)

    first = Signature(launcher)
    q, k, v = (producers.write(first, name, each, inputs, width) for name, each in zip("qkv", sources, strict=True))
    q_out, v_out = ([first.spell(each, "out") for each in pair] for pair in (made[::3], made[2::3]))
    of_means = first.spell(means, "out"), *k, key_heads, keys, width // 2, RUN, SAMPLE
    of_values = *v_out, *v, key_heads, keys, define_scale_for(first, True), BLOCK
    of_queries = *q_out, *q, heads, queries, reference.in_base_2(scale), RUN, HEADS_AT_ONCE, STAGES
    count = batch * ceil_div(heads, HEADS_AT_ONCE) * ceil_div(queries, RUN)
    sections = [(batch * key_heads, mean_of_keys, of_means), (blocks, cast_values, of_values)]
    _launch(first, "fp8_attention_qv", [*sections, (count, cast_queries, of_queries)])

    second, bounds = Signature(launcher), launcher.empty((batch,), torch.float32) if bounded else None
    k, k_out = producers.write(second, "k", sources[1], inputs, width), [second.spell(x, "out") for x in made[1::3]]
    of_keys = *k_out, means, *k, key_heads, keys, width // 2, RUN, HEADS_AT_ONCE, STAGES
    count = batch * ceil_div(key_heads, HEADS_AT_ONCE) * ceil_div(keys, BLOCK) * (BLOCK // RUN)
    of_bounds = second.spell(bounds, "out"), made.v_scales, key_heads * ceil_div(keys, BLOCK)
    _launch(second, "fp8_attention_k", [(batch, largest_of_each, of_bounds)] * bounded + [(count, cast_keys, of_keys)])
    return made, bounds
