"""The ops that stand for 8-bit attention. Neither has a form that Inductor could compile, so both are opaque."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8_inductor.kernels.attention import reference
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.ops import define

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, bool causal, float scale"


def _fake_attention(query: Tensor, *_: Any) -> Tensor:
    batch, heads, tokens, width = query.shape
    return query.new_empty((batch, tokens, heads, width))


def _fake_attention_to_fp8(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, width = query.shape
    rows = batch * tokens
    return query.new_empty((rows, heads * width), dtype=E4M3), query.new_empty((rows, 1), dtype=torch.float32)


def _flops(query: torch.Size, key: torch.Size, _: torch.Size, causal: bool, *__: Any, **___: Any) -> int:
    return (2 if causal else 4) * math.prod(query) * key[2]


attention = define(reference.attention, f"({_ARGUMENTS}) -> Tensor", _fake_attention, opaque=True)
attention_to_fp8 = define(
    reference.attention_to_fp8, f"({_ARGUMENTS}, bool pow2) -> (Tensor, Tensor)", _fake_attention_to_fp8, opaque=True
)
ATTENTION = (attention, attention_to_fp8)
register_flop_formula([op.overloadpacket for op in ATTENTION])(_flops)
