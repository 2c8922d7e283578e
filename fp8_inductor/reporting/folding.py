"""One name for the same module of many layers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable


def without_numbers(name: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def _numbers(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])]
    listing = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return listing if len(numbers) == 1 else f"{{{listing}}}"


def folded(names: Iterable[str]) -> str:
    """`layers.0.up`, `layers.1.up` and `layers.2.up` become `layers.{0..2}.up`."""
    paths = [tuple(name.split(".")) for name in dict.fromkeys(names)]
    for place in reversed(range(max(map(len, paths)) if len(paths) > 1 else 0)):
        groups = defaultdict(list)
        others = []
        for path in paths:
            if place < len(path) and path[place].isdecimal():
                groups[path[:place], path[place + 1 :]].append(int(path[place]))
            else:
                others.append(path)
        paths = [(*head, _numbers(numbers), *tail) for (head, tail), numbers in groups.items()] + others
    return ", ".join(".".join(path) or "(top level)" for path in paths)
