"""The two groups of four warps that multiply, in Gluon. `producers` tells them of each tile and loads its operands.

They share each tile, in alternate bands of 64 rows, and skip those past its end. While one promotes its partial sums or
stores its results, the other has the tensor cores.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_inductor.kernels.matmul.ping_pong import FLAT, async_store, barrier, slot_and_phase

BAND, PITCH, FIELDS = map(gl.constexpr, (64, 128, 6))
_ADD = gl.constexpr("add.f32 $0, $1, $2;")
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
def arrived(ring: gl.tuple, step: gl.tensor, GATHERED: gl.constexpr) -> gl.tuple:
    # A step's operands, and the barrier that frees their slot.
    a_ring, b_ring, filled, emptied = ring
    slot, phase = slot_and_phase(step, filled)
    mbarrier.wait(filled.index(slot), phase)
    if GATHERED:
        hopper.fence_async_shared()
    return a_ring.index(slot), b_ring.index(slot).permute((1, 0)), emptied.index(slot)


@gluon.jit
def waited(pending: gl.tuple, LEFT: gl.constexpr) -> gl.tuple:
    held = hopper.warpgroup_mma_wait(LEFT, pending)
    return (held,) if len(pending) == 1 else held


@gluon.jit
def under_way(sums: gl.tuple) -> gl.tuple:
    pending = ()
    for band in gl.static_range(len(sums)):
        pending += (hopper.warpgroup_mma_init(sums[band]),)
    return pending


@gluon.jit
def fast_sums(
    ring: gl.tuple, sums: gl.tuple, first: gl.tensor, stop: gl.tensor, ROW: gl.constexpr, GATHERED: gl.constexpr
) -> gl.tuple:
    emptied, pending = ring[3], under_way(sums)
    STAGES: gl.constexpr = emptied.shape[0]
    for step in range(first, stop):
        operands, issued = arrived(ring, step, GATHERED), ()
        for band in gl.static_range(len(sums)):
            a = operands[0].slice(ROW + band * PITCH, BAND)
            issued += (hopper.warpgroup_mma(a, operands[1], pending[band], is_async=True),)
        pending = under_way(waited(issued, len(sums)))
        mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES), pred=step > first)
    sums = waited(pending, 0)
    mbarrier.arrive(emptied.index((stop - 1) % STAGES))
    return sums


@gluon.jit
def promoted_sums(
    ring: gl.tuple, sums: gl.tuple, first: gl.tensor, stop: gl.tensor, ROW: gl.constexpr, GATHERED: gl.constexpr
) -> gl.tuple:
    # The bands' products take turns in one set of registers.
    partial = sums[0]
    for step in range(first, stop):
        operands, grown = arrived(ring, step, GATHERED), ()
        for band in gl.static_range(len(sums)):
            a = operands[0].slice(ROW + band * PITCH, BAND)
            partial = waited((hopper.warpgroup_mma(a, operands[1], partial, use_acc=False, is_async=True),), 0)[0]
            if band == len(sums) - 1:
                mbarrier.arrive(operands[2])
            # The compiler would put a plain sum off until after the next product, and run out of registers.
            grown += (gl.inline_asm_elementwise(_ADD, "=f,f,f", [sums[band], partial], gl.float32, False, 1),)
        sums = grown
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
    ring: gl.tuple, job: gl.tuple, result: gl.tuple, factors: gl.tuple,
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
        row = top + ROW + band * PITCH + gl.arange(0, BAND, gl.SliceLayout(1, accumulator_layout(PIECE)))
        rows += (gl.load(by_row[0] + row, row < end),)
    for part in gl.static_range(PIECES):
        column = left + part * PIECE + gl.arange(0, PIECE, FLAT)
        if len(by_column):
            columns += (gl.load(by_column[0] + group * width + column, column < width),)
        if len(bias):
            biases += (gl.load(bias[0] + group * width + column, column < width),)
    if len(by_group):
        common = gl.load(by_group[0] + group)
    WIDTH: gl.constexpr = ring[1].shape[1]
    sums = ()
    for _ in gl.static_range(BANDS):
        sums += (gl.zeros((BAND, WIDTH), gl.float32, accumulator_layout(WIDTH)),)
    if PROMOTE:
        sums = promoted_sums(ring, sums, first, first + steps, ROW, GATHERED)
    else:
        sums = fast_sums(ring, sums, first, first + steps, ROW, GATHERED)
    for band in gl.static_range(BANDS):
        parts = pieces(sums[band], PIECE)
        for part in gl.static_range(PIECES):
            piece = parts[part] * (gl.convert_layout(columns[part], ACROSS)[None, :] if len(by_column) else common)
            if len(by_row):
                piece *= rows[band][:, None]
            if len(bias):
                piece += gl.convert_layout(biases[part].to(gl.float32), ACROSS)[None, :]
            if left + part * PIECE < width:
                store(result, piece, top + ROW + band * PITCH, end, left + part * PIECE)


@gluon.jit
def consume(
    ring: gl.tuple, mail: gl.tuple, result: gl.tuple, factors: gl.tuple,
    ROW: gl.constexpr, PROMOTE: gl.constexpr, GATHERED: gl.constexpr,
) -> None:  # fmt: skip
    number = gl.to_tensor(0)
    job = receive(mail, number)
    while job[0] > 0:
        rows = job[4] - job[3] - ROW
        if ring[0].shape[1] > PITCH and rows > PITCH:
            tile(ring, job, result, factors, ROW, 2, PROMOTE, GATHERED)
        elif rows > 0:
            tile(ring, job, result, factors, ROW, 1, PROMOTE, GATHERED)
        else:
            for step in range(job[1], job[1] + job[0]):
                emptied = arrived(ring, step, False)[2]
                barrier()  # No warp may still be waiting when the slot is filled again.
                mbarrier.arrive(emptied)
        number += 1
        job = receive(mail, number)
    tma.store_wait(0)
