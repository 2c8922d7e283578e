"""Tries a kernel on real tensors in the middle of a compile."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

log = logging.getLogger("fp8_inductor")
Result = TypeVar("Result")


def outside_compiler(function: Callable[..., Result], *args: object) -> Result:
    """Calls it on a thread of its own, which has neither the compiler's fake tensors nor the caller's autocast."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def succeeds(subject: str, attempt: Callable[..., object], *args: object) -> bool:
    """Any error counts as a no, and is logged."""
    try:
        outside_compiler(attempt, *args)
    except Exception:
        log.info("%s failed its trial, and is not used", subject, exc_info=True)
        return False
    return True
