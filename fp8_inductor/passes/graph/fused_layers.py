"""Spells out the ops that hold a whole transformer layer, which torch's own modules call in eval under `no_grad`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_inductor.passes.graph.fallback_experts import open_fallback_experts

_PADDING = 1  # the type of a mask of [batch, keys]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        parts = list(F.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    else:
        parts = list(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (num_head, -1)).transpose(1, 2) for part in parts)
    # The fused op takes any entry that is not zero as masked, in a mask of floats too.
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = q * (embed_dim // num_head) ** -0.5 @ k.mT
        weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
    mixed = F.scaled_dot_product_attention(q, k, v, seen) if weights is None else weights @ v
    out = F.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return out, weights.mean(1) if weights is not None and average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(h: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention(h, h, h, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def feed(h: Tensor) -> Tensor:
        return F.linear(
            (F.gelu if use_gelu else F.relu)(F.linear(h, ffn_weight_1, ffn_bias_1)), ffn_weight_2, ffn_bias_2
        )

    for step, norm in ((attend, (norm_weight_1, norm_bias_1, eps)), (feed, (norm_weight_2, norm_bias_2, eps))):
        x = (
            x + step(F.layer_norm(x, [embed_dim], *norm))
            if norm_first
            else F.layer_norm(x + step(x), [embed_dim], *norm)
        )
    return x


_SPELT: dict[str, Callable[..., Any]] = {
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_native_multi_head_attention": _attention,
}


def open_fused_layers(module: fx.GraphModule) -> None:
    """In Dynamo's graph, so that autograd's tracing sees linears."""
    open_fallback_experts(module)
    for name, spelt in _SPELT.items():
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch, name, spelt)):
            if not any(getattr(each.meta.get("example_value"), "is_nested", False) for each in node.all_input_nodes):
                node.target = spelt
                module.recompile()
