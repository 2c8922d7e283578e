"""The report: what was converted, what was not, and why."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from fp8_inductor.internals import counters
from fp8_inductor.reporting import masks
from fp8_inductor.reporting.records import GraphRecord
from fp8_inductor.reporting.summary import summarize
from fp8_inductor.reporting.tables import Row, fitted, fold, wrapped

_NOTHING_COMPILED = (
    "Nothing has been compiled with the fp8 backend, so nothing ran in FP8. Compiling happens at the first call, and "
    "covers only `forward`: for generate(), use `model.forward = torch.compile(model.forward, backend='fp8')`."
)
_GRAPH_BROKEN = (
    "Dynamo broke a graph. Code that it could not trace runs uncompiled, without FP8, and is not listed here. "
    "TORCH_LOGS=graph_breaks says where."
)
_LIMIT_REACHED = (
    "A function reached Dynamo's recompile limit: calls that fit none of its graphs now run uncompiled. Blocks that "
    "are compiled one by one need a graph each while a cache is on: pass use_cache=False, or raise "
    "torch._dynamo.config.recompile_limit past the number of layers times the number of shapes. For sizes that keep "
    "changing, compile with dynamic=True. TORCH_LOGS=recompiles gives the causes."
)


class Report:
    """`str(report)` is a table, and `report.to_dict()` is ready for JSON."""

    def __init__(self, graphs: Sequence[GraphRecord], notes: Sequence[str] = (), first: int = 0) -> None:
        self._graphs, self._extra_notes, self._first = list(graphs), list(notes), first

    def _unmatched(self) -> list[str]:
        patterns = dict.fromkeys(pattern for graph in self._graphs for pattern in graph.patterns)
        return [pattern for pattern in patterns if not any(graph.patterns.get(pattern) for graph in self._graphs)]

    def _notes(self) -> list[str]:
        notes = [note for graph in self._graphs for note in (*graph.notices, *graph.faults, graph.scope) if note]
        notes += masks.notes(self._graphs)
        notes += [f"{pattern} matched no linear." for pattern in self._unmatched()]
        return list(dict.fromkeys([*notes, *self._extra_notes]))

    def closing(self) -> list[str]:
        """The lines under the table."""
        summary = summarize(self._graphs).lines(uncompiled=_LIMIT_REACHED in self._extra_notes)
        return [*(summary if self._graphs else []), *self._notes()]

    def to_dict(self) -> dict[str, Any]:
        numbered = list(enumerate(self._graphs, self._first))
        return {
            "graphs": len(self._graphs),
            "matmuls": [{**asdict(row), "graph": i} for i, graph in numbered for row in graph.matmuls],
            "other": [{**asdict(row), "graph": i} for i, graph in numbered for row in graph.other],
            "masks": [{**asdict(row), "graph": i} for i, graph in numbered for row in graph.masks],
            "summary": asdict(summarize(self._graphs)),
            "unmatched_patterns": self._unmatched(),
            "notes": self._notes(),
        }

    def __str__(self) -> str:
        rows: list[Row] = []
        for i, graph in enumerate(self._graphs, self._first):
            for row in (row for row in graph.matmuls if not row.is_trivial):
                sizes, detail = " x ".join(map(str, row.shape)), "; ".join(map(str, row.operands)) or row.reason
                rows.append((str(i), row.module, row.role, sizes, "yes" if row.fp8 else "no", detail))
            rows += [(str(i), row.module, "", "", "yes" if row.fp8 else "no", row.reason) for row in graph.other]
        header = ("graph", "module", "role", "M x N x K", "FP8", "scales, or why not")
        return "\n".join([*(fitted([header, *fold(rows)]) if rows else []), *wrapped(self.closing())])

    __repr__ = __str__


compiled: dict[str, GraphRecord] = {}  # by cache key, so that a graph that is compiled twice is listed once
_mishaps_before_reset: Counter[str] = Counter()


def _mishaps() -> Counter[str]:
    """How often Dynamo has left code uncompiled, by note. It tells no backend of that, and never resets its counts."""
    limits = sum(count for message, count in counters["unimplemented"].items() if "recompile limit" in message)
    return Counter({_LIMIT_REACHED: limits, _GRAPH_BROKEN: sum(counters["graph_break"].values())})


def counted(run: Callable[..., Any], record: GraphRecord) -> Callable[..., Any]:
    @functools.wraps(run)
    def counting(*args: Any) -> Any:
        record.calls += 1
        return run(*args)

    return counting


def reset() -> None:
    global _mishaps_before_reset
    compiled.clear()
    _mishaps_before_reset = _mishaps()


def report() -> Report:
    """What this process has compiled, since it began or since `torch.compiler.reset()`."""
    notes = list(_mishaps() - _mishaps_before_reset) if compiled else [_NOTHING_COMPILED]
    return Report(list(compiled.values()), notes)
