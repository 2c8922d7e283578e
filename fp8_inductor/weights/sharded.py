"""A weight's shard, with the two hooks that FSDP2 calls around its all-gather. To all else it is the tensor inside.

Whether a weight travels in FP8 is decided from what all ranks have in common. A rank that decided otherwise, or raised
an error of its own, would leave the others waiting in the collective.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_inductor.kernels.cast.outside_graphs import quantize_rows_into
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.weights.gathered import GatheredWeight, aten, unwrapping

# What FSDP, `Module.to` and `to_empty` make a parameter's new tensor with. An optimizer's state comes out plain.
_STAYS_WRAPPED = {
    *(aten.detach, aten.alias, aten.clone, aten._to_copy, aten._pin_memory, aten.empty_like, aten.new_zeros),
    *(aten.view, aten.as_strided, aten.slice, aten.split),
}


@functools.cache
def _as_rows() -> Any:
    """What marks a tensor as gathered along a dim of its own. A torch without it gathers no scales of uneven shards."""
    try:
        from torch.distributed.fsdp.experimental import AllGatherInput  # type: ignore[import-not-found,unused-ignore]
    except ImportError:
        return None
    return functools.partial(AllGatherInput, dim=0)


def gathers_uneven_shards() -> bool:
    return _as_rows() is not None


def _unpacked(packed: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The bytes and the scales that lie one after the other in a buffer."""
    data, scale = packed[: shape.numel()], packed[shape.numel() :]
    return data.view(shape), scale.view(torch.float32).view(*shape[:-1], 1)


class _Gather(NamedTuple):
    """What the second hook needs to know from the first."""

    shape: torch.Size  # of the whole weight
    padded: torch.Size  # of all ranks' padded shards together
    in_fp8: bool


class ShardedWeight(Tensor):
    plain: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, plain: Tensor) -> ShardedWeight:
        layout = plain.shape, plain.stride(), plain.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=plain.dtype, device=plain.device)

    def __init__(self, plain: Tensor) -> None:
        self.plain = plain

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> ShardedWeight:
        return ShardedWeight(inner["plain"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved opens where this package is not installed."""
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(self.plain, self.requires_grad) if is_parameter else self.plain).__reduce_ex__(
            protocol
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = unwrapping(cls, lambda each: each.plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func.overloadpacket not in _STAYS_WRAPPED:
            return result
        return [*map(cls, result)] if isinstance(result, list | tuple) else cls(result)

    def _obstacle(self, dim: int, is_even: bool, dtype: torch.dtype) -> str:
        if dim:
            return f"they are sharded along dim {dim}"
        if not is_even and not gathers_uneven_shards():
            return f"their shards are uneven, and torch {torch.__version__} cannot gather the scales of those"
        return "" if dtype in (torch.float32, torch.bfloat16, torch.float16) else f"their dtype is {dtype}"

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Any, ...], _Gather]:
        shard, ranks, dtype = self.plain, mesh.size(), mp_policy.param_dtype or self.dtype
        dim = next((dim for dim in range(1, shard.dim()) if shard.size(dim) != outer_size[dim]), 0)
        length = math.ceil(outer_size[dim] / ranks)
        padded, whole = (torch.Size([*outer_size[:dim], n, *outer_size[dim + 1 :]]) for n in (length, length * ranks))
        if reason := self._obstacle(dim, whole == outer_size, dtype):
            message = f"fp8_inductor: weights of shape {list(outer_size)} are not gathered in FP8, because {reason}."
            warnings.warn(message, stacklevel=1)
            sent = shard.new_zeros(padded, dtype=dtype)
            if shard.numel():
                sent.narrow(dim, 0, shard.size(dim)).copy_(shard)
            return (sent,), _Gather(outer_size, whole, False)
        # Bytes travel as uint8, which every backend takes. The padding is never read.
        packed = shard.new_empty(padded.numel() + 4 * padded[:-1].numel(), dtype=torch.uint8)
        data, scale = _unpacked(packed, padded)
        quantize_rows_into(shard, dtype, data[: len(shard)].view(E4M3), scale[: len(shard)])
        parts = (data, scale) if whole == outer_size else tuple(map(_as_rows(), (data, scale)))
        # With one rank, torch 2.11 passes on only the first tensor.
        return (packed,) if ranks == 1 else parts, _Gather(outer_size, whole, True)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], gather: _Gather, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """The whole weight is a view of `outputs`, which FSDP frees and fills again by itself."""
        if not gather.in_fp8:
            return self._as_before(outputs[0], gather, out)
        if out is not None:
            return None
        parts = _unpacked(outputs[0], gather.shape) if len(outputs) == 1 else outputs
        data, scale = (part[: gather.shape[0]] for part in parts)
        return GatheredWeight(data.view(E4M3), scale, param_dtype), []

    @staticmethod
    def _as_before(output: Tensor, gather: _Gather, out: Any) -> tuple[Tensor, list[Tensor]] | None:
        weight = output.view(gather.padded)[tuple(map(slice, gather.shape))]
        if weight.is_contiguous():
            return (weight, []) if out is None else None
        # The padding lies inside the weight, which so needs memory of its own.
        if out is None:
            return (copy := weight.contiguous()), [copy]
        getattr(out, "_local_tensor", out).data.copy_(weight)
        return None
