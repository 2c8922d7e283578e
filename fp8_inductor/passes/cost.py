"""The cost rule: an estimate of a linear's speed in FP8 over its speed as it stands."""

from __future__ import annotations

from dataclasses import dataclass

from fp8_inductor.kernels.targets import Target

# Measured on an H200: docs/performance.md.
_FP8_SPEEDUP = 1.8
_FP32_SLOWDOWN = 2.0  # of TF32, the fastest that an fp32 matmul can be
_KERNEL_SECONDS = 2.5e-6  # the least that any kernel takes on the device
_MATMUL_SECONDS = 4e-6  # a matmul's start and tail
_LAUNCH_SECONDS = 16e-6  # what the host spends on one launch, unless CUDA graphs replay it
WORTHWHILE = 1.05


@dataclass(frozen=True)
class Work:
    batch: int
    tokens: int
    outputs: int
    inputs: int
    itemsize: int
    stored: bool  # the weight is in FP8 already
    fused_input: bool  # the input's cast runs inside a kernel that would run anyway
    siblings: int  # how many linears share that cast


def _seconds(work: Work, target: Target, cudagraphs: bool, *, fp8: bool, training: bool) -> float:
    x, w, y = (
        work.batch * size
        for size in (work.tokens * work.inputs, work.outputs * work.inputs, work.tokens * work.outputs)
    )
    rate = target.bf16_flops * (_FP8_SPEEDUP if fp8 else 1 / _FP32_SLOWDOWN if work.itemsize == 4 else 1)
    width = 1 if fp8 else work.itemsize
    matmuls = [(x + w, y), *([(y + w, x), (x + y, w)] if training else [])]
    device = sum(
        _MATMUL_SECONDS + max(2 * w * work.tokens / rate, (read * width + written * work.itemsize) / target.bandwidth)
        for read, written in matmuls
    )
    extra: list[tuple[float, float]] = []  # launches, bytes
    cast = work.itemsize + 1
    if fp8:
        extra += [] if work.fused_input else [(1 / work.siblings, cast * x / work.siblings)]
        extra += [] if work.stored else [(1, cast * w)]
        if training:
            # The weight's common scale and second cast, the gradient's two layouts, and the input's transpose.
            extra += [(3, cast * w), (2, 2 * y + work.itemsize * y / 2), (2 / work.siblings, cast * x / work.siblings)]
    elif work.stored:
        extra += [(1, cast * w)]
    launches = sum(count for count, _ in extra)
    device += launches * _KERNEL_SECONDS + sum(moved for _, moved in extra) / target.bandwidth
    return device if cudagraphs else max(device, (len(matmuls) + launches) * _LAUNCH_SECONDS)


def estimate_gain(work: Work, target: Target, cudagraphs: bool, trainable: bool) -> float:
    """The lesser of the gains in inference and, for a weight that can be trained, in training.

    One figure serves both because a forward's decisions must not depend on grad mode.
    """
    return min(
        _seconds(work, target, cudagraphs, fp8=False, training=training)
        / _seconds(work, target, cudagraphs, fp8=True, training=training)
        for training in {False, trainable}
    )
