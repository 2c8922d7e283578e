"""`from_pretrained`. transformers builds the model and loads all but its linears, which then come one at a time."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8_inductor.kernels.formats import E4M3, Block, scale_shape
from fp8_inductor.names import matches
from fp8_inductor.weights.choice import Weight, all_weights, choose, warn_if_little_is_stored
from fp8_inductor.weights.hub.files import Files
from fp8_inductor.weights.hub.opening import Opened
from fp8_inductor.weights.hub.placing import Placement
from fp8_inductor.weights.hub.routes import Route
from fp8_inductor.weights.layer import is_transposed, replace_stored, store
from fp8_inductor.weights.model import prepare_model
from fp8_inductor.weights.values import Quantized, is_finite, quantize

_REFUSED = ("quantization_config", "state_dict", "gguf_file", "tp_plan", "tp_size", "distributed_config", "device_mesh")


class _Later:
    """Stands in a `state_dict` for a tensor that is not read yet. Its parameter stays on the meta device."""

    def __init__(self, shape: Iterable[int]) -> None:
        self._shape = tuple(shape)

    def __getitem__(self, _: Any) -> "_Later":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self._shape, dtype=dtype, device="meta")


def _store_blank(weight: Weight, block: Block) -> None:
    plain = weight.parameter.mT if is_transposed(weight.layer) else weight.parameter
    scale = torch.empty(scale_shape(plain.shape, block), dtype=torch.float32, device="meta")
    store(weight.layer, weight.name, Quantized(plain.new_empty(plain.shape, dtype=E4M3), scale, block), weight.label)


def without_weights(name: str, **kwargs: Any) -> Any:
    """An FP8 checkpoint's model on the meta device, stored as its config says. Nothing more is downloaded."""
    opened = Opened(name, **kwargs)
    model, scheme = opened.skeleton(), opened.scheme
    assert scheme is not None
    for weight in choose(model, ()):
        paths = (weight.path, f"{weight.path}.0.down_proj")  # files hold experts one by one
        if not (any(map(scheme.ignores, paths)) or any(matches(name, weight.path) for name in scheme.ignore)):
            _store_blank(weight, "block" if "block" in scheme.blocks else "row")
    return model


def _build(opened: Opened, files: Files, skeleton: Any, now: set[str], turned: set[str]) -> Any:
    from transformers import GenerationConfig

    assert opened.dtype is not None
    state: dict[str, Any] = {}
    for key, held in files.shapes.items():
        if key in now:
            state[key] = files.values(key, opened.dtype)
        else:
            state[key] = _Later(held.mT.shape if key in turned else held.shape)
    arguments = {"config": skeleton.config, "state_dict": state, "dtype": opened.dtype} | opened.unused
    if "generation_config" not in arguments and skeleton.can_generate():
        try:
            arguments["generation_config"] = GenerationConfig.from_pretrained(opened.name, **opened.hub)
        except OSError:
            arguments["generation_config"] = skeleton.generation_config
    model = type(skeleton).from_pretrained(None, **arguments)
    model.name_or_path = model.config.name_or_path = opened.name
    return model


class _Reader:
    """Takes each route from the files to its weights."""

    def __init__(self, files: Files, weights: Mapping[str, Weight], dtypes: Mapping[str, torch.dtype]) -> None:
        self._files, self._weights, self._dtypes = files, weights, dtypes
        self.rounded_again: list[str] = []

    def _finite(self, key: str) -> Tensor:
        if not is_finite(values := self._files.values(key, torch.float32)):
            raise self._files.error(key, "holds NaN or infinity.")
        return values

    def plain(self, route: Route) -> dict[str, Tensor]:
        made = route(lambda key: self._files.values(key, self._dtypes[route.first]).to(self._dtypes[route.first]))
        is_own = not self._files.own.isdisjoint(route.sources)
        return {key: held.mT if is_own and self._is_turned(key) else held for key, held in made.items()}

    def _is_turned(self, key: str) -> bool:
        return is_transposed(self._weights[key].layer)

    def _piece(self, key: str, dtype: torch.dtype) -> Quantized:
        return self._files.quantized(key) if key in self._files.blocks else quantize(self._finite(key).to(dtype))

    def _whole(self, route: Route, source: str) -> Quantized | None:
        """An FP8 tensor that is at most transposed on its way. Blocks survive that, and row scales do not."""
        weight = self._files.quantized(source)
        ((key, data), *others) = route(lambda _: weight.data).items()
        before, after = weight.data.view(torch.uint8), data.view(torch.uint8)
        is_same = torch.equal(after, before)
        if others or not (is_same or torch.equal(after, before.mT)):
            return None
        # The layer may hold its weight as [in, out], and our own keys never do.
        if is_same != (self._is_turned(key) and source not in self._files.own):
            return weight
        fits = weight.block == "block"
        return Quantized(weight.data.mT.contiguous(), weight.scale.mT.contiguous(), "block") if fits else None

    def stored(self, route: Route) -> dict[str, Quantized]:
        (source, *others), dtype = route.sources, self._dtypes[route.first]
        kinds = {self._files.blocks.get(key, "row") for key in route.sources}
        made: dict[str, Any] = {}
        if len(kinds) == 1 and not self._is_turned(route.first) and route.keeps_rows(self._files.shapes):
            made = route.carry(lambda key: self._piece(key, dtype))
        elif not others and source in self._files.blocks:
            made = {route.first: self._whole(route, source)}
        if made and all(made.values()):
            return made
        self.rounded_again += [route.first] if source in self._files.blocks else []
        values = route(lambda key: self._finite(key).to(dtype))
        return {key: quantize(held.mT if self._is_turned(key) else held) for key, held in values.items()}


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, model_class: Any = None, skip: Iterable[str] = (), **kwargs: Any
) -> Any:
    """Load a transformers model with its linear weights stored in FP8, without ever holding all of them in bf16.

    A plain checkpoint is rounded as by `quantize_weights`. One in FP8, of the method `compressed-tensors` or `fp8`,
    keeps its bytes and scales. Modules that match a glob in `skip` are plain, and can be trained.

    `model_class` is a class of transformers, or one of its Auto classes. The default is the checkpoint's own. `kwargs`
    are those of its `from_pretrained`, such as `dtype`, `device_map` and `revision`.
    """
    for refused in (key for key in _REFUSED if kwargs.get(key) is not None):
        raise TypeError(f"fp8_inductor.from_pretrained does not take {refused}")
    if kwargs.pop("output_loading_info", False):
        raise TypeError("fp8_inductor.from_pretrained does not take output_loading_info")
    placing = [kwargs.pop(key, None) for key in ("device_map", "max_memory", "offload_folder")]
    opened = Opened(name_or_path, model_class, **kwargs)
    files = opened.files()
    skeleton = opened.skeleton()
    routes = opened.routes(files, skeleton)
    if files.blocks:
        opened.check_layers(skeleton, routes)

    tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
    linears = {weight.key: weight for weight in all_weights(skeleton) if weight.key not in tied}
    later = [(route, made) for route, made in routes if made.keys() <= linears.keys()]
    now = {key for route, made in routes if not made.keys() <= linears.keys() for key in route.sources}
    turned = {
        key for route, _ in later for key in files.own & {*route.sources} if is_transposed(linears[route.first].layer)
    }
    model = _build(opened, files, skeleton, now, turned)

    weights = {weight.key: weight for weight in all_weights(model)}
    chosen = {weight.key for weight in choose(model, skip, published=bool(files.blocks))}
    reader = _Reader(files, weights, {key: weight.parameter.dtype for key, weight in weights.items()})
    stored = set()
    for route, made in later:
        block = files.blocks.get(next(iter(route.sources)), None if files.blocks else "row")
        for key in (key for key in made if block and key in chosen):
            _store_blank(weights[key], block or "row")
            stored.add(key)
    placement = Placement(model, *placing)
    for route, made in later:
        for key, (data, scale, block) in reader.stored(route).items() if stored & made.keys() else ():
            if key in stored:
                where = placement.device_of(key)
                replace_stored(weights[key].layer, weights[key].name, Quantized(data.to(where), scale.to(where), block))
        for key, values in reader.plain(route).items() if made.keys() - stored else ():
            if key not in stored:
                parameter = nn.Parameter(values.contiguous().to(placement.device_of(key)))
                setattr(weights[key].layer, weights[key].name, parameter)
    placement.finish()
    prepare_model(model)
    if again := reader.rounded_again:
        warnings.warn(
            f"{len(again)} weights, such as {again[0]}, were rounded again under row scales: the model joins or turns "
            "them in a way that their own scales cannot follow.",
            stacklevel=2,
        )
    if not files.blocks:
        warn_if_little_is_stored(model, bool(skip))
    return model
