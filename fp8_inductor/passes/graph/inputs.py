"""Which of a graph's inputs are parameters, and what the user calls them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.names import dotted
from fp8_inductor.passes.graph.nodes import is_tensor, same
from fp8_inductor.weights.gathered import GatheredWeight


@dataclass(frozen=True)
class Input:
    name: str
    static: bool  # a parameter or a buffer
    trainable: bool
    buffer: bool = False  # or computed from one. Buffers are state, which code after a graph break may update
    before_break: bool = False  # its graph ends in a graph break
    gathered: bool = False  # FSDP2 gathers it in FP8
    even: bool | None = None  # for a DTensor: whether its parts have the same size on every rank


def _splits_evenly(tensor: Any) -> bool | None:
    if not (isinstance(tensor, torch.Tensor) and hasattr(tensor, "placements") and hasattr(tensor, "device_mesh")):
        return None
    parts = [1] * tensor.dim()
    for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            parts[placement.dim] *= ranks
    return all(same(size % count, 0) for size, count in zip(tensor.shape, parts, strict=True))


def describe_inputs(module: fx.GraphModule) -> list[Input]:
    """One record per placeholder of Dynamo's graph, which alone knows these things."""
    described = []
    breaks = bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))
    for node in module.graph.find_nodes(op="placeholder"):
        example = node.meta.get("example_value")
        source = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        is_buffer = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")) or "._buffers[" in source
        is_parameter = isinstance(example, torch.nn.Parameter) or "._parameters[" in source
        trainable = bool(getattr(example, "requires_grad", False))
        found = Input(dotted(source), is_parameter or is_buffer, trainable, is_buffer and not is_parameter)
        gathered = isinstance(getattr(example, "_local_tensor", example), GatheredWeight)
        described.append(replace(found, gathered=gathered, even=_splits_evenly(example)))
    return [replace(each, before_break=breaks) for each in described]


def locate_inputs(graph: fx.Graph, inputs: Sequence[Input]) -> dict[fx.Node, Input]:
    """The same records by placeholder of AOTAutograd's graph, where a tensor subclass is several placeholders."""
    located = {}
    for node in graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        while hasattr(description, "base"):
            description = description.base
        if type(description).__name__ == "PlainAOTInput" and description.idx < len(inputs) and is_tensor(node):
            located[node] = inputs[description.idx]
    return located


def find_weights(graph: fx.Graph, inputs: dict[fx.Node, Input]) -> dict[fx.Node, Input]:
    """Every tensor computed from parameters and buffers alone, under the name of the first of them."""
    weights = {node: described for node, described in inputs.items() if described.static}
    constants = set(graph.find_nodes(op="get_attr"))
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        sources = [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]
        if all(source in weights or source in constants for source in sources):
            found = [weights[source] for source in sources if source in weights]
            if found:
                buffer = any(each.buffer for each in found) and node.target is not ops.dequantize
                weights[node] = replace(found[0], trainable=any(each.trainable for each in found), buffer=buffer)
            else:
                constants.add(node)
    return weights


def is_subgraph(graph: fx.Graph) -> bool:
    return not any("desc" in node.meta for node in graph.find_nodes(op="placeholder"))
