"""8-bit attention in plain torch: its specification, its test oracle and its CPU implementation.

Operands are [batch, heads, tokens, width]. Several heads of queries may share one of keys and values.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.reference import SLACK_BUDGET, SMALLEST_SCALE, cast, scale_for

WIDTHS = (64, 128)  # of the heads that the kernel takes
BLOCK = 128  # keys whose probabilities, and whose values, share a scale
RUN = 32  # keys that share a scale
SAMPLE = 128  # keys that their mean is taken from
LARGEST_INTEGER = 127
PEAK = 8  # a block's largest probability is held as 2 to this power
_SCORES_AT_ONCE = 1 << 24


def _integers(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Whole numbers that INT8 holds, and their scales. Those are NaN for a NaN or an infinity."""
    bound = x.abs().amax(dims, keepdim=True)
    scale = torch.where(bound < math.inf, (bound * (1 / LARGEST_INTEGER)).clamp_min(SMALLEST_SCALE), math.nan)
    return (x * scale.reciprocal()).round(), scale


def _grouped(x: Tensor, size: int) -> Tensor:
    """[batch, heads, groups, size, width], with zeros up to a whole block."""
    return F.pad(x, (0, 0, 0, -x.size(2) % BLOCK)).unflatten(2, (-1, size))


def quantize_queries(query: Tensor) -> tuple[Tensor, Tensor]:
    return _integers(query.float(), (-1,))


def quantize_keys(key: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax is the same whatever vector is taken from every key, so the mean of a sample will do."""
    spread = (2 * torch.arange(SAMPLE, device=key.device) + 1) * key.size(2) // (2 * SAMPLE)
    mean = key[:, :, spread].float().nan_to_num(0.0, 0.0, 0.0).mean(2, keepdim=True)
    return _integers(_grouped(key.float() - mean, RUN), (-2, -1))


def quantize_values(value: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _grouped(value.float(), BLOCK)
    scale = scale_for(blocks.abs().amax((-2, -1), keepdim=True), E4M3, pow2=True)
    return cast(blocks, scale, E4M3), scale


def _weights(scores: Tensor) -> Tensor:
    """Softmax's numerators, from scores in base 2. Each block's are rounded to e4m3 under a scale of their own."""
    blocks = scores.unflatten(-1, (-1, BLOCK))
    tops = blocks.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    rounded = (blocks - tops + PEAK).exp2().to(E4M3).float()
    return (rounded * (tops - tops.amax(-2, keepdim=True) - PEAK).exp2()).flatten(-2)


def attend(
    queries: tuple[Tensor, Tensor],
    keys: tuple[Tensor, Tensor],
    values: tuple[Tensor, Tensor],
    length: int,
    causal: bool,
) -> Tensor:
    """[batch, tokens, heads, width] in fp32, from quantised operands whose scores are in base 2.

    It divides by the sum of the weights as they were rounded, so the result is a true average of the values.
    """
    k, v = keys[0].flatten(2, 3), (values[0].float() * values[1]).flatten(2, 3)
    k_scale = keys[1].expand(-1, -1, -1, RUN, -1).flatten(2)[:, :, None, None]
    q, q_scale = (each.unflatten(1, (k.size(1), -1)) for each in queries)
    place, rows = torch.arange(k.size(2), device=k.device), torch.arange(q.size(3), device=k.device)
    step, results = max(1, _SCORES_AT_ONCE // (math.prod(q.shape[:3]) * k.size(2))), []
    for row, part, part_scale in zip(rows.split(step), q.split(step, 3), q_scale.split(step, 3), strict=True):
        seen = (place < length) & (place <= row[:, None]) if causal else place < length
        scores = torch.einsum("bhgqd,bhkd->bhgqk", part, k) * (part_scale * k_scale)
        weights = _weights(torch.where(seen, scores, -math.inf))
        results.append(torch.einsum("bhgqk,bhkd->bhgqd", weights, v) / weights.sum(-1, keepdim=True))
    return torch.cat(results, 3).flatten(1, 2).transpose(1, 2).contiguous()


def in_base_2(scale: float) -> float:
    return scale * math.log2(math.e)


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Tensor:
    """softmax(scale x query @ key.T) @ value, as [batch, tokens, heads, width]. A causal query i sees keys 0 to i."""
    if (
        query.dim() != 4
        or key.shape != value.shape
        or query.shape[::3] != key.shape[::3]
        or query.size(1) % key.size(1)
    ):
        shapes = ", ".join(str(list(each.shape)) for each in (query, key, value))
        raise ValueError(f"attention needs one batch size, one width, and heads that divide the queries': got {shapes}")
    q, q_scale = quantize_queries(query)
    with torch.autocast(query.device.type, enabled=False):
        result = attend(
            (q, q_scale * in_base_2(scale)), quantize_keys(key), quantize_values(value), key.size(2), causal
        )
    return result.to(query.dtype)


def attention_to_fp8(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, pow2: bool
) -> tuple[Tensor, Tensor]:
    """Attention's result as a linear's input: [batch x tokens, heads x width] in e4m3, and a scale for each row.

    An average of values is no larger than they are, so the largest of a batch entry's V scales suits all its rows.
    A row on which that is too loose gets its measured scale, which `pow2` rounds up.
    """
    rows = attention(query, key, value, causal, scale).flatten(2)
    proven = quantize_values(value)[1].flatten(1).amax(1)[:, None, None]
    measured = scale_for(rows.float().abs().amax(-1, keepdim=True), E4M3, pow2)
    scales = torch.where(measured * SLACK_BUDGET >= proven, proven, measured)
    return cast(rows, scales, E4M3).flatten(0, 1), scales.flatten(0, 1)
