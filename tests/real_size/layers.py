"""One layer of each model, from its library's own class and at its published width.

Each builder takes a number of tokens, and returns the layer and its keyword arguments. Call it on the meta device,
with bf16 as the default dtype.
"""

import importlib

import torch

TEXT_TOKENS = 512  # of the prompt, in a diffusion model


def _activations(*shape):
    return torch.empty(shape, requires_grad=True)


def _batch(tokens, longest):
    return max(1, tokens // longest), min(tokens, longest)


def _transformers(family, layer, config, *index, attention="sdpa", **sizes):
    """Sizes that are not given are the defaults of the config's class."""
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(modeling, config)(**sizes, attn_implementation=attention, experts_implementation="grouped_mm")
    return getattr(modeling, layer)(config, *index), config


def _language(family, layer, config, *, rotary, index=0, longest=4096, mask=None, **sizes):
    """`rotary` is the width of the rotary embedding, and `mask` the dtype of the attention mask, if there is one."""

    def build(tokens):
        module, settings = _transformers(family, layer, config, index, **sizes)
        batch, length = _batch(tokens, longest)
        return module, {
            "hidden_states": _activations(batch, length, settings.hidden_size),
            "position_embeddings": (torch.empty(1, length, rotary), torch.empty(1, length, rotary)),
            "attention_mask": mask and torch.empty(batch, 1, length, length, dtype=mask),
        }

    return build


def _widths(hidden, intermediate, heads, key_value_heads):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, intermediate, heads, key_value_heads), strict=True))


def _vit_large(tokens):
    """An image has 197 tokens at 224 pixels, and 17 at 64."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    layer, _ = _transformers("vit", "ViTLayer", "ViTConfig", **sizes)
    return layer, {"hidden_states": _activations(*((tokens // 197, 197) if tokens >= 197 else (1, 17)), 1024)}


def _qwen_vision(family, prefix, **sizes):
    """The block reads the lengths of its images, which breaks the graph, so those are real."""

    def build(tokens):
        block, config = _transformers(family, f"{prefix}VisionBlock", f"{prefix}VisionConfig", **sizes)
        rotary = config.hidden_size // config.num_heads
        return block, {
            "hidden_states": _activations(tokens, config.hidden_size),
            "cu_seqlens": torch.tensor([0, tokens], dtype=torch.int32, device="cpu"),
            "position_embeddings": tuple(torch.empty(tokens, rotary, dtype=torch.float32) for _ in range(2)),
        }

    return build


def _flux(block):
    def build(tokens):
        from diffusers.models.transformers import transformer_flux

        text = min(tokens, TEXT_TOKENS)
        return getattr(transformer_flux, block)(dim=3072, num_attention_heads=24, attention_head_dim=128), {
            "hidden_states": _activations(1, tokens, 3072),
            "encoder_hidden_states": _activations(1, text, 3072),
            "temb": _activations(1, 3072),
            "image_rotary_emb": tuple(torch.empty(tokens + text, 128, dtype=torch.float32) for _ in range(2)),
        }

    return build


def _wan(tokens):
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    return WanTransformerBlock(dim=5120, ffn_dim=13824, num_heads=40, cross_attn_norm=True), {
        "hidden_states": _activations(1, tokens, 5120),
        "encoder_hidden_states": _activations(1, min(tokens, TEXT_TOKENS), 5120),
        "temb": _activations(1, 6, 5120),
        "rotary_emb": tuple(torch.empty(1, tokens, 1, 128, dtype=torch.float32) for _ in range(2)),
    }


LAYERS = {
    "llama3_8b": _language("llama", "LlamaDecoderLayer", "LlamaConfig", rotary=128, **_widths(4096, 14336, 32, 8)),
    "qwen3_32b": _language(
        "qwen3", "Qwen3DecoderLayer", "Qwen3Config", rotary=128, head_dim=128, **_widths(5120, 25600, 64, 8)
    ),
    "gemma3_27b": _language(
        "gemma3",
        "Gemma3DecoderLayer",
        "Gemma3TextConfig",
        rotary=128,
        mask=torch.bool,
        head_dim=128,
        query_pre_attn_scalar=168,
        sliding_window=1024,
        **_widths(5376, 21504, 32, 16),
    ),
    "mixtral_8x7b": _language("mixtral", "MixtralDecoderLayer", "MixtralConfig", rotary=128),
    "qwen3_30b_a3b": _language(
        "qwen3_moe",
        "Qwen3MoeDecoderLayer",
        "Qwen3MoeConfig",
        rotary=128,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        **_widths(2048, 6144, 32, 4),
    ),
    # Layer 3 is the first with experts.
    "deepseek_v3": _language("deepseek_v3", "DeepseekV3DecoderLayer", "DeepseekV3Config", rotary=64, index=3),
    # Its attention has sinks, so transformers spells it out as matmuls.
    "gpt_oss_120b": _language(
        "gpt_oss", "GptOssDecoderLayer", "GptOssConfig", rotary=32, attention="eager", mask=torch.bfloat16
    ),
    # Linear attention unrolls a step for each 64 tokens of a sequence, so short sequences keep the graph small.
    "qwen3_next_80b": _language("qwen3_next", "Qwen3NextDecoderLayer", "Qwen3NextConfig", rotary=64, longest=128),
    "qwen2_5_vl_vision": _qwen_vision("qwen2_5_vl", "Qwen2_5_VL", hidden_size=1280, intermediate_size=3420),
    "qwen3_vl_8b_vision": _qwen_vision("qwen3_vl", "Qwen3VL"),
    "qwen3_vl_8b_text": _language(
        "qwen3_vl", "Qwen3VLTextDecoderLayer", "Qwen3VLTextConfig", rotary=128, **_widths(4096, 12288, 32, 8)
    ),
    # Layer 0 has no norm before its attention.
    "modernbert_large": _language(
        "modernbert",
        "ModernBertEncoderLayer",
        "ModernBertConfig",
        rotary=64,
        index=1,
        mask=torch.bool,
        hidden_size=1024,
        intermediate_size=2624,
        num_attention_heads=16,
    ),
    "vit_large": _vit_large,
    "flux_double": _flux("FluxTransformerBlock"),
    "flux_single": _flux("FluxSingleTransformerBlock"),
    "wan_14b": _wan,
}
