"""Finds the region of the graph around each cast: all that one kernel can compute while it holds the data.

A region starts as the cast, its root, with that root's producers. It then takes in consumers of the same tensors: other
casts, transposes and column sums. It takes in only what it can show to be right. Nothing here changes the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cast.row_configs import WIDEST_WITH_SUMS
from fp8_inductor.kernels.formats import FP8
from fp8_inductor.passes.graph.builder import RULE
from fp8_inductor.passes.graph.nodes import HALVES, aten, first_input, is_backward, value
from fp8_inductor.passes.lower.domain import (
    CONSTANTS,
    COPIES,
    GATHERS,
    LAYOUTS,
    OURS,
    VIEWS,
    Domain,
    is_stacking,
    narrows,
    reads_memory,
)
from fp8_inductor.passes.lower.outputs import choose_outputs, needs_memory
from fp8_inductor.passes.lower.scales import epilogue_can_scale, is_deferred_measurement, measures

ROOTS = (ops.cast, ops.rescale, ops.transpose, ops.sum_rows)
_FLOATS = (torch.float32, *HALVES)
_MOST_NODES = 160
_MOST_LOADS = 8  # whole tensors that one kernel reads
_MOST_CASTS = 4  # past which one that has no need of whole rows is left out, since all results are held at once
_REACH = 16  # how many steps downstream a consumer may lie


@dataclass
class Region:
    kind: str  # "rows", "tiles" or "matmul"
    domain: Domain
    members: dict[fx.Node, None] = field(default_factory=dict)  # in the graph's order
    loads: dict[fx.Node, None] = field(default_factory=dict)
    outputs: list[fx.Node] = field(default_factory=list)
    pieces: dict[fx.Node, Region] = field(default_factory=dict)  # those of its concatenations that it computes too

    @property
    def full_loads(self) -> list[fx.Node]:
        return [node for node in self.loads if self.domain.is_full(node)]

    @property
    def gathers(self) -> bool:
        return any(node.target is ops.take_rows and node.args[1] for node in self.members)

    def holds(self) -> list[fx.Node]:
        """The whole tensors that it has in registers. What it gathers from is not among them."""
        sources = {first_input(node) for node in self.members if node.target in GATHERS}
        return [node for node in (*self.loads, *self.members) if self.domain.is_full(node) and node not in sources]

    def used_too_early(self) -> list[fx.Node]:
        """A column sum or a new layout is whole only when the kernel has ended, so nothing in the kernel can use it."""
        last = [node for node in self.members if node.target in LAYOUTS or self.domain.is_column_sum(node)]
        return [node for node in last if any(user in self.members for user in node.users)]

    def check(self) -> None:
        """Before its kernel is written: the program uses no value before it exists."""
        if early := self.used_too_early() or [node for node in self.outputs if node in self.loads]:
            raise ValueError(f"a kernel would use {early[0]} before it has computed it")

    def is_sound(self) -> bool:
        """Whether the region's kind of kernel can compute it."""
        if self.used_too_early():
            return False
        if self.kind == "tiles":
            layouts = {str(value(node).shape) for node in self.members if node.target is ops.transpose}
            return len(layouts) <= 1 and not self._stores_both_layouts()
        if self.kind == "rows":
            return True
        matmuls = [node for node in self.members if node.target is ops.scaled_mm]
        is_one_input = len({node.args[0] for node in matmuls}) == 1
        return is_one_input and len(matmuls) <= 2 and epilogue_can_scale(self.members)

    def _stores_both_layouts(self) -> bool:
        """The ptxas of CUDA 12 corrupts the transposed copy of FP8 values that the same kernel also stores by rows."""
        for node in self.members:
            turned = node.target is ops.transpose
            while turned and (node := first_input(node)) in self.members and value(node).dtype in FP8:
                if node in self.outputs or any(user.target is ops.pad for user in node.users):
                    return True
        return False


class RegionFinder:
    """`rank` orders the nodes topologically, and `is_fusable` says whether a matmul may take an epilogue.

    In a `joint` graph, no region spans forward and backward.
    """

    def __init__(self, rank: dict[fx.Node, int], is_fusable: Callable[[fx.Node], bool], joint: bool = False) -> None:
        self._rank, self._is_fusable, self._joint = rank, is_fusable, joint

    def around(self, root: fx.Node) -> Region | None:
        """The largest region of the best kind: a matmul's epilogue, else whole rows if it reduces, else tiles."""
        if root.target is ops.sum_rows:
            return self._around_sum(root)
        domain = Domain.of(first_input(root))
        if domain is None or (root.target not in LAYOUTS and not domain.is_elementwise(root)):
            return None
        region = self.matmuls_before(root)
        if region is None and root.target not in LAYOUTS:
            rows = self._producers("rows", domain, root)
            region = rows if any(map(domain.is_row_reduction, rows.members)) else None
        return self._with_consumers(region or self._producers("tiles", domain, root))

    def _around_sum(self, total: fx.Node) -> Region | None:
        """A sum over choices with the elementwise ops that alone use it, such as a residual's addition.

        It writes nothing else, so the kernels before it, which feed the router, stay as they are without it.
        """
        if (domain := Domain.of(total)) is None or not domain.is_indirect_load(total):
            return None
        region, last = self._extended(Region("tiles", domain), total, set()), total
        while len(last.users) == 1 and domain.is_full(last := next(iter(last.users))) and domain.is_elementwise(last):
            is_no_larger = value(last).dtype in _FLOATS and value(last).itemsize <= value(total).itemsize
            if is_no_larger and last.target not in VIEWS and value(last).is_contiguous():
                longer = self._extended(Region("tiles", domain), last, set(), _MOST_LOADS // 2)
                if total in longer.members and not {*OURS, *GATHERS} & set(self._shared(longer, last)):
                    region = replace(longer, outputs=[last])
        return region

    @staticmethod
    def _shared(region: Region, last: fx.Node) -> list[object]:
        """The ops of the members that something outside the region needs too, directly or not."""
        needed: set[fx.Node] = set()
        for node in reversed(region.members):
            if node is not last and any(user not in region.members or user in needed for user in node.users):
                needed.add(node)
        return [node.target for node in needed]

    def matmuls_before(self, cast: fx.Node) -> Region | None:
        """The matmuls that can do a cast in their epilogue, with the ops between."""
        domain = Domain.of(first_input(cast))
        if cast.target is not ops.cast or domain is None or not domain.is_elementwise(cast):
            return None
        if measures(cast) and not is_deferred_measurement(cast.all_input_nodes[-1]):
            return None
        region = self._producers("matmul", domain, cast)
        return region if region.is_sound() else None

    def epilogue_of(self, matmul: fx.Node) -> Region | None:
        """A matmul with the elementwise ops that alone use its result, where they would be a kernel of their own."""
        if (domain := Domain.of(matmul)) is None:
            return None
        last, tail, computes = matmul, None, False
        while len(last.users) == 1 and domain.is_full(user := next(iter(last.users))) and domain.is_elementwise(user):
            last, computes = user, computes or user.target not in VIEWS | COPIES
            tail = user if computes and user.target not in VIEWS and value(user).is_contiguous() else tail
        if tail is None or not all(map(needs_memory, tail.users)):
            return None
        region = self._producers("matmul", domain, tail)
        return region if matmul in region.members and region.outputs == [tail] and region.is_sound() else None

    def alone(self, matmul: fx.Node) -> Region:
        domain = Domain.of(matmul)
        assert domain is not None
        return self._producers("matmul", domain, matmul)

    def is_better_deferred(self, cast: fx.Node) -> bool:
        """Whether a cast under a known scale reads more than it takes to store its bytes and read them again.

        A gated activation that backward computes again does, and its derivative's kernel holds the same inputs.
        """
        domain = Domain.of(first_input(cast))
        if cast.target is not ops.cast or measures(cast) or domain is None or not domain.is_elementwise(cast):
            return False
        # A wider row leaves no registers for it.
        return domain.width <= WIDEST_WITH_SUMS and len(self._producers("tiles", domain, cast).full_loads) > 1

    def _takes(self, region: Region, node: fx.Node, root: fx.Node) -> bool:
        domain = region.domain
        if is_backward(node) != is_backward(root) and (self._joint or node.target is ops.scaled_mm):
            return False
        if domain.follows_column_variance(node):
            return False  # Triton 3.6 cannot compile Inductor's batch norm once it must store the variance for us
        if domain.is_concatenation(node) or domain.is_indirect_load(node):
            return region.kind != "matmul"
        if region.kind == "rows":
            return domain.is_elementwise(node) or domain.is_row_reduction(node)
        if region.kind == "matmul":
            if node.target is ops.scaled_mm:
                return domain.is_full(node) and self._is_fusable(node)
            return is_deferred_measurement(node) or domain.is_elementwise(node)
        # Each tile of a row would work the row's own values out again, so those are left to a kernel of their own.
        span = domain.span(node)
        return domain.is_elementwise(node) and (bool(span and span[1]) or node.target in VIEWS | COPIES | CONSTANTS)

    def _extended(self, region: Region, root: fx.Node, boundary: set[fx.Node], most_loads: float = math.inf) -> Region:
        """The region with `root` and its producers, or as it was if they need more than `most_loads` whole tensors."""
        domain, loaded = region.domain, len(region.full_loads)
        grown = Region(
            region.kind, domain, {**region.members, root: None}, dict(region.loads), pieces=dict(region.pieces)
        )
        pending = [root]
        while pending:
            node = pending.pop()
            is_load = reads_memory(node)
            for source in [] if node.target in CONSTANTS else domain.sources(node):
                if node.target is aten.cat.default and (piece := self._piece(source, node, root)):
                    grown.pieces[source] = piece
                    grown.loads |= piece.loads
                    continue
                if source in grown.loads or (source in grown.members and not is_load):
                    continue
                room = len(grown.members) < _MOST_NODES and loaded + len(pending) < 2 * _MOST_LOADS
                if not is_load and room and source not in boundary and self._takes(grown, source, root):
                    grown.members[source] = None
                    pending.append(source)
                    continue
                grown.loads[source] = None
                loaded += domain.is_full(source)
                if loaded > most_loads:
                    return region
        grown.members = dict.fromkeys(sorted(grown.members, key=self._rank.__getitem__))
        grown.outputs = choose_outputs(domain, grown.members)
        return grown

    def _piece(self, node: fx.Node, concatenation: fx.Node, root: fx.Node) -> Region | None:
        """The elementwise ops behind some of a concatenation's columns, if they would be a pass of their own."""
        domain = Domain.of(node)
        if domain is None or is_stacking(concatenation) or len(node.users) > 1 or value(node).dtype not in _FLOATS:
            return None
        empty = Region("tiles", domain)
        if not self._takes(empty, node, root) or not domain.is_full(node):
            return None
        piece = self._extended(empty, node, set(), _MOST_LOADS // 2)
        targets = {member.target for member in piece.members}
        is_plain = not (targets & OURS or any(map(reads_memory, piece.members))) and set(piece.outputs) <= {node}
        return piece if is_plain and targets - VIEWS - COPIES - CONSTANTS and piece.full_loads else None

    def _circular(self, region: Region) -> set[fx.Node]:
        """The outputs that the region's own inputs wait for."""
        outputs = set(region.outputs)
        earliest = min((self._rank[node] for node in outputs), default=0)
        hit, seen, pending = set(), set(region.loads), list(region.loads)
        while pending:
            node = pending.pop()
            if node in outputs:
                hit.add(node)
            elif self._rank[node] > earliest:
                pending += [source for source in node.all_input_nodes if source not in seen]
                seen.update(node.all_input_nodes)
        return hit

    def _producers(self, kind: str, domain: Domain, root: fx.Node) -> Region:
        boundary: set[fx.Node] = set()
        while circular := self._circular(region := self._extended(Region(kind, domain), root, boundary)):
            boundary |= circular
        return region

    def _is_consumer(self, region: Region, node: fx.Node) -> bool:
        domain = region.domain
        if domain.is_column_sum(node):
            return region.kind != "rows" or domain.width <= WIDEST_WITH_SUMS
        if node.target is ops.transpose:
            return region.kind == "tiles"
        if node.target in (ops.cast, ops.rescale):
            if region.kind == "rows":
                return measures(node) or self.is_better_deferred(node)
            return region.kind == "matmul" or not measures(node)
        return region.kind == "rows" and (RULE in node.meta or region.gathers) and domain.is_row_reduction(node)

    def _consumers(self, region: Region) -> list[fx.Node]:
        """Candidates downstream of the whole tensors that the region holds."""
        domain, found = region.domain, []
        front = region.holds()
        seen = set(front)
        for _ in range(_REACH):
            users = dict.fromkeys(user for node in front for user in node.users if user not in seen)
            seen.update(users)
            found += [user for user in users if self._is_consumer(region, user)]
            front = [user for user in users if domain.is_full(user) and domain.is_elementwise(user)]
        # Deferred casts come last, when all that the others read is at hand.
        return sorted(found, key=lambda n: (region.kind == "rows" and self.is_better_deferred(n), self._rank[n]))

    def _with(self, region: Region, node: fx.Node, most_loads: float = math.inf) -> Region:
        grown = region if node in region.members else self._extended(region, node, set(), most_loads)
        return grown if grown is not region and grown.is_sound() and not self._circular(grown) else region

    def _with_consumers(self, region: Region) -> Region:
        for node in self._consumers(region):
            is_crowded = sum(member.target is ops.cast for member in region.members) >= _MOST_CASTS
            if is_crowded and region.kind == "rows" and self.is_better_deferred(node):
                continue
            may_load = node.target is ops.cast and (region.kind != "rows" or measures(node))
            # A routing weight's gradient is the product of the gathered gradient and the expert's result.
            may_load |= region.gathers and region.domain.is_row_reduction(node)
            region = self._with(region, node, max(len(region.full_loads), may_load * _MOST_LOADS // 2))
        # Another user may want a value in a narrower dtype than the kernel computes it in.
        for node in [user for member in region.members for user in member.users if narrows(user)]:
            if region.domain.is_full(node) and region.domain.is_elementwise(node):
                region = self._with(region, node)
        for node in [user for member in region.members for user in member.users if user.target is ops.pad]:
            region = region if region.kind == "matmul" else self._with(region, node)
        for node in [user for member in region.members for user in member.users if user.target is ops.join]:
            if region.kind == "rows" and all(piece in region.members for piece in node.all_input_nodes):
                region = self._with(region, node)
        return region
