"""`twins.scaled_mm` as calls of `torch._scaled_mm`, in plain torch: for where Inductor's lowering cannot be used."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels.twins import ALIGNMENT, E5M2


def scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    if bias is not None:
        return scaled_mm(a, a_scale, b, b_scale, None, dtype, fast) + bias
    if a.dim() == 3:
        # An entry may start at any address, and the library needs aligned ones: hence the clones.
        entries = ([each[i].clone() for each in (a, a_scale, b, b_scale)] for i in range(a.size(0)))
        return torch.stack([scaled_mm(w, x, y, z, None, dtype, fast) for w, x, y, z in entries])
    if b.dtype == E5M2 or not statically_known_true(b.size(0) % ALIGNMENT == 0):
        return scaled_mm(b, b_scale, a, a_scale, None, dtype, fast).T.contiguous()
    down, across = a_scale.expand(a.size(0), 1).contiguous(), b_scale.T.expand(1, b.size(0)).contiguous()
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, down, across, out_dtype=dtype, use_fast_accum=fast)
