"""Small checkpoints, as other projects write them, and what is in their files."""

import json
import re
import shutil
from unittest import mock

import pytest
import torch

from fp8_inductor.weights.layer import StoredWeight
from tests.support.blocks import E4M3, expanded
from tests.workflows.common import VOCABULARY, language_model

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

IDS = torch.arange(1, 49).view(2, 24) * 7 % VOCABULARY
_SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
MODELS = {
    "llama": {"tie_word_embeddings": True, "num_hidden_layers": 2},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 12, "num_experts_per_tok": 12},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
}


def small(kind="llama", dtype=torch.bfloat16, **config):
    """Every expert gets every token, so that rounding cannot change the routing."""
    return language_model(kind, dtype, **_SIZES | MODELS.get(kind, {}) | config).eval()


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def stored(model):
    """The block of each stored weight, by its key."""
    layers = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, StoredWeight)]
    return {f"{path}.{name}": layer.quantized(name).block for path, layer in layers for name in layer.stored_names}


def assert_same_state(got, want):
    got, want = got.state_dict(), want.state_dict()
    assert got.keys() == want.keys()
    assert not [
        key for key in want if got[key].dtype != want[key].dtype or not got[key].float().equal(want[key].float())
    ]


def tensors(folder):
    return {key: held for file in folder.glob("*.safetensors") for key, held in safetensors.load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewritten(source, folder, change):
    """A copy, after `change(tensors, config)`."""
    state, config = tensors(source), config_of(source)
    change(state, config)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantized(source, folder, dtype=torch.bfloat16):
    """The plain model that transformers builds from each tensor's bytes times its scales."""

    def expand(state, config):
        del config["quantization_config"]
        for name in [name for name in state if re.search("_scale(_inv)?$", name)]:
            scale, key = state.pop(name), re.sub("_scale(_inv)?$", "", name)
            if key in state:
                assert state[key].dtype == E4M3
                state[key] = expanded(state[key], scale)

    return transformers.AutoModelForCausalLM.from_pretrained(rewritten(source, folder, expand), dtype=dtype)


def write_compressed_tensors(model, folder, preset):
    """That package rounds, names and describes the weights. Scales come from its own function for a range."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        peak = layer.weight.detach().abs().unflatten(1, (columns, -1)).unflatten(0, (rows, -1)).amax((1, 3))
        layer.weight_scale.data = calculate_qparams(-peak, peak, scheme.weights)[0].view_as(layer.weight_scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def fine_grained(model, folder, **settings):
    """After transformers' own quantiser. It asks for a GPU, though only its matmuls need one."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model.save_pretrained(folder)
    config = transformers.FineGrainedFP8Config(**settings)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")
