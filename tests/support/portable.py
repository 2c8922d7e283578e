"""Sends the backend down its portable path."""

import contextlib
import sys

import pytest


@contextlib.contextmanager
def without_our_lowering():
    # Only this entry is put back: torch cannot import a second time the modules that it imports meanwhile.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fp8_inductor.passes.lower.fuse", None)
        yield
