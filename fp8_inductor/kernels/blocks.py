"""Stored weights under any of their scales, in plain torch: the references of the ops that read them."""

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3, Block, spread


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype, block: Block = "row") -> Tensor:
    """The real values of a stored weight."""
    return (data.view(E4M3).float() * spread(scale, data.shape, block)).to(dtype).contiguous()


def rescale_blocks(q: Tensor, factor: Tensor) -> Tensor:
    """FP8 values times a factor of at most 1 for each block. For powers of 2 this is exact, apart from underflow."""
    return (q.float() * spread(factor, q.shape, "block")).to(q.dtype).contiguous()


def spread_rows(scale: Tensor, rows: int) -> Tensor:
    """One scale for each band of blocks becomes one for each row."""
    return spread(scale, (rows, 1), "block").contiguous()
