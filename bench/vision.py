"""Qwen2.5-VL's vision blocks, from transformers, whose hidden width of 3420 is no multiple of 16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.whole_models import Built, Setup, stand_in_loss

_PACKED = (
    "flash_equal_lengths"  # A block hands its sequences over packed only to an attention with "flash" in its name.
)
_FULL_EVERY = 8  # blocks, of which the others attend within windows


def _equal_lengths(_: Any, *operands: Tensor, cu_seq_lens_q: Tensor, scaling: float, **__: Any) -> tuple[Tensor, None]:
    """One call for all sequences, as `flash_attention_2` makes, without that package."""
    batches = (each[0].unflatten(1, (cu_seq_lens_q.size(0) - 1, -1)).transpose(0, 1) for each in operands[:3])
    return F.scaled_dot_product_attention(*batches, scale=scaling).transpose(1, 2), None


def qwen_vision(packed: bool, setup: Setup) -> Built:
    """16 images of 448 x 448, which are 16384 tokens.

    Unless `packed`, attention is transformers' default. That reads the sequences' lengths, which breaks each block's
    graph, and loops over them. Every block then attends over whole images, since a loop over 256 windows would leave
    only the host to measure.
    """
    from transformers import AttentionInterface
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    AttentionInterface.register(_PACKED, _equal_lengths)
    width, hidden, heads = setup.pick((1280, 3420, 16), (64, 132, 4))
    tokens, image, window = setup.pick((16384, 1024, 64), (32, 16, 4))
    config: Any = qwen.Qwen2_5_VLVisionConfig(hidden_size=width, intermediate_size=hidden, num_heads=heads)
    config._attn_implementation = _PACKED if packed else "sdpa"
    blocks = nn.ModuleList(qwen.Qwen2_5_VLVisionBlock(config) for _ in range(setup.depth)).bfloat16()
    patches, angles = torch.randn(tokens, width, dtype=torch.bfloat16), torch.randn(tokens, width // heads)
    turns = angles.cos(), angles.sin()
    edges = {length: torch.arange(0, tokens + 1, length, dtype=torch.int32) for length in (image, window)}
    setup.convert(blocks)
    setup.compile(blocks)

    def forward() -> Tensor:
        states = patches.detach().requires_grad_(torch.is_grad_enabled())  # as behind the patch embedding
        for i, block in enumerate(blocks):
            length = window if packed and i % _FULL_EVERY else image
            longest = {"max_seqlen": length} if packed else {}
            states = block(states, cu_seqlens=edges[length], position_embeddings=turns, **longest)
        return stand_in_loss(states) if blocks.training else states

    return blocks, forward
