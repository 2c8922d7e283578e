"""What FP8 does for a whole step: its share of the arithmetic, the estimated gain, and what would raise that."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fp8_inductor.reporting.records import GraphRecord, MatmulRecord, OpRecord

CUDA_GRAPHS = "CUDA graphs (mode='reduce-overhead')"
# A host spends up to this many times what the cost rule counts, which is only the launches around matmuls.
_HOST_MARGIN = 3
_WORTH_SAYING = 1.02


@dataclass
class Summary:
    matmuls: int = 0
    converted: int = 0
    share: float = 0.0  # of all the compiled arithmetic
    estimated_gain: float | None = None  # in kernel time
    gain_with: dict[str, float] = field(default_factory=dict)  # by what the user could change
    host_bound: bool = False
    gain_from_masks: float | None = None  # the factor in `estimated_gain` that dropping masks would give without FP8

    def lines(self, uncompiled: bool) -> list[str]:
        counted = f"{self.converted} of {self.matmuls} matmuls run in FP8: {self.share:.0%} of the compiled arithmetic"
        lines = [counted + (". Some code ran uncompiled, without FP8, and is not counted." if uncompiled else ".")]
        if self.estimated_gain is not None:
            masks = f" Dropping masks alone would give {self.gain_from_masks:.2f}x." if self.gain_from_masks else ""
            lines.append(f"Estimated gain in its kernel time: {self.estimated_gain:.2f}x.{masks}")
        if self.gain_with:
            changes = "; ".join(f"{gain:.2f}x with {change}" for change, gain in self.gain_with.items())
            lines.append(f"It would be {changes}.")
        if self.host_bound:
            lines.append(f"These kernels are short, and may wait for the host to launch them. Try {CUDA_GRAPHS}.")
        return lines


def _cost_of_masks(graphs: Sequence[GraphRecord], dropped: bool) -> float:
    """The seconds that dense masks add. Attention's own estimate is for the form that it has without one."""
    rows = [(max(1, graph.calls), row) for graph in graphs for row in graph.masks if bool(row.form) == dropped]
    return sum(n * (row.seconds["dense"] - row.seconds[row.form or "all true"]) for n, row in rows if row.seconds)


def summarize(graphs: Sequence[GraphRecord]) -> Summary:
    """Each graph counts as often as it has run, since one block's graph may serve every layer."""
    rows = [(max(1, graph.calls), row) for graph in graphs for row in graph.matmuls if not row.is_trivial]
    others = [(max(1, graph.calls), row) for graph in graphs for row in graph.other]
    everything: list[tuple[int, MatmulRecord | OpRecord]] = [*rows, *others]
    share = sum(calls * row.flops for calls, row in everything if row.fp8) / max(
        1, sum(c * r.flops for c, r in everything)
    )
    summary = Summary(len(rows), sum(row.fp8 for _, row in rows), round(share, 3))
    estimates = [(calls, row.estimate) for calls, row in everything if row.estimate]
    if not (after := sum(calls * each.after for calls, each in estimates)):
        return summary
    before, savings = sum(calls * each.before for calls, each in estimates), defaultdict[str, float](float)
    for calls, each in estimates:
        for change, seconds in each.savings.items():
            savings[change] += calls * max(0.0, seconds)
    dropped, kept = (_cost_of_masks(graphs, dropped) for dropped in (True, False))
    before, after = before + kept + dropped, after + kept
    summary.gain_from_masks = round(before / (before - dropped), 2) if dropped and before > dropped else None
    summary.estimated_gain = round(before / after, 2)
    for change, seconds in sorted(savings.items(), key=lambda item: -item[1]):
        if after / (after - seconds) >= _WORTH_SAYING:
            summary.gain_with[change] = round(before / (after - seconds), 2)
    launched = [graph for graph in graphs if not graph.replayed]
    host = sum(max(1, graph.calls) * row.estimate.host for graph in launched for row in graph.matmuls if row.estimate)
    summary.host_bound = _HOST_MARGIN * host > after and summary.converted > 0 and CUDA_GRAPHS not in summary.gain_with
    return summary
