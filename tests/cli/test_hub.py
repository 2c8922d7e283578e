"""Configs that need more than token ids and the default attention."""

import json
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}


def explain(cli, config, **entries):
    config.save_pretrained("model")
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    data = json.loads(cli("explain", "model", "--batch", 2, "--seq", 16, "--json").stdout)
    return [row["module"] for row in data["linears"] if row["fp8"]], " ".join(data["notes"])


def test_both_of_clips_towers_are_planned(cli):
    config = transformers.CLIPConfig(text_config=SIZES, vision_config=SIZES | {"image_size": 64}, projection_dim=32)
    modules, _ = explain(cli, config)
    assert {"text_model.encoder.layers.0.mlp.fc1", "vision_model.encoder.layers.0.mlp.fc1"} <= set(modules)


def test_a_model_with_no_longest_sequence(cli):
    modules, _ = explain(cli, transformers.XLNetConfig(d_model=64, n_layer=1, n_head=2, d_inner=96, vocab_size=320))
    assert "transformer.layer.0.ff.layer_1" in modules


def test_a_vision_tower_that_text_does_not_reach_is_named(cli):
    text, vision = transformers.LlamaConfig(**SIZES), transformers.CLIPVisionConfig(**SIZES)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    modules, notes = explain(cli, config, architectures=["LlavaForConditionalGeneration"])
    assert any(module.endswith("mlp.down_proj") for module in modules)
    assert "vision tower is not covered" in notes and "the plan lacks them" in notes and "vision_tower" in notes


@pytest.mark.parametrize("name", ["flash_attention_2", "someone/some-kernel"])
def test_a_configs_own_attention_kernel_is_never_loaded(cli, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    modules, notes = explain(cli, transformers.LlamaConfig(**SIZES, vocab_size=320), attn_implementation=name)
    assert len(modules) == 7 and f"{name!r} as its attention" in notes
