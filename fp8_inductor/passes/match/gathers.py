"""Finds matrices whose rows come whole out of an all-gather, as tokens do in sequence parallelism.

    gathered = wait_tensor(all_gather_into_tensor(local))
    matrix   = view(cat(split(gathered), 1), [-1, K])          any steps that keep each row in one piece

Nothing here changes the graph.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    RESHAPES,
    argument,
    aten,
    depends_on_data,
    first_input,
    is_copy,
    is_float,
    is_rounding,
    op,
    permutation,
    same,
    shape,
)
from fp8_inductor.passes.match.linears import Matrix

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class Gather:
    wait: fx.Node

    @property
    def collective(self) -> fx.Node:
        return first_input(self.wait)

    @property
    def local(self) -> fx.Node:
        return first_input(self.collective)

    def readers(self) -> set[fx.Node]:
        """All that uses the gathered values, other than to move them about."""
        return set(_readers(self.wait))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if is_copy(user) or user.target is aten.cat.default:
            yield from _readers(user)
        elif user.target is not aten.sym_size.int:
            yield user


def _keeps_rows(node: fx.Node) -> bool:
    """No slice is among these. It drops the padding of uneven shards, whose ranks do not compile the same graphs."""
    if node.target is operator.getitem:
        return first_input(node).target in _SPLITS
    if node.target in _SPLITS:
        return bool((argument(node, 2, "dim", 0) + 1) % len(shape(first_input(node))))
    if node.target is aten.cat.default:
        return bool((argument(node, 1, "dim", 0) + 1) % len(shape(node)))
    if node.target is aten.permute.default:
        return permutation(node)[-1:] == [len(shape(node)) - 1]
    if node.target in RESHAPES:
        before, after = shape(first_input(node)), shape(node)
        return min(len(before), len(after)) > 1 and same(before[-1], after[-1])
    return node.target in ALIASES or node.target is aten.clone.default or is_rounding(node)


def moved_from(node: fx.Node) -> list[fx.Node]:
    """The tensors that one step between a gather and its matrix takes its rows from."""
    return node.all_input_nodes if node.target is aten.cat.default else [first_input(node)]


def _sources(node: fx.Node) -> set[fx.Node]:
    return {source for each in moved_from(node) for source in _sources(each)} if _keeps_rows(node) else {node}


def gather_of(matrix: Matrix) -> Gather | None:
    if matrix.transposed or len(shape(matrix.node)) != 2 or depends_on_data(matrix.rows):
        return None
    wait, *others = _sources(matrix.node)
    if others or op(wait) != "wait_tensor" or op(first_input(wait)) != "all_gather_into_tensor":
        return None
    return Gather(wait) if is_float(wait) and len(shape(wait)) > 1 and len(first_input(wait).users) == 1 else None
