"""Reads `--set key=value` as people type it. `options.parse` then judges the result."""

import ast
import contextlib
import json
from collections.abc import Iterable
from typing import Any

from fp8_inductor.cli.errors import Failure

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NAME_LISTS = ("fp8.skip", "fp8.include", "fp8.roles")


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text


def _names(text: str) -> list[Any]:
    """Always text: `0` and `1.0` are names of modules. A shell may have eaten the quotes of `["a", "b"]`."""
    if isinstance(listed := _value(text), list | tuple) and all(isinstance(each, str) for each in listed):
        return list(listed)
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [name for part in bare.split(",") if (name := part.strip().strip("'\""))]


def read(settings: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """A key that is given twice keeps its last value, except that lists of names and `fp8.bounds` add up."""
    options: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not key or not equals:
            raise Failure(f"{flag} takes KEY=VALUE, such as fp8.scaling=rowwise, not {setting!r}.")
        if key in _NAME_LISTS:
            options[key] = [*options.get(key, []), *_names(text)]
        elif isinstance(value := _value(text), dict) and isinstance(options.get(key), dict):
            options[key] = options[key] | value
        else:
            options[key] = value
    return options
