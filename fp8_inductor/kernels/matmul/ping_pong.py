"""The warp-specialised matmul, in Gluon. Only `warp_specialized`'s kernels import this, once they are being built.

One warp feeds operands to two groups of four, through a ring of buffers. The groups take turns on the tensor cores, so
that one's epilogue is hidden behind the other's main loop, which plain Triton cannot arrange.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_inductor.kernels.codegen import functions

swizzled = gluon.jit(functions.swizzled.fn)
# These were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

TILE, HALF, SWIZZLE = map(gl.constexpr, (128, 64, 16))
# The layouts of a tile, of the half that an epilogue takes at a time, and of one value for each column or row.
WHOLE, PART = (gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])) for width in (128, 64))
FLAT = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])))
TALL = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1])))


@gluon.jit
def describe(matrix: gl.tensor, sizes: gl.tuple, stride: gl.tensor, WIDTH: gl.constexpr) -> tma.tensor_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([TILE, WIDTH], matrix.dtype.element_ty)
    return tma.make_tensor_descriptor(matrix, sizes, [stride, 1], [TILE, WIDTH], layout)


@gluon.jit
def buffered(tiles: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.tuple:
    return tiles, gl.allocate_shared_memory(tiles.dtype, [COUNT, TILE, tiles.block_shape[1]], tiles.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    held = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(held.index(i), count=ARRIVALS)
    return held


@gluon.jit
def slot_and_phase(step: gl.tensor, ring: gl.shared_memory_descriptor) -> gl.tuple:
    return step % ring.shape[0], step // ring.shape[0] % 2


@gluon.jit
def feed(operands: gl.tuple, ring: gl.tuple, tiles_m: gl.tensor, TILES_N: gl.constexpr, STEPS: gl.constexpr) -> None:
    a_ring, b_ring, filled, emptied = ring
    step = 0
    for tile in range(gl.program_id(0), tiles_m * TILES_N, gl.num_programs(0)):
        tile_m, tile_n = swizzled(tile, tiles_m, TILES_N, SWIZZLE)
        for k in range(0, STEPS * TILE, TILE):
            slot, phase = slot_and_phase(step, filled)
            mbarrier.wait(emptied.index(slot), phase ^ 1)
            mbarrier.expect(filled.index(slot), 2 * TILE * TILE)
            async_load(operands[0], [tile_m * TILE, k], filled.index(slot), a_ring.index(slot))
            async_load(operands[1], [tile_n * TILE, k], filled.index(slot), b_ring.index(slot))
            step += 1


@gluon.jit
def multiply(
    ring: gl.tuple, turns: gl.shared_memory_descriptor, arrived: gl.shared_memory_descriptor, lap: gl.tensor,
    GROUP: gl.constexpr, STEPS: gl.constexpr, loads: gl.tuple, top: gl.tensor, left: gl.tensor, BYTES: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    # The total of this group's next tile. Meanwhile that tile of each of `loads` arrives in its buffer.
    a_ring, b_ring, filled, emptied = ring
    STAGES: gl.constexpr = filled.shape[0]
    if BYTES:
        mbarrier.expect(arrived, BYTES)
    for i in gl.static_range(len(loads)):
        for half in gl.static_range(2):
            async_load(loads[i][0], [top, left + half * HALF], arrived, loads[i][1].index(half))
    mbarrier.wait(turns.index(GROUP), (lap + 1 - GROUP) % 2)
    first = (2 * lap + GROUP) * STEPS
    pending = hopper.warpgroup_mma_init(gl.zeros((TILE, TILE), gl.float32, WHOLE))
    for step in range(first, first + STEPS):
        slot, phase = slot_and_phase(step, filled)
        mbarrier.wait(filled.index(slot), phase)
        pending = hopper.warpgroup_mma(a_ring.index(slot), b_ring.index(slot).permute((1, 0)), pending, is_async=True)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
        mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES), pred=step > first)
    mbarrier.arrive(turns.index(1 - GROUP))
    total = hopper.warpgroup_mma_wait(0, (pending,))
    mbarrier.arrive(emptied.index((first + STEPS - 1) % STAGES))
    if BYTES:
        mbarrier.wait(arrived, lap % 2)
    return total


@gluon.jit
def store_halves(stores: gl.tuple, halves: gl.tuple, top: gl.tensor, left: gl.tensor) -> None:
    tma.store_wait(0)
    barrier()
    for i in gl.static_range(len(stores)):
        stores[i][1].index(0).store(halves[i])
    hopper.fence_async_shared()
    barrier()
    for i in gl.static_range(len(stores)):
        async_store(stores[i][0], [top, left], stores[i][1].index(0))


@gluon.jit
def work(
    ring: gl.tuple, turns: gl.shared_memory_descriptor, arrived: gl.shared_memory_descriptor, tiles_m: gl.tensor,
    TILES_N: gl.constexpr, STEPS: gl.constexpr, epilogue: gl.constexpr, state: gl.tuple, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    lap = 0
    for tile in range(gl.program_id(0) + GROUP * gl.num_programs(0), tiles_m * TILES_N, 2 * gl.num_programs(0)):
        tile_m, tile_n = swizzled(tile, tiles_m, TILES_N, SWIZZLE)
        epilogue((ring, turns, arrived.index(GROUP), lap, GROUP, STEPS), tile_m, tile_n, *state)
        lap += 1  # noqa: SIM113 (Gluon has no enumerate)
    tma.store_wait(0)


@gluon.jit
def ping_pong_matmul(
    a: gl.tensor, b: gl.tensor, M: gl.tensor, N: gl.constexpr, K: gl.constexpr, epilogue: gl.constexpr,
    states: gl.tuple, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    # Calls epilogue(turn, tile_m, tile_n, *state) for each tile of a @ b.T, with the state of the group that has it.
    # The epilogue asks for what it needs from memory, and only then for its total, by multiply(*turn, ...).
    TILES_N: gl.constexpr = (N + TILE - 1) // TILE
    STEPS: gl.constexpr = (K + TILE - 1) // TILE
    a_tiles, a_ring = buffered(describe(a, [M, K], K, TILE), STAGES)
    b_tiles, b_ring = buffered(describe(b, [N, K], K, TILE), STAGES)
    ring = a_ring, b_ring, barriers(STAGES, 1), barriers(STAGES, 1)
    turns, arrived = barriers(2, 1), barriers(2, 1)
    hopper.fence_async_shared()
    tiles_m = gl.to_tensor((M + TILE - 1) // TILE)
    gl.warp_specialize(
        [
            (work, (ring, turns, arrived, tiles_m, TILES_N, STEPS, epilogue, states[0], 0)),
            (work, (ring, turns, arrived, tiles_m, TILES_N, STEPS, epilogue, states[1], 1)),
            (feed, ((a_tiles, b_tiles), ring, tiles_m, TILES_N, STEPS)),
        ],
        [4, 1],  # the warps of the second and third, and then their registers
        [232, 40],
    )
