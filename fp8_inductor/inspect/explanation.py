"""`explain`: the plan for a model, one row per linear, without weights or a GPU."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fp8_inductor.inspect.replica import Call
from fp8_inductor.inspect.tracing import Trace, trace
from fp8_inductor.names import matches
from fp8_inductor.reporting import tables
from fp8_inductor.reporting.folding import folded
from fp8_inductor.reporting.records import GraphRecord, MatmulRecord, OperandRecord
from fp8_inductor.reporting.report import Report

_HEADER = ("module", "M x N x K", "FP8", "kernel", "kept", "est. gain", "scales, or why not")
_NO_TARGET = (
    "This plan is for the CPU's emulation, where size excludes nothing. Set fp8.target (--target h100) for a GPU's "
    "decisions, kernels and estimates."
)
_ESTIMATE = "Gains are the cost rule's estimates, not measurements. A row's is for that linear alone."


@dataclass
class LinearRow:
    """The records of one linear's matmuls, gathered."""

    graph: int
    module: str
    shape: list[int | str]
    batch: int | str
    fp8: bool  # all of its matmuls are
    reasons: dict[str, str]  # by role; empty for one that is in FP8
    kernels: dict[str, str]  # by role
    operands: list[OperandRecord]
    kept_bytes: int | None
    estimated_gain: float | None
    source: str

    @property
    def why_not(self) -> str:
        return _by_role({role: reason for role, reason in self.reasons.items() if reason}, len(self.reasons))


def _kernel(row: MatmulRecord) -> str:
    return f"{row.kernel}" + (f" swizzle {row.swizzle}" if row.swizzle else "") + " (joined)" * bool(row.joined_with)


def _gather(graph: int, rows: Sequence[MatmulRecord]) -> LinearRow:
    first = rows[0]
    operands: dict[str, OperandRecord] = {}
    for operand in (operand for row in rows for operand in row.operands):
        operands.setdefault(operand.name, operand)
    return LinearRow(
        graph=graph,
        module=first.module,
        shape=first.shape,
        batch=first.batch,
        fp8=all(row.fp8 for row in rows),
        reasons={row.role: row.reason for row in rows},
        kernels={row.role: _kernel(row) for row in rows if row.kernel},
        operands=list(operands.values()),
        kept_bytes=next((row.kept_bytes for row in rows if row.kept_bytes is not None), None),
        estimated_gain=first.estimated_gain,
        source=first.source,
    )


def linears(records: Sequence[GraphRecord]) -> list[LinearRow]:
    groups: list[tuple[int, list[MatmulRecord]]] = []
    for graph, record in enumerate(records):
        for row in record.matmuls:
            # A linear's records are neighbours, and its forward comes first.
            last = groups[-1][1] if groups and groups[-1][0] == graph else []
            if last and last[0].module == row.module and row.role not in ("forward", *(each.role for each in last)):
                last.append(row)
            else:
                groups.append((graph, [row]))
    return [_gather(graph, rows) for graph, rows in groups]


def _by_role(texts: Mapping[str, str], roles: int) -> str:
    """One text if it holds for every role."""
    grouped = defaultdict(list)
    for role, text in texts.items():
        grouped[text].append(role)
    return "; ".join(text if len(held) == roles else f"{', '.join(held)}: {text}" for text, held in grouped.items())


def _bytes(count: int | None) -> str:
    if count is None:
        return ""
    unit = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**unit:.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _is_trivial(row: LinearRow) -> bool:
    return row.shape[2] == 1 and not row.fp8


def _cells(row: LinearRow) -> tuple[str, ...]:
    """Kernels that differ by role would widen their column for every row, so they go in the last one."""
    kernels, are_several = _by_role(row.kernels, len(row.kernels)), len(set(row.kernels.values())) > 1
    return (
        (f"{row.batch} of " if row.batch != 1 else "") + " x ".join(map(str, row.shape)),
        "yes" if row.fp8 else "no" if all(row.reasons.values()) else "partly",
        "several" if are_several else kernels,
        _bytes(row.kept_bytes),
        "" if row.estimated_gain is None else f"~{row.estimated_gain:.2f}x",
        "; ".join(filter(None, [row.why_not, kernels * are_several, *map(str, row.operands)])),
    )


class Explanation(Report):
    """A Report whose table has one row per linear. `to_dict()` has those rows too, as "linears"."""

    def __init__(self, seen: Trace) -> None:
        self._linears, self._complete = linears(seen.records), seen.complete
        notes = list(seen.notes)
        if not self._linears and seen.complete:
            found = "Its graphs hold no matmul" if seen.records else "torch.compile found no graph in it"
            notes.append(f"The model has nothing to convert. {found}.")
        if any(row.kernel == "emulated" for record in seen.records for row in record.matmuls):
            notes.append(_NO_TARGET)
        super().__init__(seen.records, notes)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "linears": [asdict(row) for row in self._linears], "complete": self._complete}

    def table(self, fold: bool = False) -> list[tuple[str, ...]]:
        """A header and the rows, without the columns that are empty. `fold` gives repeated layers one row."""
        several = len(self._graphs) > 1
        rows = [(str(row.graph) * several, row.module, *_cells(row)) for row in self._linears if not _is_trivial(row)]
        others = [(str(i) * several, op) for i, graph in enumerate(self._graphs) for op in graph.other]
        rows += [(graph, op.module, "", "yes" if op.fp8 else "no", "", "", "", op.reason) for graph, op in others]
        rows = [each for group in ([rows] if fold else ([row] for row in rows)) for each in tables.fold(group)]
        used = [i for i, column in enumerate(zip(*rows, strict=True)) if any(column)]
        return [tuple(row[i] for i in used) for row in (("graph", *_HEADER), *rows)] if rows else []

    def closing(self) -> list[str]:
        estimated = any(row.estimated_gain is not None for row in self._linears)
        return [*super().closing(), *([_ESTIMATE] if estimated else [])]

    def unmet(self, pattern: str) -> list[str]:
        """Why it is not so that the linears that match a glob run in FP8. Empty if they do."""
        chosen = [row for row in self._linears if matches(pattern, row.module)]
        failing = defaultdict(list)
        for row in (row for row in chosen if not row.fp8):
            failing[row.why_not].append(row.module)
        problems = [f"{folded(modules)} is not in FP8: {reason}" for reason, modules in failing.items()]
        problems += [] if self._complete else ["the plan is incomplete"]
        return problems or ([] if chosen else ["it matches no linear"])

    def __str__(self) -> str:
        return "\n".join([*tables.fitted(self.table(fold=True)), *tables.wrapped(self.closing())])

    __repr__ = __str__


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Report:
    """What `torch.compile(model, backend="fp8", options=options)` would do with a call on these arguments.

    The model is traced on fake tensors, so it and its arguments may be on the meta device. Only a model whose control
    flow reads a tensor's values is run, as a copy. With `train`, the plan covers backward too.
    """
    return Explanation(trace(Call.of(model, args, kwargs), options, train))
