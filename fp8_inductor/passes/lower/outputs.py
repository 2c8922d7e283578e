"""Which of a region's values its kernel writes to memory.

A value that is also used outside is written, unless computing it again out there moves fewer bytes.
"""

from collections.abc import Collection

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import FP8
from fp8_inductor.passes.graph.nodes import CONVERT, aten, is_pointwise, is_view, value
from fp8_inductor.passes.lower.domain import (
    CONSTANTS,
    LAYOUTS,
    OURS,
    VIEWS,
    Domain,
    is_alternation,
    narrows,
    reads_memory,
)

_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.var_mean.correction)
_FUSES_ITS_INPUT = {*OURS, *LAYOUTS, aten.cat.default, *_REDUCTIONS}
_FREE = VIEWS | CONSTANTS | {aten.expand.default, aten.cat.default}


def needs_memory(user: fx.Node) -> bool:
    """Whether a user reads its input from memory, whoever computes it."""
    if is_view(user):
        return any(map(needs_memory, user.users))
    return not is_pointwise(user) and user.target not in _FUSES_ITS_INPUT


def result_of(output: fx.Node, domain: Domain) -> fx.Node:
    """The node that an output's result stands for: a column sum is narrowed as it is finished."""
    users = list(output.users)
    return users[0] if domain.is_column_sum(output) and len(users) == 1 and narrows(users[0]) else output


class _Recomputation:
    """What it would take to compute each member again outside the region."""

    def __init__(self, domain: Domain, members: Collection[fx.Node]) -> None:
        self._domain, self._members = domain, members
        self._reads: dict[fx.Node, frozenset[fx.Node]] = {}  # whole tensors
        self._reduces: dict[fx.Node, bool] = {}
        for node in members:
            sources = domain.sources(node)
            self._reduces[node] = domain.is_row_reduction(node) or any(self._reduces.get(each) for each in sources)
            whole = [self._reads.get(each, frozenset([each])) for each in sources if domain.is_full(each)]
            is_read_itself = reads_memory(node)
            self._reads[node] = frozenset([node]) if is_read_itself else frozenset().union(*whole)

    def is_worse_than_writing(self, node: fx.Node, readers: Collection[fx.Node]) -> bool:
        if node.target in (*LAYOUTS, ops.scaled_mm, ops.sum_rows) or self._domain.is_column_sum(node):
            return True
        if node.target in _FREE or is_alternation(node):
            return False
        if not self._domain.is_full(node):
            return self._reduces[node] or node.target in OURS
        if value(node).dtype in FP8:
            return True
        if not value(node).is_contiguous() or (node.target is CONVERT and not narrows(node)):
            return False
        return any(map(needs_memory, readers)) or self._moves_more_bytes(node)

    def _moves_more_bytes(self, node: fx.Node) -> bool:
        """Than one write and one read. A matmul's result would itself have to be written first."""
        reads, written = self._reads[node], 2 * value(node).dtype.itemsize
        unwritten = {read for read in reads if read in self._members and read.target is ops.scaled_mm}
        again = sum(value(read).dtype.itemsize * (2 if read in unwritten else 1) for read in reads)
        # In a tie, the graph's inputs stay in memory anyway.
        return bool(again > written or (again == written and any(read.op != "placeholder" for read in reads)))


def _readers(node: fx.Node) -> list[fx.Node]:
    """`var_mean` is a member of a region only through its two results."""
    return [each for user in node.users for each in (user.users if user.target is aten.var_mean.correction else [user])]


def choose_outputs(domain: Domain, members: dict[fx.Node, None]) -> list[fx.Node]:
    recomputation, outputs, recomputed = _Recomputation(domain, members), [], set()
    for node in reversed(members):
        outside = [user for user in _readers(node) if user not in members or user in recomputed]
        if outside and recomputation.is_worse_than_writing(node, outside):
            outputs.append(node)
        elif outside:
            recomputed.add(node)
    return outputs[::-1]
