"""The head's ops, as `torch.ops.fp8_inductor`. Each stays one call in compiled code, and runs its kernels on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import E5M2
from fp8_inductor.kernels.loss import chunked, reference
from fp8_inductor.kernels.reference import padded


def _define(function: Callable[..., Any], signature: str, fake: Callable[..., Any]) -> Any:
    op = ops.define(function, signature, fake, opaque=True)
    ops.library.impl(function.__name__, getattr(chunked, function.__name__), "CUDA")
    return op


def _fake_rows(matrix: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    softmax, tokens = reference.Softmax(*rest[-len(reference.Softmax._fields) :]), matrix.size(0)
    statistics = [matrix.new_empty(tokens, dtype=torch.float32) for _ in reference.Statistics._fields]
    return *statistics, matrix.new_empty((tokens, padded(softmax.vocabulary) * softmax.keep), dtype=E5M2)


def _fake_cast(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, width = grad.shape
    return grad.new_empty((tokens, padded(width)), dtype=E5M2), grad.new_empty(tokens, dtype=torch.float32)


def _fake_weight_gradient(*args: Any) -> Tensor:
    *_, x, _, _, vocabulary = args
    return x.new_empty(vocabulary, x.size(1))  # type: ignore[no-any-return]


def _matmul_flops(x: torch.Size, _: Any, w: torch.Size, *__: Any, **___: Any) -> int:
    return 2 * math.prod(x) * w[0]


_ROWS = "Tensor target, int vocabulary, float gain, float inner, bool measured, bool keep)"
_ROWS += " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
_LINEAR = "Tensor x, Tensor? x_scale, Tensor w, Tensor? w_scale, Tensor? bias, ScalarType dtype, bool fast"

softmax_rows = _define(reference.softmax_rows, f"(Tensor logits, {_ROWS}", _fake_rows)
linear_softmax_rows = _define(
    reference.linear_softmax_rows, f"({_LINEAR}, str x_block, str w_block, {_ROWS}", _fake_rows
)
cast_gradient = _define(
    reference.cast_gradient,
    "(Tensor grad, float gain, Tensor target, Tensor? powers, Tensor? factor) -> (Tensor, Tensor)",
    _fake_cast,
)
head_weight_gradient = _define(
    reference.head_weight_gradient,
    "(Tensor grad, Tensor shift, Tensor xt, Tensor xt_scale, Tensor? even, bool fast,"
    " Tensor x, Tensor target, Tensor own, int vocabulary) -> Tensor",
    _fake_weight_gradient,
)
register_flop_formula(linear_softmax_rows.overloadpacket)(_matmul_flops)
