"""The ops that the rewrite inserts, as `torch.ops.fp8_inductor`.

Each runs its twin when called. In a GPU graph the fuse pass replaces them with Triton kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from fp8_inductor.kernels import reference

_library = torch.library.Library("fp8_inductor", "DEF")
REFERENCES: dict[Any, Callable[..., Any]] = {}


def _define(twin: Callable[..., Any], signature: str, fake: Callable[..., Any] | None = None) -> Any:
    name = twin.__name__
    _library.define(name + signature)
    _library.impl(name, twin, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8_inductor::{name}", fake or twin, lib=_library)
    op = getattr(torch.ops.fp8_inductor, name).default
    REFERENCES[op] = twin
    return op


# These fakes do no arithmetic on sizes that could add a guard, and are much faster to trace than the twins.
def _fake_cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _fake_scale_for(bound: torch.Tensor, dtype: torch.dtype, pow2: bool) -> torch.Tensor:
    return torch.empty_like(bound)


def _fake_transpose(q: torch.Tensor) -> torch.Tensor:
    return q.new_empty((*q.shape[:-2], q.size(-1), reference.padded(q.size(-2))))


def _fake_align(input_scale: torch.Tensor, grad_scales: list[torch.Tensor]) -> list[torch.Tensor]:
    shapes = (input_scale.shape, (*input_scale.shape[:-2], 1, 1))
    return [input_scale.new_empty(shape) for shape in shapes * (1 + len(grad_scales))]


def _fake_scaled_mm(a: torch.Tensor, a_scale: Any, b: torch.Tensor, b_scale: Any, bias: Any, dtype: Any, _: Any) -> Any:
    return a.new_empty((*a.shape[:-1], b.size(-2)), dtype=dtype)


scale_for = _define(reference.scale_for, "(Tensor bound, ScalarType dtype, bool pow2) -> Tensor", _fake_scale_for)
guard = _define(reference.guard, "(Tensor proven, Tensor measured) -> Tensor")
common_scale = _define(reference.common_scale, "(Tensor scales, int length) -> Tensor")
cast = _define(reference.cast, "(Tensor x, Tensor scale, ScalarType dtype) -> Tensor", _fake_cast)
rescale = _define(reference.rescale, "(Tensor q, Tensor factor) -> Tensor", lambda q, factor: q.new_empty(q.shape))
transpose = _define(reference.transpose, "(Tensor q) -> Tensor", _fake_transpose)
align = _define(reference.align, "(Tensor input_scale, Tensor[] grad_scales) -> Tensor[]", _fake_align)
scaled_mm = _define(
    reference.scaled_mm,
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, ScalarType dtype, bool fast) -> Tensor",
    _fake_scaled_mm,
)
dequantize = _define(reference.dequantize, "(Tensor data, Tensor scale, ScalarType dtype) -> Tensor", _fake_cast)


def matmul_flops(a: torch.Size, _: torch.Size, b: torch.Size, *__: Any, **___: Any) -> int:
    """Under a memory budget, the partitioner weighs by this what to compute again."""
    return 2 * math.prod(a) * b[-2]


register_flop_formula(torch.ops.fp8_inductor.scaled_mm)(matmul_flops)
