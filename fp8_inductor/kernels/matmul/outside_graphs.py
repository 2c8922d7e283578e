"""FP8 matmuls on stored weights, for code that is not compiled: one cast of the input, then one matmul on the bytes.

They run on a Hopper GPU, which is the current device. No graph says what the input is, so every sum is promoted.
"""

import torch
from torch import Tensor

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cast.outside_graphs import quantize_tokens
from fp8_inductor.kernels.formats import Block
from fp8_inductor.kernels.matmul import expert_streaming, torch_mm
from fp8_inductor.kernels.matmul.expert_streaming import Form, Operands, tile_for


def linear(x: Tensor, data: Tensor, scale: Tensor, block: Block, bias: Tensor | None) -> Tensor:
    """`x` is a matrix."""
    return torch_mm.scaled_mm(*quantize_tokens(x), data, scale, bias, x.dtype, False, "row", block)


def grouped(x: Tensor, data: Tensor, scale: Tensor, block: Block, ends: Tensor) -> Tensor:
    if not expert_streaming.is_few(x.size(0), data.size(0)):
        mm = ops.GroupedMatmul(*quantize_tokens(x), data, scale, ends, False, "row", block, dtype=x.dtype)
        return ops.grouped_scaled_mm(*mm)  # type: ignore[no-any-return]
    form = Form(tile_for(x.size(0) / data.size(0), block), x.dtype, "row", block)
    return expert_streaming.call(Operands(*quantize_tokens(x), data, scale, ends=ends.contiguous()), form)


def picked(x: Tensor, data: Tensor, scale: Tensor, block: Block, experts: Tensor) -> Tensor:
    form = Form(tile_for(1, block), x.dtype, "row", block)
    return expert_streaming.call(Operands(*quantize_tokens(x), data, scale, experts=experts.contiguous()), form)


def in_blocks(mm: ops.GroupedMatmul) -> Tensor:
    """The op under block scales, where its graph was compiled without the lowering that inlines this kernel."""
    given = Operands(*mm[:5], a_rows=mm.a_rows, bias=mm.bias)
    form = Form(tile_for(ops.sorted_rows(mm) / mm.b.size(0), "block"), mm.dtype, mm.a_block, "block")
    with torch.cuda.device(mm.a.device):
        return expert_streaming.call(Operands(*(each if each is None else each.contiguous() for each in given)), form)
