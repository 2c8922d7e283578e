"""Who is timed: a change to the model, if any, and the arguments of `torch.compile`."""

import importlib.util
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn


class Workload(Protocol):
    @property
    def train(self) -> bool: ...

    @property
    def trains_weights(self) -> bool: ...


@dataclass(frozen=True)
class Contender:
    backend: str | None
    """None runs the model eagerly."""
    options: dict[str, Any] = field(default_factory=dict)
    convert: Callable[[nn.Module, Workload], None] | None = None
    """Changes the model in place, before it is compiled."""
    torchao: bool = False
    inference_only: bool = False

    def reason_to_skip(self, workload: Workload, device: str) -> str | None:
        if self.inference_only and workload.trains_weights:
            return "stored weights are not trained"
        if self.torchao and importlib.util.find_spec("torchao") is None:
            return "torchao is not installed; it comes with the `bench` extra"
        if self.torchao and device != "cuda":
            return "torchao's FP8 matmuls need a GPU"
        return None

    def compile_arguments(self, cuda_graphs: bool) -> dict[str, Any]:
        options = dict(self.options)
        mode = options.pop("mode", None)
        if cuda_graphs:
            mode = "max-autotune" if mode and mode.startswith("max-autotune") else "reduce-overhead"
        arguments = {"backend": self.backend, "dynamic": False}
        if not options:
            return arguments | {"mode": mode}
        # torch.compile refuses a mode beside options, so the backend takes its mode as one of them.
        return arguments | {"options": options | ({"mode": mode} if mode else {})}

    def compile(self, model: nn.Module, cuda_graphs: bool) -> Callable[[torch.Tensor], torch.Tensor]:
        return torch.compile(model, **self.compile_arguments(cuda_graphs)) if self.backend else model


def apply_torchao(recipe: str, model: nn.Module, workload: Workload) -> None:
    """torchao's training conversion, or for inference its stored weights with dynamic activation scales."""
    if workload.train:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        def fits(module: Any, _: str) -> bool:  # It fails on other widths.
            return not any(size % 16 for size in module.weight.shape)

        convert_to_float8_training(model, module_filter_fn=fits, config=Float8LinearConfig.from_recipe_name(recipe))
    else:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, PerTensor, quantize_

        granularity = PerRow() if recipe == "rowwise" else PerTensor()
        # By default torchao also switches on Inductor's slow tuning for the whole process, which no one else gets.
        quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=granularity, set_inductor_config=False))


def apply_torchao_to_experts(model: nn.Module, workload: Workload) -> None:
    """As `apply_torchao`, and to stacks of experts too, for which it has only row scales."""
    from torchao.prototype.moe_training.config import Float8TrainingOpConfig
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, FqnToConfig, PerRow, quantize_

    stacks = [name for name, held in model.named_parameters() if held.dim() == 3]
    if not stacks:
        raise ValueError("This contender is for mixtures of experts, and this model has none.")
    apply_torchao("tensorwise" if workload.train else "rowwise", model, workload)
    stored = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    config = Float8TrainingOpConfig() if workload.train else stored
    quantize_(model, FqnToConfig(OrderedDict.fromkeys(stacks, config)), filter_fn=None)


def store_weights(model: nn.Module, workload: Workload) -> None:
    from fp8_inductor.stored import quantize_weights

    quantize_weights(model)


def store_in_blocks(model: nn.Module, workload: Workload) -> None:
    """As a published checkpoint has its linears: a scale for each block of 128 x 128."""
    from fp8_inductor.kernels.formats import BLOCK, E4M3
    from fp8_inductor.weights.choice import choose
    from fp8_inductor.weights.layer import is_transposed, store
    from fp8_inductor.weights.values import Quantized

    for weight in choose(model, ()):
        values = weight.parameter.detach().float()
        if not (is_transposed(weight.layer) or any(size % BLOCK for size in values.shape[-2:])):
            blocks = values.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
            scale = blocks.abs().amax((-3, -1), keepdim=True).clamp_min(1e-30) / torch.finfo(E4M3).max
            data = (blocks / scale).to(E4M3).reshape(values.shape)
            store(weight.layer, weight.name, Quantized(data, scale.squeeze((-3, -1)), "block"))


def variants(label: str, options: dict[str, Any]) -> dict[str, Contender]:
    """The backend under these options, as `fp8_LABEL` and, with stored weights, as `fp8_stored_LABEL`."""
    suffix = f"_{label}" if label else ""
    return {
        f"fp8{suffix}": Contender("fp8", options),
        f"fp8_stored{suffix}": Contender("fp8", options, store_weights, inference_only=True),
    }


CONTENDERS = {
    "eager": Contender(None),
    "bf16": Contender("inductor"),
    "bf16_again": Contender("inductor"),
    "torchao_tensorwise": Contender("inductor", convert=partial(apply_torchao, "tensorwise"), torchao=True),
    "torchao_rowwise": Contender("inductor", convert=partial(apply_torchao, "rowwise"), torchao=True),
    "experts_torchao": Contender("inductor", convert=apply_torchao_to_experts, torchao=True),
    # The backend with no FP8 at all. Beside `bf16`, it shows how much of a gain comes from dropping masks.
    "bf16_no_masks": Contender("fp8", {"fp8.skip": ["*"]}),
    **variants("", {}),
    "fp8_blocks": Contender("fp8", convert=store_in_blocks, inference_only=True),
    **variants("rowwise", {"fp8.scaling": "rowwise"}),
    **variants("proven", {"fp8.scaling": "proven"}),
    **variants("tuned", {"mode": "max-autotune-no-cudagraphs"}),
}
