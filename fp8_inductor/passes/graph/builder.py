"""Adds nodes to an ATen graph, each with the fake value and the provenance that later stages need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.internals import detect_fake_mode, enable_python_dispatcher
from fp8_inductor.passes.graph.nodes import CONVERT, aten, shape, value

# Keys of a node's meta, which follows it into the forward and backward graphs.
RULE = "fp8_rule"  # why the node was added, for the diff to print
MATMUL = "fp8_matmul"  # the `node` of the report's row for this matmul, or for the one that this node was added for
SERVES = "fp8_serves"  # on an FP8 matmul: the same for each matmul that it stands for

# Where a node came from, which half of the joint graph holds it, and which checkpoint it is in.
_PROVENANCE = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "seq_nr", "custom", MATMUL)
_INHERITED = (*_PROVENANCE, "partitioner_tag", "recompute", "ac_graph_id")


def fake_mode(node: fx.Node) -> Any:
    return detect_fake_mode(value(node))


class Builder:
    """Calling it inserts `op(*args)` before `anchor`. The new node inherits the anchor's provenance."""

    def __init__(self, anchor: fx.Node, rule: str, recompute: CheckpointPolicy | None = None) -> None:
        self.anchor = anchor
        self.rule = rule
        self.recompute = recompute

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        graph = self.anchor.graph
        with graph.inserting_before(self.anchor):
            node = graph.call_function(op, args, kwargs)
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
        with fake_mode(self.anchor), enable_python_dispatcher():
            node.meta["val"] = op(*fake_args, **fake_kwargs)
        node.meta.update({key: self.anchor.meta[key] for key in _INHERITED if key in self.anchor.meta})
        node.meta[RULE] = self.rule
        if self.recompute is not None:
            node.meta["recompute"] = self.recompute
        return node


def as_fp32(build: Builder, node: fx.Node) -> fx.Node:
    return node if value(node).dtype == torch.float32 else build(CONVERT, node, torch.float32)


def sizes_of(build: Builder, node: fx.Node) -> list[int | fx.Node]:
    return [n if isinstance(n, int) else build(aten.sym_size.int, node, d) for d, n in enumerate(shape(node))]
