"""What a stored layer's own `forward` gets for its weight when it serves uncompiled. It holds no values.

Indexing a stack expands only the experts that are chosen. While `generate` reads a prompt for this backend, the matmuls
below run on the bytes in FP8. Any other use expands the weight, and gives the bits that it would without a stand-in.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8_inductor.internals import dispatch_modes, functorch_is_active, tree_map_only
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import card_of
from fp8_inductor.kernels.formats import ALIGNMENT, E4M3
from fp8_inductor.kernels.matmul import block_scaled, outside_graphs
from fp8_inductor.kernels.triton_or_stub import HAS_TRITON
from fp8_inductor.reporting.records import cause_of
from fp8_inductor.weights.prompts import WANTS_FP8
from fp8_inductor.weights.read_only import ReadOnly
from fp8_inductor.weights.values import Quantized

_INDICES = (torch.int32, torch.int64)
_failed: set[torch.device] = set()  # where a kernel did not build or run


@dataclass(frozen=True)
class _View:
    """`values[experts]`, perhaps transposed."""

    stored: Quantized
    dtype: torch.dtype
    transposed: bool
    experts: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.stored.data.shape
        batch = batch if self.experts is None else list(self.experts.shape)
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    def values(self) -> Tensor:
        data, scale, block = self.stored
        if self.experts is not None and len(self.experts) > len(data):  # Expanding each one once is then less work.
            return replace(self, experts=None).values()[self.experts]
        if self.experts is not None:
            data, scale = data[self.experts], scale[self.experts]
        values: Tensor = ops.dequantize(data, scale, self.dtype, block)
        values = values.mT if self.transposed else values
        return values.as_subclass(ReadOnly) if self.experts is None else values

    def takes(self, x: Any, *shape: int | None) -> bool:
        """Whether `x` is a plain tensor of this shape, with the weight's dtype and device. None is any size."""
        if not _is_plain(x, self.stored.data.device) or x.dtype != self.dtype or x.dim() != len(shape):
            return False
        return x.numel() > 0 and all(wanted in (None, size) for wanted, size in zip(shape, x.shape, strict=True))


def _is_plain(x: Any, device: torch.device) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.device == device and x.layout == torch.strided and not x.is_nested


class Deferred(Tensor):
    view_of: _View
    expanded: Tensor | None

    def __new__(cls, view: _View) -> Deferred:
        *batch, rows, columns = view.shape
        strides = (*(rows * columns for _ in batch), *((1, rows) if view.transposed else (columns, 1)))
        made = cls._make_wrapper_subclass(cls, view.shape, strides, dtype=view.dtype, device=view.stored.data.device)
        made.view_of, made.expanded = view, None
        return made

    def expand_once(self) -> Tensor:
        if self.expanded is None:
            self.expanded = self.view_of.values()
        return self.expanded

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        try:
            result = _SHORTCUTS[func](*args, **(kwargs or {})) if func in _SHORTCUTS else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            result = _on_values(func, args, kwargs)  # which raises in its turn if the call itself is wrong
            _failed.add(result.device)
            message = f"Prompts on {result.device} are read in high precision from now on: {cause_of(error)}"
            warnings.warn(f"fp8_inductor: {message}", stacklevel=1)
        return _on_values(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)


def _on_values(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    args, kwargs = tree_map_only(Deferred, Deferred.expand_once, (args, kwargs or {}))
    return func(*args, **kwargs)


# Each shortcut returns None for a call that it does not take.


def _matrix(weight: Any, rank: int, transposed: bool, picked: bool = False) -> _View | None:
    """The view, if it has this form and an FP8 matmul may stand for a plain one."""
    if not isinstance(weight, Deferred) or torch.is_grad_enabled():
        return None
    if picked and weight.expanded is not None:  # A gathered copy may have been written to.
        return None
    view = weight.view_of
    data, scale, _ = view.stored
    if not _runs_in_fp8(data, view.dtype):
        return None
    fits = (data.dim(), view.transposed, view.experts is not None) == (rank, transposed, picked)
    is_dense = all(each.is_contiguous() and each.data_ptr() % ALIGNMENT == 0 for each in (data, scale)[: 4 - rank])
    is_recast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != view.dtype
    return view if fits and is_dense and scale.is_contiguous() and not is_recast else None


def _run(matmul: Callable[..., Tensor], x: Tensor, view: _View, last: Tensor | None) -> Tensor:
    with torch.cuda.device_of(x):
        return matmul(x, *view.stored, last)


def _affine(x: Any, view: _View | None, bias: Any) -> Tensor | None:
    if view is None or not isinstance(x, Tensor) or not x.dim():
        return None
    outputs, inputs = view.stored.data.shape
    if not view.takes(x, *[None] * (x.dim() - 1), inputs) or not (bias is None or view.takes(bias, outputs)):
        return None
    if view.stored.block == "block" and not block_scaled.is_available(x.device, None, E4M3, x.dtype, outputs, inputs):
        return None
    bias = bias if bias is None or (bias.is_contiguous() and bias.data_ptr() % ALIGNMENT == 0) else bias.clone()
    return _run(outside_graphs.linear, x.reshape(-1, inputs), view, bias).view(*x.shape[:-1], outputs)


def _linear(input: Any, weight: Any, bias: Any = None, **others: Any) -> Tensor | None:
    return None if others else _affine(input, _matrix(weight, 2, False), bias)


def _addmm(*args: Any, **others: Any) -> Tensor | None:
    if others or len(args) != 3 or args[1].dim() != 2:
        return None
    return _affine(args[1], _matrix(args[2], 2, True), args[0])


def _grouped_mm(*args: Any, offs: Any = None, **others: Any) -> Tensor | None:
    if len(args) != 2 or any(each is not None for each in others.values()) or not (view := _matrix(args[1], 3, True)):
        return None
    x, (experts, inputs, _) = args[0], view.shape
    has_ends = _is_plain(offs, x.device) and offs.dtype == torch.int32 and offs.shape == (experts,)
    return _run(outside_graphs.grouped, x, view, offs) if has_ends and view.takes(x, None, inputs) else None


def _bmm(*args: Any, **others: Any) -> Tensor | None:
    if others or len(args) != 2:
        return None
    if (view := _matrix(args[0], 3, False, True)) and view.takes(args[1], view.shape[0], view.shape[2], 1):
        return _run(outside_graphs.picked, args[1][:, :, 0], view, view.experts)[:, :, None]
    if (view := _matrix(args[1], 3, True, True)) and view.takes(args[0], view.shape[0], 1, view.shape[1]):
        return _run(outside_graphs.picked, args[0][:, 0], view, view.experts)[:, None]
    return None


def _turned(weight: Deferred) -> Tensor | None:
    view = weight.view_of
    return Deferred(replace(view, transposed=not view.transposed)) if view.experts is None else None


def _transpose(weight: Any, *dims: Any, **others: Any) -> Tensor | None:
    rank = len(weight.view_of.shape) if isinstance(weight, Deferred) else 0
    lasts = ({-2, -1}, {rank - 2, rank - 1}, {-2, rank - 1}, {rank - 2, -1})
    return _turned(weight) if rank and not others and set(dims) in lasts else None


def _select(stack: Any, index: Any) -> Tensor | None:
    if not isinstance(stack, Deferred) or (view := stack.view_of).experts is not None or len(view.shape) != 3:
        return None
    data, scale, block = view.stored
    is_tensor = type(index) is Tensor and index.dtype in _INDICES
    if type(index) is int or (is_tensor and index.dim() == 0):
        return Deferred(replace(view, stored=Quantized(data[(number := int(index))], scale[number], block)))
    is_vector = is_tensor and index.dim() == 1 and index.device == data.device
    return Deferred(replace(view, experts=index.clone())) if is_vector else None  # The caller may change its own.


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
    torch.bmm: _bmm,
    Tensor.transpose: _transpose,
    Tensor.mT.__get__: _turned,  # type: ignore[attr-defined]
    Tensor.__getitem__: _select,
}
_FACTS = ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad")
_WITHOUT_VALUES = {Tensor.size, Tensor.dim, Tensor.numel, *(getattr(Tensor, name).__get__ for name in _FACTS)}


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return HAS_TRITON and (card := card_of(device)) is not None and card.is_hopper


def _runs_in_fp8(data: Tensor, dtype: torch.dtype) -> bool:
    is_aligned = not any(size % ALIGNMENT for size in data.shape[-2:])
    can_run = is_aligned and dtype.itemsize == 2 and data.device not in _failed
    return WANTS_FP8.get() and can_run and _has_kernels(data.device)


def defer(layer: Any, name: str, reader: FrameType) -> Tensor | None:
    """The stand-in, if it is due. `reader` is the frame that asks for the weight.

    Only the layer's own `forward` gets one: other code may hand it to an extension, which would find no memory.
    """
    held = getattr(layer, name + "_fp8")
    if torch.is_grad_enabled() or not (held.dim() == 3 or _runs_in_fp8(held, layer.weight_dtype)):
        return None
    if not reader.f_code.co_name.endswith("forward") or id(reader.f_locals.get("self")) != id(layer):
        return None
    if dispatch_modes() or functorch_is_active() or torch.jit.is_tracing():  # which would not see our kernels
        return None
    if not _is_plain(held, held.device) or held.dtype != E4M3:  # as under FSDP2
        return None
    return Deferred(_View(layer.quantized(name), layer.weight_dtype, layer.weight_transposed))
