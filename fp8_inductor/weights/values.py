"""A weight as bytes and scales, apart from any layer."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_inductor.kernels.blocks import dequantize
from fp8_inductor.kernels.formats import BLOCK, E4M3, Block, scale_shape
from fp8_inductor.kernels.reference import quantize_rows

# Elements to round at once, since that makes several copies in fp32. On the CPU, larger ones leave holes in the heap.
_AT_ONCE_ON_CPU, _AT_ONCE = 1 << 18, 1 << 24


class Quantized(NamedTuple):
    data: Tensor  # e4m3, as [..., outputs, inputs]
    scale: Tensor
    block: Block

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.data.dim() == 3:
            return torch.stack([Quantized(*pair, self.block).values(dtype) for pair in zip(*self[:2], strict=True)])
        return dequantize(self.data, self.scale, dtype, self.block)

    def scale_by_row(self) -> Tensor:
        """Each row's own scales, so that they can follow when rows are split, joined or reordered."""
        if self.block == "row":
            return self.scale
        return self.scale.repeat_interleave(BLOCK, -2)[..., : self.data.size(-2), :]

    @classmethod
    def from_rows(cls, data: Tensor, by_row: Tensor, block: Block) -> "Quantized | None":
        """The reverse of `scale_by_row`. None if the rows of a block no longer share their scales."""
        made = cls(data.contiguous(), (by_row if block == "row" else by_row[..., ::BLOCK, :]).clone(), block)
        fits = made.scale.shape == scale_shape(data.shape, block) and by_row.shape[:-1] == data.shape[:-1]
        return made if fits and (data.is_meta or torch.equal(made.scale_by_row(), by_row)) else None


def quantize(weight: Tensor) -> Quantized:
    """With a scale for each row. That of a row with NaN or infinity is NaN."""
    data = weight.new_empty(weight.shape, dtype=E4M3)
    scale = weight.new_empty(scale_shape(weight.shape, "row"), dtype=torch.float32)
    if not weight.is_meta:
        rows = max(1, (_AT_ONCE_ON_CPU if weight.is_cpu else _AT_ONCE) // weight.size(-1))
        for matrices in zip(*(each if each.dim() == 3 else each[None] for each in (weight, data, scale)), strict=True):
            for source, *results in zip(*(matrix.split(rows) for matrix in matrices), strict=True):
                for result, made in zip(results, quantize_rows(source), strict=True):
                    result.copy_(made)
    return Quantized(data, scale, "row")


def is_finite(weight: Tensor) -> bool:
    return weight.is_meta or all(bool(extreme.isfinite()) for extreme in weight.detach().aminmax())


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def values_of_shard(weight: Quantized, dtype: torch.dtype) -> Tensor:
    """Between FSDP2's forwards, where each rank has its own rows of the bytes and all the scales."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    data: Any = weight.data
    where, local = (data.device_mesh, data.placements), data.to_local()
    if any(placement.is_shard(data.dim() - 1) for placement in data.placements):
        raise RuntimeError("a weight that is stored in FP8 cannot be read while it is sharded along its inputs")
    scale = distribute_tensor(weight.scale_by_row().contiguous(), *where, src_data_rank=None).to_local()
    scale = scale if weight.block == "row" else scale.repeat_interleave(BLOCK, -1)[..., : local.size(-1)]
    return DTensor.from_local((local.float() * scale).to(dtype), *where, shape=data.shape, stride=data.stride())
