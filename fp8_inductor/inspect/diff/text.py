"""A diff as lines of text. Each comes with its kind, by which a terminal can colour it."""

import itertools
from collections.abc import Iterator, Sequence

from fp8_inductor.inspect.diff.changes import Change, Hunk, Row

Styled = tuple[str, str]  # "title", "source", "context", "removed" or "added", and the text


def heading(change: Change, hunk: Hunk) -> Iterator[Styled]:
    times = f" ({len(change.modules)} alike)" if len(change.modules) > 1 else ""
    place = f"graph {change.graph}, pass {change.stage}"
    yield "title", f"@@ {change.title}{times}, {hunk.phase} @@ {place}; rules: {', '.join(hunk.rules)}"
    if hunk.source:
        yield "source", f"   at {hunk.source}: {hunk.statement}".removesuffix(": ")


def excerpt(hunk: Hunk, context: int) -> Iterator[Row | None]:
    """The changed rows, and `context` rows around each. None stands for those between."""
    changed = [i for i, row in enumerate(hunk.rows) if row.changed]
    near = {j for i in changed for j in range(max(0, i - context), min(len(hunk.rows), i + context + 1))}
    for i in sorted(near):
        if i - 1 not in near and i > changed[0]:
            yield None
        yield hunk.rows[i]


def unified(changes: Sequence[Change], context: int = 2) -> Iterator[Styled]:
    for change in changes:
        for hunk in (hunk for hunk in change.hunks if hunk.rules):
            yield from heading(change, hunk)
            for changed, run in itertools.groupby(excerpt(hunk, context), lambda row: bool(row and row.changed)):
                rows = list(run)
                if changed:
                    yield from (("removed", f"- {row.before.text}") for row in rows if row and row.before)
                    yield from (("added", f"+ {row.after.text}") for row in rows if row and row.after)
                else:
                    yield from (("context", f"  {row.after.text if row and row.after else '...'}") for row in rows)
            yield "context", ""


def left_alone(changes: Sequence[Change]) -> list[str]:
    reasons = ((change.title, reason) for change in changes for reason in change.left_alone)
    return list(dict.fromkeys(f"Left alone: {title}: {reason}" for title, reason in reasons))


def plain(changes: Sequence[Change]) -> str:
    return "\n".join([*([text for _, text in unified(changes)] or ["No changes."]), *left_alone(changes)])
