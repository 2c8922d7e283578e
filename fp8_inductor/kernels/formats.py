"""How an FP8 operand is held. Nothing works this out from a tensor's shape: it travels with the operand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8 = (E4M3, E5M2)
# FP8 matmuls need their inner size, and so every row's length in bytes, to be a multiple of this.
ALIGNMENT = 16
NARROWEST_PADDED = 128  # of other widths. Below it lie classifiers, gates and routers, with little to gain

# What one scale covers, in each matrix of a batch. Only stored weights come in blocks, which are cut at the edges.
Block = Literal["row", "tensor", "block"]
BLOCK = 128  # a block's height and width


@dataclass(frozen=True)
class Format:
    """Every format lies as [rows, inner], contiguous, its rows padded with zeros to a multiple of `ALIGNMENT`."""

    dtype: torch.dtype
    block: Block


def scale_shape(sizes: Sequence[Any], block: Block) -> tuple[Any, ...]:
    """Of the fp32 scales for data of these sizes."""
    *batch, rows, columns = sizes
    if block == "block":
        return (*batch, (rows + BLOCK - 1) // BLOCK, (columns + BLOCK - 1) // BLOCK)
    return (*batch, {"row": rows, "tensor": 1}[block], 1)


def spread(scale: torch.Tensor, sizes: Sequence[Any], block: Block) -> torch.Tensor:
    """The scales, in a shape that broadcasts over data of these sizes."""
    if block != "block":
        return scale
    *_, rows, columns = sizes
    wide = scale.repeat_interleave(BLOCK, -1)[..., :columns]
    return wide.repeat_interleave(BLOCK, -2)[..., :rows, :]
