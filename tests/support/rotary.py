"""What models put between a projection and attention, in each spelling, and near misses.

Each takes x [batch, tokens, heads, width], cos and sin [tokens, 1, width], and w [width].
"""

import torch
import torch.nn.functional as F


def rotate_half(x, cos, sin, w):
    half = x.size(-1) // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def chunks(x, cos, sin, w):
    (a, b), half = (x * w).chunk(2, -1), x.size(-1) // 2
    return torch.cat([a * cos[..., :half] + b * sin[..., :half], b * cos[..., -half:] - a * sin[..., -half:]], -1)


def stacked_pairs(x, cos, sin, w):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(3).float() * sin).to(x.dtype)


def strided_pairs(x, cos, sin, w):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def scattered_pairs(x, cos, sin, w):
    pairs, out = x.unflatten(-1, (-1, 2)), torch.empty_like(x)
    out[..., 1::2] = pairs[..., 0] * sin[..., 1::2] + pairs[..., -1] * cos[..., 0::2]
    out[..., 0::2] = pairs[..., 0] * cos[..., 0::2] - pairs[..., 1] * sin[..., 1::2]
    return out


def rms_norm(x, cos, sin, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def layer_norm(x, cos, sin, w):
    return F.layer_norm(x, w.shape, w, w)


def two_sequences(x, cos, sin, w):
    return torch.cat([rms_norm(x[:, :5], cos, sin, w), x[:, 5:6] * 2, x[:, 6:]], 1)


def norm_over_all_heads(x, cos, sin, w):
    return F.rms_norm(x.flatten(2), [x.size(2) * x.size(3)], eps=1e-6).view(x.shape)


def part_rotated(x, cos, sin, w):
    return torch.cat([rotate_half(x[..., :16], cos[..., :16], sin[..., :16], w), x[..., 16:]], -1)


def one_parity_twice(x, cos, sin, w):
    out = x.clone()
    out[..., 0::2] = x[..., 1::2]
    out[..., 0::2] = out[..., 0::2] * 2
    return out


def halves_as_pairs(x, cos, sin, w):
    first, second = x.unflatten(-1, (2, -1)).unbind(-2)
    return torch.stack([second, first], -1).flatten(-2)


def pairs_as_halves(x, cos, sin, w):
    return torch.stack([x[..., 1::2], x[..., ::2]], -2).flatten(-2)


def shifted_pairs(x, cos, sin, w):
    wide = torch.cat([x, x[..., :2]], -1)
    return torch.stack([wide[..., 2::2], wide[..., 1:-1:2]], -1).flatten(-2)


def heads_swapped(x, cos, sin, w):
    return torch.cat([x[:, :, 1:], x[:, :, :1]], 2) * cos


def tokens_shifted(x, cos, sin, w):
    return torch.cat([(x * sin)[:, 1:], x[:, :1]], 1)


def heads_as_tokens(x, cos, sin, w):
    return (x * cos).transpose(1, 2).reshape(x.shape) * w


def mean_of_tokens(x, cos, sin, w):
    return x - x.mean(1, keepdim=True) * x.amax(-1, keepdim=True)


def through_integers(x, cos, sin, w):
    return (x * 2).to(torch.int32).to(x.dtype).add(cos, alpha=2) + torch.div(x, 0.7, rounding_mode="floor")


TAKEN_WHOLE = [rotate_half, chunks, stacked_pairs, strided_pairs, scattered_pairs, rms_norm, layer_norm, two_sequences]
NEAR_MISSES = [
    *(norm_over_all_heads, part_rotated, one_parity_twice, halves_as_pairs, pairs_as_halves, shifted_pairs),
    *(heads_swapped, tokens_shifted, heads_as_tokens, mean_of_tokens, through_integers),
]
