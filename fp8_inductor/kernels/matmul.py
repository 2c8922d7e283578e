"""The scaled matmul in Inductor: our persistent TMA template, and the library's kernel as the other choice."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fp8_inductor.kernels import device, twins
from fp8_inductor.kernels.inductor import (
    SymbolicGridFn,
    TritonTemplate,
    V,
    autotune,
    dense,
    inductor_config,
    ir,
    library_mm,
    lowerings,
    realize_inputs,
)
from fp8_inductor.kernels.pointwise import TRITON_TYPES
from fp8_inductor.kernels.targets import Target
from fp8_inductor.kernels.tuning import Picker, Shape, Tile, candidates

aten = torch.ops.aten

# B arrives as [K, N] and its scales as [1, N], as the library takes them. A batch's matrices lie one under another.
_SOURCE = r"""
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
{% if USE_TMA %}
    a_tiles = tl.make_tensor_descriptor(a_bytes, [batches * M, K], [K, 1], [BLOCK_M, BLOCK_K])
    b_tiles = tl.make_tensor_descriptor(b_bytes, [batches * N, K], [K, 1], [BLOCK_N, BLOCK_K])
{% endif %}
    tiles_m = tl.cdiv(M, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    tiles = (tiles_m * tiles_n)
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), batches * tiles, PROGRAMS, flatten=USE_TMA):
        entry = {{"tile // tiles" if BATCHED else 0}}
        tile_m, tile_n = swizzled(tile - entry * tiles, tiles_m, tiles_n, SWIZZLE)
        a_top = (entry * M + tile_m * BLOCK_M).to(tl.int32)
        b_top = (entry * N + tile_n * BLOCK_N).to(tl.int32)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            k = (step * BLOCK_K).to(tl.int32)
{% if USE_TMA %}
            a = a_tiles.load([a_top, k])
            b = b_tiles.load([b_top, k])
{% else %}
            inner = k + tl.arange(0, BLOCK_K)[None, :]
            a_row = (a_top + tl.arange(0, BLOCK_M)[:, None]).to(INDEX_DTYPE)
            b_row = (b_top + tl.arange(0, BLOCK_N)[:, None]).to(INDEX_DTYPE)
            a = tl.load(a_bytes + a_row * K + inner, (a_row < batches * M) & (inner < K), other=0.0)
            b = tl.load(b_bytes + b_row * K + inner, (b_row < batches * N) & (inner < K), other=0.0)
{% endif %}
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


@SymbolicGridFn
def _grid(*sizes_and_meta: Any, cdiv: Any, min: Any) -> tuple[Any, int, int]:
    *batch, m, n, meta = sizes_and_meta
    tiles = cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"]) * (batch[0] if batch else 1)
    return min(meta["PROGRAMS"], tiles), 1, 1


_HELPERS = (device.swizzled, device.halves, device.column_parts)
_template = TritonTemplate("fp8_mm", _grid, _SOURCE + "\n\n".join(inspect.getsource(f.fn) for f in _HELPERS))


def _add_template(choices: list[Any], inputs: list[Any], layout: Any, tile: Tile, target: Target, fast: bool) -> None:
    a, b, a_scale, b_scale, *bias = inputs
    batched = len(layout.size) == 3
    tma_store = tile.tma and not batched and V.graph.sizevars.statically_known_multiple_of(layout.size[-1], 8)
    error = _template.maybe_append_choice(
        choices,
        input_nodes=inputs,
        layout=layout,
        num_stages=tile.stages,
        num_warps=tile.warps,
        tma_store=tma_store,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        PART_N=tile.n // tile.parts,
        SWIZZLE=tile.swizzle,
        PROGRAMS=tile.resident * target.multiprocessors,
        USE_TMA=tile.tma,
        TMA_STORE=tma_store,
        FAST=fast,
        BATCHED=batched,
        HAS_BIAS=bool(bias),
        A_ROWWISE=bool(a_scale.get_size()[-2] != 1),
        B_ROWWISE=bool(b_scale.get_size()[-1] != 1),
        A_TYPE=TRITON_TYPES[a.get_dtype()],
        B_TYPE=TRITON_TYPES[b.get_dtype()],
    )
    if error is not None:
        raise error


def _transposed(tensor: Any) -> Any:
    rank = len(tensor.get_size())
    return lowerings[aten.permute](tensor, [*range(rank - 2), rank - 1, rank - 2])


def _is_rowwise(a_scale: Any, b_scale: Any) -> bool:
    return bool(a_scale.get_size()[-2] != 1 or b_scale.get_size()[-2] != 1)


def _inputs(a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, for_library: bool) -> list[Any]:
    if for_library and _is_rowwise(a_scale, b_scale):
        # The library refuses a rowwise operand beside a tensorwise one.
        a_scale, b_scale = (lowerings[aten.expand](s, [t.get_size()[0], 1]) for s, t in ((a_scale, a), (b_scale, b)))
    tensors = [dense(a), _transposed(dense(b)), dense(a_scale), dense(_transposed(b_scale))]
    return list(realize_inputs(*tensors, *([] if bias is None else [dense(bias)])))


def _library_takes(b: Any, rowwise: bool, bias: Any, dtype: torch.dtype) -> bool:
    if len(b.get_size()) == 3 or (rowwise and b.get_dtype() == twins.E5M2):
        return False
    return bias is None or (dtype != torch.float32 and bias.get_dtype() == dtype)


def _through_library(a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Any:
    """Any scaled matmul, as the calls that the library takes."""
    if _library_takes(b, _is_rowwise(a_scale, b_scale), bias, dtype):
        layout = ir.FixedLayout(a.get_device(), dtype, [a.get_size()[0], b.get_size()[0]])
        inputs = _inputs(a, a_scale, b, b_scale, bias, for_library=True)
        return library_mm.bind(inputs, layout, out_dtype=dtype, use_fast_accum=fast).output_node()
    if bias is not None:
        return lowerings[aten.add](_through_library(a, a_scale, b, b_scale, None, dtype, fast), bias)
    if len(b.get_size()) == 2:
        return _transposed(_through_library(b, b_scale, a, a_scale, None, dtype, fast))
    entries = (
        # An entry's scales may start at any address, and the library needs them aligned: hence the clones.
        [lowerings[aten.clone](lowerings[aten.select](t, 0, i)) for t in (a, a_scale, b, b_scale)]
        for i in range(V.graph.sizevars.guard_int(b.get_size()[0]))
    )
    products = [lowerings[aten.unsqueeze](_through_library(*entry, None, dtype, fast), 0) for entry in entries]  # type: ignore[call-arg]
    return lowerings[aten.cat](products, 0)


def lower(operands: list[Any], dtype: torch.dtype, fast: bool, shape: Shape, target: Target, picker: Picker) -> Any:
    """`operands` are those of `twins.scaled_mm`, and `shape` is the example's M, N and K."""
    a, a_scale, b, b_scale, bias = operands
    size = [*a.get_size()[:-1], b.get_size()[-2]]
    tile = picker.pick(shape, target, fast=fast, batched=len(size) == 3)
    tuning = inductor_config.max_autotune or inductor_config.max_autotune_gemm or len(picker.swizzles) > 1
    tuning = tuning and fast and target.is_hopper and picker.backend != "library"
    if tile is None and not tuning:
        return _through_library(a, a_scale, b, b_scale, bias, dtype, fast)
    layout = ir.FixedLayout(a.get_device(), dtype, size)
    library = tuning and picker.backend == "auto" and _library_takes(b, _is_rowwise(a_scale, b_scale), bias, dtype)
    inputs = _inputs(a, a_scale, b, b_scale, bias, library)
    choices = [library_mm.bind(inputs, layout, out_dtype=dtype, use_fast_accum=fast)] if library else []
    for each in candidates(shape, picker.swizzles) if tuning else [tile]:
        _add_template(choices, inputs, layout, each, target, fast)  # type: ignore[arg-type]
    result = autotune("fp8_mm", choices, inputs, layout) if len(choices) > 1 else choices[0].output_node()
    # Inductor 2.11 miscompiles an epilogue fused after a TMA store. Ours come from `epilogue` instead.
    V.graph.no_fuse_buffer_names.add(result.get_name())
    return result
