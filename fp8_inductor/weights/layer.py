"""A stored layer keeps its own `forward`.

Its `weight` becomes a property that calls the `dequantize` op, which runs as
it is in eager mode, and which the passes see through to the bytes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.reference import dequantize, quantize_rows
from fp8_inductor.weights.checkpoint import BUFFERS, FORMAT, checkpoint_problem
from fp8_inductor.weights.read_only import READ_ONLY, ReadOnly


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Called for real, because torch 2.11 traces `is_exporting()` as true under a plain `torch.compile` too."""
    return torch.compiler.is_exporting()


class StoredWeight(nn.Module):
    """Mixed into the class of a layer whose weight is stored."""

    weight_fp8: Tensor
    weight_scale: Tensor
    weight_dtype: torch.dtype
    weight_transposed: bool
    _plain_class: type[nn.Module]

    @property
    def weight(self) -> Tensor:
        # An exported program holds only torch's own ops, and so runs where this package is not installed.
        expand = dequantize if _is_exporting() else ops.dequantize
        weight = expand(self.weight_fp8, self.weight_scale, self.weight_dtype)
        if self.weight_transposed:
            weight = weight.t()
        return weight if torch.compiler.is_compiling() else weight.as_subclass(ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return blank_layer, (self._plain_class,), self.__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeight:
        """`.to()` and its relatives move the bytes and scales, but a cast only changes what they are expanded to."""
        before = {name: getattr(self, name) for name in BUFFERS}
        dtype = fn(self.weight_scale.new_empty(0, dtype=self.weight_dtype)).dtype
        super()._apply(fn, recurse)
        self.weight_dtype = dtype
        for name, original in before.items():
            if getattr(self, name).dtype != original.dtype:
                setattr(self, name, original.to(getattr(self, name).device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A tensor, because safetensors keeps nothing else.
        destination[prefix + "weight_format"] = torch.tensor(FORMAT, dtype=torch.int32, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, error_msgs = args
        if problem := checkpoint_problem(self, state_dict, prefix):
            error_msgs.append(problem)
            return
        if state_dict.pop(prefix + "weight_format", None) is None:
            missing_keys.append(prefix + "weight_format")
        super()._load_from_state_dict(state_dict, prefix, *args)


@cache
def _stored_class(plain: type) -> type[StoredWeight]:
    return type(f"Stored{plain.__name__}", (StoredWeight, plain), {"_plain_class": plain})


def blank_layer(plain: type) -> StoredWeight:
    return object.__new__(_stored_class(plain))


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear with its weight transposed. A model that has one has imported it."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def store(layer: nn.Module) -> None:
    """Whatever can fail, such as memory running out, comes before the first change."""
    weight, transposed = layer.get_parameter("weight").detach(), is_conv1d(layer)
    plain_class: type = type(layer)
    stored_class = _stored_class(plain_class)
    with torch.inference_mode(False):  # Inference tensors could not be kept for an adapter's backward.
        values, scale = quantize_rows(weight.t() if transposed else weight)
        data = values.view(torch.uint8).contiguous()
    layer.register_buffer("weight_fp8", data)
    layer.register_buffer("weight_scale", scale)
    del layer.weight
    vars(layer).update(weight_dtype=weight.dtype, weight_transposed=transposed)
    layer.__class__ = stored_class
