"""The scaled matmul in Inductor: our persistent TMA template, and the library's kernel as the other choice."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import Picker, Shape, Tile, template_tiles
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.launch.inductor import (
    SymbolicGridFn,
    TritonTemplate,
    V,
    autotune,
    dense,
    give_each_program_scratch,
    inductor_config,
    ir,
    library_mm,
    lowerings,
    may_time,
    realize_inputs,
)
from fp8_inductor.kernels.matmul import template
from fp8_inductor.kernels.matmul.torch_mm import Library, is_rowwise

aten = torch.ops.aten


@SymbolicGridFn
def _grid(*sizes_and_meta: Any, cdiv: Any, min: Any) -> tuple[Any, int, int]:
    *batch, m, n, meta = sizes_and_meta
    tiles = cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"]) * (batch[0] if batch else 1)
    return min(meta["PROGRAMS"], tiles), 1, 1


_HELPERS = (functions.swizzled, functions.halves, functions.column_parts)
_template = TritonTemplate("fp8_mm", _grid, template.SOURCE + "\n\n".join(inspect.getsource(f.fn) for f in _HELPERS))


def _add_template(choices: list[Any], inputs: list[Any], layout: Any, tile: Tile, target: Target, fast: bool) -> None:
    a, b, a_scale, b_scale, *bias = inputs
    batched = len(layout.size) == 3
    tma_store = not batched and V.graph.sizevars.statically_known_multiple_of(layout.size[-1], 8)
    error = _template.maybe_append_choice(
        choices,
        input_nodes=inputs,
        layout=layout,
        num_stages=tile.stages,
        num_warps=tile.warps,
        tma_store=tma_store,
        **template.constants(tile, target.multiprocessors, layout.dtype),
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


class _LoweredLibrary(Library):
    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return lowerings[op](*args, **kwargs)

    def device(self, tensor: Any) -> Any:
        return tensor.get_device()

    def is_aligned(self, size: Any) -> bool:
        return bool(V.graph.sizevars.statically_known_multiple_of(size, reference.ALIGNMENT))

    def transposed(self, tensor: Any) -> Any:
        rank = len(tensor.shape)
        return self.apply(aten.permute, tensor, [*range(rank - 2), rank - 1, rank - 2])

    def call(self, a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Any:
        layout = ir.FixedLayout(a.get_device(), dtype, [a.shape[0], b.shape[0]])
        inputs = _inputs(a, a_scale, b, b_scale, bias, for_library=True)
        return library_mm.bind(inputs, layout, out_dtype=dtype, use_fast_accum=fast).output_node()


_library = _LoweredLibrary()


def _inputs(a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, for_library: bool) -> list[Any]:
    if for_library:
        a_scale, b_scale = _library.matched_scales(a, a_scale, b, b_scale)
    tensors = [dense(a), _library.transposed(dense(b)), dense(a_scale), dense(_library.transposed(b_scale))]
    return list(realize_inputs(*tensors, *([] if bias is None else [dense(bias)])))


def lower(operands: list[Any], dtype: torch.dtype, fast: bool, shape: Shape, target: Target, picker: Picker) -> Any:
    """`operands` are those of `reference.scaled_mm`, and `shape` is the example's M, N and K."""
    a, a_scale, b, b_scale, bias = operands
    size = [*a.get_size()[:-1], b.get_size()[-2]]
    tile = picker.pick(shape, target, fast=fast, batched=len(size) == 3, may_stream=False)
    tuning = inductor_config.max_autotune or inductor_config.max_autotune_gemm or len(picker.swizzles) > 1
    tuning = tuning and fast and target.is_hopper and picker.backend != "library" and may_time()
    if tile is None and not tuning:
        return _library.scaled_mm(a, a_scale, b, b_scale, bias, dtype, fast)
    layout = ir.FixedLayout(a.get_device(), dtype, size)
    rowwise = is_rowwise(a_scale, b_scale)
    library = tuning and picker.backend == "auto" and len(size) == 2 and _library.takes(b, rowwise, bias, dtype)
    bias = _library.needed_bias(b, rowwise, bias, dtype) if library else bias
    inputs = _inputs(a, a_scale, b, b_scale, bias, library)
    give_each_program_scratch()
    choices = [library_mm.bind(inputs, layout, out_dtype=dtype, use_fast_accum=fast)] if library else []
    for each in template_tiles(shape, picker.swizzles) if tuning else [tile]:
        _add_template(choices, inputs, layout, each, target, fast)  # type: ignore[arg-type]
    result = autotune("fp8_mm", choices, inputs, layout) if len(choices) > 1 else choices[0].output_node()
    # Inductor 2.11 miscompiles an epilogue fused after a TMA store. Ours come from `epilogue` instead.
    V.graph.no_fuse_buffer_names.add(result.get_name())
    return result
