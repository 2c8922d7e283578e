"""`save_pretrained` for a transformers model with stored weights: it writes a compressed-tensors checkpoint."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fp8_inductor.kernels.formats import E4M3, Block
from fp8_inductor.weights.checkpoint import DTYPE_MARKER, PARTS
from fp8_inductor.weights.hub import layout
from fp8_inductor.weights.hub.routes import Route, plain_shapes, to_files
from fp8_inductor.weights.layer import StoredWeight, is_conv1d
from fp8_inductor.weights.values import Quantized, is_sharded


class _Export:
    """A `state_dict` in the keys of the model's files."""

    def __init__(self, model: Any, state: Mapping[str, Tensor]) -> None:
        self.model, self.given, self.plain = model, state, dict(state)
        self.stored: dict[str, Quantized] = {}
        self.layers: dict[str, StoredWeight] = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            for name in layer.stored_names if isinstance(layer, StoredWeight) else ():
                self._take(f"{path}.{name}", layer, getattr(layer, name + "_block"))
        self.shapes = plain_shapes(model) | {key: held.to("meta") for key, held in self.plain.items() if held.numel()}
        self.routes = to_files(model, self.plain)

    def _take(self, key: str, layer: StoredWeight, block: Block) -> None:
        if key + "_fp8" not in self.plain:
            return
        data, scale, _ = (self.plain.pop(key + part, None) for part in PARTS)
        assert data is not None and scale is not None
        if data.is_meta or is_sharded(data):
            raise RuntimeError(f"{key} is sharded or offloaded, so pass save_pretrained a whole `state_dict`.")
        self.stored[key], self.layers[key] = Quantized(data.to(E4M3), scale, block), layer
        self.plain[key] = data.new_empty(0)

    def _blocks(self, route: Route, made: Mapping[str, Tensor]) -> dict[str, Block]:
        """Of the route's results, if they can be written in FP8."""
        if not all(key in self.stored and not self.layers[key].weight_transposed for key in route.sources):
            return {}
        block, *others = {self.stored[key].block for key in route.sources}
        if others or not all(map(layout.is_matrix, made, made.values())) or not route.keeps_rows(self.shapes):
            return {}
        return dict.fromkeys(made, block)

    def _values(self, key: str) -> Tensor:
        if key not in self.stored:
            return self.plain[key]
        values = self.stored[key].values(self.layers[key].weight_dtype)
        return values.mT.contiguous() if self.layers[key].weight_transposed else values

    def run(self) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
        made = [route(lambda key: self.shapes.get(key, self.plain[key])) for route in self.routes]
        blocks = {
            key: block for pair in zip(self.routes, made, strict=True) for key, block in self._blocks(*pair).items()
        }
        shapes = {key: tensor for results in made for key, tensor in results.items()}
        blocks = layout.agreeing(blocks, shapes)
        state: dict[str, Tensor] = {}
        in_model: dict[str, Block] = {}
        for route, results in zip(self.routes, made, strict=True):
            weights = route.carry(self.stored.__getitem__) if results.keys() <= blocks.keys() else {}
            if weights and all(weights.values()):
                in_model |= {key: self.stored[key].block for key in route.sources}
                for key, weight in weights.items():
                    assert weight is not None
                    state |= {key: weight.data, key + "_scale": weight.scale}
            else:
                state |= route(self._values)
        for key in (key for key, layer in self.layers.items() if is_conv1d(layer)):
            # Beside the values that other readers take, so that our own loaders still get the very bytes.
            state |= {key + part: self.given[key + part] for part in PARTS}
        layout.warn_of_plain([key for key in self.stored if key not in in_model])
        in_files = {key: block for key, block in blocks.items() if state[key].dtype == E4M3}
        return state, layout.quantization_config(self.model, in_model, in_files, shapes) if in_files else None


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of transformers' method, which does the writing."""
    from transformers import PreTrainedModel
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    plain_save: Callable[..., Any] = type(model).save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # only adapters are written
        return plain_save(model, *args, **kwargs)
    call = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    del call["self"]
    given = call.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    # Both go by the model's own keys.
    state = {key: held for key, held in state.items() if key not in (model._keys_to_ignore_on_save or ())}
    state = {key: held for key, held in state.items() if key.rpartition(".")[2] != DTYPE_MARKER}
    empty = {key: state.pop(key) for key in list(state) if not state[key].numel()}
    state, config = _Export(model, remove_tied_weights_from_state_dict(state, model) | empty).run()
    call |= call.pop("kwargs", {}) | {"state_dict": state, "save_original_format": False}
    # Only the files have it: peft and transformers would take the model itself for one of compressed-tensors'.
    if config:
        model.config.quantization_config = config
    try:
        return plain_save(model, **call)
    finally:
        vars(model.config).pop("quantization_config", None)
