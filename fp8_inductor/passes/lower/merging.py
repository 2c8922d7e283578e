"""Finds the launches of casts that can run as one, such as those of a block's weights. Nothing here changes the graph.

A launch moves up to the latest earlier one of its kind, if all that it reads exists by then. Only views move with it.
Otherwise the earlier one moves down to it, if nothing has read its results yet.
The cost is that results or inputs are held for longer, which `_MOST_BYTES` limits.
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
    is_read: bool = False

    def take(self, ready: int, position: int, written: int) -> bool:
        """Makes room for a launch whose inputs exist from `ready` on, if it can."""
        waits = ready >= self.position
        moved = sum(map(_bytes_written, self.launches)) if waits else self.moved + written
        if len(self.launches) == _MOST_PARTS or moved > _MOST_BYTES or (waits and self.is_read):
            return False
        self.position, self.moved = position if waits else self.position, moved
        return True


def _bytes_written(launch: fx.Node) -> int:
    return sum(math.prod(map(hint, each.shape)) * each.itemsize for each in value(launch))


def _mutates(node: fx.Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def merged_launches(graph: fx.Graph, kinds: Mapping[fx.Node, Hashable]) -> list[list[fx.Node]]:
    """`kinds` has the launches that may be merged. Those of a kind have the same config."""
    made_in: dict[fx.Node, _Group] = {}  # Any other node is in a group of its own.
    latest: dict[Hashable, _Group] = {}
    groups: list[_Group] = []
    for position, node in enumerate(graph.nodes):
        sources = [made_in[source] for source in node.all_input_nodes]
        if (node.target is operator.getitem or is_view(node)) and len(sources) == 1:
            made_in[node] = sources[0]
            continue
        ready = max((source.position for source in sources), default=-1)
        for source in sources:
            source.is_read = True
        made_in[node] = _Group(ready if is_view(node) else position)
        if _mutates(node):
            latest.clear()
        if node not in kinds:
            continue
        group, written = latest.get(kinds[node]), _bytes_written(node)
        if not (group and group.take(ready, position, written)):
            groups.append(group := made_in[node])
            latest[kinds[node]] = group
        group.launches.append(node)
        made_in[node] = group
    return [group.launches for group in groups if len(group.launches) > 1]
