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

Block = Literal["row", "tensor"]  # what one scale covers, in each matrix of a batch


@dataclass(frozen=True)
class Format:
    """Every format lies as [rows, inner], contiguous, its rows padded with zeros to a multiple of `ALIGNMENT`."""

    dtype: torch.dtype
    block: Block


def scale_shape(sizes: Sequence[Any], block: Block) -> tuple[Any, ...]:
    """Of the fp32 scales for data of these sizes."""
    *batch, rows, _ = sizes
    return (*batch, {"row": rows, "tensor": 1}[block], 1)
