"""The cost rule: estimates of a linear's time on the device, and of a graph's on the host, with and without FP8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul import summed

# Measured on an H200: docs/performance.md.
_FP8_SPEEDUP = 1.8
_FP32_SLOWDOWN = 2.0  # of TF32, the fastest that an fp32 matmul can be
_KERNEL_SECONDS = 2.5e-6  # the least that any kernel takes on the device
_MATMUL_SECONDS = 4e-6  # a matmul's start and tail
_LAUNCH_SECONDS = 30e-6  # what the host spends on one launch, unless CUDA graphs replay it
_CALL_SECONDS = 80e-6  # and on entering a graph
_LIBRARY_LEAD = 0.08  # over our matmul with an epilogue
# The bytes of the separate pass, and the seconds that an epilogue adds: for GELU, and for its derivative with sums.
_PER_ELEMENT = {"forward": (3, 0.5e-12), "dgrad": (5, 1.4e-12)}
_GUARD_SECONDS = 30e-6  # the small kernels of a proof and of its guard
_NORM_PASSES = 3  # Inductor's reduction reads FP8 at a third of memory's speed
_LONGEST_JOINED = 500e-6  # past this, the starts and tails that joining saves are lost in the noise
_LIBRARY_LEAD_ON_SUMS = 0.02
_GROUPED_RATE, _GROUPED_SPEEDUP = 0.8, 1.6  # torch's grouped matmul in bf16 over its dense one, and FP8's over that
WORTHWHILE = 1.05


@dataclass(frozen=True)
class Work:
    batch: int
    tokens: int
    outputs: int
    inputs: int
    itemsize: int
    stored: bool  # the weight is in FP8 already
    trainable: bool
    fused_input: bool  # the input's cast runs inside a kernel that would run anyway
    siblings: int  # how many linears share that cast
    grouped: bool = False  # each matrix of the batch is an expert's
    looped: bool = False  # a batch that goes through the library, which takes one matrix at a time


def _cost(work: Work, target: Target, *, fp8: bool, training: bool) -> tuple[float, float]:
    """Seconds on the device, and launches."""
    training &= work.trainable
    sizes = work.tokens * work.inputs, work.outputs * work.inputs, work.tokens * work.outputs
    x, w, y = (work.batch * size for size in sizes)
    rate = target.bf16_flops * (_GROUPED_RATE if work.grouped else 1)
    plain_speed = 1 / _FP32_SLOWDOWN if work.itemsize == 4 else 1

    def seconds(read: int, written: int, in_fp8: bool) -> float:
        speedup = (_GROUPED_SPEEDUP if work.grouped else _FP8_SPEEDUP) if in_fp8 else plain_speed
        moved = read * (1 if in_fp8 else work.itemsize) + written * work.itemsize
        return _MATMUL_SECONDS + max(2 * w * work.tokens / (rate * speedup), moved / target.bandwidth)

    # The experts' weight gradient stays in high precision.
    matmuls = [(x + w, y, fp8), *([(y + w, x, fp8), (x + y, w, fp8 and not work.grouped)] if training else [])]
    # Each further matrix has its own start and tail.
    calls = len(matmuls) * (work.batch - 1) if fp8 and work.looped else 0
    extra: list[tuple[float, float]] = []  # launches, bytes
    cast = work.itemsize + 1
    if fp8:
        extra += [(2 * len(matmuls), 0)] if work.looped else []  # both operands' scales move to aligned addresses
        extra += [] if work.fused_input else [(1 / work.siblings, cast * x / work.siblings)]
        extra += [] if work.stored else [(1, cast * w)]
        if training:
            extra += [(1, cast * w), (0, work.itemsize * y / 2)]  # the weight's second cast, and the gradient's
        if training and not work.grouped:
            extra += [(1, 2 * y), (2 / work.siblings, cast * x / work.siblings)]  # transposes, and the common scale
    elif work.stored:
        extra += [(1, cast * w)]
    launches = sum(count for count, _ in extra)
    device = sum(seconds(*matmul) for matmul in matmuls) + calls * _MATMUL_SECONDS + launches * _KERNEL_SECONDS
    # Models run about one other kernel for each matmul.
    return device + sum(moved for _, moved in extra) / target.bandwidth, 2 * len(matmuls) + calls + launches


def epilogue_pays(shape: tuple[int, int, int], role: str, stored: bool, target: Target) -> bool:
    """Whether a matmul should write FP8 under a guarded proof, in place of a separate pass over its result."""
    m, n, k = shape
    pass_bytes, epilogue_seconds = _PER_ELEMENT[role]
    lost = _LIBRARY_LEAD * 2 * m * n * k / (target.bf16_flops * _FP8_SPEEDUP) + epilogue_seconds * m * n
    # The proof needs the weight's norms. A weight that is not stored yields them as it is cast.
    norms = _NORM_PASSES * n * k / target.bandwidth if stored else 0
    return pass_bytes * m * n / target.bandwidth > lost + norms + _GUARD_SECONDS


def joining_pays(works: Sequence[Work], role: str, target: Target) -> bool:
    """Whether siblings' matmuls in a role should run as one."""
    seconds = sum(2 * work.tokens * work.outputs * work.inputs for work in works) / (target.bf16_flops * _FP8_SPEEDUP)
    if role == "forward":
        return seconds < _LONGEST_JOINED
    # Each term but one is no longer written and read again. Our tile is larger, and may leave more of the card idle.
    rows, columns = works[0].tokens, works[0].inputs
    saved = (len(works) - 1) * (_MATMUL_SECONDS + 2 * rows * columns * works[0].itemsize / target.bandwidth)
    waves = -(-rows // summed.TILE.m) * -(-columns // summed.TILE.n) / target.multiprocessors
    slowdown = math.ceil(waves) / (math.ceil(2 * waves) / 2) * (1 + _LIBRARY_LEAD_ON_SUMS)
    return saved > (slowdown - 1) * seconds


# Each estimate is the lesser of those for inference and training: a forward's decisions must not depend on grad mode.


def device_gain(work: Work, target: Target) -> float:
    times = ([_cost(work, target, fp8=fp8, training=mode)[0] for fp8 in (False, True)] for mode in (False, True))
    return min(plain / in_fp8 for plain, in_fp8 in times)


def affordable(candidates: Sequence[Work], others: Sequence[Work], target: Target) -> list[bool]:
    """Which candidates to convert without CUDA graphs, where a graph takes as long as the slower of host and device.

    `others` are the graph's linears that stay as they are.
    """

    def total(works: Sequence[Work], training: bool) -> list[float]:
        costs = [_cost(work, target, fp8=False, training=training) for work in works]
        return [sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)]

    def change(work: Work, training: bool) -> list[float]:
        before, after = (_cost(work, target, fp8=fp8, training=training) for fp8 in (False, True))
        return [after[0] - before[0], after[1] - before[1]]

    def seconds(device: float, launches: float) -> float:
        return max(device, _CALL_SECONDS + launches * _LAUNCH_SECONDS)

    # Equal linears are taken together, those that save the most first.
    kinds = sorted(dict.fromkeys(candidates), key=lambda work: change(work, True)[0])
    totals = {training: total([*candidates, *others], training) for training in (False, True)}
    plain = {training: seconds(*sums) for training, sums in totals.items()}
    best, taken = WORTHWHILE, 0
    for count, kind in enumerate(kinds, start=1):
        for training, sums in totals.items():
            changes = (candidates.count(kind) * each for each in change(kind, training))
            sums[:] = map(sum, zip(sums, changes, strict=True))
        gain = min(plain[training] / seconds(*sums) for training, sums in totals.items())
        if gain >= best:
            best, taken = gain, count
    # What adds no launches costs the host nothing.
    return [work in kinds[:taken] or work.stored for work in candidates]
