"""The spellings of activations, norms and softmax that the matchers must recognise, and near misses."""

import math

import torch
import torch.nn.functional as F


def _new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


# Spelling: (name, function).
ACTIVATIONS = {
    "gelu": ("gelu", F.gelu),
    "gelu_tanh": ("gelu", lambda x: F.gelu(x, approximate="tanh")),
    "gelu_erf_by_hand": ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41421))),
    "gelu_new": ("gelu", _new_gelu),
    "gelu_fast": ("gelu", lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
    "gelu_quick": ("gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    "silu": ("silu", F.silu),
    "silu_by_hand": ("silu", lambda x: x * torch.sigmoid(x)),
    "sigmoid": ("sigmoid", torch.sigmoid),
    "tanh": ("tanh", torch.tanh),
    "relu": ("relu", F.relu),
}


def _hugging_face_rms(x, weight, bias):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _gemma_rms(x, weight, bias):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).to(x.dtype)


def _bert_layer_norm(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)) + bias


def _var_layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5) * weight + bias


# Spelling: (name, function of x, weight and bias).
NORMS = {
    "layer_norm": ("layer_norm", lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias)),
    "layer_norm_plain": ("layer_norm", lambda x, weight, bias: F.layer_norm(x, x.shape[-1:])),
    "layer_norm_bert": ("layer_norm", _bert_layer_norm),
    "layer_norm_var": ("layer_norm", _var_layer_norm),
    "rms_norm": ("rms_norm", lambda x, weight, bias: F.rms_norm(x, x.shape[-1:], weight, 1e-6)),
    "rms_norm_hugging_face": ("rms_norm", _hugging_face_rms),
    "rms_norm_gemma": ("rms_norm", _gemma_rms),
    "rms_norm_sqrt": ("rms_norm", lambda x, weight, bias: x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt() * weight),
}


def _causal(x):
    return x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).triu(), -math.inf)


SOFTMAXES = {
    "plain": lambda x: x.softmax(-1),
    "scaled": lambda x: (x * 0.125).softmax(-1),
    "masked": lambda x: _causal(x).softmax(-1),
    "dtype": lambda x: x.softmax(-1, dtype=torch.float32).to(x.dtype),
    "safe": lambda x: torch.ops.aten._safe_softmax(_causal(x), -1),
}


def _rstd(x, dim=-1, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


# Functions of two tensors that look like a layer, and are not bounded like it.
NEAR_MISSES = {
    "norm_of_another_tensor": lambda x, y: x * _rstd(y),
    "norm_without_epsilon": lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)),
    "norm_with_negative_epsilon": lambda x, y: x * _rstd(x, eps=-0.1),
    "norm_divided_by_rstd": lambda x, y: x / _rstd(x),
    "norm_without_keepdim": lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
    "norm_of_fourth_powers": lambda x, y: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
    "variance_without_centring": lambda x, y: x * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6),
    "centred_on_another_dim": lambda x, y: (x - x.mean(0, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt(),
    "softmax_of_another_sum": lambda x, y: x.exp() / y.exp().sum(-1, keepdim=True),
    "softmax_without_keepdim": lambda x, y: x.exp() / x.exp().sum(-1),
    "signed_values_over_their_sum": lambda x, y: x / x.sum(-1, keepdim=True),
    "silu_with_a_pole": lambda x, y: x / (torch.exp(-x) - 1),
    "gelu_with_another_offset": lambda x, y: 0.5 * x * (3 + torch.erf(x * 0.70710678)),
    "gelu_with_cancellation": lambda x, y: F.gelu(x) + 1e6 * x - 1e6 * x,
}
