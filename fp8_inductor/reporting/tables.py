"""Rows of cells as lines of text."""

import textwrap
from collections.abc import Hashable, Iterable, Sequence

from fp8_inductor.reporting.folding import folded, without_numbers

WIDTH = 120
_LEAST_FOR_PROSE = 30  # columns

Row = tuple[str, ...]


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip() for row in table]


def wrapped(lines: Iterable[str], indent: str = "  ", first: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, first, indent, break_on_hyphens=False)
    return [part for line in lines for part in ([first + line] if len(first + line) <= WIDTH else wrapper.wrap(line))]


def fitted(table: Sequence[Sequence[str]]) -> list[str]:
    """The last column is prose. It wraps in its column, or goes under its row where that would be too narrow."""
    heads = aligned([row[:-1] for row in table])
    start = max(map(len, heads), default=0) + 2
    lines = []
    for head, (*_, prose) in zip(heads, table, strict=True):
        if start + min(len(prose), _LEAST_FOR_PROSE) <= WIDTH:
            lines += wrapped([prose], " " * start, head.ljust(start))
        else:
            lines += wrapped([head]) + wrapped(filter(None, [prose]), " " * 4, " " * 4)
    return [line.rstrip() for line in lines]


def fold(rows: Iterable[Row]) -> list[Row]:
    """One row for those that differ only in layer numbers. Each is a graph, a module, other cells and prose."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault((row[0], without_numbers(row[1]), *row[2:-1], without_numbers(row[-1])), []).append(row)
    return [(same[0][0], folded(row[1] for row in same), *same[0][2:]) for same in groups.values()]
