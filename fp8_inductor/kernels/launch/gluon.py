"""Compiles and launches Gluon kernels, which Inductor cannot inline. Its code defines a `Kernel` and calls that.

Gluon is experimental and changes between Triton's releases, so nothing here runs until `probe` has seen it work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.triton_or_stub import tl, triton

# Three groups of four warps share a multiprocessor's registers at the start. The feeding one then gives most of its up.
_OPTIONS = {"num_warps": 4, "maxnreg": 168}
_SHARED_MEMORY = 227 << 10


class Unbuildable(Exception):
    """This Triton cannot make a kernel of the source that fits the card."""


def _type_name(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return str(getattr(tl, TRITON_TYPES.get(dtype, "tl.float64").removeprefix("tl.")).name)
    return "i1" if dtype == torch.bool else f"{'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"


def _compile(kernel: Any, types: Sequence[str], aligned: Sequence[int], constants: Sequence[Any] = ()) -> Any:
    """`aligned` lists the arguments that are multiples of 16, and `constants` has the value of each constexpr."""
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    signature = dict(itertools.zip_longest(kernel.arg_names, types, fillvalue="i32"))
    fixed = dict(zip([name for name, kind in signature.items() if kind == "constexpr"], constants, strict=True))
    hints = {(i,): [["tt.divisibility", 16]] for i in aligned}
    options = _OPTIONS | {"maxnreg": kernel.fn.__globals__.get("REGISTERS", _OPTIONS["maxnreg"])}
    built = triton.compile(GluonASTSource(kernel, signature, fixed, hints), GPUTarget("cuda", 90, 32), options)
    if built.metadata.shared > _SHARED_MEMORY:
        raise Unbuildable(f"it needs {built.metadata.shared} bytes of shared memory")
    return built


@functools.cache
def build(source: str, tensors: tuple[tuple[torch.dtype, bool], ...], card: int | None = None) -> Any:
    """Needs no GPU. The kernel takes `tensors`, each of a dtype and aligned or not, and then its sizes.

    A kernel is loaded on one card, so each `card` gets its own.
    """
    try:
        from triton.experimental import gluon

        helpers = {each.fn.__name__: gluon.jit(each.fn) for each in functions.HELPERS}
        kernel = functions.define(source, functions.NAMESPACE | helpers | {"tl": gluon.language})
        types = ["*" + _type_name(dtype) for dtype, _ in tensors]
        return _compile(kernel, types, [i for i, (_, aligned) in enumerate(tensors) if aligned])
    except Unbuildable:
        raise
    except Exception as error:
        raise Unbuildable from error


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


class Arguments(NamedTuple):
    """Those of a fixed kernel, in its order. Only dtypes and constants shape its code, so a build serves all sizes."""

    aligned: Sequence[torch.Tensor]
    others: Sequence[torch.Tensor | None]
    counts: Sequence[int]
    widths: Sequence[int]  # multiples of 16
    constants: Sequence[int]


_FIXED: dict[Hashable, Any] = {}


def built_for(kernel: Any, arguments: Arguments) -> Any:
    """Needs no GPU."""
    aligned, others, counts, widths, constants = arguments
    dtypes = tuple(None if each is None else each.dtype for each in (*aligned, *others))
    key = kernel.fn, aligned[0].device, dtypes, *constants
    if key not in _FIXED:
        types = ["*" + _type_name(dtype) if dtype else "constexpr" for dtype in dtypes] + ["i32"] * len(counts)
        multiples = [*range(len(aligned)), *range(len(types), len(types) + len(widths))]
        types += ["i32"] * len(widths) + ["constexpr"] * len(constants)
        _FIXED[key] = _compile(kernel, types, multiples, [*[None] * dtypes.count(None), *constants])
    return _FIXED[key]


def launch(kernel: Any, arguments: Arguments) -> None:
    """One program on each multiprocessor of the current card. For meta tensors it is only built."""
    built, first = built_for(kernel, arguments), arguments.aligned[0]
    if first.is_cuda:
        allow_descriptors()
        grid = torch.cuda.get_device_properties(first.device).multi_processor_count, 1, 1
        built[grid](*itertools.chain(*arguments))
