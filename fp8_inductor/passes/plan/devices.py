"""Which card a plan is for, and what a device rules out."""

import torch
from torch import fx

from fp8_inductor.kernels.cards.targets import TARGETS, Target, card_of, detect
from fp8_inductor.options import Options
from fp8_inductor.reporting.records import GraphRecord


def target_for(device: torch.device, options: Options) -> Target | None:
    return card_of(device) if options.target == "auto" else TARGETS[options.target]


def device_obstacle(device: torch.device, target: Target | None, graph_has_gpu: bool) -> str:
    if device.type not in ("cpu", "cuda"):
        return f"FP8 is not supported on {device.type} devices"
    if device.type == "cpu" and graph_has_gpu:
        return "it is on the CPU, in a model that is on a GPU"
    cards = filter(None, (card_of(device), target))
    return next((f"{card.name} has no FP8 units" for card in cards if not card.has_fp8), "")


def _matrices(module: fx.GraphModule) -> list[torch.Tensor]:
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return [example for example in examples if isinstance(example, torch.Tensor) and example.dim() >= 2]


def is_on_a_gpu(module: fx.GraphModule) -> bool:
    return any(tensor.is_cuda for tensor in _matrices(module))


def check_devices(module: fx.GraphModule, record: GraphRecord) -> None:
    tensors = _matrices(module)
    cards = [detect(device) for device in {tensor.device for tensor in tensors if tensor.is_cuda}]
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and tensor.is_floating_point()]
    for card in cards:
        if not card.has_fp8:
            record.faults.append(
                f"{card.name} has no FP8 units that this backend can use, so the model runs under plain Inductor. "
                "FP8 needs an NVIDIA GPU of compute capability 8.9 or higher, such as an L40S, H100 or H200."
            )
        elif any(isinstance(tensor, torch.nn.Parameter) for tensor in on_cpu):
            record.faults.append(
                "Part of this model is on the CPU, and stays in high precision. "
                f"FP8 needs a GPU: move it to the {card.name}."
            )
    if on_cpu and not cards:
        record.notices.append("On the CPU, FP8 is emulated: the numerics are a GPU's, and it is slower than fp32.")
