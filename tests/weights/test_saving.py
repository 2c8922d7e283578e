"""save_pretrained after quantize_weights: what is in the files, and what other readers make of them."""

import copy
import json
import pickle
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import fp8_inductor
from fp8_inductor.cli.quantizing import quantize
from fp8_inductor.weights.hub.loading import without_weights
from tests.support.blocks import E4M3, store_in_blocks
from tests.support.yardstick import Yardstick, error
from tests.weights import checkpoints
from tests.weights.checkpoints import IDS, assert_same_state, config_of, logits, small, stored, tensors, transformers

STORE = {"row": fp8_inductor.quantize_weights, "block": store_in_blocks}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A ship's carpenter kept a diary of the voyage, and wrote in it every evening after the lamps were lit. " * 2


@pytest.mark.parametrize("block", STORE)
@pytest.mark.parametrize("kind", checkpoints.MODELS)
def test_a_sharded_export_has_the_published_keys_and_loads_back(tmp_path, kind, block):
    small(kind).save_pretrained(tmp_path / "plain")
    model = STORE[block](small(kind))
    model.save_pretrained(tmp_path / "fp8", max_shard_size="300KB")
    assert not hasattr(model.config, "quantization_config")
    plain, written = tensors(tmp_path / "plain"), tensors(tmp_path / "fp8")
    in_fp8 = {key for key, held in written.items() if held.dtype == E4M3}
    left = {key for key, held in plain.items() if held.dim() == 2} - in_fp8
    assert {key.split(".")[-2] for key in left} <= {"embed_tokens", "lm_head", "gate"}
    assert written.keys() == plain.keys() | {key + "_scale" for key in in_fp8}
    index = json.loads((tmp_path / "fp8" / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == written.keys() and len(set(index.values())) > 1
    ignored = {key.removesuffix(".weight") for key in left} - {"model.embed_tokens"} | {"lm_head"}
    assert set(config_of(tmp_path / "fp8")["quantization_config"]["ignore"]) == ignored
    assert_same_state(fp8_inductor.from_pretrained(tmp_path / "fp8"), model)


def test_layers_that_vllm_fuses_are_all_in_fp8_or_all_ignored(tmp_path):
    model = fp8_inductor.quantize_weights(small(), skip=["layers.0.self_attn.k_proj"])
    with pytest.warns(UserWarning, match="2 weights, .* are not written in FP8"):
        model.save_pretrained(tmp_path)
    names = [f"model.layers.0.self_attn.{name}_proj" for name in ("k", "q", "qkv", "v")]
    assert config_of(tmp_path)["quantization_config"]["ignore"] == ["lm_head", *names]
    again = fp8_inductor.from_pretrained(tmp_path)
    assert len(stored(again)) == 11 and torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    ("kind", "skip", "path"),
    [("mixtral", ["experts"], "block_sparse_moe"), ("qwen3_moe", ["experts"], "mlp"), ("gpt_oss", [], "mlp")],
)
@pytest.mark.filterwarnings("ignore:.*not written in FP8")
def test_plain_experts_are_ignored_by_the_names_that_servers_ask_about(tmp_path, kind, skip, path):
    """Otherwise those load them as FP8 bytes, with no scales."""
    model = small(kind, num_local_experts=4, num_experts_per_tok=2)
    model.save_pretrained(tmp_path / "source")
    fp8_inductor.quantize_weights(model, skip=skip).save_pretrained(tmp_path / "saved")
    quantize(str(tmp_path / "source"), tmp_path / "command", skip, 2, None)
    for folder in (tmp_path / "saved", tmp_path / "command"):
        ignore = set(config_of(folder)["quantization_config"]["ignore"])
        assert {f"model.layers.0.{path}.experts.0.{name}_proj" for name in ("gate", "up", "down")} <= ignore
        assert stored(without_weights(str(folder))) == stored(fp8_inductor.from_pretrained(folder))


def test_the_rarer_kind_of_scales_lists_the_layers_that_servers_fuse(tmp_path):
    """SGLang would take them for one of the other kind's `Linear`."""
    fp8_inductor.quantize_weights(store_in_blocks(small(), skip=["0.self_attn"])).save_pretrained(tmp_path)
    groups = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    names = [f"model.layers.0.self_attn.{name}_proj" for name in ("k", "o", "q", "qkv", "v")]
    assert {each["weights"]["strategy"]: each["targets"] for each in groups} == {"block": ["Linear"], "channel": names}


def test_no_ignored_name_is_part_of_the_name_of_a_layer_in_fp8(tmp_path):
    """SGLang would ignore both."""
    model = small()
    model.model.layers[0].mlp.gate = torch.nn.Linear(256, 3)
    fp8_inductor.quantize_weights(model).save_pretrained(tmp_path)
    assert config_of(tmp_path)["quantization_config"]["ignore"] == ["lm_head", r"re:model\.layers\.0\.mlp\.gate$"]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_what_the_format_cannot_hold_is_written_as_its_values(tmp_path, kind):
    model = fp8_inductor.quantize_weights(small(kind, num_local_experts=4))
    with pytest.warns(UserWarning, match="not written in FP8"):
        model.save_pretrained(tmp_path)
    readers = [fp8_inductor, *[transformers.AutoModelForCausalLM] * (kind == "gpt2")]
    for again in (reader.from_pretrained(tmp_path) for reader in readers):
        assert all(torch.equal(attrgetter(key)(again), attrgetter(key)(model)) for key in stored(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(tmp_path, duplicate):
    model = duplicate(fp8_inductor.quantize_weights(small()))
    model.model.layers[0].mlp.up_proj.weight_scale.mul_(2)
    model.save_pretrained(tmp_path)
    assert_same_state(fp8_inductor.from_pretrained(tmp_path), model)


def assert_others_read(models, ids, folder):
    """In a process without this package. It rounds activations to FP8, so the yardstick bounds the difference."""
    pytest.importorskip("compressed_tensors")
    for name in models:
        torch.save(ids[name], folder / name / "ids.pt")
    command = [sys.executable, Path(__file__).with_name("other_reader.py"), *(folder / name for name in models)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    for name, model in models.items():
        with torch.no_grad():
            want = model.float()(ids[name]).logits
            with Yardstick(lambda a, b, head=model.config.vocab_size: a.dim() > 2 or b.size(-1) == head):
                yardstick = error(model(ids[name]).logits, want)
        got = error(torch.load(folder / name / "logits.pt"), want)
        print(f"{name}: {got:.4f} off, and the yardstick {yardstick:.4f}")
        assert 0 < got <= yardstick, name


@pytest.mark.pretrained
def test_transformers_and_compressed_tensors_get_our_logits(tmp_path):
    models = {kind: fp8_inductor.quantize_weights(small(kind)) for kind in checkpoints.MODELS}
    models["blocks"] = store_in_blocks(small())
    models["plain_experts"] = fp8_inductor.quantize_weights(small("qwen3_moe"), skip=["experts"])
    models["plain_mixtral"] = fp8_inductor.quantize_weights(small("mixtral"), skip=["experts"])
    models["both_scales"] = fp8_inductor.quantize_weights(store_in_blocks(small(), skip=["0.self_attn"]))
    ids = dict.fromkeys([*models, "command"], IDS)
    models["smol"] = fp8_inductor.from_pretrained(SMOL)
    ids["smol"] = transformers.AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids
    assert len(stored(models["smol"])) == 210
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    small("mixtral").save_pretrained(tmp_path / "source")
    quantize(str(tmp_path / "source"), tmp_path / "command", (), 0.0003, None)
    assert_others_read(models | {"command": fp8_inductor.quantize_weights(small("mixtral"))}, ids, tmp_path)
