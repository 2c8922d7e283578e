"""Inputs that forward changes in place. Backward would see their new values, so it must compute nothing from them."""

from torch import fx

from fp8_inductor.passes.graph.nodes import first_input, is_view


def writes(user: fx.Node, node: fx.Node) -> bool:
    schema = getattr(user.target, "_schema", None)
    return schema is not None and schema.is_mutable and user.args[:1] == (node,)


def mutated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """With their views. AOTAutograd ends the graph with a copy into such an input, or returns its new value."""
    returned = [getattr(each, "mutated_input", None) for each in graph.output_node().meta.get("desc", ())]
    found = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_returned = any(each is not None and each == node.meta.get("desc") for each in returned)
            if is_returned or any(writes(user, node) for user in node.users):
                found.add(node)
        elif is_view(node) and first_input(node) in found:
            found.add(node)
    return found
