"""The diff and the report from inside a real run: to the terminal, to a folder, or through logging."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path

import torch.distributed

from fp8_inductor.inspect.diff import text
from fp8_inductor.inspect.diff.changes import changes
from fp8_inductor.inspect.diff.page import page
from fp8_inductor.inspect.diff.watch import History
from fp8_inductor.options import Options
from fp8_inductor.reporting import report as reporting

VARIABLE = "FP8_INDUCTOR_DEBUG"
_SWITCHES = dict.fromkeys(("", "0", "false", "off", "no"), False) | dict.fromkeys(("1", "true", "on", "yes"), True)

log = logging.getLogger("fp8_inductor.diff")
histories: dict[str, History] = {}  # by cache key, as the report's graphs are


class DebugOutput:
    """Where one compile's diff goes. A folder that cannot be written is an error before anything is compiled."""

    def __init__(self, options: Options) -> None:
        setting = options.debug
        if setting is None:
            given = os.environ.get(VARIABLE, "").strip()
            setting = _SWITCHES.get(given.lower(), given)
        self._prints = setting is True
        self._folder = _prepare(setting) if isinstance(setting, str) else None
        self.is_open = bool(setting) or log.isEnabledFor(logging.DEBUG)

    def publish(self, key: str, history: History) -> None:
        histories[key] = history
        everything = [histories.get(each, History(record, {})) for each, record in reporting.compiled.items()]
        position = list(reporting.compiled).index(key)
        own = text.plain(changes([History(history.record, {})] * position + [history]))
        log.debug("%s", own)
        if self._prints:
            print(own, reporting.Report([history.record], first=position), sep="\n\n", file=sys.stderr)
        if self._folder:
            try:
                _write(self._folder, everything)
            except OSError as error:  # A disk that fills up is no reason to end a training run.
                warnings.warn(f"fp8_inductor: cannot write to {self._folder}: {error}", stacklevel=1)


def _prepare(setting: str) -> Path:
    folder = Path(setting).expanduser()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        folder /= f"rank{torch.distributed.get_rank()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.txt").touch()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}, which fp8.debug or {VARIABLE} names: {error.strerror}.") from error
    return folder


def _write(folder: Path, everything: list[History]) -> None:
    report, found = reporting.report(), changes(everything)
    contents = {
        "report.txt": str(report),
        "report.json": json.dumps(report.to_dict(), indent=2),
        "diff.txt": text.plain(found),
        "diff.html": page(found, Path(sys.argv[0]).name, report.closing()),
    }
    for name, content in contents.items():
        (folder / name).write_text(content + "\n", encoding="utf-8")
