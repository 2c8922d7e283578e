"""The cost rule: estimates of a linear's time on the device, and of a graph's on the host, with and without FP8."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import FEW_TOKENS
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.kernels.matmul import summed
from fp8_inductor.options import ROLES

# Measured on an H200, and the epilogues on an H100 too: docs/performance.md and docs/kernels.md.
_FP8_SPEEDUP = 1.8
_FP32_SLOWDOWN = 2.0  # of TF32, the fastest that an fp32 matmul can be
_KERNEL_SECONDS = 2.5e-6  # the least that any kernel takes on the device
_MATMUL_SECONDS = 4e-6  # a matmul's start and tail
_LAUNCH_SECONDS = 30e-6  # what the host spends on one launch, unless CUDA graphs replay it
_CALL_SECONDS = 80e-6  # and on entering a graph
_SHARED_LAUNCH = 0.5  # A weight's cast joins another's launch, and adds only its arguments and its results.
_LIBRARY_LEAD = 0.08  # over our matmul with an epilogue
# The bytes of the separate pass, and the seconds that an epilogue adds: for GELU, and for its derivative with sums.
_PER_ELEMENT = {"forward": (3, 0.7e-12), "dgrad": (5, 3.5e-12)}
_GUARD_SECONDS = 30e-6  # the small kernels of a proof and of its guard
_NORM_PASSES = 3  # Inductor's reduction reads FP8 at a third of memory's speed
_LONGEST_JOINED = 500e-6  # past this, the starts and tails that joining saves are lost in the noise
_LIBRARY_LEAD_ON_SUMS = 0.02
_GROUPED_RATE, _GROUPED_SPEEDUP = 0.9, 1.9  # torch's grouped matmul in bf16 over its dense one, and ours over that
_ROUTING_PASSES = 2  # over the experts' inputs and outputs: gathers, masks and sums that our kernels take in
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
    picked: bool = False  # each matrix of the batch is indexed out of a stack, which copies it unless FP8 runs


def _elements(work: Work) -> tuple[int, int, int]:
    """Of the input, the weight and the output."""
    tokens, matrices = work.batch * work.tokens, work.batch
    return tokens * work.inputs, matrices * work.outputs * work.inputs, tokens * work.outputs


def _passes(work: Work, role: str, fp8: bool) -> list[tuple[float, float]]:
    """The launches and bytes of each pass that a matmul needs only in FP8, or only without."""
    (x, w, y), cast = _elements(work), work.itemsize + 1
    if not fp8:
        routing = [(1, _ROUTING_PASSES * work.itemsize * (x + y))] * (work.grouped and role != "wgrad")
        copy = cast * w if work.stored else 2 * work.itemsize * w
        return [*routing, *[(1, copy)] * ((work.stored or work.picked) and role == "forward")]
    passes: list[tuple[float, float]] = [(2, 0)] if work.looped else []  # both scales move to aligned addresses
    if (work.outputs if role == "forward" else work.inputs) % ALIGNMENT:  # scales are padded, or a result is cut
        passes.append((1, 2 * work.itemsize * w * (role == "wgrad")))
    if role == "forward":
        passes += [] if work.fused_input else [(1 / work.siblings, cast * x / work.siblings)]
        is_copied = work.tokens > FEW_TOKENS and (work.outputs % ALIGNMENT or work.inputs % ALIGNMENT)
        return passes + ([(1, 2 * w)] * bool(is_copied) if work.stored else [(_SHARED_LAUNCH, cast * w)])
    if role == "dgrad":
        return [*passes, (1, cast * w), (0, work.itemsize * y / 2)]  # the weight's second cast, and the gradient's
    return [*passes, (1, 2 * y), (2 / work.siblings, cast * x / work.siblings)]  # transposes, and the common scale


def role_cost(work: Work, target: Target, role: str, fp8: bool) -> tuple[float, float]:
    """Seconds on the device, and launches."""
    x, w, y = _elements(work)
    read, written = {"forward": (x + w, y), "dgrad": (y + w, x), "wgrad": (x + y, w)}[role]
    rate = target.bf16_flops * (_GROUPED_RATE if work.grouped else 1)
    plain_speed = 1 / _FP32_SLOWDOWN if work.itemsize == 4 else 1
    rate *= (_GROUPED_SPEEDUP if work.grouped else _FP8_SPEEDUP) if fp8 else plain_speed
    moved = read * (1 if fp8 else work.itemsize) + written * work.itemsize
    calls = work.batch if fp8 and work.looped else 1  # each matrix has its own start and tail
    matmul = calls * _MATMUL_SECONDS + max(2 * w * work.tokens / rate, moved / target.bandwidth)
    passes = _passes(work, role, fp8)
    launches = sum(count for count, _ in passes)
    device = matmul + launches * _KERNEL_SECONDS + sum(size for _, size in passes) / target.bandwidth
    return device, calls + launches + 1  # Models run about one other kernel for each matmul.


def _cost(work: Work, target: Target, *, fp8: bool, training: bool) -> tuple[float, float]:
    costs = [role_cost(work, target, role, fp8) for role in (ROLES if training and work.trainable else ROLES[:1])]
    return sum(seconds for seconds, _ in costs), sum(launches for _, launches in costs)


def host_seconds(launches: float) -> float:
    return _CALL_SECONDS + launches * _LAUNCH_SECONDS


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
    shape = works[0].tokens, works[0].inputs, sum(work.outputs for work in works)
    if role == "forward":
        return 2 * math.prod(shape) / (target.bf16_flops * _FP8_SPEEDUP) < _LONGEST_JOINED
    return summing_pays(shape, len(works), works[0].itemsize, target)


def summing_pays(shape: tuple[int, int, int], terms: int, itemsize: int, target: Target) -> bool:
    """Whether the terms of a sum should share an accumulator. `shape` is that of its FP8 matmuls, end to end."""
    # Each term but one is no longer written and read again. Our tile is larger, and may leave more of the card idle.
    (rows, columns, _), seconds = shape, 2 * math.prod(shape) / (target.bf16_flops * _FP8_SPEEDUP)
    saved = (terms - 1) * (_MATMUL_SECONDS + 2 * rows * columns * itemsize / target.bandwidth)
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
    counts = Counter(candidates)

    def total(works: Iterable[Work], fp8: bool, training: bool) -> tuple[float, float]:
        costs = [(count, _cost(work, target, fp8=fp8, training=training)) for work, count in Counter(works).items()]
        return sum(count * cost[0] for count, cost in costs), sum(count * cost[1] for count, cost in costs)

    def saved(kinds: Sequence[Work], training: bool) -> float:
        """It must be worthwhile beside their own time: a head that dwarfs them makes them no slower."""
        taken = [work for work in kinds for _ in range(counts[work])]
        device, launches = whole[training]
        before, after = total(taken, False, training), total(taken, True, training)
        in_fp8 = max(device + after[0] - before[0], host_seconds(launches + after[1] - before[1]))
        seconds = max(device, host_seconds(launches)) - in_fp8
        return seconds if seconds >= before[0] * (1 - 1 / WORTHWHILE) else -math.inf

    whole = {training: total([*candidates, *others], False, training) for training in (False, True)}
    # Equal linears are taken together, those that save the most first.
    kinds = sorted(counts, key=lambda work: total([work], True, True)[0] - total([work], False, True)[0])
    savings = [0, *(min(saved(kinds[: count + 1], mode) for mode in whole) for count in range(len(kinds)))]
    taken = kinds[: savings.index(max(savings))]
    # What adds no launches costs the host nothing.
    return [work in taken or work.stored for work in candidates]
