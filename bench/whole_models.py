"""Whole models from their own libraries, at their published widths, with random weights and data.

A builder returns the model and what runs its forward. In training, that gives the loss.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Built = tuple[nn.Module, Callable[[], Tensor]]


@dataclass(frozen=True)
class Setup:
    depth: int
    tiny: bool
    convert: Callable[[nn.Module], None]
    """The contender's change to the model."""
    arguments: dict[str, Any] | None
    """Of `torch.compile`. None runs eagerly."""

    def pick(self, real: Any, tiny: Any) -> Any:
        return tiny if self.tiny else real

    def compile(self, modules: Iterable[nn.Module], **changes: Any) -> None:
        for module in modules if self.arguments else ():
            module.compile(**{**(self.arguments or {}), **changes})


def _config(family: str, hidden: int, inner: int, heads: tuple[int, int], vocabulary: int, **rest: Any) -> Any:
    widths = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return {"model_type": family, **widths, "num_attention_heads": heads[0], "num_key_value_heads": heads[1], **rest}


LLAMA_1B = _config("llama", 2048, 8192, (32, 8), 128256, tie_word_embeddings=True)
LLAMA_8B = _config("llama", 4096, 14336, (32, 8), 128256)
MIXTRAL = _config("mixtral", 4096, 14336, (32, 8), 32000, num_local_experts=8, num_experts_per_tok=2)
_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_30B = _config("qwen3_moe", 2048, 6144, (32, 4), 151936, head_dim=128, **_QWEN_EXPERTS)
_TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_TINY |= {"vocab_size": 320, "head_dim": 16, "moe_intermediate_size": 32, "num_experts": 16}


def _language_model(config: dict[str, Any], setup: Setup, use_cache: bool = False) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {key: setup.pick(size, _TINY.get(key, size)) for key, size in config.items()}
    rest = {"num_hidden_layers": setup.depth, "max_position_embeddings": 32768, "use_cache": use_cache}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes, **rest), dtype=torch.bfloat16)


def _tokens(model: Any, setup: Setup, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, setup.pick(length, 16 + length % 7)))


class _HeadAndLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.lm_head, self.loss, self.vocabulary = model.lm_head, model.loss_function, model.config.vocab_size

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.lm_head(hidden), labels, self.vocabulary)


def stand_in_loss(hidden: Tensor) -> Tensor:
    """For a run without the head. A square would have almost no gradient behind a norm, and a cube almost no mean."""
    return hidden[..., :64].float().pow(4).mean()


def by_block(config: dict[str, Any], shape: tuple[int, int], ending: str, setup: Setup, lora: bool = False) -> Built:
    """`ending` is "head" for the head and its loss as one more graph, "loss" for a cheap loss, or "hidden"."""
    model = _language_model(config, setup)
    ids = _tokens(model, setup, *shape)
    setup.convert(model.model.layers)
    if lora:
        import peft

        torch.manual_seed(1)  # A contender's conversion may have drawn numbers.
        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    head = _HeadAndLoss(model)
    setup.compile([*model.model.layers, head])

    def forward() -> Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state
        return head(hidden, ids) if ending == "head" else stand_in_loss(hidden) if ending == "loss" else hidden

    return model, forward


def one_graph(setup: Setup) -> Built:
    """`torch.compile(model)`, as most people first type it."""
    model = _language_model(LLAMA_1B, setup)
    ids = _tokens(model, setup, 2, 4096)
    setup.convert(model.model.layers)
    setup.compile([model], dynamic=None)
    return model, lambda: model(input_ids=ids, labels=ids).loss


def ragged(setup: Setup) -> Built:
    """A long batch, in blocks whose first two batches were short."""
    model = _language_model(LLAMA_8B | {"vocab_size": 1024}, setup).model
    *short, long = (_tokens(model, setup, 2, length) for length in (150, 230, 4001))
    setup.convert(model.layers)
    setup.compile(model.layers, dynamic=None)

    def forward() -> Tensor:
        while short:
            stand_in_loss(model(input_ids=short.pop(0)).last_hidden_state).backward()
            model.zero_grad()
        return stand_in_loss(model(input_ids=long).last_hidden_state)

    return model, forward


def generation(config: dict[str, Any], setup: Setup) -> Built:
    """`generate` at batch 1, with 512 tokens in and 64 out. Every contender is made to pick the same tokens."""
    from transformers import CompileConfig

    model = _language_model(config, setup, use_cache=True)
    ids, choice = _tokens(model, setup, 1, 512), F.one_hot(torch.tensor([7]), model.config.vocab_size).float()
    setup.convert(model.model.layers)
    settings = {"max_new_tokens": setup.pick(64, 3), "do_sample": False, "cache_implementation": "static"}
    settings |= {"logits_processor": [lambda *_: choice], "return_dict_in_generate": True, "output_logits": True}
    if setup.arguments:
        settings["compile_config"] = CompileConfig(**{"mode": None, **setup.arguments})
    return model, lambda: torch.cat(model.generate(ids, disable_compile=not setup.arguments, **settings).logits)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def flux(setup: Setup) -> Built:
    """One denoising step of Flux.1 at 1024 x 1024."""
    from diffusers import FluxTransformer2DModel

    pixels, words, heads = setup.pick((4096, 512, 24), (16, 8, 1))
    depths = {"num_layers": setup.depth, "num_single_layers": 2 * setup.depth}
    model: Any = FluxTransformer2DModel(**depths, num_attention_heads=heads)
    model.bfloat16()
    inputs = _noise(1, pixels, 64), _noise(1, words, 4096), _noise(1, 768), _noise(1).abs()
    places = {"img_ids": _noise(pixels, 3), "txt_ids": _noise(words, 3)}
    for blocks in (model.transformer_blocks, model.single_transformer_blocks):
        setup.convert(blocks)
        setup.compile(blocks)
    return model, lambda: model(*inputs, **places).sample


def wan(setup: Setup) -> Built:
    """One denoising step of Wan 2.1 14B, on 81 frames of 480p."""
    from diffusers import WanTransformer3DModel

    video, heads, inner = setup.pick(((21, 60, 104), 40, 13824), ((2, 4, 4), 1, 96))
    model: Any = WanTransformer3DModel(num_layers=setup.depth, num_attention_heads=heads, ffn_dim=inner)
    model.bfloat16()
    inputs = _noise(1, 16, *video), torch.tensor([500]), _noise(1, setup.pick(512, 8), 4096)
    setup.convert(model.blocks)
    setup.compile(model.blocks)
    return model, lambda: model(*inputs).sample


def vit(setup: Setup) -> Built:
    """timm's ViT-L/16, with fp32 weights under autocast."""
    import timm

    batch, side, width = setup.pick((128, 224, 1024), (2, 32, 64))
    model: Any = timm.create_model("vit_large_patch16_224", depth=setup.depth, img_size=side, embed_dim=width)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    setup.convert(model.blocks)
    setup.compile(model.blocks)

    def forward() -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return F.cross_entropy(model(images), labels)

    return model, forward
