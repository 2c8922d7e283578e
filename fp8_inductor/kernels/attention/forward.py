"""Attention's forward kernel, in Gluon. Only the source that `launch` writes imports this, once it is being built.

One warp feeds blocks of keys and values through a ring of buffers. Three groups of four warps take 64 queries each, so
that one's softmax is hidden behind the others' matmuls. `casts` says how the operands are laid out.

Each block's P @ V starts from zero, and is added to the total in fp32. That step takes one factor for each row anyway,
so the total is held in the latest block's units, and every block has scales of its own for P and V at no cost.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_inductor.kernels import reference as linear
from fp8_inductor.kernels.attention import reference, schedule
from fp8_inductor.kernels.matmul.ping_pong import async_load, barriers, swizzled

REGISTERS = 128  # that each of the 16 warps starts with
GROUPS, ROWS, STAGES = map(gl.constexpr, (schedule.GROUPS, schedule.ROWS, 4))
BLOCK, RUN, RUNS, PEAK = map(gl.constexpr, (reference.BLOCK, reference.RUN, 4, reference.PEAK))
SMALLEST_SCALE, SLACK_BUDGET = map(gl.constexpr, (linear.SMALLEST_SCALE, linear.SLACK_BUDGET))
# A block's scales are at least 2 to minus this of the largest so far, so that the total cannot overflow.
FLOOR = gl.constexpr(40)

SCORES, SUMS = (gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])) for width in (128, 8))
# The same registers as SCORES, by row, run and key. A thread holds one run of two rows.
_IN_THREAD = [[0, 0, 1], [8, 0, 0], [0, 0, 2], [0, 0, 4], [0, 0, 8], [0, 0, 16]]
_IN_WARP = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
BY_KEY = gl.constexpr(gl.DistributedLinearLayout(_IN_THREAD, _IN_WARP, [[16, 0, 0], [32, 0, 0]], [], [64, 4, 32]))
BY_RUN = gl.constexpr(gl.SliceLayout(2, BY_KEY.value))
BY_ROW = gl.constexpr(gl.SliceLayout(1, BY_RUN.value))


@gluon.jit
def ring_of(
    matrix: gl.tensor, rows: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], matrix.dtype.element_ty)
    tiles = tma.make_tensor_descriptor(matrix, [rows, WIDTH], [WIDTH, 1], [HEIGHT, WIDTH], layout)
    return tiles, gl.allocate_shared_memory(tiles.dtype, [COUNT, HEIGHT, WIDTH], layout)


@gluon.jit
def slot_and_phase(step: gl.tensor, ring: gl.shared_memory_descriptor) -> gl.tuple:
    count = step.to(gl.uint32)
    return (count % ring.shape[0]).to(gl.int32), (count // ring.shape[0] % 2).to(gl.int32)


@gluon.jit
def tile_in(lap: gl.tensor) -> gl.tensor:
    # Every other lap goes backwards, which evens out causal tiles of falling length.
    program, programs = gl.program_id(0), gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, program, programs - 1 - program)


@gluon.jit
def divide_work(sizes: gl.tuple, CAUSAL: gl.constexpr) -> gl.tuple:
    # This program's number of laps, and how many heads have full tiles. Where the last lap would leave programs idle,
    # its heads get shorter tiles, of one group fewer.
    heads, programs = sizes[0] * sizes[1], gl.num_programs(0)
    down, more = gl.cdiv(sizes[3], GROUPS * ROWS), gl.cdiv(sizes[3], (GROUPS - 1) * ROWS)
    full, tiles = heads, heads * down
    if not CAUSAL:
        early = tiles // programs * programs // down
        spread = early * down + (heads - early) * more
        fits = spread <= gl.cdiv(tiles, programs) * programs
        full, tiles = gl.where(fits, early, full), gl.where(fits, spread, tiles)
    return tiles // programs + (tile_in(tiles // programs) < tiles).to(gl.int32), full


@gluon.jit
def locate(lap: gl.tensor, full: gl.tensor, sizes: gl.tuple, CAUSAL: gl.constexpr, BAND: gl.constexpr) -> gl.tuple:
    # A tile's head among those of the whole batch, the start and end of its queries, and its head's first block.
    _, heads, key_heads, queries, keys = sizes
    tile, down = tile_in(lap), gl.cdiv(queries, GROUPS * ROWS)
    if CAUSAL:
        head, from_end = swizzled(tile, full, down, BAND)
        top, height = (down - 1 - from_end) * (GROUPS * ROWS), GROUPS * ROWS
    else:
        is_short = tile >= full * down
        tile -= gl.where(is_short, full * down, 0)
        height = gl.where(is_short, GROUPS - 1, GROUPS) * ROWS
        down = gl.where(is_short, gl.cdiv(queries, (GROUPS - 1) * ROWS), down)
        head, top = gl.where(is_short, full, 0) + tile // down, tile % down * height
    return head, top, gl.minimum(top + height, queries), head // (heads // key_heads) * gl.cdiv(keys, BLOCK)


@gluon.jit
def keys_before(row: gl.tensor, keys: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    # How many keys the query before this one sees.
    return gl.minimum(row, keys) if CAUSAL else keys + row * 0


@gluon.jit
def feed(
    tiles: gl.tuple, ring: gl.tuple, waiting: gl.tuple, sizes: gl.tuple, CAUSAL: gl.constexpr, BAND: gl.constexpr
) -> None:
    k_ring, v_ring, filled, emptied, _ = ring
    q_ring, q_filled, q_emptied = waiting
    WIDTH: gl.constexpr = k_ring.shape[2]
    laps, full = divide_work(sizes, CAUSAL)
    step = 0
    for lap in range(laps):
        head, top, end, first = locate(lap, full, sizes, CAUSAL, BAND)
        side, turn = slot_and_phase(lap, q_filled)
        mbarrier.wait(q_emptied.index(side), turn ^ 1)
        mbarrier.expect(q_filled.index(side), GROUPS * ROWS * WIDTH)
        for group in gl.static_range(GROUPS):
            row = head * sizes[3] + top + group * ROWS
            async_load(tiles[0], [row, 0], q_filled.index(side), q_ring.index(side * GROUPS + group))
        for block in range(first, first + gl.cdiv(keys_before(end, sizes[4], CAUSAL), BLOCK)):
            slot, phase = slot_and_phase(step, filled)
            mbarrier.wait(emptied.index(slot), phase ^ 1)
            mbarrier.expect(filled.index(slot), 2 * BLOCK * WIDTH)
            async_load(tiles[1], [block * BLOCK, 0], filled.index(slot), k_ring.index(slot))
            async_load(tiles[2], [block * WIDTH, 0], filled.index(slot), v_ring.index(slot))
            step += 1


@gluon.jit
def exponentials(scores: gl.tensor, factor: gl.tensor, least: gl.tensor, seen: gl.tensor) -> gl.tuple:
    # P, and the power of 2 that is its unit. `seen` counts each row's keys in this block, unless all see all.
    scores = scores.reshape(ROWS, RUN // 2, RUNS, 2).permute(0, 2, 1, 3).reshape(ROWS, RUNS, RUN)
    scores = gl.convert_layout(scores, BY_KEY, assert_trivial=True)
    scaled = scores.to(gl.float32) * factor[:, :, None]
    if seen is None:
        largest = gl.max(scores, 2).to(gl.float32) * factor  # Integers are compared three at a time.
    else:
        key = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, BY_KEY)))[None, :][:, None, :]
        of_run = seen[:, None] - gl.arange(0, RUNS, gl.SliceLayout(0, BY_RUN))[None, :] * RUN
        scaled = gl.where(key < of_run[:, :, None], scaled, float("-inf"))
        largest = gl.max(scaled, 2)
    unit = gl.max(gl.maximum(largest, least), 1) - PEAK
    p = gl.exp2(scaled - unit[:, None][:, :, None])
    return p.reshape(ROWS, RUNS, RUN // 4, 4).permute(0, 2, 1, 3).reshape(ROWS, BLOCK), unit


@gluon.jit
def add_block(
    state: gl.tuple,
    query: gl.tuple,
    ring: gl.tuple,
    scales: gl.tuple,
    block: gl.tensor,
    step: gl.tensor,
    seen: gl.tensor,
) -> gl.tuple:
    total, weight, unit, v_unit, v_largest = state
    k_ring, v_ring, filled, emptied, ones = ring
    OUT: gl.constexpr = total.type.layout
    k_scale = gl.load(scales[1] + block * RUNS + gl.arange(0, RUNS, gl.SliceLayout(0, BY_RUN)))
    v_scale = gl.load(scales[2] + block)
    slot, phase = slot_and_phase(step, filled)
    mbarrier.wait(filled.index(slot), phase)
    nothing = gl.zeros((ROWS, BLOCK), gl.int32, SCORES)
    # A zero that no compiler can see through, so that each block works out its own descriptors. The ptxas of CUDA
    # 12.8 puts one that both loops share in front of the first, and leaves it unset when that loop is skipped.
    zero = gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [step], gl.int32, True, 1)
    q_ring, q_slot, q_scale = query
    scores = hopper.warpgroup_mma(
        q_ring.index(q_slot + zero), k_ring.index(slot).permute((1, 0)), nothing, use_acc=False
    )
    # A float's bits are about its logarithm.
    least = weight.to(gl.int32, bitcast=True).to(gl.float32) * 2.0**-23 + (unit[:, None] - (127 + FLOOR))
    p, new_unit = exponentials(scores, q_scale[:, None] * k_scale[None, :], least, seen)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, OUT, 4), assert_trivial=True).to(gl.float8e4nv)
    values, nothing = v_ring.index(slot).permute((1, 0)), gl.zeros_like(total)
    product = hopper.warpgroup_mma(p, values, nothing, use_acc=False, is_async=True)
    # The tensor cores sum P too, as it was rounded.
    p = gl.convert_layout(p, gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    sums = hopper.warpgroup_mma(
        p, ones.index(zero).permute((1, 0)), gl.zeros((ROWS, 8), gl.float32, SUMS), use_acc=False, is_async=True
    )
    v_largest = gl.maximum(v_largest, v_scale)
    new_v_unit, change = gl.maximum(v_scale, v_largest * 2.0**-FLOOR), gl.exp2(unit - new_unit)
    # The reciprocal of a power of 2. Where V's scale is NaN, so are its bytes.
    v_change = v_unit * (0x7F000000 - new_v_unit.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    product, sums = hopper.warpgroup_mma_wait(0, (product, sums))
    mbarrier.arrive(emptied.index(slot))
    weight = weight * change[:, None] + gl.convert_layout(gl.split(sums.reshape(ROWS, RUNS, 2))[0], BY_RUN)
    total = total * gl.convert_layout(change * v_change, gl.SliceLayout(1, OUT))[:, None] + product
    return total, weight, new_unit, new_v_unit, v_largest


@gluon.jit
def store(
    results: gl.tuple, tile: gl.tensor, head: gl.tensor, top: gl.tensor, sizes: gl.tuple, scale_for: gl.constexpr
) -> None:
    # With `scale_for`, it casts under the proven scale. Rows that may need a measured one are kept for `guard`.
    batch, heads, _, queries, _ = sizes
    WIDTH: gl.constexpr = tile.shape[1]
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    tile = gl.convert_layout(tile.to(results[0].dtype.element_ty), STORED)
    down, first = gl.arange(0, ROWS, gl.SliceLayout(1, STORED)), (head // heads).to(gl.int64) * queries + top
    start, wanted = (first * heads + head % heads) * WIDTH, down < queries - top
    place = down[:, None] * (heads * WIDTH) + gl.arange(0, WIDTH, gl.SliceLayout(0, STORED))[None, :]
    if scale_for is not None:
        _, data, maxima, bounds = results
        proven, wide = gl.load(bounds + head // heads), tile.to(gl.float32)
        largest = gl.max(gl.abs(wide).to(gl.int32, bitcast=True), 1).to(gl.float32, bitcast=True)
        gl.store(maxima + (head % heads).to(gl.int64) * batch * queries + first + down, largest, wanted)
        gl.store(data + start + place, (wide * gl.div_rn(gl.to_tensor(1.0), proven)).to(gl.float8e4nv), wanted[:, None])
        wanted &= ~(scale_for(largest) * SLACK_BUDGET >= proven)
    gl.store(results[0] + start + place, tile, wanted[:, None])


@gluon.jit
def work(
    results: gl.tuple, scales: gl.tuple, ring: gl.tuple, waiting: gl.tuple, sizes: gl.tuple, CAUSAL: gl.constexpr,
    BAND: gl.constexpr, scale_for: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    q_ring, q_filled, q_emptied = waiting
    queries, keys = sizes[3], sizes[4]
    WIDTH: gl.constexpr = q_ring.shape[2]
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    laps, full = divide_work(sizes, CAUSAL)
    step = 0
    for lap in range(laps):
        head, top, end, first = locate(lap, full, sizes, CAUSAL, BAND)
        fed = gl.cdiv(keys_before(end, keys, CAUSAL), BLOCK)
        top += GROUP * ROWS
        needed = gl.where(top < end, gl.cdiv(keys_before(gl.minimum(top + ROWS, end), keys, CAUSAL), BLOCK), 0)
        unmasked = gl.minimum(keys_before(top + 1, keys, CAUSAL) // BLOCK, needed)
        row = top + gl.arange(0, ROWS, BY_ROW)
        side, turn = slot_and_phase(lap, q_filled)
        query = q_ring, side * GROUPS + GROUP, gl.load(scales[0] + head * queries + row, row < queries, 0.0)
        total, weight = gl.zeros((ROWS, WIDTH), gl.float32, OUT), gl.zeros((ROWS, RUNS), gl.float32, BY_RUN)
        smallest = gl.to_tensor(SMALLEST_SCALE).to(gl.float32)
        state = total, weight, gl.full((ROWS,), -3e38, gl.float32, BY_ROW), smallest, smallest
        mbarrier.wait(q_filled.index(side), turn)
        for j in range(unmasked):
            state = add_block(state, query, ring, scales, first + j, step + j, None)
        for j in range(unmasked, needed):
            seen = keys_before(top + 1 + gl.arange(0, ROWS, BY_ROW), keys, CAUSAL) - j * BLOCK
            state = add_block(state, query, ring, scales, first + j, step + j, seen)
        mbarrier.arrive(q_emptied.index(side))
        if needed > 0:
            share = gl.convert_layout(1.0 / gl.max(state[1], 1), gl.SliceLayout(1, OUT))
            store(results, state[0] * share[:, None] * state[3], head, top, sizes, scale_for)
        for j in range(needed, fed):  # These are for the other groups.
            slot, phase = slot_and_phase(step + j, ring[2])
            mbarrier.wait(ring[2].index(slot), phase)
            mbarrier.arrive(ring[3].index(slot))
        step += fed


@gluon.jit
def attention_forward(
    results: gl.tuple, operands: gl.tuple, sizes: gl.tuple, WIDTH: gl.constexpr, CAUSAL: gl.constexpr,
    BAND: gl.constexpr, scale_for: gl.constexpr,
) -> None:  # fmt: skip
    batch, heads, key_heads, queries, keys = sizes
    blocks, scales = batch * key_heads * gl.cdiv(keys, BLOCK), operands[3:]
    q_tiles, q_ring = ring_of(operands[0], batch * heads * queries, ROWS, WIDTH, 2 * GROUPS)
    k_tiles, k_ring = ring_of(operands[1], blocks * BLOCK, BLOCK, WIDTH, STAGES)
    v_tiles, v_ring = ring_of(operands[2], blocks * WIDTH, WIDTH, BLOCK, STAGES)
    # As bits: the ptxas of CUDA 12 corrupts a conversion to FP8 whose result is stored twice.
    bits = gl.full((8, BLOCK), 0x38, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(gl.float8e4nv, [1, 8, BLOCK], v_tiles.layout)
    ones.index(0).store(bits.to(gl.float8e4nv, bitcast=True))
    ring = k_ring, v_ring, barriers(STAGES, 1), barriers(STAGES, GROUPS), ones
    waiting = q_ring, barriers(2, 1), barriers(2, GROUPS)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (work, (results, scales, ring, waiting, sizes, CAUSAL, BAND, scale_for, 0)),
            (work, (results, scales, ring, waiting, sizes, CAUSAL, BAND, scale_for, 1)),
            (work, (results, scales, ring, waiting, sizes, CAUSAL, BAND, scale_for, 2)),
            (feed, ((q_tiles, k_tiles, v_tiles), ring, waiting, sizes, CAUSAL, BAND)),
        ],
        [4, 4, 1],  # the warps of all but the first, and then their registers
        [160, 160, 32],
    )
