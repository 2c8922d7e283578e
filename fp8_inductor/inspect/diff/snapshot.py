"""A graph as plain data, under names that stay the same from pass to pass, layer to layer and run to run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.passes.graph.builder import MATMUL, RULE
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import is_backward, value
from fp8_inductor.passes.graph.source import module_name, source_line

# Keys of a node's meta.
CODE = "fp8_code"  # the source of the kernels that it launches
_LABEL = "fp8_label"

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_DTYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_TAGS: dict[object, str] = {CheckpointPolicy.MUST_SAVE: "kept", CheckpointPolicy.MUST_RECOMPUTE: "recomputed"}


class Label(NamedTuple):
    """A node's name, which counts only the nodes of its own module."""

    module: str
    name: str


@dataclass(frozen=True)
class Step:
    label: Label
    phase: str  # "forward" or "backward"
    op: str
    arguments: tuple[str | Label, ...]  # pieces of text, and the nodes between them
    type: str
    tag: str  # what the partitioner is told
    rule: str
    source: str
    matmul: str
    code: tuple[str, ...]


def op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    if node.meta.get(CODE):
        return name_of(node.meta[CODE][0])
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))
    return name.strip("_").replace("convert_element_type", "convert")


def _dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPES.get(name, name)


def _type(held: Any) -> str:
    if isinstance(held, torch.Tensor):
        return f"{_dtype(held.dtype)}[{', '.join(map(str, held.shape))}]"
    if isinstance(held, list | tuple):
        return f"{len(held)} results"
    return "" if held is None else str(held) if isinstance(held, torch.SymInt) else type(held).__name__


def _pieces(held: Any) -> Iterator[str | Label]:
    if isinstance(held, fx.Node):
        yield held.meta[_LABEL]
    elif isinstance(held, list | tuple):
        yield "["
        yield from _listed([("", each) for each in held])
        yield "]"
    else:
        yield _dtype(held) if isinstance(held, torch.dtype) else str(held).removeprefix("torch.")


def _listed(items: list[tuple[str, Any]]) -> Iterator[str | Label]:
    for position, (key, held) in enumerate(items):
        yield (", " if position else "") + (f"{key}=" if key else "")
        yield from _pieces(held)


def _live(graph: fx.Graph) -> list[fx.Node]:
    """Dead nodes never run, so their going is no change."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("output", "placeholder") or node.is_impure() or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _module(node: fx.Node) -> str:
    """A node that no module made belongs with its neighbours."""
    if node.op != "call_function" or node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack"):
        return module_name(node)
    if is_backward(node):  # such as the sum of two gradients
        return next((source.meta[_LABEL].module for source in reversed(node.all_input_nodes)), "")
    while "partitioner_tag" not in node.meta and "stack_trace" not in node.meta and node.users:
        if _LABEL in (node := next(iter(node.users))).meta:  # a kernel, or part of an op that was spelt out
            return str(node.meta[_LABEL].module)
    return ""


class Snapshotter:
    """Takes the snapshots of one of Dynamo's graphs."""

    def __init__(self) -> None:
        self._counts: Counter[Label] = Counter()

    def _label(self, node: fx.Node, inputs: Mapping[fx.Node, Input]) -> Label:
        if node in inputs:
            name = inputs[node].name
            module, _, stem = name.rpartition(".") if inputs[node].static else ("", "", name or "input")
        elif node.op == "placeholder":
            module, stem = "", "grad_output" if node.name.startswith("tangent") else "input"
        else:
            words = [word for word in node.meta.get(RULE, "").split() if word not in ("cast", "matmul", "transpose")]
            module, stem = _module(node), "_".join([*words, op_name(node)])
        seen = self._counts[Label(module, stem)]
        self._counts[Label(module, stem)] += 1
        return Label(module, f"{stem}_{seen}" if seen else stem)

    def take(self, graph: fx.Graph, inputs: Mapping[fx.Node, Input], phase: str | None = None) -> list[Step]:
        """`phase` is for a graph that is all forward or all backward."""
        steps, taken = [], set()
        for node in _live(graph):
            # Inductor's passes may copy one node's meta to several.
            if _LABEL not in node.meta or node.meta[_LABEL] in taken:
                node.meta[_LABEL] = self._label(node, inputs)
            taken.add(node.meta[_LABEL])
            named = [(key, held) for key, held in node.kwargs.items() if key not in ("device", "layout", "pin_memory")]
            backward = is_backward(node) or node.name.startswith("tangent")
            step = Step(
                label=node.meta[_LABEL],
                phase=phase or ("backward" if backward else "forward"),
                op=op_name(node),
                arguments=tuple(_listed([*(("", held) for held in node.args), *named])),
                type="" if node.op == "output" else _type(value(node)),
                tag=_TAGS.get(node.meta.get("recompute"), ""),
                rule=node.meta.get(RULE, ""),
                source=source_line(node),
                matmul=node.meta.get(MATMUL, ""),
                code=tuple(node.meta.get(CODE, ())),
            )
            steps.append(step)
        return steps


def hand_on_labels(graph: fx.Graph, wiring: Mapping[fx.Node, list[fx.Node]]) -> None:
    """A node that took another's place takes its name too, so that their users do not show as changed.

    `wiring` holds each node's inputs as they were before the pass.
    """
    present = set(graph.nodes)
    for user in present.intersection(wiring):
        if len(wiring[user]) == len(user.all_input_nodes):
            for old, new in zip(wiring[user], user.all_input_nodes, strict=True):
                if old not in present and new not in wiring and _LABEL in old.meta:
                    new.meta[_LABEL] = old.meta[_LABEL]
