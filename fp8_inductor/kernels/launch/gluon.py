"""Compiles and launches Gluon kernels, which Inductor cannot inline. Its code defines a `Kernel` and calls that.

Gluon is experimental and changes between Triton's releases, so nothing here runs until `probe` has seen it work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.triton_or_stub import tl, triton

# Three groups of four warps share a multiprocessor's registers at the start. The feeding one then gives most of its up.
_OPTIONS = {"num_warps": 4, "maxnreg": 168}
_SHARED_MEMORY = 226 << 10


class Unbuildable(Exception):
    """This Triton cannot make a kernel of the source that fits the card."""


def _type_name(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return str(getattr(tl, TRITON_TYPES.get(dtype, "tl.float64").removeprefix("tl.")).name)
    return "i1" if dtype == torch.bool else f"{'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"


@functools.cache
def build(source: str, tensors: tuple[tuple[torch.dtype, bool], ...], card: int | None = None) -> Any:
    """Needs no GPU. The kernel takes `tensors`, each of a dtype and aligned or not, and then its sizes.

    A kernel is loaded on one card, so each `card` gets its own.
    """
    try:
        from triton.backends.compiler import GPUTarget
        from triton.experimental import gluon
        from triton.experimental.gluon._runtime import GluonASTSource

        helpers = {each.fn.__name__: gluon.jit(each.fn) for each in functions.HELPERS}
        kernel = functions.define(source, functions.NAMESPACE | helpers | {"tl": gluon.language})
        types = ["*" + _type_name(dtype) for dtype, _ in tensors]
        signature = dict(itertools.zip_longest(kernel.arg_names, types, fillvalue="i32"))
        hints = {(i,): [["tt.divisibility", 16]] for i, (_, aligned) in enumerate(tensors) if aligned}
        options = _OPTIONS | {"maxnreg": kernel.fn.__globals__.get("REGISTERS", _OPTIONS["maxnreg"])}
        built = triton.compile(GluonASTSource(kernel, signature, {}, hints), GPUTarget("cuda", 90, 32), options)
    except Exception as error:
        raise Unbuildable from error
    if built.metadata.shared > _SHARED_MEMORY:
        raise Unbuildable(f"it needs {built.metadata.shared} bytes of shared memory")
    return built


def _scratch(size: int, *_: object) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def allow_descriptors() -> None:
    """Descriptors that are made on the device need memory to live in. The setting holds for one thread."""
    triton.set_allocator(_scratch)


class Kernel:
    """Runs one program on each multiprocessor. It is built, or read from Triton's cache, when it is first called."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.built: dict[tuple[Any, int], Any] = {}

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        allow_descriptors()
        kinds, card = tuple((each.dtype, each.data_ptr() % 16 == 0) for each in tensors), tensors[0].get_device()
        if (kinds, card) not in self.built:
            grid = torch.cuda.get_device_properties(card).multi_processor_count, 1, 1
            self.built[kinds, card] = build(self.source, kinds, card)[grid]
        self.built[kinds, card](*tensors, *sizes)
