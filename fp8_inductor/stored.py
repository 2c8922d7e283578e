"""`quantize_weights`. Pickled models and a documented logger name this module, so it stays outside `weights`."""

import logging
import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from fp8_inductor.names import matches
from fp8_inductor.weights.layer import StoredWeight, blank_layer, store
from fp8_inductor.weights.survey import Survey

_blank_layer = blank_layer  # as pickles of the first release name it

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger(__name__)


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
    survey = Survey(model)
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
        store(layer)
    return model


def _is_finite(weight: Tensor) -> bool:
    return weight.is_meta or bool(weight.detach().isfinite().all())
