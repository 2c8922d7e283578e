"""Finds the launches of casts that can run as one, such as those of a block's weights. Nothing here changes the graph.

A launch moves up to the latest earlier one of its kind, if all that it reads exists by then. Only views move with it.
The cost is that its results are held for longer, which `_MOST_BYTES` limits.
"""

import math
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from torch import fx

from fp8_inductor.passes.graph.nodes import hint, is_view, value

_MOST_BYTES = 128 << 20  # written by the launches that join another. Llama 3 8B's gate and up weights take 112 MiB
_MOST_PARTS = 8


@dataclass
class _Group:
    position: int
    launches: list[fx.Node] = field(default_factory=list)
    moved: int = 0


def _bytes_written(launch: fx.Node) -> int:
    return sum(math.prod(map(hint, each.shape)) * each.itemsize for each in value(launch))


def _mutates(node: fx.Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def merged_launches(graph: fx.Graph, kinds: Mapping[fx.Node, Hashable]) -> list[list[fx.Node]]:
    """`kinds` has the launches that may be merged. Those of a kind have the same config."""
    exists_from: dict[fx.Node, int] = {}
    latest: dict[Hashable, _Group] = {}
    groups: list[_Group] = []
    for position, node in enumerate(graph.nodes):
        ready = max((exists_from[source] for source in node.all_input_nodes), default=-1)
        exists_from[node] = ready if node.target is operator.getitem or is_view(node) else position
        if _mutates(node):
            latest.clear()
        if node not in kinds:
            continue
        group, written = latest.get(kinds[node]), _bytes_written(node)
        has_room = group and len(group.launches) < _MOST_PARTS and group.moved + written <= _MOST_BYTES
        if group and has_room and ready < group.position:
            group.moved += written
        else:
            groups.append(group := _Group(position))
            latest[kinds[node]] = group
        group.launches.append(node)
        exists_from[node] = group.position
    return [group.launches for group in groups if len(group.launches) > 1]
