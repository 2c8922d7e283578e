"""Whether the warp-specialised matmul works with this Triton, found by trying it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fp8_inductor.kernels.codegen.program import Output, Program, Source, Value, apply
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch import gluon
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.launch.trial import succeeds
from fp8_inductor.kernels.matmul import epilogue
from fp8_inductor.kernels.triton_or_stub import HAS_TRITON

# Ragged, with several tiles for each group of warps and more steps than stages.
_ROWS, _WIDTH, _DEPTH = 4000, 2192, 912


def _attempt(where: torch.device) -> None:
    """a @ b.T + c, on small whole numbers, whose sums are exact."""
    sizes = ((_ROWS, _DEPTH), (_WIDTH, _DEPTH), (_ROWS, _WIDTH))
    generator = torch.Generator(where) if where.type == "cuda" else None
    a, b, c = (torch.randint(-1, 2, size, device=where, generator=generator).half() for size in sizes)
    product = Value("dot", (), torch.float32, True, True, (0, 1))
    total = apply("add", [product, Value("load", (), c.dtype, True, True, (Source(2),))])
    program = Program(_ROWS, _ROWS, _WIDTH, (Output(total, "full", c.shape, c.dtype),))
    launcher = EagerLauncher(where, specializes=True)
    (result,) = epilogue.run(program, [a.to(E4M3), b.to(E4M3), c], launcher)
    if where.type == "meta":
        launch: Any = launcher.launches[0]
        gluon.build(launch.func.source, tuple((tensor.dtype, True) for tensor in launch.args[0]))
        return
    with torch.cuda.device(where):
        launcher()
    if not torch.equal(result, a @ b.T + c):
        raise ArithmeticError("it gave a wrong result")


@functools.cache
def specializes(where: torch.device) -> bool:
    """A Hopper card runs the kernel and checks it. For any other device it is enough that it compiles."""
    if not HAS_TRITON:
        return True  # the plan is for another machine
    runs = where.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(where)[0] == 9
    return succeeds("The warp-specialised matmul", _attempt, where if runs else torch.device("meta"))
