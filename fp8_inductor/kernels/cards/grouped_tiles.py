"""The tiles of the grouped matmuls, and which one runs a shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fp8_inductor.kernels.cards.tuning import Entry, Shape, Tile, nearest, read_table
from fp8_inductor.kernels.ops import GroupedMatmul, GroupedWeightGrad, sorted_rows

_TALL, _WIDE, _SQUARE = Tile(256, 128, 128, 4, 8, 8), Tile(128, 256, 128, 4, 8, 8), Tile(128, 128, 128, 6, 8, 8)


@dataclass(frozen=True, order=True)
class GroupedProblem:
    groups: int
    shape: Shape  # M, N and K of each group's matmul, were the tokens shared evenly
    wgrad: bool  # the tokens lie along K
    fast: bool
    gathered: bool = False  # the matmul loads its rows one by one

    @classmethod
    def of(cls, mm: GroupedMatmul | GroupedWeightGrad) -> GroupedProblem:
        groups = mm.ends.size(0)
        tokens = -(-sorted_rows(mm) // groups)
        if isinstance(mm, GroupedWeightGrad):
            return cls(groups, (mm.a.size(1), mm.b.size(1), tokens), True, mm.fast)
        return cls(groups, (tokens, mm.b.size(1), mm.b.size(2)), False, mm.fast, mm.a_rows is not None)


def tiles_for(problem: GroupedProblem) -> list[Tile]:
    """The rule's choice first. A wide tile leaves no registers to promote its sums, and a tall one none to gather."""
    if not problem.fast:
        return [_SQUARE] if problem.gathered else [_TALL, _SQUARE]
    if problem.gathered:
        return [_WIDE, _SQUARE]
    # Where most groups fit one tall tile, it reads each weight once.
    return [_TALL, _WIDE, _SQUARE] if problem.shape[0] < _TALL.m else [_WIDE, _TALL, _SQUARE]


def best_entry(problem: GroupedProblem, own_table: str | None) -> Entry:
    """From the user's table, else by rule. An entry for a tile that cannot run this matmul is passed over."""
    tiles = tiles_for(problem)
    entries = [
        entry
        for entry in (read_table(own_table) if own_table else ())
        if entry.groups and entry.wgrad == problem.wgrad and replace(entry.tile, swizzle=tiles[0].swizzle) in tiles
    ]
    return nearest(problem.shape, entries) or Entry(problem.shape, tiles[0], False, problem.groups, problem.wgrad)
