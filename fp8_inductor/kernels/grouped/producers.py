"""The grouped matmuls, in Gluon: one program on each multiprocessor, whose producer finds its tiles on the device.

The producer posts each tile to the `consumers` and then feeds them its operands, 128 bytes of the sum at a step.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_inductor.kernels.grouped.consumers import BAND, FIELDS, consume
from fp8_inductor.kernels.matmul.ping_pong import async_load, barrier, barriers, slot_and_phase

copy_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed after 3.6

DEPTH = gl.constexpr(128)
_PIECE_BITS = gl.constexpr(2048)  # of each row that is stored at a time
_GATHER = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def post(mail: gl.tuple, number: gl.tensor, job: gl.tuple) -> None:
    # The fields that `receive` names. A tile of no steps says that there are no more.
    boxes, posted, read = mail
    slot, phase = slot_and_phase(number, posted)
    mbarrier.wait(read.index(slot), phase ^ 1)
    for field in gl.static_range(len(job)):
        one = gl.full([1], job[field], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        boxes.index(slot * FIELDS + field).store(one)
    barrier()
    mbarrier.arrive(posted.index(slot))


@gluon.jit
def swizzled(tile: gl.tensor, down: gl.tensor, across: gl.tensor, most: gl.tensor) -> gl.tuple:
    # Stripes of about equal height: a thin last one would read all of the other operand for few tiles.
    height = gl.cdiv(down, gl.cdiv(down, most))
    first, inside = tile // (height * across) * height, tile % (height * across)
    height = gl.minimum(height, down - first)
    return first + inside % height, inside // height


@gluon.jit
def free_slot(ring: gl.tuple, step: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    a_ring, b_ring, filled, emptied = ring
    slot, phase = slot_and_phase(step, filled)
    mbarrier.wait(emptied.index(slot), phase ^ 1)
    mbarrier.expect(filled.index(slot), BYTES)
    return a_ring.index(slot), b_ring.index(slot), filled.index(slot)


@gluon.jit
def feed_rows(
    ring: gl.tuple, mail: gl.tuple, a: gl.tuple, b: tma.tensor_descriptor, ends: gl.tensor, sizes: gl.tuple
) -> None:
    # All groups' tiles are numbered in one run, and the programs take them in turn.
    groups, length, width, depth, swizzle = sizes
    HEIGHT: gl.constexpr = ring[0].shape[1]
    WIDTH: gl.constexpr = ring[1].shape[1]
    across, steps = gl.cdiv(width, WIDTH), gl.cdiv(depth, DEPTH)
    tile, number, start, end = gl.program_id(0), 0, 0, gl.load(ends)
    for group in range(groups):
        following = gl.load(ends + gl.minimum(group + 1, groups - 1))
        end = gl.minimum(gl.maximum(end, start), length)
        down = gl.cdiv(end - start, HEIGHT)
        while tile < down * across:
            tile_m, tile_n = swizzled(tile, down, across, swizzle)
            top, left = start + tile_m * HEIGHT, tile_n * WIDTH
            if len(a) > 1:
                row = top + gl.arange(0, HEIGHT, gl.SliceLayout(1, _GATHER))
                source = gl.load(a[1] + row, row < end, 0).to(gl.int32)
                source = gl.minimum(gl.maximum(source + gl.where(source < 0, a[2], 0), 0), a[2] - 1)
                column = gl.arange(0, DEPTH, gl.SliceLayout(0, _GATHER))[None, :]
            post(mail, number, (steps, number * steps, group, top, end, left))
            for k in range(steps):
                a_slot, b_slot, filled = free_slot(ring, number * steps + k, (WIDTH + HEIGHT * (len(a) == 1)) * DEPTH)
                async_load(b, [group * width + left, k * DEPTH], filled, b_slot)
                if len(a) > 1:
                    where = a[0] + source.to(gl.int64)[:, None] * depth + (k * DEPTH + column)
                    mask = gl.max_constancy((row < end)[:, None] & (k * DEPTH + column < depth), [1, 16])
                    copy_rows(a_slot, gl.multiple_of(where, [16, 16]), mask)
                    async_copy.mbarrier_arrive(filled, increment_count=False)
                else:
                    async_load(a[0], [top, k * DEPTH], filled, a_slot)
            tile, number = tile + gl.num_programs(0), number + 1
        tile, start, end = tile - down * across, end, following
    post(mail, number, (0,))
    if len(a) > 1:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def feed_blocks(
    ring: gl.tuple, mail: gl.tuple, a: tma.tensor_descriptor, b: tma.tensor_descriptor, schedule: gl.tensor,
    sizes: gl.tuple,
) -> None:  # fmt: skip
    # A tile takes as long as its group has tokens. So the longest come first, and a free program takes the next.
    groups, blocks, height, width, swizzle = sizes
    HEIGHT: gl.constexpr = ring[0].shape[1]
    WIDTH: gl.constexpr = ring[1].shape[1]
    down, across = gl.cdiv(height, HEIGHT), gl.cdiv(width, WIDTH)
    tile, number, step = gl.program_id(0), 0, 0
    while tile < groups * down * across:
        entry = schedule + 1 + 3 * (tile // (down * across))
        group, first, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        tile_m, tile_n = swizzled(tile % (down * across), down, across, swizzle)
        top, left = tile_m * HEIGHT, tile_n * WIDTH
        # An empty group sums one block from past the end, which reads as zeros.
        first, count = gl.where(count > 0, first, blocks), gl.maximum(count, 1)
        post(mail, number, (count, step, group, group * height + top, (group + 1) * height, left))
        for block in range(first, first + count):
            a_slot, b_slot, filled = free_slot(ring, step, (HEIGHT + WIDTH) * DEPTH)
            async_load(a, [block * height + top, 0], filled, a_slot)
            async_load(b, [block * width + left, 0], filled, b_slot)
            step += 1
        tile, number = gl.num_programs(0) + gl.atomic_add(schedule, 1, sem="relaxed"), number + 1
    post(mail, number, (0,))


@gluon.jit
def produce(feed: gl.constexpr, ring: gl.tuple, mail: gl.tuple, fed: gl.tuple) -> None:
    feed(ring, mail, *fed)


@gluon.jit
def describe(
    matrix: gl.tensor, rows: gl.tensor, columns: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> tma.tensor_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], matrix.dtype.element_ty)
    return tma.make_tensor_descriptor(matrix, [rows, columns], [columns, 1], [HEIGHT, WIDTH], layout)


@gluon.jit
def buffers(matrix: gl.tensor, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], matrix.dtype.element_ty)
    return gl.allocate_shared_memory(matrix.dtype.element_ty, [COUNT, HEIGHT, WIDTH], layout)


@gluon.jit
def run(
    feed: gl.constexpr, fed: gl.tuple, a: gl.tensor, b: gl.tensor, out: gl.tensor, rows: gl.tensor, width: gl.tensor,
    factors: gl.tuple, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, STAGES: gl.constexpr,
    PROMOTE: gl.constexpr, GATHERED: gl.constexpr,
) -> None:  # fmt: skip
    PIECE: gl.constexpr = _PIECE_BITS // out.dtype.element_ty.primitive_bitwidth
    tiles = describe(out, rows, width, BAND, PIECE)
    a_ring, b_ring = buffers(a, STAGES, HEIGHT, DEPTH), buffers(b, STAGES, WIDTH, DEPTH)
    first = (out, width, tiles, buffers(out, 1, BAND, PIECE).index(0))
    second = (out, width, tiles, buffers(out, 1, BAND, PIECE).index(0))
    # Gathered rows are copied by each of the producer's 128 threads.
    ring = (a_ring, b_ring, barriers(STAGES, 129 if GATHERED else 1), barriers(STAGES, 2))
    boxes = gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    mail = (boxes, barriers(2, 1), barriers(2, 2))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (ring, mail, first, factors, 0, PROMOTE, GATHERED)),
            (consume, (ring, mail, second, factors, BAND, PROMOTE, GATHERED)),
            (produce, (feed, ring, mail, fed)),
        ],
        [4, 4 if GATHERED else 1],  # the warps of the second and third, and then their registers
        [216 if GATHERED else 232, 72 if GATHERED else 40],
    )


@gluon.jit
def fp8_grouped_mm(
    a: gl.tensor, b: gl.tensor, out: gl.tensor, a_scale: gl.tensor, b_scale: gl.tensor, ends: gl.tensor,
    bias: gl.tensor, a_rows: gl.tensor, groups: gl.tensor, length: gl.tensor, sources: gl.tensor, swizzle: gl.tensor,
    width: gl.tensor, depth: gl.tensor, BY_COLUMN: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    STAGES: gl.constexpr, PROMOTE: gl.constexpr,
) -> None:  # fmt: skip
    GATHERED: gl.constexpr = a_rows is not None
    rows = (a, a_rows, sources) if GATHERED else (describe(a, length, depth, HEIGHT, DEPTH),)
    fed = (rows, describe(b, groups * width, depth, WIDTH, DEPTH), ends, (groups, length, width, depth, swizzle))
    by_column, by_group = (b_scale,) if BY_COLUMN else (), () if BY_COLUMN else (b_scale,)
    factors = ((a_scale,), by_column, by_group, () if bias is None else (bias,))
    run(feed_rows, fed, a, b, out, length, width, factors, HEIGHT, WIDTH, STAGES, PROMOTE, GATHERED)


@gluon.jit
def fp8_grouped_wgrad(
    a: gl.tensor, b: gl.tensor, out: gl.tensor, scale: gl.tensor, schedule: gl.tensor, groups: gl.tensor,
    blocks: gl.tensor, swizzle: gl.tensor, height: gl.tensor, width: gl.tensor, HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr, STAGES: gl.constexpr, PROMOTE: gl.constexpr,
) -> None:  # fmt: skip
    # a is [blocks, height, 128] and b is [blocks, width, 128], as `staging` lays them out.
    a_tiles = describe(a, blocks * height, DEPTH, HEIGHT, DEPTH)
    b_tiles = describe(b, blocks * width, DEPTH, WIDTH, DEPTH)
    fed, factors = (a_tiles, b_tiles, schedule, (groups, blocks, height, width, swizzle)), ((), (), (scale,), ())
    run(feed_blocks, fed, a, b, out, groups * height, width, factors, HEIGHT, WIDTH, STAGES, PROMOTE, False)
