"""`reference.quantize_rows` for a tensor that no graph holds, such as a shard that FSDP is about to gather.

On a GPU it is the row kernel that a graph would have for a weight, so the bytes are the same, and it needs no memory.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.cards.targets import card_of
from fp8_inductor.kernels.cast import rowwise
from fp8_inductor.kernels.codegen.program import Output, Program, Source, Value, apply
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch.eager import EagerLauncher


def row_cast(rows: int, width: int, held: torch.dtype, dtype: torch.dtype) -> Program:
    """Reads a matrix of dtype `held`, rounds it to `dtype`, and writes its bytes and its scales."""
    x = Value("load", (), held, True, True, (Source(0),))
    x = x if dtype in (held, torch.float32) else apply("round", [x], dtype)
    scale = apply("scale_for", [apply("row_max", [apply("abs", [x])])], detail=(E4M3, False))
    data = apply("rescale", [x, apply("invert", [scale])], E4M3)
    outputs = Output(data, "full", (rows, width), E4M3), Output(scale, "row", (rows, 1), torch.float32)
    return Program(rows, rows, width, outputs)


@functools.cache
def _kernel(rows: int, width: int, held: torch.dtype, dtype: torch.dtype, device: torch.device) -> Callable[..., None]:
    """Written once for each shape, on tensors with no data. It takes the matrix, then its bytes and its scales."""
    launcher, x = EagerLauncher(device), torch.empty(rows, width, dtype=held, device="meta")
    launcher.where = x.device
    examples = [x, *rowwise.run(row_cast(rows, width, held, dtype), [x], launcher)]
    (launch,) = launcher.launches
    names = [next(name for name, given in launch.keywords.items() if given is example) for example in examples]
    return lambda *tensors: launch(**dict(zip(names, tensors, strict=True)))


def quantize_rows_into(x: Tensor, dtype: torch.dtype, data: Tensor, scale: Tensor) -> None:
    """Casts `x`, as it would be once rounded to `dtype`. `data` and `scale` are contiguous."""
    if x.numel() and (card := card_of(x.device)) and card.has_fp8:
        with torch.cuda.device(x.device):
            _kernel(scale.numel(), x.size(-1), x.dtype, dtype, x.device)(x.contiguous(), data, scale)
    elif x.numel():
        for result, computed in zip((data, scale), reference.quantize_rows(x.to(dtype)), strict=True):
            result.copy_(computed)
