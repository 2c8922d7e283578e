"""Compiles and launches Gluon kernels, which Inductor cannot inline. Its code calls them through an op instead.

Gluon is experimental and changes between Triton's releases, so nothing here runs until `probe` has seen it work.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton

from fp8_inductor.kernels import device

# Three groups of four warps share a multiprocessor's registers at the start. The feeding one then gives most of its up.
OPTIONS = {"num_warps": 4, "maxnreg": 168}

_library = torch.library.Library("fp8_inductor", "FRAGMENT")
_library.define("launch(str source, Tensor[] tensors, int[] sizes) -> ()")
_launchers: dict[tuple[Any, ...], Any] = {}


@functools.cache
def _namespace() -> dict[str, Any]:
    from triton.experimental import gluon
    from triton.experimental.gluon import language
    from triton.experimental.gluon.language.nvidia import hopper

    helpers = {name: gluon.jit(held.fn) for name, held in device.NAMESPACE.items() if hasattr(held, "fn")}
    # These were renamed after Triton 3.6.
    renamed = {
        "barrier": getattr(language, "barrier", None) or language.thread_barrier,
        "fetch": getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared,
        "deliver": getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global,
    }
    own = {"gluon": gluon, "hopper": hopper, "tma": hopper.tma, "mbarrier": hopper.mbarrier}
    return device.NAMESPACE | helpers | own | renamed | {"tl": language}


@functools.cache
def jit(source: str) -> Any:
    return device.define(source, _namespace())


def _scratch(size: int, *_: object) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def allow_descriptors() -> None:
    """Descriptors that are made on the device need memory to live in. The setting holds for one thread."""
    triton.set_allocator(_scratch)


def launch(source: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    """Runs one program on each multiprocessor. The kernel takes its tensors first."""
    allow_descriptors()
    key = (source, tensors[0].device, *((t.dtype, t.data_ptr() % 16) for t in tensors), *(n >> 31 for n in sizes))
    if key not in _launchers:
        grid = (torch.cuda.get_device_properties(tensors[0].device).multi_processor_count, 1, 1)
        _launchers[key] = jit(source).warmup(*tensors, *sizes, grid=grid, **OPTIONS)[grid]
    _launchers[key](*tensors, *sizes)


_library.impl("launch", launch, "CUDA")
