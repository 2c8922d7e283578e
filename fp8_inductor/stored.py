"""`quantize_weights`. Pickled models and a documented logger name this module, so it stays outside `weights`."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from fp8_inductor.weights.choice import choose, warn_if_little_is_stored
from fp8_inductor.weights.layer import blank_layer, store
from fp8_inductor.weights.model import prepare_model
from fp8_inductor.weights.values import is_finite

_blank_layer = blank_layer  # as pickles of the first release name it

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_weights(model: _Model, *, skip: Iterable[str] = ()) -> _Model:
    """Store the model's linear weights as FP8 with a scale per output channel, in place, and return the model.

    The originals are released, and the stored weights are frozen. Tied weights, output heads, routers, adapters and
    layers that FP8 cannot serve are left alone, as are modules whose dotted name, or any tail of it, matches a glob in
    `skip`. The logger `fp8_inductor.stored` gives each one's reason at level INFO.

    A transformers model's `save_pretrained` then writes a compressed-tensors checkpoint.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_weights takes a torch.nn.Module, not {type(model).__name__}")
    chosen = choose(model, skip)
    for weight in chosen:
        if not is_finite(weight.parameter):
            raise ValueError(f"the {weight.name} of {weight.label} holds NaN or infinity, so nothing was stored")
    for weight in chosen:
        store(weight.layer, weight.name, label=weight.label)
    prepare_model(model)
    warn_if_little_is_stored(model, bool(skip))
    return model
