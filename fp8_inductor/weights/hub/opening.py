"""A checkpoint up to the point where a weight's values are needed: its config, its model's shapes, and the routes."""

import copy
import importlib.util
import os
import re
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.weights.hub.files import Files
from fp8_inductor.weights.hub.routes import Route, from_files, plain_shapes
from fp8_inductor.weights.hub.schemes import take_scheme

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def _default_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name) and not getattr(config, "auto_map", None):
            return getattr(transformers, name)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal |= "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


class Opened:
    """`kwargs` are those of transformers' `from_pretrained`. The ones that are not used here are left in `unused`."""

    def __init__(self, name: str | os.PathLike[str], model_class: Any = None, **kwargs: Any) -> None:
        if importlib.util.find_spec("transformers") is None:
            raise ImportError("Reading a checkpoint needs transformers: pip install 'fp8_inductor[checkpoints]'")
        from transformers import AutoConfig, PreTrainedConfig

        self.name = os.path.expanduser(name)
        self.hub = {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if key in kwargs}
        self._variant, config = kwargs.pop("variant", None), kwargs.pop("config", None)
        self._trust = {"trust_remote_code": kwargs.pop("trust_remote_code", False)}
        dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
        if isinstance(config, PreTrainedConfig):
            config = copy.deepcopy(config)
        else:
            arguments = self.hub | self._trust | kwargs
            config, unused = AutoConfig.from_pretrained(config or self.name, return_unused_kwargs=True, **arguments)
            kwargs = {key: kwargs[key] for key in kwargs if key in unused or key.endswith("_implementation")}
        self.config, self.unused = config, kwargs
        self.config_file = os.path.join(self.name, self.hub.get("subfolder", ""), "config.json")
        self.scheme = take_scheme(config, self.config_file)
        self.model_class = model_class or _default_class(config)
        dtype = config.dtype if dtype in (None, "auto") else dtype
        self.dtype: torch.dtype | None = getattr(torch, dtype) if isinstance(dtype, str) else dtype

    def files(self) -> Files:
        """Downloads them, and checks their headers and scales."""
        files = Files(self.name, self.scheme, self._variant, **self.hub)
        if self.dtype is None or self.dtype.itemsize == 1:
            wide = (held.dtype for held in files.shapes.values() if held.is_floating_point() and held.itemsize > 1)
            self.dtype = next(wide, torch.bfloat16)
        return files

    def skeleton(self) -> Any:
        """The plain model on the meta device."""
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            if hasattr(self.model_class, "from_config"):  # one of the Auto classes
                return self.model_class.from_config(config, dtype=self.dtype, **self._trust)
            return self.model_class._from_config(config, dtype=self.dtype)

    def routes(self, files: Files, model: Any) -> list[tuple[Route, dict[str, Tensor]]]:
        """Those that end in the model, each with its results on the meta device. It raises if they do not fit."""
        wanted, found = plain_shapes(model), []
        for route in from_files(model, files.shapes, self.unused.get("key_mapping")):
            if route.first not in wanted:
                continue
            source = next(iter(route.sources))
            try:
                made = route(lambda key: files.shapes[key].to(torch.float32))
            except (RuntimeError, ValueError) as error:
                raise files.error(
                    source, f"and the other parts of {route.first} do not fit together: {error}"
                ) from error
            for key, tensor in made.items():
                sizes = wanted[key].shape if key in wanted else tensor.shape
                fits = tensor.shape == sizes or (source in files.own and tensor.mT.shape == sizes)
                if not fits and (source in files.blocks or not self.unused.get("ignore_mismatched_sizes")):
                    shapes = f"{list(tensor.shape)}, but {self.config_file} calls for {list(sizes)}"
                    raise files.error(source, f"gives {key} the shape {shapes}.")
                if not fits:
                    break
            else:
                found.append((route, made))
        return found

    def check_layers(self, model: Any, routes: list[tuple[Route, dict[str, Tensor]]]) -> None:
        """A new head may be missing from the files, but not a weight of a numbered layer."""
        found = {key for _, made in routes for key in made} | {*model.all_tied_weights_keys}
        for key, parameter in model.named_parameters():
            is_body = model.base_model is model or key.startswith(model.base_model_prefix + ".")
            if key not in found and is_body and parameter.dim() > 1 and re.search(r"\.\d+\.", key):
                raise ValueError(f"{self.config_file} calls for {key}, which is in none of the files.")
