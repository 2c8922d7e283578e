"""The ops that the rewrite inserts, as `torch.ops.fp8_inductor`.

Each runs its reference when called. In a GPU graph the lowering replaces them with kernels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from fp8_inductor.kernels import blocks, reference
from fp8_inductor.kernels.formats import Block

library = torch.library.Library("fp8_inductor", "DEF")
REFERENCES: dict[Any, Callable[..., Any]] = {}  # of the ops that can be spelt out in ATen


class ScaledMatmul(NamedTuple):
    """The arguments of `scaled_mm`, whether as tensors, as nodes or as Inductor's buffers."""

    a: Any
    a_scale: Any
    b: Any
    b_scale: Any
    bias: Any
    dtype: torch.dtype
    fast: bool
    a_block: Block = "row"
    b_block: Block = "row"


def define(
    function: Callable[..., Any], signature: str, fake: Callable[..., Any] | None = None, opaque: bool = False
) -> Any:
    """An `opaque` op stays one call in compiled code, and takes its tensors in any layout."""
    name = function.__name__
    library.define(name + signature, tags=[torch.Tag.flexible_layout] * opaque)
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8_inductor::{name}", fake or function, lib=library)
    op = getattr(torch.ops.fp8_inductor, name).default
    REFERENCES.update({} if opaque else {op: function})
    return op


# These fakes do no arithmetic on sizes that could add a guard, and are much faster to trace than the references.
def _fake_cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _fake_scale_for(bound: torch.Tensor, dtype: torch.dtype, pow2: bool, partner: Any = None) -> torch.Tensor:
    return torch.empty_like(bound) if partner is None else partner.new_empty(partner.shape)


def _fake_pad(q: torch.Tensor, rows_too: bool) -> torch.Tensor:
    *batch, rows, columns = q.shape
    return q.new_empty((*batch, reference.padded(rows) if rows_too else rows, reference.padded(columns)))


def _fake_transpose(q: torch.Tensor, rows_too: bool = False) -> torch.Tensor:
    *batch, columns, rows = q.shape
    return q.new_empty((*batch, reference.padded(rows) if rows_too else rows, reference.padded(columns)))


def _fake_align(input_scale: torch.Tensor, grad_scales: list[torch.Tensor]) -> list[torch.Tensor]:
    shapes = (input_scale.shape, (*input_scale.shape[:-2], 1, 1))
    return [input_scale.new_empty(shape) for shape in shapes * (1 + len(grad_scales))]


def fake_scaled_mm(a: torch.Tensor, a_scale: Any, b: torch.Tensor, b_scale: Any, bias: Any, dtype: Any, *_: Any) -> Any:
    return a.new_empty((*a.shape[:-1], b.size(-2)), dtype=dtype)


def _matmul_flops(a: torch.Size, _: torch.Size, b: torch.Size, *__: Any, **___: Any) -> int:
    """Under a memory budget, the partitioner weighs by this what to compute again."""
    return 2 * math.prod(a) * b[-2]


_OPERANDS, _BLOCKS = "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale", "str a_block, str b_block"
MATMUL_SIGNATURE = f"({_OPERANDS}, Tensor? bias, ScalarType dtype, bool fast, {_BLOCKS}) -> Tensor"

scale_for = define(
    reference.scale_for, "(Tensor bound, ScalarType dtype, bool pow2, Tensor? partner=None) -> Tensor", _fake_scale_for
)
guard = define(reference.guard, "(Tensor proven, Tensor measured) -> Tensor")
common_scale = define(reference.common_scale, "(Tensor scales, int length) -> Tensor")
cast = define(reference.cast, "(Tensor x, Tensor scale, ScalarType dtype) -> Tensor", _fake_cast)
rescale = define(reference.rescale, "(Tensor q, Tensor factor) -> Tensor", lambda q, factor: q.new_empty(q.shape))
pad = define(reference.pad, "(Tensor q, bool rows_too) -> Tensor", _fake_pad)
transpose = define(reference.transpose, "(Tensor q, bool rows_too=False) -> Tensor", _fake_transpose)
align = define(reference.align, "(Tensor input_scale, Tensor[] grad_scales) -> Tensor[]", _fake_align)
scaled_mm = define(reference.scaled_mm, MATMUL_SIGNATURE, fake_scaled_mm)
add_products = define(reference.add_products, "(Tensor[] products) -> Tensor")
add_updates = define(
    reference.add_updates, "(Tensor product, Tensor[] lefts, Tensor[] rights, float[] factors) -> Tensor"
)
grouped_scaled_mm = define(
    reference.grouped_scaled_mm,
    f"({_OPERANDS}, Tensor ends, bool fast, {_BLOCKS}) -> Tensor",
    lambda *args: fake_scaled_mm(*args[:5], torch.bfloat16),
    opaque=True,
)
snapshot = define(reference.snapshot, "(Tensor x) -> Tensor", opaque=True)
dequantize = define(
    blocks.dequantize, '(Tensor data, Tensor scale, ScalarType dtype, str block="row") -> Tensor', _fake_cast
)
rescale_blocks = define(blocks.rescale_blocks, "(Tensor q, Tensor factor) -> Tensor", lambda q, _: q.new_empty(q.shape))
spread_rows = define(blocks.spread_rows, "(Tensor scale, int rows) -> Tensor")
register_flop_formula([scaled_mm.overloadpacket, grouped_scaled_mm.overloadpacket])(_matmul_flops)
