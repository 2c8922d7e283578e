"""Attention as its launches: two of casts, the forward kernel, and a guard where that writes FP8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8_inductor.kernels.attention import casts, guard, schedule
from fp8_inductor.kernels.attention.casts import Operands, Sizes
from fp8_inductor.kernels.attention.producers import Producer
from fp8_inductor.kernels.codegen.program import Launcher
from fp8_inductor.kernels.codegen.signature import Signature, indent
from fp8_inductor.kernels.formats import E4M3


@dataclass(frozen=True)
class Call:
    """All that is known of one of the ops while compiling."""

    sizes: Sizes
    example: Sizes  # in plain numbers
    dtype: torch.dtype
    causal: bool
    scale: float
    pow2: bool | None = None  # of `attention_to_fp8`


def _forward(call: Call, results: Sequence[Any], operands: Operands, launcher: Launcher) -> None:
    signature = Signature(launcher)
    written = [signature.argument("out" if i < 3 else "in", each) for i, each in enumerate(results)]
    read = [signature.argument("in", each) for each in operands]
    sizes = [f"gl.to_tensor({signature.extent(size)})" for size in call.sizes[:5]]
    scale_for = None if call.pow2 is None else casts.define_scale_for(signature, call.pow2, "@gluon.jit")
    arguments = written, read, sizes, call.sizes.width, call.causal, schedule.band(call.example, call.causal), scale_for
    lines = [
        "from fp8_inductor.kernels.attention.forward import *",
        *signature.preamble,
        "@gluon.jit",
        f"def fp8_attention({', '.join(signature.arguments)}):",
        *indent([f"attention_forward{signature.spell(arguments)}"]),
    ]
    launcher.launch_specialized("\n".join(lines) + "\n", signature.arguments)


def run(call: Call, sources: Sequence[Producer], inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    """The op's results. `sources` compute Q, K and V from `inputs`."""
    batch, heads, _, queries, _, width = call.sizes
    operands, bounds = casts.run(sources, inputs, launcher, call.sizes, call.scale, bounded=call.pow2 is not None)
    result = launcher.empty((batch, queries, heads, width), call.dtype)
    if call.pow2 is None:
        _forward(call, [result], operands, launcher)
        return [result]
    data = launcher.empty((batch * queries, heads * width), E4M3)
    results = result, data, launcher.empty((heads, batch * queries), torch.float32), bounds
    _forward(call, results, operands, launcher)
    return [data, guard.run(results, launcher, call.sizes, call.pow2)]
