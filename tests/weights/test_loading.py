"""from_pretrained: plain checkpoints, those that other projects wrote in FP8, and those that it must refuse."""

import copy
import json
import shutil

import pytest
import torch

import fp8_inductor
from tests.support.blocks import E4M3, rounded_in_blocks
from tests.weights import checkpoints
from tests.weights.checkpoints import (
    IDS,
    assert_same_state,
    dequantized,
    logits,
    rewritten,
    safetensors,
    small,
    stored,
    tensors,
    transformers,
)

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    checkpoints.fine_grained(small(), folder / "source").save_pretrained(folder / "fp8")
    return folder / "fp8"


def assert_same_weights(model, plain):
    for key, want in plain.named_parameters():
        path, _, name = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(path), name), want), key
    assert torch.equal(logits(model), logits(plain))


@pytest.mark.parametrize("kind", [*checkpoints.MODELS, "gpt2", "gpt_oss"])
def test_a_plain_checkpoint_gives_what_quantize_weights_does(tmp_path, kind):
    extra = {"gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2}}.get(kind, {})
    small(kind, **extra).save_pretrained(tmp_path, max_shard_size="1MB")
    want = fp8_inductor.quantize_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    model = fp8_inductor.from_pretrained(tmp_path)
    assert type(model) is type(want) and not model.training and len(stored(model)) >= 4
    assert_same_state(model, want)
    assert torch.equal(logits(model), logits(want))


@pytest.mark.parametrize(("preset", "block"), [("FP8_DYNAMIC", "row"), ("FP8", "row"), ("FP8_BLOCK", "block")])
def test_what_compressed_tensors_wrote_loads_bit_for_bit(tmp_path, preset, block):
    folder = checkpoints.write_compressed_tensors(small(), tmp_path / "fp8", preset)
    model = fp8_inductor.from_pretrained(folder)
    assert list(stored(model).values()) == [block] * 14
    assert torch.equal(model.get_parameter(UP + "_fp8"), tensors(folder)[UP])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, dequantized(folder, tmp_path / "plain"))


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_what_transformers_quantiser_wrote_loads_bit_for_bit(tmp_path, scales):
    checkpoints.fine_grained(small(), tmp_path / "source", scale_fmt=scales).save_pretrained(tmp_path / "fp8")
    model = fp8_inductor.from_pretrained(tmp_path / "fp8", dtype=torch.float32)
    assert list(stored(model).values()) == ["block"] * 14
    assert_same_weights(model, dequantized(tmp_path / "fp8", tmp_path / "plain", torch.float32))


@pytest.mark.parametrize("one_by_one", [True, False])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_so_do_its_experts(tmp_path, kind, one_by_one):
    theirs = checkpoints.fine_grained(small(kind), tmp_path / "source")
    theirs.save_pretrained(tmp_path / "fp8", save_original_format=one_by_one)
    got, want = (each.model.layers[0].mlp.experts for each in (fp8_inductor.from_pretrained(tmp_path / "fp8"), theirs))
    for name in ("gate_up_proj", "down_proj"):
        data, scale, block = got.quantized(name)
        assert block == "block" and torch.equal(data, getattr(want, name))
        assert torch.equal(scale, getattr(want, name + "_scale_inv"))


def in_blocks(state, config):
    """As DeepSeek and Qwen publish them."""
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[key], state[key + "_scale_inv"] = rounded_in_blocks(state[key])


def test_experts_with_their_own_scales_are_stacked_in_order(tmp_path):
    small("qwen3_moe").save_pretrained(tmp_path / "source")
    folder = rewritten(tmp_path / "source", tmp_path / "fp8", in_blocks)
    model = fp8_inductor.from_pretrained(folder)
    assert list(stored(model).values()) == ["block"] * 6
    assert_same_weights(model, dequantized(folder, tmp_path / "plain"))


def test_scales_may_lack_their_dimensions_of_size_1(tmp_path):
    def squeeze(state, _):
        state |= {key: held.squeeze() for key, held in state.items() if key.endswith("_scale")}

    model = fp8_inductor.quantize_weights(small())
    model.save_pretrained(tmp_path / "source")
    assert_same_state(fp8_inductor.from_pretrained(rewritten(tmp_path / "source", tmp_path / "fp8", squeeze)), model)


def test_stacks_that_lie_the_other_way_round_keep_their_blocks(tmp_path):
    def with_stacks(state, config):
        in_blocks(state, config)
        for key in [key for key in state if key.endswith("_proj")]:
            state[key], state[key + "_scale_inv"] = rounded_in_blocks(state[key])

    small("gpt_oss", num_local_experts=4, intermediate_size=256).save_pretrained(tmp_path / "source")  # one is square
    folder = rewritten(tmp_path / "source", tmp_path / "fp8", with_stacks)
    got, want = (
        each.model.layers[0].mlp.experts
        for each in (fp8_inductor.from_pretrained(folder), dequantized(folder, tmp_path / "plain"))
    )
    assert list(stored(got).values()) == ["block"] * 2
    assert torch.equal(got.gate_up_proj, want.gate_up_proj) and torch.equal(got.down_proj, want.down_proj)


def test_blocks_may_be_cut_at_the_edges(tmp_path):
    small(hidden_size=208, intermediate_size=272, head_dim=48).save_pretrained(tmp_path / "source")
    folder = rewritten(tmp_path / "source", tmp_path / "fp8", in_blocks)
    model = fp8_inductor.from_pretrained(folder)
    assert list(stored(model).values()) == ["block"] * 14
    assert_same_weights(model, dequantized(folder, tmp_path / "plain"))


def test_experts_that_are_joined_in_the_middle_of_a_block_are_rounded_again_with_a_warning(tmp_path):
    small("qwen3_moe", moe_intermediate_size=192).save_pretrained(tmp_path / "source")
    folder = rewritten(tmp_path / "source", tmp_path / "fp8", in_blocks)
    with pytest.warns(UserWarning, match="gate_up_proj, were rounded again"):
        got = fp8_inductor.from_pretrained(folder).model.layers[0].mlp.experts
    want = dequantized(folder, tmp_path / "plain").model.layers[0].mlp.experts
    assert torch.equal(got.down_proj, want.down_proj)
    assert 0 < (got.gate_up_proj - want.gate_up_proj).norm() < 0.03 * want.gate_up_proj.norm()


def test_skipped_layers_are_expanded_and_can_be_trained(published, tmp_path):
    model = fp8_inductor.from_pretrained(published, skip=["layers.1"])
    assert len(stored(model)) == 7
    assert_same_weights(model, dequantized(published, tmp_path / "plain"))
    model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[1].mlp.up_proj.weight.grad.any()


def test_it_takes_another_class_and_transformers_arguments(published):
    kind = transformers.AutoModelForSequenceClassification
    model = fp8_inductor.from_pretrained(published, model_class=kind, num_labels=5, attn_implementation="eager")
    assert model(IDS).logits.shape == (2, 5) and model.config._attn_implementation == "eager"
    body = fp8_inductor.from_pretrained(published, model_class=transformers.LlamaModel)
    assert len(stored(body)) == 14
    assert_same_state(body, model.model)
    with pytest.raises(TypeError, match="does not take quantization_config"):
        fp8_inductor.from_pretrained(published, quantization_config={})


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_device_map_places_the_stored_layers(published, tmp_path, on_disk):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    placing = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path}
    model = fp8_inductor.from_pretrained(published, **placing if on_disk else {"device_map": "auto"})
    assert model.model.layers[1].mlp.up_proj.weight_fp8.is_meta == on_disk
    with torch.no_grad():
        got = model(IDS.to(model.device)).logits
    torch.testing.assert_close(
        got, logits(fp8_inductor.from_pretrained(published)).to(got), rtol=0, atol=0.03 * got.is_cuda
    )


def test_the_first_releases_save_pretrained_is_read(tmp_path):
    model = fp8_inductor.quantize_weights(small())
    state = {key: held.clone() for key, held in model.state_dict().items() if held.numel() and "lm_head" not in key}
    state |= {key: held.view(torch.uint8) for key, held in state.items() if held.dtype == E4M3}
    state |= {key: torch.tensor(1, dtype=torch.int32) for key in state if key.endswith("_format")}
    model.config.save_pretrained(tmp_path)
    safetensors.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_state(fp8_inductor.from_pretrained(tmp_path, dtype=torch.bfloat16), model)


def setting(**changes):
    return lambda _, config: config["quantization_config"].update(changes)


def replacing(key, change):
    return lambda state, _: state.update({key: change(state[key])})


def group(**weights):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"} | weights
    return setting(quant_method="compressed-tensors", config_groups={"group_0": {"weights": weights}})


SCALE, FILE = UP + "_scale_inv", "model.safetensors"
FAULTS = {
    "another method": (setting(quant_method="awq"), "config.json: .* method 'awq'"),
    "integers": (group(type="int", num_bits=4), "config.json: .* 4-bit int"),
    "other blocks": (setting(weight_block_size=[1, 32]), r"config.json: .* blocks of \[1, 32\]"),
    "rotated": (setting(quant_method="compressed-tensors", transform_config={"a": 1}), "config.json: .*transform"),
    "no config": (lambda _, config: config.pop("quantization_config"), f"{FILE}: .*weight is in FP8, but config"),
    "rows in the config": (group(), f"{FILE}: .*_scale_inv has the shape .* for row scales"),
    "ignored": (setting(modules_to_not_convert=[UP.removesuffix(".weight")]), f"{FILE}: {UP} is in FP8, but"),
    "no scale": (lambda state, _: state.pop(SCALE), f"{FILE}: {UP} is in FP8, but its scales are missing"),
    "turned scale": (replacing(SCALE, lambda held: held.T.contiguous()), f"{FILE}: {SCALE} has the shape"),
    "NaN scale": (replacing(SCALE, lambda held: held * torch.nan), f"{FILE}: {SCALE} holds NaN"),
    "NaN bytes": (replacing(UP, lambda held: (held.float() * torch.nan).to(E4M3)), f"{FILE}: {UP} holds NaN"),
    "widened bytes": (replacing(UP, torch.Tensor.bfloat16), f"{FILE}: {UP} is torch.bfloat16 .* has the scales"),
    "e5m2": (replacing(UP, lambda held: held.view(torch.float8_e5m2)), f"{FILE}: {UP} is torch.float8_e5m2"),
    "scales alone": (lambda state, _: state.pop(UP), f"config.json calls for {UP}"),
    "wider config": (lambda _, config: config.update(intermediate_size=512), f"{FILE}: .*mlp.* calls for .*512"),
    "deeper config": (lambda _, config: config.update(num_hidden_layers=3), "config.json calls for model.layers.2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_checkpoint_is_refused_by_file_and_tensor(published, tmp_path, fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        fp8_inductor.from_pretrained(rewritten(published, tmp_path / "wrong", spoil))


def test_a_missing_expert_is_refused(tmp_path):
    def drop(state, config):
        del state["model.layers.0.mlp.experts.3.down_proj.weight"]
        in_blocks(state, config)

    small("qwen3_moe").save_pretrained(tmp_path / "source")
    with pytest.raises(ValueError, match=rf"{FILE}: .*experts.down_proj the shape \[11,"):
        fp8_inductor.from_pretrained(rewritten(tmp_path / "source", tmp_path / "wrong", drop))


def test_a_shard_that_is_cut_short_or_missing_is_named(tmp_path):
    fp8_inductor.quantize_weights(small()).save_pretrained(tmp_path, max_shard_size="300KB")
    name = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][UP]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name} cannot be read, and may be cut short"):
        fp8_inductor.from_pretrained(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"puts model.* in {name}, which is missing"):
        fp8_inductor.from_pretrained(tmp_path)


def test_the_model_outlives_its_files_and_the_callers_config_is_unchanged(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "copy")
    config = transformers.AutoConfig.from_pretrained(folder)
    before = copy.deepcopy(config.to_dict())
    model = fp8_inductor.from_pretrained(folder, config=config)
    want = logits(model)
    (folder / FILE).write_bytes(bytes((folder / FILE).stat().st_size))
    assert torch.equal(logits(model), want) and config.to_dict() == before
