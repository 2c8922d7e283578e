"""A diff as one HTML page that needs no other file and no network."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from fp8_inductor.inspect.diff.changes import Change


def as_data(changes: Sequence[Change]) -> list[dict[str, Any]]:
    return [{"title": change.title, "changed": change.changed, **asdict(change)} for change in changes]


def page(
    changes: Sequence[Change], title: str, notes: Sequence[str], sides: tuple[str, str] = ("before", "after")
) -> str:
    """The page's script puts the model's names in text nodes only, and they reach it as JSON with no `<` in it."""
    data = json.dumps({"title": title, "notes": notes, "sides": sides, "changes": as_data(changes)})
    html, style, script = (files(__package__).joinpath(f"page.{kind}").read_text() for kind in ("html", "css", "js"))
    parts = {"STYLE": style, "SCRIPT": script, "DATA": data.replace("<", "\\u003c")}
    return re.sub(r"/\*(STYLE|SCRIPT|DATA)\*/", lambda found: parts[found.group(1)], html)
