"""`reference.quantize_rows` for a tensor that no graph holds, such as a shard that FSDP is about to gather,
or the input of a stored layer that is not compiled.

On a GPU it is the row kernel that a graph would have for a weight, so the bytes are the same, and it needs no memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.cards.targets import card_of
from fp8_inductor.kernels.cast import rowwise
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Output, Program, Source, Value, apply
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch.eager import EagerLauncher

_ANY_ROWS, _USUAL_ROWS = sympy.Symbol("rows", integer=True, positive=True), 512


def row_cast(rows: Extent, width: int, held: torch.dtype, dtype: torch.dtype) -> Program:
    """Reads a matrix of dtype `held`, rounds it to `dtype`, and writes its bytes and its scales."""
    x = Value("load", (), held, True, True, (Source(0),))
    x = x if dtype in (held, torch.float32) else apply("round", [x], dtype)
    scale = apply("scale_for", [apply("row_max", [apply("abs", [x])])], detail=(E4M3, False))
    data = apply("rescale", [x, apply("invert", [scale])], E4M3)
    outputs = Output(data, "full", (rows, width), E4M3), Output(scale, "row", (rows, 1), torch.float32)
    return Program(rows, rows if isinstance(rows, int) else _USUAL_ROWS, width, outputs)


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


class _TokenCast(EagerLauncher):
    """The kernel for one width in half precision. It takes the number of rows, so a new prompt builds nothing."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(device)
        x = torch.empty(_USUAL_ROWS, width, dtype=dtype, device="meta")
        examples = [x, *rowwise.run(row_cast(_ANY_ROWS, width, dtype, dtype), [x], self), _ANY_ROWS]
        self.names = [next(name for name, given in self.arguments.items() if given is each) for each in examples]

    def empty(self, shape: Sequence[Extent], dtype: torch.dtype) -> Tensor:
        return torch.empty([_USUAL_ROWS, int(shape[1])], dtype=dtype, device="meta")

    def launch(self, source: str, arguments: dict[str, Any], configs: Sequence[LaunchConfig]) -> None:
        self.source, self.arguments, self.config = source, arguments, configs[0]

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, config = x.size(0), self.config
        data, scale = x.new_empty(x.shape, dtype=E4M3), x.new_empty((rows, 1), dtype=torch.float32)
        arguments = dict(zip(self.names, (x, data, scale, rows), strict=True))
        kernel = functions.jit(self.source)[(-(-rows // config.constants["ROWS"]),)]
        kernel(**arguments, **config.constants, num_warps=config.warps, num_stages=config.stages)
        return data, scale


_token_cast = functools.cache(_TokenCast)


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes and scales of a matrix in half precision, on the current device."""
    return _token_cast(x.size(1), x.dtype, x.device).cast(x.contiguous())
