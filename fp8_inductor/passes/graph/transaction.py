"""Edits of a graph that happen whole or not at all."""

import contextlib
import itertools
from collections.abc import Iterator

from torch import fx

from fp8_inductor.internals import stable_topological_sort

REPLACED = "fp8_replaced"  # in a node's meta: another node has its effect now, so it may go once it is unused


def _must_stay(node: fx.Node) -> bool:
    return node.op != "call_function" or (node.is_impure() and REPLACED not in node.meta)


def detach(node: fx.Node) -> None:
    """Takes an unused node off its inputs. Inside a transaction this stands for erasing, which cannot be undone."""
    node.args, node.kwargs = (), {}


@contextlib.contextmanager
def transaction(graph: fx.Graph) -> Iterator[None]:
    """After an exception the graph is as it was. Otherwise it is sorted, and unused nodes go."""
    before = {node: (node.args, node.kwargs, dict(node.meta)) for node in graph.nodes}
    try:
        yield
        stable_topological_sort(graph)
    except Exception:
        for node, state in before.items():
            node.args, node.kwargs, node.meta = state
        added = [node for node in graph.nodes if node not in before]
        for node in added:
            detach(node)
        for node in added:
            graph.erase_node(node)
        for earlier, later in itertools.pairwise(before):
            earlier.append(later)
        raise
    graph.eliminate_dead_code(lambda node: node in before and _must_stay(node))


def leave_out(term: fx.Node) -> None:
    """Takes a term out of the sum that is its only user."""
    (total,) = term.users
    total.replace_all_uses_with(next(other for other in total.all_input_nodes if other is not term))
    detach(total)
