"""The kernels that take one token's row each. A row is too long to hold, so they read it twice, and the second time
from its end, which is the likeliest to be in the L2 cache still."""

from __future__ import annotations

from fp8_inductor.kernels.codegen.functions import larger
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def read(
    row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    # Only a row's last block is masked: a mask at an odd width would split every load into single elements.
    held = tl.load(row + column, column < WIDTH, other=other) if RAGGED else tl.load(row + column)
    return held.to(tl.float32)


@triton.jit
def scale_for(bound: tl.tensor) -> tl.tensor:
    return larger(bound * (1.0 / 32768), tl.full((), 1 << 23, tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def bend(y: tl.tensor, INNER: tl.constexpr) -> tl.tensor:
    # tanh(INNER * y) to within 2e-7, in half of libdevice's instructions. Without a cap, y.
    if INNER != 0:
        u = y * INNER
        square = u * u
        near = u + u * square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315)))
        y = tl.where(square < 0.04, near, 1.0 - 2.0 / (1.0 + tl.exp2(u * 2.8853900817779268)))
    return y


@triton.jit
def powers_of(
    row: tl.tensor, column: tl.tensor, target: tl.tensor, peak: tl.tensor, WIDTH: tl.constexpr, GAIN: tl.constexpr,
    INNER: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    # One block's (z - top) / GAIN, its exponentials and its powers. Past the row's end all three are zero.
    curve = bend(read(row, column, WIDTH, RAGGED, 0.0), INNER)
    # A cap is taken by other instructions here than for the peak, and may come out one bit above it.
    below = tl.minimum(curve - peak, 0.0, propagate_nan=tl.PropagateNan.ALL) if INNER != 0 else curve - peak
    exponentials = tl.exp2(below * (GAIN * 1.4426950408889634))
    if RAGGED:
        below, exponentials = tl.where(column < WIDTH, below, 0.0), tl.where(column < WIDTH, exponentials, 0.0)
    powers = exponentials * (1.0 - curve * curve) if INNER != 0 else exponentials
    return below, exponentials, tl.where(column == target, 0.0, powers)


@triton.jit
def fp8_softmax_rows(
    maxima: tl.tensor, totals: tl.tensor, picks: tl.tensor, sums: tl.tensor, scales: tl.tensor, powers: tl.tensor,
    logits: tl.tensor, targets: tl.tensor, kept: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    GAIN: tl.constexpr, INNER: tl.constexpr, MEASURED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # `kept` is the powers' width, or 0. It is no constant, so that one binary sums in one order, with gradients or not.
    WHOLE: tl.constexpr = (WIDTH - 1) // BLOCK
    token = tl.program_id(0).to(tl.int64)
    row, out, index = logits + token * STRIDE, powers + token * kept, tl.arange(0, BLOCK)
    last = WHOLE * BLOCK + index
    wanted = tl.load(targets + token)
    target = wanted.to(tl.int32)
    tops = read(row, last, WIDTH, True, float("-inf"))
    for step in range(WHOLE):
        tops = larger(tops, read(row, step * BLOCK + index, WIDTH, False, 0.0))
    peak = bend(tl.reduce(tops, 0, larger), INNER)
    summed, total, part = powers_of(row, last, target, peak, WIDTH, GAIN, INNER, True)
    scale = tl.full((), 1.0 / 32768, tl.float32)
    if MEASURED:
        bounds = part
        for step in range(WHOLE):
            column = (WHOLE - 1 - step) * BLOCK + index
            bounds = larger(bounds, powers_of(row, column, target, peak, WIDTH, GAIN, INNER, False)[2])
        scale = scale_for(tl.reduce(bounds, 0, larger))
    inverse = 1.0 / scale
    tl.store(out + last, (part * inverse).to(tl.float8e5), last < kept)
    for step in range(WHOLE):
        column = (WHOLE - 1 - step) * BLOCK + index
        below, exponentials, part = powers_of(row, column, target, peak, WIDTH, GAIN, INNER, False)
        summed, total = summed + below, total + exponentials
        tl.store(out + column, (part * inverse).to(tl.float8e5), column < kept)
    picked = tl.load(row + target, (wanted >= 0) & (wanted < WIDTH), other=float("nan")).to(tl.float32)
    tl.store(maxima + token, peak * GAIN)
    tl.store(totals + token, tl.sum(total, 0))
    tl.store(picks + token, bend(picked, INNER) * GAIN)
    tl.store(sums + token, tl.sum(summed, 0) * GAIN)
    tl.store(scales + token, scale)


@triton.jit
def without_target(
    row: tl.tensor, column: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    return tl.where(column == target, 0.0, read(row, column, WIDTH, RAGGED, 0.0))


@triton.jit
def fp8_cast_gradient(
    data: tl.tensor, scales: tl.tensor, grad: tl.tensor, targets: tl.tensor, powers: tl.tensor, factors: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, GAIN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    WHOLE: tl.constexpr = (WIDTH - 1) // BLOCK
    token = tl.program_id(0).to(tl.int64)
    row, index, target = grad + token * STRIDE, tl.arange(0, BLOCK), tl.load(targets + token).to(tl.int32)
    tops = tl.abs(without_target(row, WHOLE * BLOCK + index, target, WIDTH, True))
    for step in range(WHOLE):
        tops = larger(tops, tl.abs(without_target(row, step * BLOCK + index, target, WIDTH, False)))
    bound = tl.abs(tl.reduce(tops, 0, larger) * GAIN)
    factor = tl.load(factors + token) if powers is not None else 0.0
    scale = scale_for(bound + tl.abs(factor) * 32768)
    tl.store(scales + token, scale)
    inverse = tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    for step in range(WHOLE + 1):
        column = (WHOLE - step) * BLOCK + index
        scaled = tl.zeros((BLOCK,), tl.float32)
        # Logits that are returned and never used have a gradient of zeros, which is not read again.
        if bound != 0:
            if step == 0:
                scaled = without_target(row, column, target, WIDTH, True) * GAIN * inverse
            else:
                scaled = without_target(row, column, target, WIDTH, False) * GAIN * inverse
        if powers is not None:
            held = tl.load(powers + token * PADDED + column, column < PADDED, other=0.0)
            scaled += held.to(tl.float32) * (factor * inverse)
        tl.store(data + token * PADDED + column, scaled.to(tl.float8e5), column < PADDED)
