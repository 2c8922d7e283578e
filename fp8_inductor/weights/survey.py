"""Which of a model's linears are stored, judged by names and shapes."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fp8_inductor.kernels.formats import ALIGNMENT, NARROWEST_PADDED
from fp8_inductor.names import MOST_EXPERTS, is_adapter_name, is_adapter_size, is_head_name, is_head_size
from fp8_inductor.weights.layer import StoredWeight, is_conv1d

_HALF = (torch.bfloat16, torch.float16)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def weight_names(module: nn.Module) -> list[str]:
    """A linear's weight, or the stacks of a module of transformers' experts, which says which way round they lie."""
    if _is_linear(module):
        return ["weight"]
    if not (hasattr(module, "num_experts") and isinstance(getattr(module, "is_transposed", None), bool)):
        return []
    stacks = [name for name, held in module.named_parameters(recurse=False) if held.dim() == 3]
    return [name.removesuffix("_fp8") for name in stacks]


def _sizes(layer: Any) -> tuple[int, int]:
    """Output and input features."""
    return (layer.nf, layer.nx) if is_conv1d(layer) else (layer.out_features, layer.in_features)


def _identity(tensor: Tensor) -> tuple[object, int]:
    """Equal for tensors that are tied, as one object or as views that start at the same place."""
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return (tensor.device, tensor.data_ptr()) if has_memory else (None, id(tensor))


class Survey:
    """A model's linear layers, and the backend's exclusions as far as they can be told without a graph."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if weight_names(module):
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
            for first, second in pairwise(child for child in module.children() if _is_linear(child)):
                (rank, inputs), (outputs, inner) = _sizes(first), _sizes(second)
                if rank == inner and is_adapter_size(inputs, rank, outputs):
                    self._adapters |= {first, second}

    def _is_head(self, layer: nn.Module, name: str) -> bool:
        if any(map(is_head_name, name.split("."))):
            return True
        outputs, inputs = _sizes(layer)
        like_an_embedding = outputs != inputs and (outputs, inputs) in self._embeddings
        is_last = layer is next(filter(_is_linear, reversed(self.names)))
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

    def obstacle(self, layer: nn.Module, name: str, may_pad: bool = True) -> str:
        """Why one of the layer's weights cannot be stored, or an empty string."""
        weight = dict(layer.named_parameters(recurse=False)).get(name)
        if weight is None or type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return "its weight is not a plain parameter"
        if getattr(getattr(layer, "_hf_hook", None), "offload", False):
            return "accelerate offloads its weight"
        if weight.dtype not in (*_HALF, torch.float32):
            return f"its dtype is {weight.dtype}"
        pads = may_pad and _is_linear(layer)
        unfit = [n for n in weight.shape[-2:] if n == 0 or (n % ALIGNMENT and not (pads and n >= NARROWEST_PADDED))]
        if unfit or (_is_linear(layer) and weight.dim() != 2):
            narrow = ", and is too narrow to pad" * pads
            return f"its shape {list(weight.shape)} is not in multiples of {ALIGNMENT}{narrow}"
        return "its weight is tied to another" if self._holders[_identity(weight)] > 1 else ""

    def reason(self, layer: nn.Module, name: str = "weight", may_pad: bool = True) -> str:
        """Why it is left alone, or an empty string."""
        if obstacle := self.obstacle(layer, name, may_pad):
            return obstacle
        weight, names, is_linear = layer.get_parameter(name), self.names[layer], _is_linear(layer)
        if any("modules_to_save" in path.split(".") for path in names):
            return "peft trains it whole"
        if is_linear and any(self._is_head(layer, path) for path in names):
            return "output head over a vocabulary"
        if is_linear and any(self._is_router(layer, path) for path in names):
            return "expert router"
        if layer in self._adapters or any(map(is_adapter_name, names)):
            return "low-rank adapter"
        if self._half_model and weight.dtype == torch.float32:
            return "fp32 layer inside a half-precision model"
        return ""
