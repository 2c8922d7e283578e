"""A stored layer keeps its own `forward`.

Each stored weight becomes a property that calls the `dequantize` op, which the passes see through to the bytes. In
eager mode the op runs as it is, apart from the shortcuts of `deferred`.

The bytes are a frozen parameter, so that offloading and FSDP2 move them and DDP sends them only once. They are float8,
since torch 2.11's FSDP2 refuses integers. The scales are a buffer, since its mixed precision would round a parameter.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.blocks import dequantize
from fp8_inductor.kernels.formats import ALIGNMENT, E4M3, Block
from fp8_inductor.weights import checkpoint
from fp8_inductor.weights.adapters import Adapted, let_peft_adapt, move_parameter
from fp8_inductor.weights.broadcast import let_ddp_send_float8
from fp8_inductor.weights.deferred import defer
from fp8_inductor.weights.prompts import watch_prompts
from fp8_inductor.weights.read_only import READ_ONLY, ReadOnly
from fp8_inductor.weights.values import Quantized, is_sharded, quantize, values_of_shard


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Called for real, because torch 2.11 traces `is_exporting()` as true under a plain `torch.compile` too."""
    return torch.compiler.is_exporting()


class StoredWeight(nn.Module):
    """Mixed into the class of a layer whose weight is stored, or whose stacks of experts' weights are."""

    weight_dtype: torch.dtype
    weight_transposed: bool
    stored_names: tuple[str, ...]
    stored_as = "a layer"  # its name in the model, for errors
    weight_block: Block = "row"  # the first release's pickles have none
    _plain_class: type[nn.Module]
    _trained_whole = False  # whether it is a copy that peft made in order to train it
    _adapted: Mapping[str, Adapted]  # during a call through peft's adapters on its weights

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Optimizers, DDP and FSDP2 all come by here on their way to the parameters, and must find the bytes frozen."""
        if not torch.compiler.is_compiling():
            if "modules_to_save" in prefix.split("."):
                self._trained_whole = True
            self._keep_frozen()
        return super().named_modules(memo, prefix, remove_duplicate)

    def _keep_frozen(self) -> None:
        """Unfreezing a whole model is meant for its other parameters."""
        for held in (getattr(self, name + "_fp8") for name in self.stored_names):
            if held.requires_grad and not self._trained_whole:
                held.requires_grad_(False)
                warnings.warn(
                    "Weights that are stored in FP8 stay frozen. To train one, name it in `skip`.", stacklevel=1
                )

    def quantized(self, name: str) -> Quantized:
        data = getattr(self, name + "_fp8")
        if data.requires_grad:
            data = data.detach()
        if data.dtype != E4M3:  # FSDP2's mixed precision widens every parameter that it gathers, which loses nothing
            data = data.to(E4M3)
        return Quantized(data, getattr(self, name + "_scale"), getattr(self, name + "_block"))

    def _read(self, name: str) -> Tensor:
        if name in self._adapted:
            return self._adapted[name].read(self, name)
        # Two frames up is whoever read the property.
        deferred = None if torch.compiler.is_compiling() else defer(self, name, sys._getframe(2))
        return self._expand(name) if deferred is None else deferred

    def _expand(self, name: str) -> Tensor:
        held = getattr(self, name + "_fp8")
        if self._trained_whole and held.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.stored_as} is stored in FP8, so its {name} cannot be trained, yet it is one of peft's "
                "modules_to_save. Name it in `skip`, or freeze it."
            )
        data, scale, block = self.quantized(name)
        # Under FSDP2's mixed precision, the bytes arrive in the dtype that the layer is to compute in.
        dtype = self.weight_dtype if held.dtype == E4M3 else held.dtype
        if not torch.compiler.is_compiling() and is_sharded(data):
            weight = values_of_shard(Quantized(data, scale, block), dtype)
            return weight.mT if self.weight_transposed else weight
        if _is_exporting():
            # The program holds only torch's own ops, and so runs where this package is not installed. AOTInductor
            # cannot build a CPU kernel that takes float8, and it sees through any shorter chain of views.
            pairs = data.view(1, -1) if data.size(-1) % 2 else data
            if pairs.size(-1) % 2 == 0:
                data = pairs.view(torch.int16).flatten().view(torch.uint8).view(data.shape)
            weight = dequantize(data, scale, dtype, block)
        else:
            weight = ops.dequantize(data, scale, dtype, block)
        if self.weight_transposed:
            weight = weight.transpose(-2, -1)
        return weight if torch.compiler.is_compiling() else weight.as_subclass(ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.stored_names:
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state["_parameters"] = held = dict(state["_parameters"])
        for key in (name + "_fp8" for name in self.stored_names):
            if held[key].dtype == E4M3 and not is_sharded(held[key]):  # `pickle.loads` fails on float8
                held[key] = held[key].detach().view(torch.uint8)
        # The class is made at run time, so pickle cannot find it by name.
        return blank_layer, (self._plain_class, self.stored_names), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_adapted": {}})
        for key in (name + "_fp8" for name in self.stored_names):
            data = getattr(self, key)
            if data.dtype == torch.uint8:
                self._buffers.pop(key, None)  # where the first release held them
                self._parameters[key] = nn.Parameter(data.view(E4M3), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeight:
        """`.to()` and its relatives move the bytes and scales, but a cast only changes what they are expanded to."""
        held = [getattr(self, name + part) for name in self.stored_names for part in ("_fp8", "_scale")]

        def result_for(dtype: torch.dtype) -> Tensor:
            return fn(held[-1].new_empty(0, dtype=dtype))

        def without_casting(tensor: Tensor) -> Tensor:
            is_cast = any(tensor is each for each in held) and result_for(tensor.dtype).dtype != tensor.dtype
            return tensor.to(result_for(tensor.dtype).device) if is_cast else fn(tensor)

        dtype = result_for(self.weight_dtype).dtype
        super()._apply(without_casting, recurse)
        self.weight_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.stored_names:
            # diffusers looks up the weight's width and device here. A plain layer refuses it, even when not strict.
            sizes = (0, *self.plain_shape(name)[1:])
            destination[prefix + name] = getattr(self, name + "_scale").new_empty(sizes, dtype=self.weight_dtype)
            # A tensor, because safetensors keeps nothing else.
            destination[f"{prefix}{name}_format"] = torch.tensor(checkpoint.FORMAT, dtype=torch.int32, device="cpu")

    def plain_shape(self, name: str) -> tuple[int, ...]:
        *batch, rows, columns = getattr(self, name + "_fp8").shape
        return (*batch, columns, rows) if self.weight_transposed else (*batch, rows, columns)

    def _left_plain(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        """Earlier releases stored neither stacks nor widths that need padding, so their checkpoints have them plain."""
        plain = [name for name in self.stored_names if checkpoint.has_plain_weight(state_dict, prefix + name)]
        plain = [name for name in plain if state_dict[prefix + name].dtype != E4M3]
        shapes = {name: self.plain_shape(name) for name in plain}
        return [name for name, sizes in shapes.items() if len(sizes) == 3 or any(size % ALIGNMENT for size in sizes)]

    def checkpoint_problems(self, state_dict: dict[str, Any], prefix: str) -> Iterator[str]:
        for name in set(self.stored_names).difference(self._left_plain(state_dict, prefix)):
            if problem := checkpoint.checkpoint_problem(state_dict, prefix + name, getattr(self, name + "_fp8").shape):
                yield problem

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, error_msgs = args
        if problems := list(self.checkpoint_problems(state_dict, prefix)):
            error_msgs += problems
            return
        if plain := self._left_plain(state_dict, prefix):
            kind = "experts" if len(self.plain_shape(plain[0])) == 3 else "linears of odd widths"
            warnings.warn(f"This checkpoint's {kind} are plain, and stay so until quantize_weights.", stacklevel=2)
            _release(self, plain)
            self._load_from_state_dict(state_dict, prefix, *args)
            return
        for name in self.stored_names:
            key = prefix + name
            state_dict.update(checkpoint.own_keys(state_dict, key))
            state_dict.pop(key, None)
            if state_dict.pop(key + "_format", None) is None:
                missing_keys.append(key + "_format")
                continue
            data, scale = state_dict[key + "_fp8"], state_dict[key + "_scale"]
            state_dict[key + "_fp8"] = data if data.dtype == E4M3 else data.view(E4M3)
            if scale.shape != (own := getattr(self, name + "_scale")).shape:
                setattr(self, name + "_scale", own.new_empty(scale.shape))
                setattr(self, name + "_block", checkpoint.block_of(scale.shape, data.shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


@cache
def _stored_class(plain: type, names: tuple[str, ...]) -> type[StoredWeight]:
    let_ddp_send_float8()

    def reader(name: str) -> property:
        return property(lambda layer: layer._read(name))

    members: dict[str, Any] = {name: reader(name) for name in names}
    members |= {name + "_format": checkpoint.FORMAT for name in names}  # distributed checkpoints look each key up
    members |= {"_plain_class": plain, "stored_names": names}
    return type(f"Stored{plain.__name__}", (StoredWeight, plain), members)


def blank_layer(plain: type, names: tuple[str, ...] = ("weight",)) -> StoredWeight:
    let_peft_adapt(names)
    watch_prompts()
    return object.__new__(_stored_class(plain, names))


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear with its weight transposed. A model that has one has imported it."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weights lie as [in, out]."""
    return is_conv1d(layer) or getattr(layer, "is_transposed", False) is True


def store(layer: nn.Module, name: str = "weight", given: Quantized | None = None, label: str = "") -> None:
    """Rounds the weight, unless its bytes are `given`. Whatever can fail comes before the first change."""
    weight, transposed = layer.get_parameter(name).detach(), is_transposed(layer)
    plain_class: type = getattr(type(layer), "_plain_class", type(layer))
    stored_class = _stored_class(plain_class, (*getattr(layer, "stored_names", ()), name))
    let_peft_adapt(stored_class.stored_names)
    watch_prompts()
    with torch.inference_mode(False):  # Inference tensors could not be kept for an adapter's backward.
        data, scale, block = given or quantize(weight.mT if transposed else weight)
        layer.register_parameter(name + "_fp8", nn.Parameter(data, requires_grad=False))
    layer.register_buffer(name + "_scale", scale)
    if weight.dim() == 3:
        move_parameter(layer, name + "_fp8", before=name)
    delattr(layer, name)
    vars(layer).update({name + "_block": block}, weight_dtype=weight.dtype, weight_transposed=transposed, _adapted={})
    vars(layer).update({"stored_as": label} if label else {})
    layer.__class__ = stored_class


def replace_stored(layer: nn.Module, name: str, weight: Quantized) -> None:
    """Gives a stored layer other bytes and scales."""
    setattr(layer, name + "_fp8", nn.Parameter(weight.data, requires_grad=False))
    setattr(layer, name + "_scale", weight.scale)
    setattr(layer, name + "_block", weight.block)


def _release(layer: StoredWeight, names: list[str]) -> None:
    """Makes stored weights plain parameters again, of no particular values."""
    empty = partial(torch.empty, dtype=layer.weight_dtype, device=getattr(layer, names[0] + "_fp8").device)
    weights = {name: nn.Parameter(empty(layer.plain_shape(name))) for name in names}
    left = tuple(name for name in layer.stored_names if name not in names)
    plain_class: type = layer._plain_class
    layer.__class__ = _stored_class(plain_class, left) if left else plain_class
    for name, weight in weights.items():
        layer.register_parameter(name, weight)
        move_parameter(layer, name, before=name + "_fp8")
        for part in ("_fp8", "_scale", "_block"):
            delattr(layer, name + part)
