"""Which of a graph's inputs are parameters, and what the user calls them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.names import dotted
from fp8_inductor.passes.graph.nodes import is_tensor


@dataclass(frozen=True)
class Input:
    name: str
    static: bool  # a parameter or a buffer
    trainable: bool
    buffer: bool = False  # or computed from one. Buffers are state, which code after a graph break may update
    before_break: bool = False  # its graph ends in a graph break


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
        described.append(Input(dotted(source), is_parameter or is_buffer, trainable, is_buffer and not is_parameter))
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
