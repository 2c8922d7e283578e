"""`grouped_scaled_mm` as a call of torch's kernel for Hopper."""

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.grouped.reference import gathered, group_of_rows
from fp8_inductor.kernels.ops import GroupedMatmul

MOST_GROUPS = 1023


def refusal(groups: int, operand: torch.dtype, result: torch.dtype) -> str:
    faults = {
        f"takes at most {MOST_GROUPS} experts": groups > MOST_GROUPS,
        "takes only e4m3 gradients": operand != E4M3,
        "writes only bf16": result != torch.bfloat16,
    }
    return next((f"the library's grouped FP8 matmul {fault}" for fault, holds in faults.items() if holds), "")


def takes(mm: GroupedMatmul) -> bool:
    return mm.b_block != "block" and not refusal(mm.b.size(0), mm.a.dtype, mm.dtype)


def _one_per_row(scale: Tensor, data: Tensor) -> Tensor:
    return scale.squeeze(-1).expand(data.shape[:-1]).contiguous()


def matmul(mm: GroupedMatmul) -> Tensor:
    a, b = gathered(mm.a, mm.a_rows).contiguous(), mm.b.contiguous()
    operands = a, b.mT, _one_per_row(mm.a_scale, a), _one_per_row(mm.b_scale, b), mm.ends.contiguous()
    out = torch.ops.aten._scaled_grouped_mm.default(*operands, out_dtype=mm.dtype, use_fast_accum=mm.fast)
    return out if mm.bias is None else out.add_(mm.bias[group_of_rows(mm.ends, a.size(0))])
