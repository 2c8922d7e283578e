"""`reference.grouped_scaled_mm` on a GPU, as a call of torch's kernel for Hopper."""

from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels import ops, reference

MOST_GROUPS = 1023  # that torch takes


def _one_per_row(scale: Tensor, data: Tensor) -> Tensor:
    return scale.squeeze(-1).expand(data.shape[:-1]).contiguous()


def _on_cuda(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool, *blocks: Any) -> Tensor:
    if torch.cuda.get_device_capability(a.device)[0] != 9:  # the plan was made for another card, by fp8.target
        return reference.grouped_scaled_mm(a, a_scale, b, b_scale, ends, fast, *blocks)
    operands = a.contiguous(), b.contiguous().mT, _one_per_row(a_scale, a), _one_per_row(b_scale, b), ends.contiguous()
    return torch.ops.aten._scaled_grouped_mm.default(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)


ops.library.impl("grouped_scaled_mm", _on_cuda, "CUDA")
