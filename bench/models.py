"""The benchmark's models: plain PyTorch and transformers, with nothing in them for the sake of FP8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_POSITIONS = 4096
ROPE_BASE = 5e5


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[batch, tokens, width] as [batch, tokens, heads, head_dim]."""
    return x.unflatten(-1, (-1, head_dim))


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Fused attention from [batch, tokens, heads, head_dim] to [batch, tokens, width]."""
    grouped = q.size(2) != k.size(2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(1, 2).flatten(2)


class LlamaBlock(nn.Module):
    """RMSNorm, grouped-query attention with rotary positions, and SwiGLU, in the proportions of Llama 3 8B."""

    cos: Tensor
    sin: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_dim, self.kv_width, hidden = min(128, width // 4), width // 4, width * 7 // 2
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, self.kv_width, bias=False)
        self.v = nn.Linear(width, self.kv_width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        frequencies = ROPE_BASE ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.arange(MAX_POSITIONS)[:, None, None] * frequencies.repeat(2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor, positions: slice | Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * self.cos[positions] + torch.cat((-second, first), dim=-1) * self.sin[positions]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        positions = slice(q.size(1))
        return attention(self.rotate(q, positions), self.rotate(k, positions), v, causal=True)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (split_heads(linear(h), self.head_dim) for linear in (self.q, self.k, self.v))
        x = x + self.out(self.attend(q, k, v))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class DecodingBlock(LlamaBlock):
    """A Llama block that writes one token into the last slot of its cache, and attends over the whole cache."""

    keys: Tensor
    values: Tensor
    position: Tensor

    def __init__(self, width: int, batch: int, cache_length: int) -> None:
        super().__init__(width)
        shape = (batch, cache_length, self.kv_width // self.head_dim, self.head_dim)
        self.register_buffer("keys", torch.randn(shape), persistent=False)
        self.register_buffer("values", torch.randn(shape), persistent=False)
        self.register_buffer("position", torch.tensor([cache_length - 1]), persistent=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.keys[:, self.position] = self.rotate(k, self.position)
        self.values[:, self.position] = v
        return attention(self.rotate(q, self.position), self.keys, self.values, causal=False)


class Mlp(nn.Module):
    """A residual LayerNorm, linear, GELU and linear, four times as wide inside."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x)), approximate="tanh"))


class GeluBlock(nn.Module):
    """The block of GPT-2, ViT and diffusion transformers: LayerNorm, biases and GELU."""

    def __init__(self, width: int, head_dim: int, causal: bool) -> None:
        super().__init__()
        self.head_dim, self.causal = min(head_dim, width), causal
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (split_heads(part, self.head_dim) for part in self.qkv(self.norm(x)).chunk(3, dim=-1))
        return self.mlp(x + self.out(attention(q, k, v, self.causal)))


class Backbone(nn.Module):
    """Two layers of a transformers model with no head, as a function from one tensor to the last hidden state."""

    def __init__(self, model_type: str, input_name: str, model_kwargs: dict[str, Any], **config: Any) -> None:
        super().__init__()
        from transformers import AutoConfig, AutoModel

        self.input_name = input_name
        self.register_buffer("mask", None, persistent=False)
        self.model = AutoModel.from_config(
            AutoConfig.for_model(model_type, num_hidden_layers=2, **config), **model_kwargs
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.model(**{self.input_name: x}, attention_mask=self.mask).last_hidden_state


def language_backbone(model_type: str, **config: Any) -> nn.Module:
    """It is fed embeddings, so its vocabulary is kept small."""
    unused = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None, "use_cache": False}
    return Backbone(model_type, "inputs_embeds", {}, **unused, **config)


def hf_llama(width: int) -> nn.Module:
    """Llama 3 8B at width 4096."""
    heads = max(4, width // 128)
    sizes = {"intermediate_size": width * 7 // 2, "num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return language_backbone("llama", hidden_size=width, **sizes)


def hf_qwen2(width: int) -> nn.Module:
    """Qwen2 7B at width 3584."""
    heads = max(1, width // 128)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": max(1, heads // 7)}
    return language_backbone("qwen2", hidden_size=width, intermediate_size=width * 37 // 7 // 16 * 16, **sizes)


def hf_gpt2(width: int) -> nn.Module:
    """GPT-2 medium at width 1024, without dropout, so that its results can be compared."""
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return language_backbone("gpt2", n_embd=width, n_head=width // 64, **no_dropout)


def hf_vit(width: int, image_size: int, masked_batch: int = 0) -> nn.Module:
    """ViT-L/16 at width 1024.

    Compiled with no mask, transformers makes one that no fused attention takes. A mask of ones avoids that.
    """
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    model = Backbone("vit", "pixel_values", {"add_pooling_layer": False}, image_size=image_size, **sizes)
    if masked_batch:
        model.mask = torch.ones(masked_batch, (image_size // 16) ** 2 + 1, dtype=torch.bool)
    return model
