"""What the report says of attention's masks."""

from collections import defaultdict
from collections.abc import Sequence

from fp8_inductor.reporting.folding import folded, without_numbers
from fp8_inductor.reporting.records import GraphRecord, MaskRecord

_BY_BLOCK = (
    "If it hides only later tokens, leave attention_mask out, or compile each block on its own "
    "(`for block in model.model.layers: block.compile(backend='fp8')`), so that transformers can read the mask and "
    "drop it."
)


def _dropped(row: MaskRecord) -> str:
    grouped = ", and its keys and values are no longer repeated" * row.grouped
    guard = f" That needs {row.guard}, so longer batches get a graph of their own." * bool(row.guard)
    return f"is proven {row.form}, so attention runs without it{grouped}.{guard}"


def _kept(rows: list[MaskRecord]) -> str:
    dense, causal = (1e3 * sum(row.seconds.get(form, 0) for row in rows) for form in ("dense", "causal"))
    cost = f" It takes an estimated {dense:.3g} ms, against {causal:.3g} ms in the causal form." * bool(dense)
    recipe = _BY_BLOCK if rows[0].from_input else "If it hides only later tokens, pass is_causal=True in its place."
    return f"stays, because {rows[0].reason}. So attention skips no keys, and runs a slower kernel.{cost} {recipe}"


def notes(graphs: Sequence[GraphRecord]) -> list[str]:
    """One for each outcome in a graph. For a single query, as in decoding, a mask costs too little to mention."""
    lines = []
    for graph in graphs:
        groups = defaultdict(list)
        for row in (row for row in graph.masks if row.queries != 1):
            groups[without_numbers(row.reason) or _dropped(row)].append(row)
        for outcome, rows in groups.items():
            said = _kept(rows) if rows[0].reason else outcome
            lines.append(f"The mask of {folded(row.module for row in rows) or 'attention'} {said}")
    return lines
