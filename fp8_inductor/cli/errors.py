"""One clear message for each thing that can go wrong."""

import contextlib
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import click

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TRACED = re.compile(r": got (\w+)\((['\"])(.*)\2\)$", re.MULTILINE)  # how Dynamo quotes an op's own error
_OURS = (str(Path(__file__).parents[1]), "<")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class Failure(click.ClickException):
    exit_code = 2  # 1 is for a requirement that is not met


def _place(error: BaseException) -> str:
    """The innermost line of the user's own, or else of the model's library."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    frames += _FRAME.findall(str(error))
    own = [frame for frame in frames if frame[0].endswith(".py") and not frame[0].startswith(_OURS + _LIBRARIES)]
    chosen = own or [frame for frame in frames if "modeling_" in frame[0]]
    return " at {}:{}".format(*chosen[-1]) if chosen else ""


def summary(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({error.code!r}){_place(error)}"
    cause = getattr(error, "inner_exception", error)  # which Dynamo wraps, if a backend raised it
    kind, text = type(cause).__name__, str(cause).strip()
    if traced := _TRACED.search(text):
        kind, text = traced.group(1), traced.group(3)
    first = text.partition("\n")[0]
    return f"{kind}{_place(error)}" + (f": {first}" if first else "")


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Whatever the user's code raises becomes a Failure that begins with `what`."""
    try:
        yield
    except click.ClickException:
        raise
    except (Exception, SystemExit) as error:
        blamed = "Compiling failed" if hasattr(error, "inner_exception") else what
        raise Failure(f"{blamed}: {summary(error)}") from error


def check_writable(path: Path) -> None:
    """Fails before any long work, and leaves the file as it was."""
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}.") from error
