"""A stored layer's `weight` is a temporary, so a write to it would be lost. It raises instead."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WRITING_METHODS = frozenset(
    {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__", "__imod__"}
)
READ_ONLY = (
    "this layer's weight is stored in FP8, and cannot be changed or trained. Merge adapters and edit weights "
    "before calling quantize_weights, or name the layer in its `skip`. `weight.clone()` gives a writable copy."
)


class ReadOnly(Tensor):
    """A dequantised weight, or a view of one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
        written = [kwargs.get("out"), first if _writes(func, args, kwargs) else None]
        if any(isinstance(tensor, cls) for part in written for tensor in _as_sequence(part)):
            raise RuntimeError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)

            def protect(value: Any) -> Any:
                return value.as_subclass(cls) if isinstance(first, cls) and _is_view(value, first) else value

            return type(result)(map(protect, result)) if type(result) in (tuple, list) else protect(result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _is_view(value: Any, base: Tensor) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and value.untyped_storage() is base.untyped_storage()


def _as_sequence(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _writes(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call changes its first argument. Freezing does not, as the weight is frozen already."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "requires_grad_" or getattr(func, "__self__", None) is Tensor.requires_grad:
        return name != "__get__" and bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    return name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))
