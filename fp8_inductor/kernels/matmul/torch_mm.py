"""`reference.scaled_mm` as calls of `torch._scaled_mm`, for Inductor's lowering and for the portable path.

With row scales, torch runs cuBLASLt on Hopper from CUDA 12.9, and CUTLASS everywhere else. Nothing says which, and
compiled code is cached across both, so only calls that both take are made. CUTLASS is the stricter: its second operand
is e4m3, it cannot write fp32, and without a bias it writes bf16's bits whatever the result's dtype.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels.reference import ALIGNMENT, E5M2, padded

aten = torch.ops.aten


def is_rowwise(*scales: Any) -> bool:
    return not all(statically_known_true(scale.shape[-2] == 1) for scale in scales)


class Library:
    """Makes the calls on torch's tensors. Inductor's lowering overrides the first five methods for its own."""

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def device(self, tensor: Any) -> Any:
        return tensor.device

    def is_aligned(self, size: Any) -> bool:
        return statically_known_true(size % ALIGNMENT == 0)

    def transposed(self, tensor: Any) -> Any:
        return tensor.mT.contiguous()

    def call(self, a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Any:
        """One call, on matrices that the library takes."""
        down, across = (scale.contiguous() for scale in self.matched_scales(a, a_scale, b, b_scale))
        bias = None if bias is None else bias.contiguous()
        return torch._scaled_mm(a.contiguous(), b.contiguous().T, down, across.view(1, -1), bias, None, dtype, fast)

    def matched_scales(self, a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Any]:
        """The library refuses a rowwise operand beside a tensorwise one."""
        rowwise = is_rowwise(a_scale, b_scale)
        return [
            self.apply(aten.expand, scale, [*data.shape[:-2], data.shape[-2] if rowwise else 1, 1])
            for data, scale in ((a, a_scale), (b, b_scale))
        ]

    def _takes_second(self, b: Any, rowwise: bool) -> bool:
        return self.is_aligned(b.shape[-2]) and not (rowwise and b.dtype == E5M2)

    def takes(self, b: Any, rowwise: bool, bias: Any, dtype: torch.dtype) -> bool:
        """Whether one call for each matrix gives the whole result, with the bias that `needed_bias` returns."""
        if dtype == torch.float32:
            return self._takes_second(b, rowwise) and not rowwise and bias is None
        return self._takes_second(b, rowwise) and (bias is None or bias.dtype == dtype)

    def needed_bias(self, b: Any, rowwise: bool, bias: Any, dtype: torch.dtype) -> Any:
        if bias is None and rowwise and dtype == torch.float16:
            return self.apply(aten.full, [b.shape[-2]], 0.0, dtype=dtype, device=self.device(b))
        return bias

    def scaled_mm(self, a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Any:
        """Any scaled matmul."""
        rowwise = is_rowwise(a_scale, b_scale)
        if self.takes(b, rowwise, bias, dtype):
            bias = self.needed_bias(b, rowwise, bias, dtype)
            if self.device(a).type == "cuda" and torch.cuda.is_available():
                rehearse(self.device(a), a.dtype, b.dtype, rowwise, bias is not None, dtype, fast)
            operands = (a, a_scale, b, b_scale, bias, dtype, fast)
            return self.call(*operands) if len(a.shape) == 2 else self.apply(library_bmm, *operands)
        if bias is not None:
            return self.apply(aten.add, self.scaled_mm(a, a_scale, b, b_scale, None, dtype, fast), bias)
        if rowwise and dtype == torch.float32:
            one = self.apply(aten.full, [1, 1], 1.0, dtype=dtype, device=self.device(a))
            unscaled = self.scaled_mm(a, one, b, one, None, dtype, fast)
            return self.apply(aten.mul, self.apply(aten.mul, unscaled, self.transposed(b_scale)), a_scale)
        if not self._takes_second(a, rowwise):
            raise ValueError(f"neither {a.dtype} {a.shape} nor {b.dtype} {b.shape} can be the library's second operand")
        return self.transposed(self.scaled_mm(b, b_scale, a, a_scale, None, dtype, fast))


scaled_mm = Library().scaled_mm


@functools.cache
def rehearse(where: torch.device, first: Any, second: Any, rowwise: bool, biased: bool, dtype: Any, fast: bool) -> None:
    """Tries a kind of call on small matrices, so that a library that fails does so while there is still a fallback."""

    def attempt() -> None:
        ones = torch.ones(128, 128, device=where)
        scale = ones[: 128 if rowwise else 1, :1] / 2
        bias = ones[0].to(dtype) if biased else None
        result = Library().call(ones.to(first), scale, ones.to(second), scale, bias, dtype, fast)
        if not (result == 32 + biased).all():
            raise ArithmeticError(f"torch._scaled_mm gave a wrong {dtype} result on {where}")

    # A thread of its own is outside the compiler's fake tensors and the caller's autocast.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(attempt).result()


def _dense(x: Tensor) -> Tensor:
    return x.contiguous() if x.data_ptr() % ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)


def _aligned_entries(scales: Tensor) -> Tensor:
    """A copy in which each matrix's scales start on an aligned address."""
    batch, rows, _ = scales.shape
    return scales.new_empty(batch, padded(rows), 1)[:, :rows].copy_(scales)


def _each_matrix(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, dtype: Any, fast: bool) -> Tensor:
    """The library has no batched form. Looping at run time keeps the batch dynamic, and the compiled code short."""
    result = _fake(a, a_scale, b, b_scale, bias, dtype, fast)
    down, across = map(_aligned_entries, Library().matched_scales(a, a_scale, b, b_scale))
    a, b, bias = _dense(a), _dense(b), None if bias is None else _dense(bias)
    for x, y, x_scale, y_scale, out in zip(a, b.mT, down, across.mT, result, strict=True):
        torch._scaled_mm(x, y, x_scale, y_scale, bias, None, dtype, fast, out=out)
    return result


def _fake(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, dtype: Any, fast: bool) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.size(-2)), dtype=dtype)


_ops = torch.library.Library("fp8_inductor", "FRAGMENT")
_ops.define(
    "library_bmm(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, ScalarType dtype, bool fast)"
    " -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
_ops.impl("library_bmm", _each_matrix, "CompositeExplicitAutograd")
torch.library.register_fake("fp8_inductor::library_bmm", _fake, lib=_ops)
library_bmm = torch.ops.fp8_inductor.library_bmm.default
