"""`reference.scaled_mm` with a weight in blocks of 128 x 128, as a call of cuBLASLt's kernel for Hopper.

That kernel wants a scale for each 128 values of a token. It gets the token's one scale, repeated, so the other operand
is cast as for any matmul. It always promotes its sums, since it scales each block's product as it adds it.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.cards.targets import Target, card_of
from fp8_inductor.kernels.formats import ALIGNMENT, BLOCK, E4M3, scale_shape
from fp8_inductor.kernels.launch.trial import succeeds

_SCALES_IN_A_LOAD = 4  # the kernel reads scales 16 bytes at a time: along the tokens, and along a weight's rows


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous and aligned, with zeros added."""
    if rows or columns:
        x = F.pad(x.view(torch.uint8), (0, columns * x.itemsize, 0, rows)).view(x.dtype)
    return x if x.data_ptr() % ALIGNMENT == 0 else x.clone()


def _packed(x: Tensor) -> Tensor:
    """With a contiguous matrix's strides, even along a size of 1."""
    return x.contiguous().view(-1).view(x.shape)


def call_library(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch._scaled_mm` takes these scales too, but misreads them unless K is a multiple of 512."""
    tokens, blocks = a.size(0), b_scale.size(1)
    if not tokens:
        return a.new_empty(0, b.size(0), dtype=dtype)
    extra = -tokens % _SCALES_IN_A_LOAD
    a_scale = _padded(_packed(a_scale.expand(tokens, 1)), extra, 0)
    result = F.scaled_mm(
        _padded(_packed(a), extra, 0),
        _padded(_packed(b), 0, 0).T,
        _packed(a_scale.T.expand(blocks, -1)).T,
        F.ScalingType.BlockWise1x128,
        _padded(_packed(b_scale), 0, -blocks % _SCALES_IN_A_LOAD).T,
        F.ScalingType.BlockWise128x128,
        output_dtype=dtype,
    )
    return result[:tokens] if extra else result


def block_scaled_mm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return reference.scaled_mm(a, a_scale.expand(a.size(0), 1), b, b_scale, None, dtype, False, "row", "block")


library_block_mm = ops.define(
    block_scaled_mm,
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, ScalarType dtype) -> Tensor",
    lambda *args: ops.fake_scaled_mm(*args[:4], None, args[4]),
    opaque=True,
)
ops.library.impl("block_scaled_mm", call_library, "CUDA")


@functools.cache
def _passes_rehearsal(where: torch.device, first: torch.dtype, dtype: torch.dtype, n: int, k: int) -> bool:
    """Every scale differs, so that a library that reads them in another order fails too."""

    def attempt() -> None:
        draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
        a, b = (draw(37, k) - 0.5).to(first), (draw(n, k) - 0.5).to(E4M3)
        operands = a, draw(37, 1) + 0.1, b, draw(scale_shape(b.shape, "block")) + 0.1
        want = block_scaled_mm(*operands, torch.float32)
        got = library_block_mm(*(each.to(where) for each in operands), dtype).cpu()
        if not (got - want).norm() < 0.01 * want.norm():
            raise ArithmeticError("it gave a wrong result")

    return succeeds(f"The library's {dtype} matmul for block scales", attempt)


def is_available(
    where: torch.device, target: Target | None, first: torch.dtype, dtype: torch.dtype, *sizes: int
) -> bool:
    """For a weight of these two sizes. It takes Hopper and CUDA 12.9, and a real card is asked, on small matrices."""
    if not all(card.is_hopper for card in (target, card_of(where)) if card):
        return False
    period = BLOCK * _SCALES_IN_A_LOAD  # sizes that differ by this are padded alike
    alike = (min(size, period + size % period) for size in sizes)
    return where.type != "cuda" or not torch.cuda.is_available() or _passes_rehearsal(where, first, dtype, *alike)
