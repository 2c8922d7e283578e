"""Tells stored layers when `generate` is reading a prompt for a user who asked it for this backend.

transformers compiles only the steps that follow, and has no hook around the prompt, so one of its methods is wrapped.
Under any other `compile_config`, and on a model with no stored weight, it behaves as before.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

WANTS_FP8 = ContextVar("wants_fp8", default=False)
_NARROWING = ("fp8.skip", "fp8.roles")  # Only a graph can say which matmuls these leave.


def _asks_for_fp8(generation: Any) -> bool:
    settings = getattr(generation, "compile_config", None)
    if getattr(settings, "backend", None) != "fp8" or getattr(generation, "disable_compile", False):
        return False
    return not any(key in (getattr(settings, "options", None) or ()) for key in _NARROWING)


def _wrap_prefill(prefill: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prefill)
    def prefill_on_stored(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_asks_for_fp8, (*args[1:], *kwargs.values()))):
            return prefill(*args, **kwargs)
        token = WANTS_FP8.set(True)
        try:
            return prefill(*args, **kwargs)
        finally:
            WANTS_FP8.reset(token)

    return prefill_on_stored


@functools.cache
def _wrap(mixin: Any) -> None:
    mixin._prefill = _wrap_prefill(mixin._prefill)


def watch_prompts() -> None:
    """A model that can generate has imported this class. Where it lacks the method, prompts stay in high precision."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if hasattr(mixin, "_prefill"):
        _wrap(mixin)
