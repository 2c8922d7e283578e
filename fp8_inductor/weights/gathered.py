"""A whole weight as FSDP2 holds it between an FP8 all-gather and the next reshard: bytes and row scales.

A graph gets those two as inputs, followed by `dequantize`, which the passes see through as they do for a stored weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fp8_inductor.kernels import ops

aten = torch.ops.aten


def unwrapping(kind: type, unwrap: Callable[[Any], Tensor], arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda each: unwrap(each) if isinstance(each, kind) else each)


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for place, formal in enumerate(func._schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(formal.name)
            yield from given if isinstance(given, list | tuple) else [given]


def _refuse_writes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if any(isinstance(each, GatheredWeight | _Part) for each in _written(func, args, kwargs)):
        raise RuntimeError(
            f"{func} would change a weight that was gathered in FP8. Change it between steps, while it is "
            "sharded, or name its layer in the `skip` of enable_fp8_all_gather."
        )


class _Part(Tensor):
    """Any other view of a gathered weight. It is one of an expanded copy, so a write to it would be lost."""

    plain: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, plain: Tensor) -> _Part:
        layout = plain.shape, plain.stride(), plain.storage_offset()
        part = Tensor._make_wrapper_subclass(cls, *layout, dtype=plain.dtype, device=plain.device)
        part.plain = plain
        return part

    def tolist(self) -> Any:
        return self.plain.tolist()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> _Part:
        return _Part(inner["plain"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse_writes(func, args, kwargs or {})
        args, kwargs = unwrapping(cls, lambda each: each.plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return unwrapping(Tensor, cls, result) if func.is_view else result


class GatheredWeight(Tensor):
    """Its gradient is a plain tensor. `transposed` swaps its last two dims, but never those of `values`."""

    values_fp8: Tensor
    scale: Tensor
    transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, values: Tensor, scale: Tensor, dtype: torch.dtype, transposed: bool = False) -> GatheredWeight:
        like = values.mT if transposed else values
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)

    def __init__(self, values: Tensor, scale: Tensor, dtype: torch.dtype, transposed: bool = False) -> None:
        self.values_fp8, self.scale, self.transposed = values, scale, transposed

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["values_fp8", "scale"], (self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> GatheredWeight:
        return GatheredWeight(inner["values_fp8"], inner["scale"], *context)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property
    def _is_traced(self) -> bool:
        return type(self.values_fp8) is not Tensor

    def _expanded(self) -> Tensor:
        if not self._is_traced and not self.values_fp8.untyped_storage().nbytes():
            raise RuntimeError("this weight was gathered in FP8, and FSDP has freed it since")
        weight: Tensor = ops.dequantize(self.values_fp8, self.scale, self.dtype)
        return weight.mT if self.transposed else weight

    def _view(self, func: Any, args: tuple[Any, ...]) -> GatheredWeight | None:
        """The result of an op that needs no values."""
        values, scale, rank = self.values_fp8, self.scale, self.dim()
        is_whole = func is aten.as_strided.default and (*map(tuple, args[:2]),) == (self.shape, self.stride())
        if func is aten.detach.default or (is_whole and not any(args[2:])):
            return GatheredWeight(values, scale, self.dtype, self.transposed)
        # Uncompiled, autograd keeps the view that a matmul read. Expanded, that would outlive the weight's block.
        if self._is_traced:
            return None
        if func is aten.t.default or (func is aten.transpose.int and {d % rank for d in args} == {rank - 2, rank - 1}):
            return GatheredWeight(values, scale, self.dtype, not self.transposed)
        if func is aten.select.int and rank == 3 and args[0] % rank == 0:
            return GatheredWeight(values[args[1]], scale[args[1]], self.dtype, self.transposed)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and (view := args[0]._view(func, args[1:])) is not None:
            return view
        _refuse_writes(func, args, kwargs or {})
        is_part = func.is_view and not args[0]._is_traced
        args, kwargs = unwrapping(cls, cls._expanded, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return unwrapping(Tensor, _Part, result) if is_part else result
