"""The report: what was converted, what was not, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fp8_inductor.internals import counters
from fp8_inductor.reporting.records import GraphRecord

_NOTHING_COMPILED = (
    "Nothing has been compiled with the fp8 backend, so nothing ran in FP8. Compiling happens at the first call, and "
    "covers only `forward`: for generate(), use `model.forward = torch.compile(model.forward, backend='fp8')`."
)
_GRAPH_BROKEN = (
    "Dynamo broke a graph. Code that it could not trace runs uncompiled, without FP8, and is not listed here. "
    "TORCH_LOGS=graph_breaks says where."
)
_LIMIT_REACHED = (
    "A function reached Dynamo's recompile limit: calls that fit none of its graphs now run uncompiled, without FP8. "
    "Compile with dynamic=True, or raise torch._dynamo.config.recompile_limit. TORCH_LOGS=recompiles gives the causes."
)


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip() for row in table]


class Report:
    """`str(report)` is a table, and `report.to_dict()` is ready for JSON."""

    def __init__(self, graphs: Sequence[GraphRecord], notes: Sequence[str] = (), first: int = 0) -> None:
        self._graphs, self._extra_notes, self._first = list(graphs), list(notes), first

    def _unmatched(self) -> list[str]:
        patterns = dict.fromkeys(pattern for graph in self._graphs for pattern in graph.patterns)
        return [pattern for pattern in patterns if not any(graph.patterns.get(pattern) for graph in self._graphs)]

    def _notes(self) -> list[str]:
        notes = [note for graph in self._graphs for note in (*graph.notices, *graph.faults)]
        notes += [f"{pattern} matched no linear." for pattern in self._unmatched()]
        return list(dict.fromkeys([*notes, *self._extra_notes]))

    def closing(self) -> list[str]:
        """The lines under the table."""
        matmuls = [row for graph in self._graphs for row in graph.matmuls]
        converted = [row for row in matmuls if row.fp8]
        share = sum(row.flops for row in converted) / max(1, sum(row.flops for row in matmuls))
        summary = f"{len(converted)} of {len(matmuls)} matmuls run in FP8: {share:.0%} of their work."
        return [*([summary] if self._graphs else []), *self._notes()]

    def to_dict(self) -> dict[str, Any]:
        numbered = list(enumerate(self._graphs, self._first))
        return {
            "graphs": len(self._graphs),
            "matmuls": [{**asdict(row), "graph": i} for i, graph in numbered for row in graph.matmuls],
            "other": [{**asdict(row), "graph": i} for i, graph in numbered for row in graph.other],
            "unmatched_patterns": self._unmatched(),
            "notes": self._notes(),
        }

    def __str__(self) -> str:
        table = [("graph", "module", "role", "M x N x K", "FP8", "scales, or why not")]
        for i, graph in enumerate(self._graphs, self._first):
            for row in graph.matmuls:
                sizes, detail = " x ".join(map(str, row.shape)), "; ".join(map(str, row.operands)) or row.reason
                table.append((str(i), row.module, row.role, sizes, "yes" if row.fp8 else "no", detail))
            table += [(str(i), row.module, "", "", "no", row.reason) for row in graph.other]
        return "\n".join([*(aligned(table) if len(table) > 1 else []), *self.closing()])

    __repr__ = __str__


compiled: dict[str, GraphRecord] = {}  # by cache key, so that a graph that is compiled twice is listed once
_mishaps_before_reset: Counter[str] = Counter()


def _mishaps() -> Counter[str]:
    """How often Dynamo has left code uncompiled, by note. It tells no backend of that, and never resets its counts."""
    limits = sum(count for message, count in counters["unimplemented"].items() if "recompile limit" in message)
    return Counter({_LIMIT_REACHED: limits, _GRAPH_BROKEN: sum(counters["graph_break"].values())})


def reset() -> None:
    global _mishaps_before_reset
    compiled.clear()
    _mishaps_before_reset = _mishaps()


def report() -> Report:
    """What this process has compiled, since it began or since `torch.compiler.reset()`."""
    notes = list(_mishaps() - _mishaps_before_reset) if compiled else [_NOTHING_COMPILED]
    return Report(list(compiled.values()), notes)
