"""The main loops of the Triton matmuls: one through TMA, and one through pointers. Operands are [rows, K]."""

from __future__ import annotations

from fp8_inductor.kernels.codegen.functions import swizzled
from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def describe(matrix: tl.tensor, height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor_descriptor:
    return tl.make_tensor_descriptor(matrix, [height, width], [width, 1], BLOCK)


@triton.jit
def add_tma_products(
    totals: tl.tuple, a_tiles: tl.tensor_descriptor, b_tiles: tl.tuple, tops: tl.tuple, K: tl.tensor, FAST: tl.constexpr
) -> tl.tuple:
    # To each total, one tile of a @ b.T for its own b. Without FAST, each step is promoted to fp32.
    DEPTH: tl.constexpr = a_tiles.block_shape[1]
    for step in range(tl.cdiv(K, DEPTH)):
        k = (step * DEPTH).to(tl.int32)
        a = a_tiles.load([tops[0].to(tl.int32), k])
        sums = ()
        for i in tl.static_range(len(totals)):
            b = b_tiles[i].load([tops[1].to(tl.int32), k])
            sums += (tl.dot(a, tl.trans(b), totals[i], max_num_imprecise_acc=None if FAST else DEPTH),)
        totals = sums
    return totals


@triton.jit
def pointer_product(a: tl.tensor, a_ok: tl.tensor, b: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    # `a` and `b` point to the starts of rows, as [rows, 1]. The tensor cores want 64 rows on the left.
    TURNED: tl.constexpr = a.shape[0] < 64 and b.shape[0] >= 64
    total = tl.zeros((b.shape[0], a.shape[0]) if TURNED else (a.shape[0], b.shape[0]), tl.float32)
    for k in range(0, K, DEPTH):
        inner = k + tl.arange(0, DEPTH)[None, :]
        inner_ok = (inner < K) | (K % DEPTH == 0)
        left, right = tl.load(a + inner, a_ok & inner_ok, other=0.0), tl.load(b + inner, inner_ok, other=0.0)
        total = tl.dot(right, tl.trans(left), total) if TURNED else tl.dot(left, tl.trans(right), total)
    return tl.trans(total) if TURNED else total


@triton.jit
def persistent_matmul(
    a: tl.tensor, bs: tl.tuple, sizes: tl.tuple, epilogue: tl.constexpr, state: tl.tuple, TILE: tl.constexpr,
    SWIZZLE: tl.constexpr, PROGRAMS: tl.constexpr, FLATTEN: tl.constexpr, FAST: tl.constexpr,
) -> None:  # fmt: skip
    # Calls epilogue(totals, entry, tile_m, tile_n, *state) with each tile of a @ b.T, for every b of `bs`.
    # A batch's matrices lie one under another. FLATTEN starts a tile's loads during the last one's epilogue.
    # Without it, the epilogue's stores reuse the main loop's shared memory.
    batch, M, N, K = sizes
    a_tiles = describe(a, batch * M, K, (TILE[0], TILE[2]))
    b_tiles = [tl.make_tensor_descriptor(b, [batch * N, K], [K, 1], [TILE[1], TILE[2]]) for b in bs]
    tiles_m, tiles_n = tl.cdiv(M, TILE[0]), tl.cdiv(N, TILE[1])
    tiles = tiles_m * tiles_n
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), batch * tiles, PROGRAMS, flatten=FLATTEN, num_stages=None if FLATTEN else 1):
        entry = tl.where(batch == 1, 0, tile // tiles)
        tile_m, tile_n = swizzled(tile - entry * tiles, tiles_m, tiles_n, SWIZZLE)
        tops = (entry * M + tile_m * TILE[0], entry * N + tile_n * TILE[1])
        zeros = [tl.zeros((TILE[0], TILE[1]), tl.float32) for _ in bs]
        totals = add_tma_products(zeros, a_tiles, b_tiles, tops, K, FAST)
        finished += PROGRAMS
        out_entry = tl.where(batch == 1, 0, finished // tiles)
        out_m, out_n = swizzled(finished - out_entry * tiles, tiles_m, tiles_n, SWIZZLE)
        epilogue(totals, out_entry, out_m.to(tl.int32), out_n.to(tl.int32), *state)
