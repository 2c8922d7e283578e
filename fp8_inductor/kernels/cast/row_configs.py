"""How a row kernel is launched. docs/kernels.md says how the rule was measured."""

import math
from typing import NamedTuple

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, Program, ceil_div

Card = Target | Launcher  # either has its multiprocessors and their shared memory

WIDEST_BLOCK = 32768
WIDEST_WITH_SUMS = 16384
_STEP = 4096  # of the loop over a row that is too wide
_NARROWEST_CHUNK = 128
_NARROW_ROW = 512  # elements: below this, a program takes many rows at a time
_SCRATCH = 32_448  # bytes of shared memory kept for reductions and conversions of layout
_IN_FLIGHT = 32 << 10  # bytes of loads that keep a multiprocessor busy
_PIPELINE_STAGES = 3


class _Share(NamedTuple):
    """The work that a program and a thread take at a time."""

    per_thread: int
    elements: int = 0  # as many rows as fit in this, and at least one
    resident: int = 0  # programs that stay on each multiprocessor, in a pipelined loop. With none, each runs once


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _floor_power_of_2(n: int) -> int:
    return 1 << max(0, n.bit_length() - 1)


def chunks(width: int) -> tuple[int, int]:
    """Their number and size: those that hold the least past the row's end."""
    if width > WIDEST_BLOCK:
        return 1, _STEP
    whole = _next_power_of_2(width)
    sizes = [whole, *(size for size in (whole // 2, whole // 4, whole // 8) if size >= _NARROWEST_CHUNK)]
    return min(((-(-width // size), size) for size in sizes), key=math.prod)


def _staged_bytes(program: Program) -> int:
    """What one row takes in each stage of a pipeline. A chunk across a concatenation's seam loads every piece."""
    count, block = chunks(program.width)
    total = 0
    for load in program.values("load"):
        seams, piece = [source.start for source in load.detail if source.start], load.detail[0]
        for start in range(0, count * block, block) if load.is_full else ():
            if piece.width and not piece.start - block < start < piece.start + piece.width:
                continue
            split = seams and any(start < seam < start + block for seam in (*seams, program.width))
            total += block * load.dtype.itemsize * (len(load.detail) if split else 1)
    return total


def _share_with_sums(program: Program, held: int, multiprocessors: int) -> _Share:
    """Programs stay, to keep their column sums in registers."""
    if held < _NARROW_ROW:
        large = program.rows_hint * held > 1 << 20
        return _Share(per_thread=8 if large else 16, elements=256 if large else 1024, resident=8)
    resident = min(8, max(_floor_power_of_2(_IN_FLIGHT // max(1, held * program.bytes_read)), min(2, 8192 // held)))
    if program.rows_hint < 32 * multiprocessors:
        return _Share(per_thread=16, resident=min(4, resident))
    light = program.bytes_read <= 4 and len(program.values("row_sum")) > 1
    return _Share(per_thread=32 if light else 16, resident=resident)


def _share(program: Program, held: int, multiprocessors: int) -> _Share:
    """`held` is the row's width with its padding."""
    if program.has_column_sums:
        return _share_with_sums(program, held, multiprocessors)
    if 8192 < program.width <= WIDEST_BLOCK and program.bytes_read >= 4:
        # One such row fills a multiprocessor's registers, so the next must load while it is worked on.
        return _Share(per_thread=64, resident=1)
    if 4096 <= program.width <= 8192 and program.bytes_read >= 6 and len(program.outputs) >= 4:
        # A gated activation's derivative holds two rows until it has both maxima. Run once, it spills.
        return _Share(per_thread=32, resident=8192 // held)
    if held < _NARROW_ROW:
        return _Share(per_thread=8 if program.rows_hint * held <= 1 << 19 else 16, elements=1024)
    return _Share(per_thread=64 if held >= 8192 else 48, elements=1536)


def may_stay(program: Program, card: Card) -> bool:
    """Whether its programs loop over rows, once there are enough of those."""
    return bool(_share(program, math.prod(chunks(program.width)), card.multiprocessors).resident)


def configs_for(program: Program, card: Card, tune: bool) -> list[LaunchConfig]:
    """The rule's choice, and with `tune` others worth timing."""
    count, block = chunks(program.width)
    held, multiprocessors = count * block, card.multiprocessors
    shares = [_share(program, held, multiprocessors)]
    if tune and not shares[0].resident:
        shares += [_Share(per_thread, elements) for elements in (1024, 4096) for per_thread in (16, 32, 64)]
    configs: list[LaunchConfig] = []
    for per_thread, elements, resident in shares:
        rows = _floor_power_of_2(min(elements // held, program.rows_hint // (2 * multiprocessors)))
        warps = min(32, _next_power_of_2(-(-rows * held // (32 * per_thread))))
        programs, stages = ceil_div(program.rows, rows), 1
        if resident:
            programs = min(resident * multiprocessors, ceil_div(program.rows_hint, rows))
            per_stage = rows * max(1, resident * held * program.bytes_read, _staged_bytes(program))
            stages = min(_PIPELINE_STAGES, 1 + (card.shared_memory - _SCRATCH) // per_stage)
        config = LaunchConfig({"ROWS": rows, "BLOCK": block, "STAGES": stages}, (programs,), warps)
        configs += [config] * (config not in configs)
    return configs
