"""The head's ops in plain torch: their specification, their test oracle and their CPU implementation.

Logits y, [tokens, vocabulary], enter the softmax as z = gain * y, or under a soft cap as z = gain * tanh(inner * y).
The *powers* are exp(z - max z), times the cap's slope 1 - tanh^2 if there is one, so none is over 1. A token's gradient
is its powers times one number, apart from the target's entry. That entry is left at zero here, and added exactly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E5M2, Block

# What a row's bound is in e5m2: its largest power of 2. Entries down to 2^-29 of the bound are then normal numbers.
FULL_SCALE = 2.0**15


class Statistics(NamedTuple):
    """One fp32 value for each token. An op returns them in this order, and then the powers."""

    top: Any  # max z
    total: Any  # the sum of exp(z - top)
    picked: Any  # the target's z
    summed: Any  # the sum of z - top
    scale: Any  # of the powers


class Softmax(NamedTuple):
    """The last arguments of `softmax_rows` and of `linear_softmax_rows`."""

    vocabulary: int  # any further columns of the logits are padding
    gain: float
    inner: float  # 0 without a cap
    measured: bool  # each row's bound is its largest power, in place of 1
    keep: bool  # without it the powers have no columns


def _scale_for(bound: Tensor) -> Tensor:
    return (bound / FULL_SCALE).clamp_min(reference.SMALLEST_SCALE)


def softmax_rows(logits: Tensor, target: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """The rows' statistics, and their powers in e5m2, padded."""
    softmax, index = Softmax(*settings), target[:, None]
    y = logits[:, : softmax.vocabulary].float()
    curve = (y * softmax.inner).tanh() if softmax.inner else y
    z = curve * softmax.gain
    top = z.amax(-1, keepdim=True)
    exponentials = (z - top).exp()
    powers = (exponentials * (1 - curve * curve) if softmax.inner else exponentials).scatter(1, index, 0.0)
    scale = _scale_for(powers.amax(-1, keepdim=True) if softmax.measured else torch.ones_like(top))
    found = Statistics(top, exponentials.sum(-1), z.gather(1, index), (z - top).sum(-1), scale)
    data = reference.cast(powers if softmax.keep else powers[:, :0], scale, E5M2)
    return *(each.flatten() for each in found), reference.pad(data, False) if softmax.keep else data


def linear_softmax_rows(
    x: Tensor, x_scale: Tensor | None, w: Tensor, w_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype,
    fast: bool, x_block: Block, w_block: Block, target: Tensor, *settings: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`softmax_rows` of x @ w.T + bias. With scales the operands are in FP8, and the arguments are `scaled_mm`'s."""
    if x_scale is None or w_scale is None:
        with torch.autocast(x.device.type, enabled=False):
            logits = torch.nn.functional.linear(x, w, bias)
    else:
        logits = reference.scaled_mm(x, x_scale, w, w_scale, bias, dtype, fast, x_block, w_block)
    return softmax_rows(logits, target, *settings)


def cast_gradient(
    grad: Tensor, gain: float, target: Tensor, powers: Tensor | None, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """gain * grad + factor * powers, without the targets' entries, in e5m2 and padded; and a scale for each row.

    Where a row of `grad` is zero, its powers keep their bytes, but for the sign.
    """
    rest = (grad.float() * gain).scatter(1, target[:, None], 0.0)
    bound = rest.abs().amax(-1, keepdim=True)
    scale = _scale_for(bound if factor is None else bound + factor.abs()[:, None] * FULL_SCALE)
    scaled = torch.nn.functional.pad(rest / scale, (0, reference.padded(grad.size(1)) - grad.size(1)))
    if powers is not None and factor is not None:
        scaled = scaled + powers.float() * (factor[:, None] / scale)
    return scaled.to(E5M2).contiguous(), scale.flatten()


def head_weight_gradient(
    grad: Tensor, shift: Tensor, xt: Tensor, xt_scale: Tensor, even: Tensor | None, fast: bool,
    x: Tensor, target: Tensor, own: Tensor, vocabulary: int,
) -> Tensor:  # fmt: skip
    """(grad * shift).T @ (xt * xt_scale).T + even, with own * x added to the row of each token's target.

    `grad` is in e5m2, and `shift` holds a power of 2 of at most 1 for each token. `even` is one row, in x's dtype.
    """
    turned = reference.transpose(reference.rescale(grad[:, :vocabulary], shift[:, None]))
    one = shift.new_ones(1, 1)
    dense = reference.scaled_mm(turned, one, xt, xt_scale, even, x.dtype, fast, "tensor", "row")
    return dense.float().index_add(0, target, own[:, None] * x.float()).to(x.dtype)
