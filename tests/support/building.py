"""Compiles Triton kernels for a card that need not be there."""

import contextlib
import math
import re
from unittest import mock

import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

# The most shared memory that one program can have, by compute capability, from the CUDA programming guide.
SHARED_MEMORY = {89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
AS_INDUCTOR = {"sanitize_overflow": False}  # Triton would write checks for overflow, and then drop them.


class _Stop(Exception):
    pass


def _stop(held, *_):
    raise _Stop(held)


def without_sizes(source):
    """Triton's blocks are powers of 2. Any other large number is a size, and only its alignment shapes the code."""

    def alignment(found):
        size = int(found[0])
        return f"<{math.gcd(size, 16)}>" if size > 16 and size & (size - 1) else found[0]

    return re.sub(r"(?<![\w.])\d+(?![\w.])", alignment, re.sub(r"def \w+", "def", source, count=1))


_known = {}


def needs(program, capability, options):
    """A kernel's shared memory, global scratch and operations. Kernels that differ only in sizes are built once."""
    key = without_sizes(program.fn.src), str((program.signature, program.constants, program.attrs, options)), capability
    if key not in _known:
        _known[key] = _needs(program, capability, options)
    return _known[key]


def _needs(program, capability, options):
    """This stops short of LLVM and ptxas, the slow steps."""
    make_llir, found = CUDABackend.make_llir, {}

    def allocate(backend, module, *args):
        found["operations"] = operations(str(module))
        try:
            with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", _stop):
                make_llir(backend, module, *args)
        except _Stop as stop:
            stop.args[0].run(module, "allocate")
            found["shared"] = module.get_int_attr("ttg.shared")
            found["scratch"] = module.get_int_attr("ttg.global_scratch_memory_size")
            raise

    with mock.patch.object(CUDABackend, "make_llir", allocate), contextlib.suppress(_Stop):
        # A kernel that is in Triton's cache comes back whole.
        return needs_of_built(triton.compile(program, GPUTarget("cuda", capability, 32), options))
    return found


def needs_of_built(kernel):
    held = kernel.metadata
    return {"shared": held.shared, "scratch": held.global_scratch_size, "operations": operations(kernel.asm["ttgir"])}


def operations(text):
    """The ops, element types and inline assembly in a kernel's IR."""
    pattern = r'\b(?:tt|ttg|ttng|arith|math|scf)\.\w+|(?<=x)(?:f8E\w+|b?f\d+|i\d+)\b|(?<=inline_asm ")[\w.]+'
    return sorted(set(re.findall(pattern, text)))
