"""`reference.scaled_mm` as calls of `torch._scaled_mm`, for Inductor's lowering and for the portable path.

With row scales, torch runs cuBLASLt on Hopper from CUDA 12.9, and CUTLASS everywhere else. Nothing says which, and
compiled code is cached across both, so only calls that both take are made. CUTLASS is the stricter: its second operand
is e4m3, it cannot write fp32, and without a bias it writes bf16's bits whatever the result's dtype.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT, E5M2, scale_shape
from fp8_inductor.kernels.launch.trial import outside_compiler
from fp8_inductor.kernels.matmul.block_scaled import library_block_mm
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.kernels.reference import padded

aten = torch.ops.aten


def _is_rowwise(mm: ScaledMatmul) -> bool:
    return "row" in (mm.a_block, mm.b_block)


def _swapped(mm: ScaledMatmul) -> ScaledMatmul:
    return ScaledMatmul(mm.b, mm.b_scale, mm.a, mm.a_scale, None, mm.dtype, mm.fast, mm.b_block, mm.a_block)


class TorchCalls:
    """Makes the calls on torch's tensors. Inductor's lowering overrides the first five methods for its own."""

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def device(self, tensor: Any) -> Any:
        return tensor.device

    def is_aligned(self, size: Any) -> bool:
        return statically_known_true(size % ALIGNMENT == 0)

    def transposed(self, tensor: Any) -> Any:
        return tensor.mT.contiguous()

    def call(self, mm: ScaledMatmul) -> Any:
        """One call, of a matmul that `prepared` has returned."""
        a, down, b, across, bias = (None if each is None else each.contiguous() for each in mm[:5])
        return torch._scaled_mm(a, b.T, down, across.view(1, -1), bias, None, mm.dtype, mm.fast)  # type: ignore

    def _takes_second(self, mm: ScaledMatmul) -> bool:
        return self.is_aligned(mm.b.shape[-2]) and not (_is_rowwise(mm) and mm.b.dtype == E5M2)

    def takes(self, mm: ScaledMatmul) -> bool:
        """Whether one call for each matrix gives the whole result."""
        if mm.dtype == torch.float32:
            return self._takes_second(mm) and not _is_rowwise(mm) and mm.bias is None
        return self._takes_second(mm) and (mm.bias is None or mm.bias.dtype == mm.dtype)

    def prepared(self, mm: ScaledMatmul) -> ScaledMatmul:
        """The same matmul with row scales on both sides or on neither, and with a bias where one is needed."""
        if not _is_rowwise(mm):
            return mm
        if mm.bias is None and mm.dtype == torch.float16:
            zeros = self.apply(aten.full, [mm.b.shape[-2]], 0.0, dtype=mm.dtype, device=self.device(mm.b))
            mm = mm._replace(bias=zeros)
        down, across = (self.apply(aten.expand, s, list(scale_shape(x.shape, "row"))) for x, s in (mm[:2], mm[2:4]))
        return mm._replace(a_scale=down, b_scale=across, a_block="row", b_block="row")

    def scaled_mm(self, mm: ScaledMatmul) -> Any:
        """Any scaled matmul."""
        where = self.device(mm.a)
        if self.takes(mm):
            mm = self.prepared(mm)
            if where.type == "cuda" and torch.cuda.is_available():
                rehearse(where, mm.a.dtype, mm.b.dtype, _is_rowwise(mm), mm.bias is not None, mm.dtype, mm.fast)
            return self.call(mm) if len(mm.a.shape) == 2 else self.apply(library_bmm, *mm)
        if mm.bias is not None:
            return self.apply(aten.add, self.scaled_mm(mm._replace(bias=None)), mm.bias)
        if _is_rowwise(mm) and mm.dtype == torch.float32:
            one = self.apply(aten.full, list(scale_shape(mm.a.shape, "tensor")), 1.0, dtype=mm.dtype, device=where)
            unscaled = self.scaled_mm(mm._replace(a_scale=one, b_scale=one, a_block="tensor", b_block="tensor"))
            return self.apply(aten.mul, self.apply(aten.mul, unscaled, self.transposed(mm.b_scale)), mm.a_scale)
        if not self._takes_second(_swapped(mm)):
            raise ValueError(f"neither operand, of {mm.a.shape} and {mm.b.shape}, can be torch._scaled_mm's second")
        return self.transposed(self.scaled_mm(_swapped(mm)))


def scaled_mm(*args: Any) -> Tensor:
    mm = ScaledMatmul(*args)
    if mm.b_block == "block":
        product = library_block_mm(*mm[:4], mm.dtype)
    elif mm.a_block == "block":
        product = library_block_mm(*_swapped(mm)[:4], mm.dtype).mT.contiguous()
    else:
        return TorchCalls().scaled_mm(mm)  # type: ignore[no-any-return]
    return product if mm.bias is None else (product + mm.bias).to(mm.dtype)  # type: ignore[no-any-return]


@functools.cache
def rehearse(where: torch.device, first: Any, second: Any, rowwise: bool, biased: bool, dtype: Any, fast: bool) -> None:
    """Tries a kind of call on small matrices, so that a library that fails does so while there is still a fallback."""

    def attempt() -> None:
        ones = torch.ones(128, 128, device=where)
        scale = ones[: 128 if rowwise else 1, :1] / 2
        bias = ones[0].to(dtype) if biased else None
        result = TorchCalls().call(ScaledMatmul(ones.to(first), scale, ones.to(second), scale, bias, dtype, fast))
        if not (result == 32 + biased).all():
            raise ArithmeticError(f"torch._scaled_mm gave a wrong {dtype} result on {where}")

    outside_compiler(attempt)


def _dense(x: Tensor) -> Tensor:
    return x.contiguous() if x.data_ptr() % ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)


def _aligned_entries(scales: Tensor) -> Tensor:
    """A copy in which each matrix's scales start on an aligned address."""
    batch, rows, _ = scales.shape
    return scales.new_empty(batch, padded(rows), 1)[:, :rows].copy_(scales)


def each_scaled_mm(*args: Any) -> Tensor:
    """Torch has no batched form. Looping at run time keeps the batch dynamic, and the compiled code short."""
    mm, result = ScaledMatmul(*args), ops.fake_scaled_mm(*args)
    down, across = map(_aligned_entries, (mm.a_scale, mm.b_scale))
    bias = None if mm.bias is None else _dense(mm.bias)
    for a, b, a_scale, b_scale, out in zip(_dense(mm.a), _dense(mm.b).mT, down, across.mT, result, strict=True):
        torch._scaled_mm(a, b, a_scale, b_scale, bias, None, mm.dtype, mm.fast, out=out)
    return result  # type: ignore[no-any-return]


library_bmm = ops.define(each_scaled_mm, ops.MATMUL_SIGNATURE, ops.fake_scaled_mm, opaque=True)
