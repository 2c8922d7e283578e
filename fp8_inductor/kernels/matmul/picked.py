"""The matmul in which each row names its own expert, as after `bmm(stack[experts], x)`: its op and its reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import Block
from fp8_inductor.kernels.reference import widen


class PickedMatmul(NamedTuple):
    """The arguments of `picked_scaled_mm`."""

    a: Any
    a_scale: Any
    b: Any
    b_scale: Any
    experts: Any
    repeats: int
    dtype: torch.dtype
    a_block: Block
    b_block: Block


def picked_scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, experts: Tensor,
    repeats: int, dtype: torch.dtype, a_block: Block, b_block: Block,
) -> Tensor:  # fmt: skip
    """Row i is `scaled_mm` of row i // `repeats` of `a` with the matrix `b[experts[i]]`. Its sums are promoted.

    It is written as a sum of products, of which Inductor makes one kernel that reads only the chosen bytes.
    """
    weights, scale = widen(b[experts], b_scale[experts], b_block)
    tokens, a_scale = (each.repeat_interleave(repeats, 0) for each in (a.float(), a_scale.expand(a.size(0), 1)))
    return ((weights * tokens[:, None]).sum(-1) * scale.squeeze(-1) * a_scale).to(dtype)


def _fake(*args: Any) -> Any:
    mm = PickedMatmul(*args)
    return mm.a.new_empty((mm.experts.size(0), mm.b.size(1)), dtype=mm.dtype)


picked_mm = ops.define(
    picked_scaled_mm,
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor experts, int repeats, ScalarType dtype, "
    "str a_block, str b_block) -> Tensor",
    _fake,
)
