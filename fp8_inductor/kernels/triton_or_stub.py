"""Triton, or a stub where it has no wheel, as on macOS and Windows. Plans, diffs and emulation compile no kernel."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any, NoReturn

__all__ = ["HAS_TRITON", "libdevice", "tl", "triton"]


class _Stub:
    def __getattr__(self, name: str) -> _Stub:
        return self

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ImportError("Triton is not installed, and GPU kernels need it")

    @staticmethod
    def jit(function: Any) -> Any:
        return types.SimpleNamespace(fn=function)


try:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
except ImportError:
    if not TYPE_CHECKING:
        triton = tl = libdevice = _Stub()

HAS_TRITON = not isinstance(triton, _Stub)
