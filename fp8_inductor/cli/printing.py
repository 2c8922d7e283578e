"""Output: tables and colour on a terminal, and in a pipe plain lines."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from fp8_inductor.inspect.diff import text as diff_text
from fp8_inductor.inspect.diff.changes import Change, Line, Row
from fp8_inductor.reporting.tables import aligned, fitted, wrapped

_STYLES = {"title": "bold cyan", "source": "dim", "removed": "red", "added": "green"}
_VERDICTS = {"yes": "green", "partly": "yellow", "no": "red"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPED_WIDTH = 240
_LEAST_FOR_PROSE = 40  # columns


def _safe(text: str) -> str:
    """A name from a model must not be able to drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found.group()):02x}", text)


def _console(stderr: bool = False) -> Console:
    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, force_terminal=on_terminal, width=None if on_terminal else _PIPED_WIDTH)


def styled(lines: Iterable[diff_text.Styled], stderr: bool = False) -> None:
    console = _console(stderr)
    for kind, text in lines:
        if console.is_terminal:
            console.print(Text(_safe(text), _STYLES.get(kind, "")), soft_wrap=True)
        else:
            print(_safe(text), file=console.file)


def plain(lines: Iterable[str], stderr: bool = False) -> None:
    styled((("", line) for line in lines), stderr)


def as_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header."""
    console = _console()
    if not rows or not console.is_terminal:
        plain(aligned(rows))
        return
    heads = aligned([row[:-1] for row in rows])
    ends_in_prose = max(len(row[-1]) for row in rows) > _LEAST_FOR_PROSE
    if ends_in_prose and max(map(len, heads)) + _LEAST_FOR_PROSE > console.width:
        # Squeezed columns would break names apart, so the last one gets a line of its own.
        for head, row in zip(heads, rows, strict=True):
            verdict = next((_VERDICTS[cell] for cell in row if cell in _VERDICTS), "bold")
            console.print(Text(_safe(head), verdict), Text(f"    {_safe(row[-1])}"), sep="\n", soft_wrap=True)
        return
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in rows[0]:
        drawn.add_column(heading, overflow="fold")
    for row in rows[1:]:
        drawn.add_row(*(Text(_safe(cell), _VERDICTS.get(cell, "")) for cell in row))
    console.print(drawn)


def report(rows: Sequence[Sequence[str]], closing: Sequence[str]) -> None:
    """In a pipe, as wide as a report's own text."""
    if sys.stdout.isatty():
        table(rows)
        plain(["", *closing])
    else:
        plain([*fitted(rows), "", *wrapped(closing)])


def _half(row: Row | None, line: Line | None, mark: str, kind: str) -> Text:
    if row is None or line is None:
        return Text("" if row else "  ...")
    return Text(f"{mark} {_safe(line.text)}", _STYLES[kind]) if row.changed else Text(f"  {_safe(line.text)}")


def side_by_side(changes: Sequence[Change], context: int) -> None:
    console = _console()
    for change in changes:
        for hunk in (hunk for hunk in change.hunks if hunk.rules):
            styled(diff_text.heading(change, hunk))
            drawn = Table(box=box.MINIMAL, show_header=False, show_edge=False, pad_edge=False, expand=True)
            for _ in range(2):
                drawn.add_column(overflow="fold", ratio=1)
            for row in diff_text.excerpt(hunk, context):
                before, after = (row.before, row.after) if row else (None, None)
                drawn.add_row(_half(row, before, "-", "removed"), _half(row, after, "+", "added"))
            console.print(drawn, "")


def code(source: str) -> None:
    console = _console()
    if console.is_terminal:
        from rich.syntax import Syntax

        console.print(Syntax(source, "python", theme="ansi_dark", word_wrap=True))
    else:
        print(source)


@contextlib.contextmanager
def working(what: str, steps: int | None = None) -> Iterator[Callable[[], None]]:
    """Shows progress on a terminal, and yields what takes it one step on. The user's prints go to stderr meanwhile."""
    console = _console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], *([MofNCompleteColumn()] if steps else []), TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with contextlib.redirect_stdout(sys.stderr), progress if console.is_terminal else contextlib.nullcontext():
        task = progress.add_task(what, total=steps)
        yield lambda: progress.advance(task)
