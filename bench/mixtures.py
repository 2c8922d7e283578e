"""Mixtures of experts that no kernel was tuned on, and routing that favours one expert. Builders for `bench.whole`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench import whole_models as models

# The published widths, with 32 of the 256 routed experts: one rank's share of eight. A whole layer is 23 GB.
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "n_routed_experts": 32, "first_k_dense_replace": 0}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_local_experts": 32}
_TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_TINY_BY_TYPE = {"deepseek_v3": {"moe_intermediate_size": 32, **_LATENT}, "gpt_oss": {"head_dim": 16}}
_VOCABULARY = 16384  # There is no head, so it only has to make tokens differ.


def layers(config: dict[str, Any], shape: tuple[int, int], train: bool, setup: models.Setup) -> models.Built:
    """Widths that `config` leaves out are transformers' defaults, which are the published ones."""
    from transformers import AutoConfig, AutoModel

    sizes = setup.pick({}, _TINY | _TINY_BY_TYPE[config["model_type"]])
    rest = {"num_hidden_layers": setup.depth, "vocab_size": _VOCABULARY, "use_cache": False}
    model = AutoModel.from_config(AutoConfig.for_model(**config, **sizes, **rest), dtype=torch.bfloat16)
    ids = torch.randint(_VOCABULARY, setup.pick(shape, (2, 19)))
    setup.convert(model.layers)
    setup.compile(model.layers)

    def forward() -> Tensor:
        hidden = model(input_ids=ids).last_hidden_state
        return models.stand_in_loss(hidden) if train else hidden

    return model, forward


def _favour_the_first(every: int, _: nn.Module, __: Any, routing: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A hook on a router. One token in `every` gives up its last choice for expert 0, unless it chose that anyway."""
    *rest, choices = routing
    is_due = torch.arange(len(choices), device=choices.device)[:, None] % every == 0
    last = choices[:, -1:].masked_fill(is_due & (choices != 0).all(-1, keepdim=True), 0)
    return *rest, torch.cat([choices[:, :-1], last], -1)


def skewed(config: dict[str, Any], shape: tuple[int, int], every: int, setup: models.Setup) -> models.Built:
    model, forward = models.by_block(config, shape, "loss", setup)
    for layer in model.get_submodule("model.layers").children():
        layer.get_submodule("mlp.gate").register_forward_hook(partial(_favour_the_first, every))
    return model, forward


# By name: the builder, the depth, and whether it trains.
WORKLOADS = {
    "deepseek_v3_train": (partial(layers, DEEPSEEK_V3, (2, 4096), True), 3, True),
    "deepseek_v3_prefill": (partial(layers, DEEPSEEK_V3, (2, 4096), False), 3, False),
    # transformers spells out gpt-oss's attention, for its sinks. Short sequences keep the scores small.
    "gpt_oss_train": (partial(layers, GPT_OSS_20B, (32, 512), True), 4, True),
    "gpt_oss_prefill": (partial(layers, GPT_OSS_20B, (32, 512), False), 4, False),
    # One expert of 128 takes half of the tokens, which is 8 times its share.
    "qwen3_moe_skewed": (partial(skewed, models.QWEN3_30B, (4, 4096), 2), 6, True),
    # One expert of 8 takes half of the rows: one of every token's two choices.
    "mixtral_skewed": (partial(skewed, models.MIXTRAL, (4, 4096), 1), 3, True),
}
