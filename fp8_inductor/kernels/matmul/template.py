"""The source of the scaled matmul: persistent, with TMA, and with scales and bias in its epilogue.

`matmul` makes an Inductor template of it. `run` renders it without Inductor, so that tuning needs one compile per tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2
import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Choice, Launcher, ceil_div

# B arrives as [K, N] and its scales as [1, N], as the library takes them. A batch's matrices lie one under another.
SOURCE = r"""
{% if HAS_BIAS %}
{{def_kernel("A", "B", "A_SCALE", "B_SCALE", "BIAS")}}
{% else %}
{{def_kernel("A", "B", "A_SCALE", "B_SCALE")}}
{% endif %}
    M = {{size("A", -2)}}
    N = {{size("B", -1)}}
    K = {{size("A", -1)}}
    batches = {{size("A", 0) if BATCHED else 1}}
    # A stored weight's buffer is uint8.
    a_bytes = A.to(tl.pointer_type(A_TYPE))
    b_bytes = B.to(tl.pointer_type(B_TYPE))
    a_tiles = tl.make_tensor_descriptor(a_bytes, [batches * M, K], [K, 1], [BLOCK_M, BLOCK_K])
    b_tiles = tl.make_tensor_descriptor(b_bytes, [batches * N, K], [K, 1], [BLOCK_N, BLOCK_K])
    tiles_m = tl.cdiv(M, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    tiles = (tiles_m * tiles_n)
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), batches * tiles, PROGRAMS, flatten=FLATTEN, num_stages=None if FLATTEN else 1):
        entry = {{"tile // tiles" if BATCHED else 0}}
        tile_m, tile_n = swizzled(tile - entry * tiles, tiles_m, tiles_n, SWIZZLE)
        a_top = (entry * M + tile_m * BLOCK_M).to(tl.int32)
        b_top = (entry * N + tile_n * BLOCK_N).to(tl.int32)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            k = (step * BLOCK_K).to(tl.int32)
            a = a_tiles.load([a_top, k])
            b = b_tiles.load([b_top, k])
            total = tl.dot(a, tl.trans(b), total{{"" if FAST else ", max_num_imprecise_acc=BLOCK_K"}})

        finished += PROGRAMS
        out_entry = {{"finished // tiles" if BATCHED else 0}}
        out_m, out_n = swizzled(finished - out_entry * tiles, tiles_m, tiles_n, SWIZZLE)
        top = (out_m * BLOCK_M).to(tl.int32)
        rows = top + tl.arange(0, BLOCK_M)
        a_scales = A_SCALE + out_entry * {{stride("A_SCALE", 0)}}
        b_scales = B_SCALE + out_entry * {{stride("B_SCALE", 0)}}
        a_scale = {{"tl.load(a_scales + rows, rows < M)[:, None]" if A_ROWWISE else "tl.load(a_scales)"}}
        parts = column_parts(total, BLOCK_N // PART_N)
        for part in tl.static_range(BLOCK_N // PART_N):
            left = (out_n * BLOCK_N + part * PART_N).to(tl.int32)
            columns = left + tl.arange(0, PART_N)
            b_scale = {{"tl.load(b_scales + columns, columns < N)[None, :]" if B_ROWWISE else "tl.load(b_scales)"}}
            result = parts[part] * b_scale * a_scale
{% if HAS_BIAS %}
            result += tl.load(BIAS + columns, columns < N).to(tl.float32)[None, :]
{% endif %}
{% if TMA_STORE %}
            {{store_output(("top", "left"), "result", indent_width=12, val_shape=("BLOCK_M", "PART_N"), block_indexing=True)}}
{% else %}
            idx_b = out_entry + tl.zeros((1, 1), INDEX_DTYPE)
            idx_m = rows[:, None].to(INDEX_DTYPE)
            idx_n = columns[None, :]
            inside = (idx_m < M) & (idx_n < N)
            {{store_output(("idx_b", "idx_m", "idx_n")[0 if BATCHED else 1:], "result", "inside", indent_width=12, val_shape=("BLOCK_M", "PART_N"))}}
{% endif %}

"""  # noqa: E501


def constants(tile: Tile, multiprocessors: int, dtype: torch.dtype) -> dict[str, int]:
    return {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        # Tiles are sized for results of two bytes. A part of fp32 fits the same shared memory at half the width.
        "PART_N": tile.n // (tile.parts * dtype.itemsize // 2),
        "SWIZZLE": tile.swizzle,
        "PROGRAMS": tile.resident * multiprocessors,
        # Overlapping a tile's end with the next one's start takes shared memory that two programs cannot spare.
        "FLATTEN": tile.resident == 1,
    }


def run(inputs: Sequence[Any], launcher: Launcher, tile: Tile, dtype: torch.dtype) -> Any:
    """`reference.scaled_mm` of two matrices with row scales, accumulating fast."""
    a, a_scale, b, b_scale = inputs
    (m, k), n = a.shape, b.size(0)
    result, held = launcher.empty((m, n), dtype), constants(tile, launcher.multiprocessors, dtype)
    arguments = {"A": a, "B": b, "A_SCALE": a_scale, "B_SCALE": b_scale, "OUT": result, "M": m, "N": n, "K": k}
    head = (
        f"def fp8_template({', '.join([*arguments, *(f'{name}: tl.constexpr' for name in held)])}):\n"
        f"    A_TYPE: tl.constexpr = {TRITON_TYPES[a.dtype]}\n"
        f"    B_TYPE: tl.constexpr = {TRITON_TYPES[b.dtype]}\n"
        "    out_tiles = tl.make_tensor_descriptor(OUT, [M, N], [N, 1], [BLOCK_M, PART_N])"
    )
    source = jinja2.Template(SOURCE).render(
        def_kernel=lambda *_: head,
        size=lambda name, dim: {("A", -2): "M", ("B", -1): "N", ("A", -1): "K"}[name, dim],
        stride=lambda *_: 0,
        store_output=lambda *_, **__: f"out_tiles.store([top, left], result.to({TRITON_TYPES[dtype]}))",
        **dict.fromkeys(["FAST", "TMA_STORE", "A_ROWWISE", "B_ROWWISE"], True),
    )
    programs = min(held["PROGRAMS"], ceil_div(m, tile.m) * ceil_div(n, tile.n))
    launcher.launch(source.lstrip(), arguments, [Choice(held, tile.warps, tile.stages, (programs,))])
    return result
