"""The grouped FP8 matmul of a mixture of experts: the op, its twin, and the call of the library's Hopper kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8_inductor.kernels import ops, reference

MOST_GROUPS = 1023  # the library's limit


def twin(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool) -> Tensor:
    """`reference.scaled_mm` of each group of `a`'s rows with its own matrix of `b`, in bf16.

    Group i ends before row `ends[i]`. Rows after the last group are undefined, as in torch's own grouped matmul.
    """
    out = a.new_zeros((a.size(0), b.size(1)), dtype=torch.bfloat16)
    a_scale, b_scale = a_scale.expand(a.size(0), 1), b_scale.expand(b.size(0), -1, 1)
    edges = [0, *ends.tolist()]
    for group, rows in enumerate(map(slice, edges, edges[1:])):
        out[rows] = reference.scaled_mm(a[rows], a_scale[rows], b[group], b_scale[group], None, out.dtype, fast)
    return out


def _one_per_row(scale: Tensor, data: Tensor) -> Tensor:
    return scale.squeeze(-1).expand(data.shape[:-1]).contiguous()


def _through_library(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool) -> Tensor:
    if torch.cuda.get_device_capability(a.device)[0] != 9:  # the plan was made for another card, by fp8.target
        return twin(a, a_scale, b, b_scale, ends, fast)
    return torch.ops.aten._scaled_grouped_mm.default(
        a.contiguous(),
        b.contiguous().mT,
        _one_per_row(a_scale, a),
        _one_per_row(b_scale, b),
        ends.contiguous(),
        out_dtype=torch.bfloat16,
        use_fast_accum=fast,
    )


def _fake(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool) -> Tensor:
    return a.new_empty((a.size(0), b.size(1)), dtype=torch.bfloat16)


_library = torch.library.Library("fp8_inductor", "FRAGMENT")
_library.define(
    "grouped_scaled_mm(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends, bool fast) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
_library.impl("grouped_scaled_mm", twin, "CPU")
_library.impl("grouped_scaled_mm", _through_library, "CUDA")
torch.library.register_fake("fp8_inductor::grouped_scaled_mm", _fake, lib=_library)
grouped_scaled_mm = torch.ops.fp8_inductor.grouped_scaled_mm.default
register_flop_formula(torch.ops.fp8_inductor.grouped_scaled_mm)(ops.matmul_flops)
