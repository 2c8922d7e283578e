"""Inputs that forward changes in place. Backward would see their new values, so it must compute nothing from them."""

from __future__ import annotations

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.passes.graph.nodes import first_input, is_backward, is_view


def _writes(user: fx.Node, node: fx.Node) -> bool:
    schema = getattr(user.target, "_schema", None)
    return schema is not None and schema.is_mutable and user.args[:1] == (node,)


def mutated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """With their views. AOTAutograd ends the graph with a copy into such an input, or returns its new value."""
    returned = [getattr(each, "mutated_input", None) for each in graph.output_node().meta.get("desc", ())]
    found = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_returned = any(each is not None and each == node.meta.get("desc") for each in returned)
            if is_returned or any(_writes(user, node) for user in node.users):
                found.add(node)
        elif is_view(node) and first_input(node) in found:
            found.add(node)
    return found


def forbid_recomputing_from_mutated_inputs(graph: fx.Graph) -> None:
    mutated = mutated_inputs(graph)
    for node in mutated:
        for user in node.users:
            if user not in mutated and user.op == "call_function" and not is_backward(user) and not _writes(user, node):
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
