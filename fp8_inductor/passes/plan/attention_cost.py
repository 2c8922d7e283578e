"""The cost rule for attention. docs/attention.md has the measurements behind it."""

from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.attention.reference import BLOCK
from fp8_inductor.kernels.attention.schedule import GROUPS, ROWS
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.passes.plan import cost

# By the heads' width, over a matmul's rate in bf16: torch's fused attention, and ours while a multiprocessor is busy.
_THEIR_RATE, _OUR_RATE = {64: 0.68, 128: 0.87}, {64: 0.80, 128: 1.40}
_FP32_SLOWDOWN = 4.0  # of torch's
_THEIR_START, _OUR_START = 6e-6, 16e-6  # of all launches
_THEIR_TILE_START, _OUR_TILE_START = 1.5, 1.5  # in blocks of keys
_MORE_LAUNCHES = 2


def flops(sizes: Sizes, causal: bool) -> int:
    queries, keys = int(sizes.queries), int(sizes.keys)
    square = min(queries, keys)
    pairs = square * square // 2 + (queries - square) * keys if causal else queries * keys
    return int(4 * sizes.batch * sizes.heads * pairs * sizes.width)


def _tiled(sizes: Sizes, causal: bool, rows: int, start: float, rate: float, target: Target) -> float:
    """Tiles of so many rows, dealt out to the multiprocessors."""
    tiles, longest = sizes.batch * sizes.heads * -(-sizes.queries // rows), -(-sizes.keys // BLOCK) + start
    if causal:
        mean = flops(sizes, True) / flops(sizes, False) * sizes.keys / BLOCK + rows / BLOCK / 2 + start
        longest = min(longest, -(-sizes.queries // BLOCK) + start)
        blocks = max(longest, mean * tiles / target.multiprocessors + mean / 4)
    else:
        blocks = longest * -(-tiles // target.multiprocessors)
    return float(blocks * 4 * rows * BLOCK * sizes.width * target.multiprocessors / (rate * target.bf16_flops))


def seconds(sizes: Sizes, causal: bool, itemsize: int, target: Target) -> tuple[float, float]:
    """As it is, and in 8 bits with its casts. Those count in full, though most replace a pass of Inductor's."""
    queries = sizes.batch * sizes.heads * sizes.queries * sizes.width
    operands = queries + 2 * sizes.batch * sizes.key_heads * sizes.keys * sizes.width
    rate = _THEIR_RATE[sizes.width] / (_FP32_SLOWDOWN if itemsize == 4 else 1)
    theirs = _tiled(sizes, causal, BLOCK, _THEIR_TILE_START, rate, target)
    if sizes.queries < BLOCK:  # Torch has kernels for few queries, which split the keys.
        theirs = flops(sizes, causal) / (rate * target.bf16_flops)
    ours = _tiled(sizes, causal, GROUPS * ROWS, _OUR_TILE_START, _OUR_RATE[sizes.width], target)
    before = _THEIR_START + max(theirs, itemsize * (operands + queries) / target.bandwidth)
    return float(before), float(_OUR_START + ours + (itemsize + 1) * operands / target.bandwidth)


def pays(sizes: Sizes, causal: bool, itemsize: int, target: Target, replayed: bool) -> bool:
    """Without CUDA graphs, it must outlast the launches that it adds."""
    before, after = seconds(sizes, causal, itemsize, target)
    launching = 0 if replayed else cost.host_seconds(_MORE_LAUNCHES)
    return before >= cost.WORTHWHILE * max(after, launching)
