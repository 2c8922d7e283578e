"""The weights to store, once the user's `skip` and the survey have had their say."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from fp8_inductor.names import matches
from fp8_inductor.weights.layer import StoredWeight
from fp8_inductor.weights.survey import Survey, weight_names

LOGGER = "fp8_inductor.stored"
log = logging.getLogger(LOGGER)


@dataclass(frozen=True)
class Weight:
    layer: nn.Module
    path: str  # of the layer
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".removeprefix(".")

    @property
    def label(self) -> str:
        return self.path or "the model"

    @property
    def parameter(self) -> nn.Parameter:
        return self.layer.get_parameter(self.name)


def all_weights(model: nn.Module) -> list[Weight]:
    return [Weight(layer, path, name) for path, layer in model.named_modules() for name in weight_names(layer)]


def choose(model: nn.Module, skip: Iterable[str], published: bool = False) -> list[Weight]:
    """The publisher of an FP8 checkpoint has judged its heads and routers already."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip takes globs of module names, such as ['down_proj', 'layers.0'], not {skip!r}")
    survey, weights = Survey(model), all_weights(model)
    judge = survey.obstacle if published else survey.reason

    def is_named(pattern: str, weight: Weight) -> bool:
        own = "" if weight.name == "weight" else f".{weight.name}"  # a stack has a name like a linear's
        paths = survey.names[weight.layer]
        return any(matches(pattern, each + own) for path in paths for each in (path, path.replace(".base_layer", "")))

    for pattern in patterns:
        if not any(is_named(pattern, weight) for weight in weights):
            warnings.warn(f"quantize_weights: the skip pattern {pattern!r} matches no linear layer", stacklevel=3)
    chosen = []
    for weight in weights:
        if weight.name in getattr(weight.layer, "stored_names", ()):
            continue
        skipped = any(is_named(pattern, weight) for pattern in patterns)
        if reason := "named in skip" if skipped else judge(weight.layer, weight.name):
            log.info("%s is left alone: %s", weight.label if weight.name == "weight" else weight.key, reason)
        else:
            chosen.append(weight)
    return chosen


def warn_if_little_is_stored(model: nn.Module, on_purpose: bool) -> None:
    """Embeddings and heads do not count, since they are most of a small model."""
    layers = [layer for layer in model.modules() if isinstance(layer, StoredWeight)]
    if not layers:
        warnings.warn(f"quantize_weights found no layer to store; the logger {LOGGER} says why at INFO", stacklevel=3)
        return
    stored = {
        id(held): held.numel() for each in layers for held in (getattr(each, n + "_fp8") for n in each.stored_names)
    }
    tables = {module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)}
    plain = {
        name: held.numel()
        for name, held in model.named_parameters()
        if id(held) not in stored and held.shape not in tables
    }
    share = sum(stored.values()) / (sum(stored.values()) + sum(plain.values()))
    if share < 0.5 and not on_purpose:
        warnings.warn(
            f"Only {share:.0%} of this model's weights are stored in FP8, embeddings aside. The largest of the rest is "
            f"{max(plain, key=plain.__getitem__)}. The logger {LOGGER} gives each linear's reason at INFO.",
            stacklevel=3,
        )
