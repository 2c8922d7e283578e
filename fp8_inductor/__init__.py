"""FP8 for unmodified PyTorch models: `torch.compile(model, backend="fp8")`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_inductor.inspect.audit.auditing import audit
    from fp8_inductor.inspect.explanation import explain
    from fp8_inductor.reporting.report import report
    from fp8_inductor.stored import quantize_weights
    from fp8_inductor.weights.all_gather import enable_fp8_all_gather
    from fp8_inductor.weights.hub.loading import from_pretrained

__all__ = ["audit", "enable_fp8_all_gather", "explain", "from_pretrained", "quantize_weights", "report"]

# Loaded at first use, since importing torch's compiler takes seconds and the command line's help should not.
_HOMES = {
    "audit": "inspect.audit.auditing",
    "enable_fp8_all_gather": "weights.all_gather",
    "explain": "inspect.explanation",
    "from_pretrained": "weights.hub.loading",
    "quantize_weights": "stored",
    "report": "reporting.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


@functools.cache
def _register() -> None:
    """An installed package is found by its entry point, and Dynamo refuses a second registration."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fp8"):
        from fp8_inductor.backend import backend
        from fp8_inductor.internals import register_backend

        register_backend(backend, name="fp8")


def _is_command() -> bool:
    """Whether this import is `python -m fp8_inductor`, which registers the backend when it has read its arguments."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__


if not _is_command():
    _register()
