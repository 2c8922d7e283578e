"""Triton functions that the generated kernels call, and the step that turns a kernel's source into a function."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any

from fp8_inductor.kernels.triton_or_stub import libdevice, tl, triton


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    # One instruction, good to 11 bits: enough for a result that is rounded to FP8's 4.
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    # In pairs. Left to itself, the compiler converts a value that is used again on a unit a quarter as fast.
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # The plain form's two instructions, without the many that it spends on results under 1e-38.
    power = tl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x * -1.4426950408889634], tl.float32, True, 1
    )
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [1.0 + power], tl.float32, True, 1)


@triton.jit
def one_plus_erf(x: tl.tensor) -> tl.tensor:
    # A minimax fit of log2(erfc), good to 4e-7, and weighted towards the tail. Past 10 it turns upwards.
    # With erf itself, at twice the instructions, GELU's kernels cannot keep up with memory.
    z = tl.minimum(tl.abs(x), 10.0, propagate_nan=tl.PropagateNan.ALL)
    high = 0.031416399 + z * (-0.0039880548 + z * 0.00021224679)
    tail = tl.exp2(z * (-1.6279332 + z * (-0.91806756 + z * (-0.1500538 + z * high))))
    return tl.where(x < 0.0, tail, 2.0 - tail)


@triton.jit
def swizzled(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, SWIZZLE: tl.constexpr) -> tl.tensor:
    # Walks down bands of SWIZZLE row tiles, so that the tiles in flight share their operands in L2.
    band = tile // (SWIZZLE * tiles_n)
    within = tile % (SWIZZLE * tiles_n)
    height = tl.minimum(tiles_m - band * SWIZZLE, SWIZZLE)
    return band * SWIZZLE + within % height, within // height


@triton.jit
def pick(options: tl.tuple, index: tl.tensor) -> tl.tuple:
    # options[index], for an index that is known only at run time.
    chosen = options[0]
    for i in tl.static_range(1, len(options)):
        if index == i:
            chosen = options[i]
    return chosen


@triton.jit
def halves(tile: tl.tensor) -> tl.tensor:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    # An epilogue that works on part of a tile at a time needs fewer registers and less shared memory.
    if PARTS == 1:
        parts = (tile,)
    elif PARTS == 2:
        parts = halves(tile)
    else:
        left, right = halves(tile)
        parts = halves(left) + halves(right)
    return parts


@triton.jit
def fill_with_zeros(fp8: tl.tensor, start: tl.tensor, stop: tl.tensor) -> None:
    for first in range(start + tl.program_id(0).to(tl.int64) * 1024, stop, tl.num_programs(0).to(tl.int64) * 1024):
        place = first + tl.arange(0, 1024)
        tl.store(fp8.to(tl.pointer_type(tl.uint8)) + place, tl.zeros((1024,), tl.uint8), place < stop)


HELPERS = (larger, approximate_tanh, to_bfloat16, sigmoid, one_plus_erf, column_parts)
NAMESPACE = {"triton": triton, "tl": tl, "libdevice": libdevice} | {each.fn.__name__: each for each in HELPERS}


def name_of(source: str) -> str:
    return source.rpartition("def ")[2].partition("(")[0]


def define(source: str, namespace: dict[str, Any]) -> Any:
    """The last function in `source`. Triton reads a function's text back, so the text is given a file name."""
    filename = f"<fp8_inductor {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**namespace, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return scope[name_of(source)]


@functools.cache
def jit(source: str) -> Any:
    return triton.jit(define(source, NAMESPACE))
