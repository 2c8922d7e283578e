"""The two groups of four warps that multiply, in Gluon. `producers` tells them of each tile and loads its operands.

A group holds BANDS bands of 64 rows. The groups either take whole tiles in turn, so that one's epilogue is hidden
behind the other's main loop, or each take half of every tile's rows. Then one promotes its partial sums while the other
multiplies.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_inductor.kernels.matmul.ping_pong import FLAT, async_store, barrier, slot_and_phase

BAND, FIELDS = gl.constexpr(64), gl.constexpr(6)
ROWS_OF_BYTES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def accumulator_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def receive(mail: gl.tuple, number: gl.tensor) -> gl.tuple:
    # A tile's steps, the first of them, its group, its first row, the row before which it ends, and its first column.
    boxes, posted, read = mail
    slot, phase = slot_and_phase(number, posted)
    mbarrier.wait(posted.index(slot), phase)
    job = ()
    for field in gl.static_range(FIELDS):
        job += (gl.sum(boxes.index(slot * FIELDS + field).load(gl.BlockedLayout([1], [32], [4], [0])), 0),)
    barrier()
    mbarrier.arrive(read.index(slot))
    return job


@gluon.jit
def release(ring: gl.tuple, step: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.arrive(ring[3].index((step + ring[3].shape[0]) % ring[3].shape[0]), pred=wanted)


@gluon.jit
def as_tuple(held: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    if COUNT == 1:
        return (held,)
    else:
        return held


@gluon.jit
def chain(
    ring: gl.tuple, sums: gl.tuple, first: gl.tensor, stop: gl.tensor, turn: gl.tuple,
    ROW: gl.constexpr, RELEASES: gl.constexpr, GATHERED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    # The products of these steps, added up in the tensor cores, in the registers of `sums`.
    a_ring, b_ring, filled, _ = ring
    COUNT: gl.constexpr = len(sums)
    pending = ()
    for band in gl.static_range(COUNT):
        pending += (hopper.warpgroup_mma_init(sums[band]),)
    for step in range(first, stop):
        slot, phase = slot_and_phase(step, filled)
        mbarrier.wait(filled.index(slot), phase)
        if GATHERED:
            hopper.fence_async_shared()
        b, issued = b_ring.index(slot).permute((1, 0)), ()
        for band in gl.static_range(COUNT):
            a = a_ring.index(slot).slice(ROW + band * BAND, BAND)
            issued += (hopper.warpgroup_mma(a, b, pending[band], use_acc=step > first, is_async=True),)
        running, again = as_tuple(hopper.warpgroup_mma_wait(COUNT, issued), COUNT), ()
        for band in gl.static_range(COUNT):
            again += (hopper.warpgroup_mma_init(running[band]),)
        pending = again
        if RELEASES:
            release(ring, step - 1, step > first)
    for other in gl.static_range(len(turn)):
        mbarrier.arrive(turn[other])
    sums = as_tuple(hopper.warpgroup_mma_wait(0, pending), COUNT)
    if RELEASES:
        release(ring, stop - 1, True)
    return sums


@gluon.jit
def add_now(total: gl.tensor, partial: gl.tensor) -> gl.tensor:
    # The compiler would put a plain sum off until after the next band's loop, and run out of registers.
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, partial], gl.float32, False, 1)


@gluon.jit
def totals(
    ring: gl.tuple, first: gl.tensor, stop: gl.tensor, turn: gl.tuple,
    ROW: gl.constexpr, BANDS: gl.constexpr, PROMOTE: gl.constexpr, GATHERED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    WIDTH: gl.constexpr = ring[1].shape[1]
    partial, sums = gl.zeros((BAND, WIDTH), gl.float32, accumulator_layout(WIDTH)), ()
    for _ in gl.static_range(BANDS):
        sums += (partial,)
    if PROMOTE:
        for start in range(first, stop, PROMOTE):
            end, grown = gl.minimum(start + PROMOTE, stop), ()
            for band in gl.static_range(BANDS):
                partial = chain(ring, (partial,), start, end, (), ROW + band * BAND, band == BANDS - 1, GATHERED)[0]
                grown += (add_now(sums[band], partial),)
            sums = grown
    else:
        sums = chain(ring, sums, first, stop, turn, ROW, True, GATHERED)
    return sums


@gluon.jit
def pieces(total: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    # A band's columns, WIDTH at a time. Each stays in the registers that hold it.
    if total.shape[1] == WIDTH:
        return (gl.convert_layout(total, accumulator_layout(WIDTH), assert_trivial=True),)
    else:
        left, right = total.reshape(BAND, 2, total.shape[1] // 2).permute(0, 2, 1).split()
        return pieces(left, WIDTH) + pieces(right, WIDTH)


@gluon.jit
def store(result: gl.tuple, piece: gl.tensor, top: gl.tensor, end: gl.tensor, left: gl.tensor) -> None:
    out, width, tiles, buffer = result
    tma.store_wait(0)
    barrier()
    buffer.store(piece.to(buffer.dtype))
    hopper.fence_async_shared()
    barrier()
    if top + BAND <= end:
        async_store(tiles, [top, left], buffer)
    else:  # The rows from `end` on are another group's.
        for part in gl.static_range(0, BAND, 16):
            row = top + part + gl.arange(0, 16, gl.SliceLayout(1, ROWS_OF_BYTES))[:, None]
            column = left + gl.arange(0, piece.shape[1], gl.SliceLayout(0, ROWS_OF_BYTES))[None, :]
            where = gl.multiple_of(out + row.to(gl.int64) * width + column, [16, 16])
            mask = gl.max_constancy((row < end) & (column < width), [1, 8])
            gl.store(where, buffer.slice(part, 16).load(ROWS_OF_BYTES), mask)


@gluon.jit
def tile(
    ring: gl.tuple, job: gl.tuple, result: gl.tuple, factors: gl.tuple, turns: gl.tuple,
    ROW: gl.constexpr, BANDS: gl.constexpr, PROMOTE: gl.constexpr, GATHERED: gl.constexpr,
) -> None:  # fmt: skip
    steps, first, group, top, end, left = job
    by_row, by_column, by_group, bias = factors
    width = result[1]
    PIECE: gl.constexpr = result[3].shape[1]
    PIECES: gl.constexpr = ring[1].shape[1] // PIECE
    ACROSS: gl.constexpr = gl.SliceLayout(0, accumulator_layout(PIECE))
    # These loads are under way during the main loop.
    rows, columns, biases = (), (), ()
    for band in gl.static_range(BANDS * len(by_row)):
        row = top + ROW + band * BAND + gl.arange(0, BAND, gl.SliceLayout(1, accumulator_layout(PIECE)))
        rows += (gl.load(by_row[0] + row, row < end),)
    for part in gl.static_range(PIECES):
        column = left + part * PIECE + gl.arange(0, PIECE, FLAT)
        if len(by_column):
            columns += (gl.load(by_column[0] + group * width + column, column < width),)
        if len(bias):
            biases += (gl.load(bias[0] + group * width + column, column < width),)
    if len(by_group):
        common = gl.load(by_group[0] + group)
    if len(turns):
        mbarrier.wait(turns[0], turns[1])
    sums = totals(ring, first, first + steps, turns[2:], ROW, BANDS, PROMOTE, GATHERED)
    for band in gl.static_range(BANDS):
        parts = pieces(sums[band], PIECE)
        for part in gl.static_range(PIECES):
            piece = parts[part] * (gl.convert_layout(columns[part], ACROSS)[None, :] if len(by_column) else common)
            if len(by_row):
                piece *= rows[band][:, None]
            if len(bias):
                piece += gl.convert_layout(biases[part].to(gl.float32), ACROSS)[None, :]
            if left + part * PIECE < width:
                store(result, piece, top + ROW + band * BAND, end, left + part * PIECE)


@gluon.jit
def consume(
    ring: gl.tuple, mail: gl.tuple, turns: gl.shared_memory_descriptor, result: gl.tuple, factors: gl.tuple,
    GROUP: gl.constexpr, IN_TURN: gl.constexpr, PROMOTE: gl.constexpr, GATHERED: gl.constexpr,
) -> None:  # fmt: skip
    BANDS: gl.constexpr = ring[0].shape[1] // (BAND if IN_TURN else 2 * BAND)
    ROW: gl.constexpr = 0 if IN_TURN else GROUP * BANDS * BAND
    number = gl.to_tensor(GROUP if IN_TURN else 0)
    job = receive(mail, number)
    while job[0] > 0:
        rows = job[4] - job[3] - ROW
        if IN_TURN:
            turn = (turns.index(GROUP), (number // 2 + 1 - GROUP) % 2, turns.index(1 - GROUP))
            if rows > BAND:
                tile(ring, job, result, factors, turn, ROW, BANDS, PROMOTE, GATHERED)
            else:
                tile(ring, job, result, factors, turn, ROW, 1, PROMOTE, GATHERED)
        elif rows > 0:
            tile(ring, job, result, factors, (), ROW, BANDS, PROMOTE, GATHERED)
        else:
            for step in range(job[1], job[1] + job[0]):
                slot, phase = slot_and_phase(step, ring[2])
                mbarrier.wait(ring[2].index(slot), phase)
                barrier()
                release(ring, step, True)
        number += 2 if IN_TURN else 1
        job = receive(mail, number)
    tma.store_wait(0)
