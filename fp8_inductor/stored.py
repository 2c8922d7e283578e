"""Linear weights stored once in FP8. docs/stored-weights.md describes the behaviour and the checkpoint format.

A stored layer keeps its own `forward`. Its `weight` becomes a property that calls the `dequantize` op, which runs as
it is in eager mode, and which the passes see through to the bytes.
"""

from __future__ import annotations

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.reference import ALIGNMENT, dequantize, quantize_rows
from fp8_inductor.names import MOST_EXPERTS, is_adapter_name, is_adapter_size, is_head_name, is_head_size, matches

FORMAT = 1

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger(__name__)

_BUFFERS = {"weight_fp8": torch.uint8, "weight_scale": torch.float32}
_HALF = (torch.bfloat16, torch.float16)
_WRITING_METHODS = frozenset(
    {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__", "__imod__"}
)
_READ_ONLY = (
    "this layer's weight is stored in FP8, and cannot be changed or trained. Merge adapters and edit weights "
    "before calling quantize_weights, or name the layer in its `skip`. `weight.clone()` gives a writable copy."
)


class _ReadOnly(Tensor):
    """A dequantised weight, or a view of one. It is a temporary, so a write to it would be lost: it raises instead."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
        written = [kwargs.get("out"), first if _writes(func, args, kwargs) else None]
        if any(isinstance(tensor, cls) for part in written for tensor in _as_sequence(part)):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)

            def guard(value: Any) -> Any:
                return value.as_subclass(cls) if isinstance(first, cls) and _is_view(value, first) else value

            return type(result)(map(guard, result)) if type(result) in (tuple, list) else guard(result)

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
        return weight if torch.compiler.is_compiling() else weight.as_subclass(_ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _blank_layer, (self._plain_class,), self.__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeight:
        """`.to()` and its relatives move the bytes and scales, but a cast only changes what they are expanded to."""
        before = {name: getattr(self, name) for name in _BUFFERS}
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
        if problem := _checkpoint_problem(self, state_dict, prefix):
            error_msgs.append(problem)
            return
        if state_dict.pop(prefix + "weight_format", None) is None:
            missing_keys.append(prefix + "weight_format")
        super()._load_from_state_dict(state_dict, prefix, *args)


def _checkpoint_problem(layer: StoredWeight, state_dict: dict[str, Any], prefix: str) -> str:
    """Why this layer must load nothing. Bytes under another checkpoint's scales would be silently wrong."""
    if prefix + "weight" in state_dict:
        return (
            f"{prefix}weight is a plain weight, but that layer is stored in FP8: "
            "load a plain checkpoint before calling quantize_weights."
        )
    keys = [prefix + name for name in (*_BUFFERS, "weight_format")]
    absent = [key for key in keys if key not in state_dict]
    if absent == keys:
        return ""
    if keys[-1] not in absent and (found := torch.as_tensor(state_dict[keys[-1]]).tolist()) != FORMAT:
        return f"{keys[-1]} is {found}, but this version of fp8_inductor reads only format {FORMAT}."
    if absent:
        return f"{', '.join(keys)} must be loaded together, but the checkpoint has no {absent[0]}."
    for name, dtype in _BUFFERS.items():
        given, shape = torch.as_tensor(state_dict[prefix + name]), getattr(layer, name).shape
        if (given.dtype, given.shape) != (dtype, shape):
            return f"{prefix}{name} must be {dtype} {list(shape)}, but is {given.dtype} {list(given.shape)}."
    return ""


@cache
def _stored_class(plain: type) -> type[StoredWeight]:
    return type(f"Stored{plain.__name__}", (StoredWeight, plain), {"_plain_class": plain})


def _blank_layer(plain: type) -> StoredWeight:
    return object.__new__(_stored_class(plain))


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear with its weight transposed. A model that has one has imported it."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def _sizes(layer: Any) -> tuple[int, int]:
    """Output and input features."""
    if _is_conv1d(layer):
        return layer.nf, layer.nx
    return layer.out_features, layer.in_features


def _identity(tensor: Tensor) -> tuple[object, int]:
    """Equal for tensors that are tied, as one object or as views that start at the same place."""
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return (tensor.device, tensor.data_ptr()) if has_memory else (None, id(tensor))


class _Survey:
    """A model's linear layers, and the backend's exclusions as far as they can be told without a graph."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, nn.Linear) or _is_conv1d(module):
                self.names.setdefault(module, []).append(name)
        modules = list(model.modules())
        tensors = [t for module in modules for t in (*module.parameters(recurse=False), *module.buffers(recurse=False))]
        self._holders = Counter(map(_identity, tensors))
        dtypes = {parameter.dtype for parameter in model.parameters()}
        dtypes |= {module.weight_dtype for module in modules if isinstance(module, StoredWeight)}
        self._half_model = not dtypes.isdisjoint(_HALF)
        self._embeddings = {(m.num_embeddings, m.embedding_dim) for m in modules if isinstance(m, nn.Embedding)}
        self._adapters: set[nn.Module] = set()
        for module in modules:
            for first, second in pairwise(child for child in module.children() if child in self.names):
                (rank, inputs), (outputs, inner) = _sizes(first), _sizes(second)
                if rank == inner and is_adapter_size(inputs, rank, outputs):
                    self._adapters |= {first, second}

    def _is_head(self, layer: nn.Module, name: str) -> bool:
        if any(map(is_head_name, name.split("."))):
            return True
        outputs, inputs = _sizes(layer)
        like_an_embedding = outputs != inputs and (outputs, inputs) in self._embeddings
        is_last = layer is next(reversed(self.names))
        return is_last and (like_an_embedding or is_head_size(outputs, inputs))

    def _is_router(self, layer: nn.Module, name: str) -> bool:
        """A narrow layer that is called a router, or that stands beside experts. Being called `gate` is not enough."""
        outputs, _ = _sizes(layer)
        if outputs > MOST_EXPERTS:
            return False
        parent_name, _, own_name = name.removesuffix(".base_layer").rpartition(".")  # as peft wraps it
        parent = self._model.get_submodule(parent_name)
        if "router" in own_name or parent_name.endswith("router"):
            return True
        return any(
            sibling_name == "experts" or (isinstance(sibling, nn.ModuleList) and len(sibling) == outputs)
            for sibling_name, sibling in parent.named_children()
        )

    def reason(self, layer: nn.Module) -> str:
        """Why the layer is left alone, or an empty string."""
        weight, names = dict(layer.named_parameters(recurse=False)).get("weight"), self.names[layer]
        if weight is None or type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return "its weight is not a plain parameter"
        if getattr(getattr(layer, "_hf_hook", None), "offload", False):
            return "accelerate offloads its weight"
        if weight.dtype not in (*_HALF, torch.float32):
            return f"its dtype is {weight.dtype}"
        if weight.dim() != 2 or any(size == 0 or size % ALIGNMENT for size in weight.shape):
            return f"its shape {list(weight.shape)} is not in multiples of {ALIGNMENT}"
        if self._holders[_identity(weight)] > 1:
            return "its weight is tied to another"
        if any(self._is_head(layer, name) for name in names):
            return "output head over a vocabulary"
        if any(self._is_router(layer, name) for name in names):
            return "expert router"
        if layer in self._adapters or any(map(is_adapter_name, names)):
            return "low-rank adapter"
        if self._half_model and weight.dtype == torch.float32:
            return "fp32 layer inside a half-precision model"
        return ""


def _store(layer: nn.Module) -> None:
    """Whatever can fail, such as memory running out, comes before the first change."""
    weight, transposed = layer.get_parameter("weight").detach(), _is_conv1d(layer)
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


def quantize_weights(model: _Model, *, skip: Iterable[str] = ()) -> _Model:
    """Store the model's linear weights as FP8 with a scale per output channel, in place, and return the model.

    The originals are released, and the stored weights are frozen. Tied weights, output heads, routers, adapters and
    layers that FP8 cannot serve are left alone, as are modules whose dotted name, or any tail of it, matches a glob in
    `skip`. The logger `fp8_inductor.stored` gives each one's reason at level INFO.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_weights takes a torch.nn.Module, not {type(model).__name__}")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip takes globs of module names, such as ['down_proj', 'layers.0'], not {skip!r}")
    survey = _Survey(model)
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        matched = {layer for layer, names in survey.names.items() if any(matches(pattern, name) for name in names)}
        if not matched:
            warnings.warn(f"quantize_weights: the skip pattern {pattern!r} matches no linear layer", stacklevel=2)
        skipped |= matched

    chosen = []
    for layer, (name, *_) in survey.names.items():
        if isinstance(layer, StoredWeight):
            continue
        if reason := "named in skip" if layer in skipped else survey.reason(layer):
            _log.info("%s is left alone: %s", name or "the model", reason)
        elif _is_finite(layer.get_parameter("weight")):
            chosen.append(layer)
        else:
            raise ValueError(f"the weight of {name or 'the model'} holds NaN or infinity, so nothing was stored")
    if not chosen and not any(isinstance(layer, StoredWeight) for layer in survey.names):
        warnings.warn(f"quantize_weights found no layer to store; the logger {__name__} says why at INFO", stacklevel=2)
    for layer in chosen:
        _store(layer)
    return model


def _is_finite(weight: Tensor) -> bool:
    return weight.is_meta or bool(weight.detach().isfinite().all())
