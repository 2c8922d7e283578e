"""peft's adapters on a parameter, which is how stacked experts get theirs, when that parameter is stored.

peft finds such a weight among a module's parameters, and adapts it with a parametrization. A stored weight is a
property, so neither works, and peft has no hook for either. Two of its methods are wrapped. On a model with no stored
weight, both behave as before.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_inductor.internals import allowing_side_effects

_LORA_LAYERS = "peft.tuners.lora.layer"


def _plus_adapters(weight: Tensor, wrapper: Any) -> Tensor:
    for adapter in [each for each in wrapper.active_adapters if each in wrapper.lora_A]:
        if weight.dim() == 2 or not hasattr(wrapper, "get_delta_factors"):
            weight = torch.add(weight, wrapper.get_delta_weight(adapter))
            continue
        left, right, scaling = wrapper.get_delta_factors(adapter)
        with torch.autocast(weight.device.type, enabled=False):
            weight = torch.baddbmm(weight, left, right, alpha=scaling)  # which the backend takes apart again
    return weight


class Adapted:
    """A stored weight plus its adapters, for one call of the layer, which may read it once for each expert."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._value: Tensor | None = None

    def read(self, layer: Any, name: str) -> Tensor:
        """Not before the layer asks, since offloading and FSDP2 bring its bytes only as it is called."""
        if self._value is None:
            self._value = layer._expand(name)  # peft reads it too, for its dtype
            self._value = _plus_adapters(self._value, self._wrapper)
        return self._value


def _set_adapted(layer: Any, _: str, adapted: dict[str, Adapted]) -> None:
    layer._adapted = adapted


def _set_parameter(layer: Any, name: str, weight: Tensor) -> None:
    layer._parameters[name] = weight


def _is_traced_beside_stored(wrapper: Any, layer: nn.Module) -> bool:
    """A parametrization breaks the graph. On a router, which "all-linear" adapts, a checkpointed layer loses FP8."""
    if not (torch.compiler.is_compiling() and getattr(wrapper, "_beside_stored", False)):
        return False
    is_replaced_by_a_hook = hasattr(layer, "_hf_hook") or len(layer._forward_pre_hooks) > 0
    return wrapper.parameter_name in layer._parameters and not is_replaced_by_a_hook


def _wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def forward_on_stored(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, name = self.get_base_layer(), self.parameter_name
        is_stored = name in getattr(layer, "stored_names", ())
        if self.disable_adapters or self.merged or not (is_stored or _is_traced_beside_stored(self, layer)):
            return forward(self, x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        put, before = (_set_adapted, layer._adapted) if is_stored else (_set_parameter, layer._parameters[name])
        during = {**before, name: Adapted(self)} if is_stored else _plus_adapters(before, self)
        # In a checkpointed region, Dynamo refuses even a change that is undone.
        allowing_side_effects(put, layer, name, during)
        try:
            return self.base_layer(x, *args, **kwargs)
        finally:
            allowing_side_effects(put, layer, name, before)

    return forward_on_stored


def move_parameter(layer: nn.Module, name: str, before: str) -> None:
    """peft nests its wrappers in the order of a layer's parameters, and the nesting is in the adapters' keys."""
    others = [key for key in layer._parameters if key != name]
    for key in (name, *others[others.index(before) :]):
        layer._parameters[key] = layer._parameters.pop(key)


def _stored_weights(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(layer, name) for layer in model.modules() for name in getattr(type(layer), "stored_names", ())]


def mark_wrappers(model: nn.Module) -> None:
    """Tells peft's wrappers of parameters that their model has stored weights, if it has."""
    kind = getattr(sys.modules.get(_LORA_LAYERS), "ParamWrapper", ())
    for module in model.modules() if _stored_weights(model) else ():
        if isinstance(module, kind):
            vars(module)["_beside_stored"] = True


@contextlib.contextmanager
def _listed_as_parameters(model: nn.Module) -> Iterator[None]:
    """peft takes only the name from the list. It reads the weight itself from the property."""
    for layer, name in _stored_weights(model):
        layer._parameters[name] = nn.Parameter(getattr(layer, name + "_scale").new_empty(0), requires_grad=False)
        move_parameter(layer, name, before=name + "_fp8")
    try:
        yield
    finally:
        for layer, name in _stored_weights(model):  # peft may have copied some
            layer._parameters.pop(name, None)


def _wrap_inject(inject: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inject)
    def inject_adapter(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _listed_as_parameters(model):
            result = inject(self, model, *args, **kwargs)
        mark_wrappers(model)
        return result

    return inject_adapter


@functools.cache
def _wrap_peft() -> None:
    try:
        wrapper = importlib.import_module(_LORA_LAYERS).ParamWrapper
        tuner = importlib.import_module("peft.tuners.tuners_utils").BaseTuner
    except Exception:  # It is absent, too old for such adapters, or broken. Storing weights needs none of it.
        return
    tuner.inject_adapter = _wrap_inject(tuner.inject_adapter)
    wrapper.forward = _wrap_forward(wrapper.forward)


def let_peft_adapt(names: Sequence[str]) -> None:
    """For a layer with these stored weights. A linear has adapters of its own, so only a stack is worth the import."""
    if "peft" in sys.modules or tuple(names) != ("weight",):
        _wrap_peft()
