"""Grows a region of the graph around each cast: all that one kernel can compute while it holds the data.

A region starts as the cast and its producers. It then takes in other casts, transposes and column sums that read the
same tensors. A value that is also used elsewhere is stored, unless computing it again there moves fewer bytes.
Nothing here changes the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cast.rowwise import WIDEST_WITH_SUMS
from fp8_inductor.kernels.codegen.pointwise import FP8
from fp8_inductor.passes.graph.builder import RULE, value
from fp8_inductor.passes.graph.nodes import CONVERT, aten, first_input, is_pointwise, is_view
from fp8_inductor.passes.lower.domain import CONSTANTS, COPIES, OURS, VIEWS, Domain

SEEDS = (ops.cast, ops.rescale, ops.transpose)
_MOST_NODES = 160
_MOST_LOADS = 8  # whole tensors that one kernel reads
_REACH = 16  # how many steps downstream a companion may lie


@dataclass
class Region:
    kind: str  # "rows", "tiles" or "matmul"
    domain: Domain
    members: dict[fx.Node, None] = field(default_factory=dict)  # in the graph's order
    loads: dict[fx.Node, None] = field(default_factory=dict)
    stored: list[fx.Node] = field(default_factory=list)

    @property
    def full_loads(self) -> list[fx.Node]:
        return [node for node in self.loads if self.domain.is_full(node)]


def _guards_peak(node: fx.Node) -> bool:
    """Whether a node is a row maximum that only a guard asks for."""
    scales = [user for user in node.users if user.target is ops.scale_for]
    return len(scales) == len(node.users) == 1 and [user.target for user in scales[0].users] == [ops.guard]


class RegionFinder:
    """`rank` orders the nodes topologically. `is_fusable` says whether a scaled matmul may take an epilogue."""

    def __init__(self, rank: dict[fx.Node, int], is_fusable: Callable[[fx.Node], bool]) -> None:
        self._rank, self._is_fusable = rank, is_fusable

    def _takes(self, region: Region, node: fx.Node) -> bool:
        domain = region.domain
        if domain.is_concatenation(node):
            return region.kind != "matmul"
        if region.kind == "rows":
            return domain.is_elementwise(node) or domain.is_row_reduction(node)
        if region.kind == "matmul":
            if node.target is ops.scaled_mm:
                return domain.is_full(node) and self._is_fusable(node)
            if node.target is ops.guard or (node.target is ops.scale_for and _guards_peak(first_input(node))):
                return True
            if node.target is aten.amax.default:
                return _guards_peak(node)
            return domain.is_elementwise(node)
        # Each tile of a row would work the row's own values out again, so those are left to a kernel of their own.
        span = domain.span(node)
        return domain.is_elementwise(node) and (bool(span and span[1]) or node.target in VIEWS | COPIES | CONSTANTS)

    def _extended(self, region: Region, root: fx.Node, boundary: set[fx.Node], most_loads: float = math.inf) -> Region:
        """The region with `root` and its producers, or as it was if they need more than `most_loads` whole tensors."""
        domain, loaded = region.domain, len(region.full_loads)
        grown = Region(region.kind, domain, {**region.members, root: None}, dict(region.loads))
        pending = [root]
        while pending:
            node = pending.pop()
            opaque = node.target in (ops.scaled_mm, aten.cat.default)
            for source in [] if node.target in CONSTANTS else domain.sources(node):
                if source in grown.loads or (source in grown.members and not opaque):
                    continue
                room = len(grown.members) < _MOST_NODES and loaded + len(pending) < 2 * _MOST_LOADS
                if not opaque and room and source not in boundary and self._takes(grown, source):
                    grown.members[source] = None
                    pending.append(source)
                    continue
                grown.loads[source] = None
                loaded += domain.is_full(source)
                if loaded > most_loads:
                    return region
        grown.members = dict.fromkeys(sorted(grown.members, key=self._rank.__getitem__))
        grown.stored = _choose_stored(grown)
        return grown

    def _circular(self, region: Region) -> set[fx.Node]:
        """The stored nodes that the region's own inputs wait for."""
        stored = set(region.stored)
        earliest = min((self._rank[node] for node in stored), default=0)
        hit, seen, pending = set(), set(region.loads), list(region.loads)
        while pending:
            node = pending.pop()
            if node in stored:
                hit.add(node)
            elif self._rank[node] > earliest:
                pending += [source for source in node.all_input_nodes if source not in seen]
                seen.update(node.all_input_nodes)
        return hit

    def _cone(self, kind: str, domain: Domain, seed: fx.Node) -> Region:
        boundary: set[fx.Node] = set()
        while True:
            region = self._extended(Region(kind, domain), seed, boundary)
            circular = self._circular(region)
            if not circular:
                return region
            boundary |= circular

    def may_ride(self, seed: fx.Node) -> bool:
        """Whether a cast under a known scale reads more than it takes to store its bytes and read them again.

        A gated activation that backward computes again does, and its derivative's kernel holds the same inputs.
        """
        domain = Domain.of(first_input(seed))
        if seed.target is not ops.cast or measures(seed) or domain is None or not domain.is_elementwise(seed):
            return False
        # A wider row leaves no registers for it.
        return domain.width <= WIDEST_WITH_SUMS and len(self._cone("tiles", domain, seed).full_loads) > 1

    def _is_companion(self, region: Region, node: fx.Node) -> bool:
        domain = region.domain
        if domain.is_column_sum(node):
            return region.kind != "rows" or domain.width <= WIDEST_WITH_SUMS
        if node.target is ops.transpose:
            return region.kind == "tiles"
        if node.target in (ops.cast, ops.rescale):
            rides = region.kind == "rows" and self.may_ride(node)
            return region.kind == "matmul" or measures(node) == (region.kind == "rows") or rides
        return region.kind == "rows" and RULE in node.meta and domain.is_row_reduction(node)

    def _companions(self, region: Region) -> list[fx.Node]:
        """Candidates downstream of the whole tensors that the region holds."""
        domain, found = region.domain, []
        front = [node for node in (*region.loads, *region.members) if domain.is_full(node)]
        seen = set(front)
        for _ in range(_REACH):
            users = dict.fromkeys(user for node in front for user in node.users if user not in seen)
            seen.update(users)
            found += [user for user in users if self._is_companion(region, user)]
            front = [user for user in users if domain.is_full(user) and domain.is_elementwise(user)]
        # Riders come last, when all that the others read is at hand.
        return sorted(found, key=lambda node: (region.kind == "rows" and self.may_ride(node), self._rank[node]))

    def _with_companions(self, region: Region) -> Region:
        for node in self._companions(region):
            if node in region.members:
                continue
            may_add = node.target is ops.cast and (region.kind != "rows" or measures(node))
            grown = self._extended(region, node, set(), max(len(region.full_loads), may_add * _MOST_LOADS // 2))
            if grown is not region and _is_sound(grown) and not self._circular(grown):
                region = grown
        # Another user may want a value in a narrower dtype than the kernel computes it in.
        for node in [user for member in region.members for user in member.users if _narrows(user)]:
            if node not in region.members and region.domain.is_full(node) and region.domain.is_elementwise(node):
                grown = self._extended(region, node, set())
                region = grown if _is_sound(grown) and not self._circular(grown) else region
        return region

    def grow_from_matmul(self, matmul: fx.Node) -> Region | None:
        """A matmul with the elementwise ops that alone use its result, where they would be a kernel of their own."""
        domain, last, works = Domain.of(matmul), matmul, False
        if domain is None:
            return None
        tail = None
        while len(last.users) == 1 and domain.is_full(user := next(iter(last.users))) and domain.is_elementwise(user):
            last, works = user, works or user.target not in VIEWS | COPIES
            tail = user if works and user.target not in VIEWS and value(user).is_contiguous() else tail
        if tail is None or not all(map(_needs_memory, tail.users)):
            return None
        region = self._cone("matmul", domain, tail)
        return region if matmul in region.members and region.stored == [tail] and _is_sound(region) else None

    def grow(self, seed: fx.Node) -> Region | None:
        domain = Domain.of(first_input(seed))
        if domain is None or (seed.target is not ops.transpose and not domain.is_elementwise(seed)):
            return None
        if seed.target is ops.cast:
            region = self._cone("matmul", domain, seed)
            if _is_sound(region):
                return self._with_companions(region)
        if seed.target is not ops.transpose:
            region = self._cone("rows", domain, seed)
            if any(domain.is_row_reduction(node) for node in region.members):
                return self._with_companions(region)
        return self._with_companions(self._cone("tiles", domain, seed))


def measures(cast: fx.Node) -> bool:
    """Whether a cast's scale waits for a maximum of the values themselves."""
    node = cast.all_input_nodes[-1]
    if node.target is ops.guard:
        return True
    peak = first_input(node) if node.target is ops.scale_for else node
    return peak.target is aten.amax.default and first_input(peak).target is aten.abs.default


def _narrows(node: fx.Node) -> bool:
    return node.target is CONVERT and value(node).dtype.itemsize < value(first_input(node)).dtype.itemsize


def result_of(stored: fx.Node, domain: Domain) -> fx.Node:
    """The node that a stored one's result stands for: a column sum is narrowed as it is finished."""
    users = list(stored.users)
    return users[0] if domain.is_column_sum(stored) and len(users) == 1 and _narrows(users[0]) else stored


def _stores_both_layouts(region: Region) -> bool:
    """The ptxas of CUDA 12 corrupts the transposed copy of FP8 values that the same kernel also stores by rows."""
    for node in region.members:
        turned = node.target is ops.transpose
        while turned and (node := first_input(node)) in region.members and value(node).dtype in FP8:
            if node in region.stored:
                return True
    return False


def _is_sound(region: Region) -> bool:
    """Whether the region's kind of kernel can compute it."""
    members = region.members
    # A column sum or a transpose is whole only when the kernel has ended, so nothing in the kernel can use it.
    last = [node for node in members if node.target is ops.transpose or region.domain.is_column_sum(node)]
    if any(user in members for node in last for user in node.users):
        return False
    if region.kind == "tiles":
        layouts = {str(value(node).shape) for node in members if node.target is ops.transpose}
        return len(layouts) <= 1 and not _stores_both_layouts(region)
    if region.kind == "rows":
        return True
    matmuls = [node for node in members if node.target is ops.scaled_mm]
    if not 1 <= len(matmuls) <= 2 or len({node.args[0] for node in matmuls}) != 1:
        return False
    # A cast may wait for a whole row only through a guard, and nothing may be computed from a guarded cast.
    guards = [node for node in members if node.target is ops.guard]
    for node in members:
        if node.target is ops.guard and (node.args[1] not in members or first_input(node.args[1]) not in members):  # type: ignore[arg-type]
            return False
        if node.target is ops.cast and node.args[1] in guards and any(user in members for user in node.users):
            return False
    return True


def _needs_memory(user: fx.Node) -> bool:
    """Whether a user reads its input from memory, whoever computes it."""
    if is_view(user):
        return any(map(_needs_memory, user.users))
    fused = is_pointwise(user) or user.target in (*OURS, ops.transpose, aten.cat.default)
    return not fused and user.target not in (
        aten.sum.dim_IntList,
        aten.mean.dim,
        aten.amax.default,
        aten.var_mean.correction,
    )


def _choose_stored(region: Region) -> list[fx.Node]:
    domain, members = region.domain, region.members
    # For each member, the whole tensors that computing it elsewhere would read, and whether it waits for a reduction.
    reads: dict[fx.Node, frozenset[fx.Node]] = {}
    reduced: dict[fx.Node, bool] = {}
    for node in members:
        sources = domain.sources(node)
        reduced[node] = domain.is_row_reduction(node) or any(reduced.get(source, False) for source in sources)
        if node.target in (ops.scaled_mm, aten.cat.default):
            reads[node] = frozenset([node])
        else:
            full = [reads.get(source, frozenset([source])) for source in sources if domain.is_full(source)]
            reads[node] = frozenset().union(*full)

    def is_worth_storing(node: fx.Node, outside: list[fx.Node]) -> bool:
        if node.target in (ops.transpose, ops.scaled_mm) or domain.is_column_sum(node):
            return True
        if node.target in VIEWS | CONSTANTS or node.target in (aten.expand.default, aten.cat.default):
            return False
        if not domain.is_full(node):
            return reduced[node] or node.target in OURS
        if value(node).dtype in FP8:
            return True
        if not value(node).is_contiguous() or (node.target is CONVERT and not _narrows(node)):
            return False
        if any(map(_needs_memory, outside)):
            return True
        again = sum(
            value(read).dtype.itemsize * (2 if read in members and read.target is ops.scaled_mm else 1)
            for read in reads[node]
        )
        kept = all(read.op == "placeholder" for read in reads[node])
        return bool(again > 2 * value(node).dtype.itemsize or (again == 2 * value(node).dtype.itemsize and not kept))

    stored, survivors = [], set()
    for node in reversed(members):
        users = [
            each for user in node.users for each in (user.users if user.target is aten.var_mean.correction else [user])
        ]
        outside = [user for user in users if user not in members or user in survivors]
        if outside and is_worth_storing(node, outside):
            stored.append(node)
        elif outside:
            survivors.add(node)
    return stored[::-1]
