"""Compiles and launches Gluon kernels, which Inductor cannot inline. Its code calls them through an op instead.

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

_library = torch.library.Library("fp8_inductor", "FRAGMENT")
_library.define("launch(str source, Tensor[] tensors, int[] sizes) -> ()")


@functools.cache
def _namespace() -> dict[str, Any]:
    from triton.experimental import gluon
    from triton.experimental.gluon import language
    from triton.experimental.gluon.language.nvidia import hopper

    helpers = {name: gluon.jit(held.fn) for name, held in functions.NAMESPACE.items() if hasattr(held, "fn")}
    # These were renamed after Triton 3.6.
    renamed = {
        "barrier": getattr(language, "barrier", None) or language.thread_barrier,
        "fetch": getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared,
        "deliver": getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global,
    }
    own = {"gluon": gluon, "hopper": hopper, "tma": hopper.tma, "mbarrier": hopper.mbarrier}
    return functions.NAMESPACE | helpers | own | renamed | {"tl": language}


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
        from triton.experimental.gluon._runtime import GluonASTSource

        kernel = functions.define(source, _namespace())
        types = ["*" + _type_name(dtype) for dtype, _ in tensors]
        signature = dict(itertools.zip_longest(kernel.arg_names, types, fillvalue="i32"))
        hints = {(i,): [["tt.divisibility", 16]] for i, (_, aligned) in enumerate(tensors) if aligned}
        built = triton.compile(GluonASTSource(kernel, signature, {}, hints), GPUTarget("cuda", 90, 32), _OPTIONS)
    except Exception as error:
        raise Unbuildable from error
    if built.metadata.shared > _SHARED_MEMORY:
        raise Unbuildable(f"it needs {built.metadata.shared} bytes of shared memory")
    return built


@functools.cache
def _launcher(source: str, tensors: tuple[tuple[torch.dtype, bool], ...], card: int) -> Any:
    return build(source, tensors, card)[torch.cuda.get_device_properties(card).multi_processor_count, 1, 1]


def _scratch(size: int, *_: object) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def allow_descriptors() -> None:
    """Descriptors that are made on the device need memory to live in. The setting holds for one thread."""
    triton.set_allocator(_scratch)


def launch(source: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    """Runs one program on each multiprocessor."""
    allow_descriptors()
    kinds = tuple((tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors)
    _launcher(source, kinds, tensors[0].get_device())(*tensors, *sizes)


_library.impl("launch", launch, "CUDA")
