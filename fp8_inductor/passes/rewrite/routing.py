"""Fuses the routing around converted grouped matmuls. Each rewrite holds on its own, so any may find nothing to do."""

from torch import fx

from fp8_inductor.internals import stable_topological_sort
from fp8_inductor.kernels import ops
from fp8_inductor.passes.rewrite.halves import cast_halves, slice_first
from fp8_inductor.passes.rewrite.saving import Saving
from fp8_inductor.passes.rewrite.scatters import Scatters
from fp8_inductor.passes.rewrite.tokens import GROUPED, cast_once


def has_experts(graph: fx.Graph) -> bool:
    return any(node.target in GROUPED for node in graph.nodes)


def fuse_routing(graph: fx.Graph) -> None:
    """Like a conversion's rewrite, it erases no node."""
    Scatters(graph).run()
    stable_topological_sort(graph)
    products = [node for node in graph.nodes if node.target in GROUPED]
    slice_first(graph, set(products))
    for cast in dict.fromkeys(each for node in products for each in node.all_input_nodes if each.target is ops.cast):
        cast_halves(cast)
        cast_once(cast)
    Saving().tag(graph)  # for what now reads an input that forward changes
