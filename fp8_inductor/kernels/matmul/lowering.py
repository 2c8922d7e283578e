"""The scaled matmul in Inductor: our persistent TMA template, and `torch._scaled_mm` as the other choice."""

from typing import Any

import torch

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import Shape, Tile, template_tiles
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.kernels.launch import inductor
from fp8_inductor.kernels.launch.inductor import V, autotune, dense, ir, library_mm, lowerings, realize_inputs
from fp8_inductor.kernels.matmul import template
from fp8_inductor.kernels.matmul.table import AUTOTUNED, LIBRARY, KernelChoice, Picker
from fp8_inductor.kernels.matmul.torch_mm import TorchCalls
from fp8_inductor.kernels.ops import ScaledMatmul

aten = torch.ops.aten


def _grid(*sizes_and_meta: Any, cdiv: Any, min: Any) -> tuple[Any, int, int]:
    *batch, m, n, meta = sizes_and_meta
    tiles = cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"]) * (batch[0] if batch else 1)
    return min(meta["PROGRAMS"], tiles), 1, 1


# B arrives as [K, N], as `torch._scaled_mm` takes it. A stored weight's buffer is uint8.
_SOURCE = """
{{def_kernel("A", "B", "A_SCALE", "B_SCALE", *["BIAS"] * HAS_BIAS)}}
    a, b = A.to(tl.pointer_type(A_TYPE)), B.to(tl.pointer_type(B_TYPE))
    scaled_matmul(
        {{output()}}, a, A_SCALE, b, B_SCALE, {{"BIAS" if HAS_BIAS else None}},
        ({{size("A", 0) if BATCHED else 1}}, {{size("A", -2)}}, {{size("B", -1)}}, {{size("A", -1)}}),
        BLOCK_M, BLOCK_N, BLOCK_K, PART, SWIZZLE, PROGRAMS, FLATTEN, FAST, A_ROWWISE, B_ROWWISE, TMA_STORE,
    )
"""
_template = inductor.Template("fp8_mm", _grid, _SOURCE, template.scaled_matmul)


def _add_template(choices: list[Any], mm: ScaledMatmul, inputs: list[Any], tile: Tile, target: Target) -> None:
    aligned_rows = V.graph.sizevars.statically_known_multiple_of(mm.b.shape[-2], 8)
    meta: dict[str, Any] = template.constants(mm, tile, target.multiprocessors, bool(aligned_rows))
    meta |= {"A_TYPE": TRITON_TYPES[mm.a.dtype], "B_TYPE": TRITON_TYPES[mm.b.dtype]}
    meta |= {"BATCHED": len(mm.a.shape) == 3, "HAS_BIAS": mm.bias is not None}
    meta |= {"num_stages": tile.stages, "num_warps": tile.warps}
    if error := _template.maybe_append_choice(choices, input_nodes=inputs, layout=_layout(mm), **meta):
        raise error


class _LoweredCalls(TorchCalls):
    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return lowerings[op](*args, **kwargs)

    def device(self, tensor: Any) -> Any:
        return tensor.get_device()

    def is_aligned(self, size: Any) -> bool:
        return bool(V.graph.sizevars.statically_known_multiple_of(size, ALIGNMENT))

    def transposed(self, tensor: Any) -> Any:
        rank = len(tensor.shape)
        return self.apply(aten.permute, tensor, [*range(rank - 2), rank - 1, rank - 2])

    def call(self, mm: ScaledMatmul) -> Any:
        return library_mm.bind(_inputs(mm), _layout(mm), out_dtype=mm.dtype, use_fast_accum=mm.fast).output_node()


_torch = _LoweredCalls()


def _layout(mm: ScaledMatmul) -> Any:
    return ir.FixedLayout(mm.a.get_device(), mm.dtype, [*mm.a.get_size()[:-1], mm.b.get_size()[-2]])


def _inputs(mm: ScaledMatmul) -> list[Any]:
    tensors = [dense(mm.a), _torch.transposed(dense(mm.b)), dense(mm.a_scale), dense(_torch.transposed(mm.b_scale))]
    return list(realize_inputs(*tensors, *([] if mm.bias is None else [dense(mm.bias)])))


def lower(mm: ScaledMatmul, choice: KernelChoice, shape: Shape, target: Target, picker: Picker) -> Any:
    """With `torch._scaled_mm`, the template, or the faster of them. `shape` is the example's M, N and K."""
    if choice.kernel == LIBRARY:
        return _torch.scaled_mm(mm)
    layout, tuning = _layout(mm), choice.kernel == AUTOTUNED
    with_torch = tuning and picker.backend == "auto" and len(layout.size) == 2 and _torch.takes(mm)
    mm = _torch.prepared(mm) if with_torch else mm
    inputs = _inputs(mm)
    inductor.mend_cpp_wrapper()
    choices = [library_mm.bind(inputs, layout, out_dtype=mm.dtype, use_fast_accum=mm.fast)] if with_torch else []
    for tile in template_tiles(shape, picker.swizzles) if tuning else filter(None, [choice.tile]):
        _add_template(choices, mm, inputs, tile, target)
    result = autotune("fp8_mm", choices, inputs, layout) if len(choices) > 1 else choices[0].output_node()
    # The template has no place for Inductor's epilogues, which 2.11 miscompiles after a TMA store. We have `epilogue`.
    V.graph.no_fuse_buffer_names.add(result.get_name())
    return result
