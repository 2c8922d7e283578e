"""What a model with stored layers needs beyond those layers. Pickled models name this module's functions."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.weights.adapters import mark_wrappers
from fp8_inductor.weights.checkpoint import DTYPE_MARKER
from fp8_inductor.weights.hub import saving
from fp8_inductor.weights.layer import StoredWeight


def check_before_loading(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook on the whole model, since by the time that a layer refuses, those before it have loaded."""
    for name, module in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        own = name and name + "."
        if isinstance(module, StoredWeight) and module is not model:  # which has checked its own keys, and taken some
            for problem in module.checkpoint_problems(state_dict, own):
                raise RuntimeError(f"Nothing was loaded into the {type(model).__name__}. {problem}")
        if (marker := module._parameters.get(DTYPE_MARKER)) is not None:
            state_dict.setdefault(own + DTYPE_MARKER, torch.empty(0, dtype=marker.dtype) if marker.is_meta else marker)


def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Writes a compressed-tensors checkpoint. It takes the arguments of transformers' method."""
    return saving.save_pretrained(model, *args, **kwargs)


def prepare_model(model: nn.Module) -> None:
    hooks = model._load_state_dict_pre_hooks.values()
    if not any(getattr(hook, "hook", None) is check_before_loading for hook in hooks):
        model.register_load_state_dict_pre_hook(check_before_loading)
    mark_wrappers(model)
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if not isinstance(getattr(type(module), "dtype", None), property):
            continue
        if (first := next((each for each in module.modules() if isinstance(each, StoredWeight)), None)) is None:
            continue
        if module.dtype == E4M3:
            # transformers and diffusers answer with their first parameter's, and pipelines cast their inputs to it.
            marker = first.quantized(first.stored_names[0]).scale.new_empty(0, dtype=first.weight_dtype)
            module.register_parameter(DTYPE_MARKER, nn.Parameter(marker, requires_grad=False))
        if isinstance(module, pretrained):
            vars(module)["save_pretrained"] = functools.partial(save_pretrained, module)
