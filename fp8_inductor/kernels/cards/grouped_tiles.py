"""The tiles of the grouped matmuls, and which one runs a shape.

With 4 warps, the kernel's two groups of warps take whole tiles in turn. With 8, each takes half of every tile's rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fp8_inductor.kernels.cards.tuning import Entry, Shape, Tile, nearest, read_table
from fp8_inductor.kernels.ops import GroupedMatmul, GroupedWeightGrad, sorted_rows

_IN_TURN, _WIDE = Tile(128, 128, 128, 6, 4, 16), Tile(128, 256, 128, 4, 8, 16)
_SQUARE, _TALL = Tile(128, 128, 128, 6, 8, 16), Tile(256, 128, 128, 4, 8, 16)


@dataclass(frozen=True, order=True)
class GroupedProblem:
    groups: int
    shape: Shape  # M, N and K of each group's matmul, were the tokens shared evenly
    wgrad: bool  # the tokens lie along K
    fast: bool

    @classmethod
    def of(cls, mm: GroupedMatmul | GroupedWeightGrad) -> GroupedProblem:
        groups = mm.ends.size(0)
        tokens = -(-sorted_rows(mm) // groups)
        if isinstance(mm, GroupedWeightGrad):
            return cls(groups, (mm.a.size(1), mm.b.size(1), tokens), True, mm.fast)
        return cls(groups, (tokens, mm.b.size(1), mm.b.size(2)), False, mm.fast)


def tiles_for(problem: GroupedProblem) -> list[Tile]:
    """The rule's choice first. Only groups of warps that share a tile have the registers to promote its sums."""
    return [_IN_TURN, _WIDE] if problem.fast else [_SQUARE, _TALL]


def best_entry(problem: GroupedProblem, own_table: str | None) -> Entry:
    """From the user's table, else by rule. An entry for a tile that cannot run this matmul is passed over."""
    tiles = tiles_for(problem)
    entries = [
        entry
        for entry in (read_table(own_table) if own_table else ())
        if entry.groups and entry.wgrad == problem.wgrad and replace(entry.tile, swizzle=tiles[0].swizzle) in tiles
    ]
    return nearest(problem.shape, entries) or Entry(problem.shape, tiles[0], False, problem.groups, problem.wgrad)
