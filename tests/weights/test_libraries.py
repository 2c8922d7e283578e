"""Stored layers under peft, diffusers and accelerate. tests/workflows/ranks.py has DDP and FSDP2."""

import copy
import warnings

import pytest
import torch
from torch import nn

from fp8_inductor import quantize_weights
from tests.support.blocks import E4M3, store_in_blocks
from tests.support.yardstick import error
from tests.weights.checkpoints import IDS, assert_same_state, logits, small, stored, transformers


def size(model):
    return sum(held.nbytes for held in (*model.parameters(), *model.buffers()))


def resident(model):
    return [name for name, held in model.named_parameters() if not held.is_meta]


def classifier():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=96, **sizes))


@pytest.mark.parametrize("order", ["store first", "skip it", "store last"])
def test_a_head_that_peft_trains_whole_learns_or_is_refused_by_name(order):
    peft = pytest.importorskip("peft")
    base = classifier()
    if order != "store last":
        quantize_weights(base, skip=["classifier"] * (order == "skip it"))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    if order == "store first":
        with pytest.raises(RuntimeError, match=r"classifier\.dense is stored in FP8, .* Name it in `skip`"):
            model(IDS)
        return
    if order == "store last":
        quantize_weights(model)
    model(IDS, labels=torch.tensor([0, 1])).loss.backward()
    assert base.classifier.modules_to_save.default.dense.weight.grad.any() and len(stored(model)) >= 6


def flux(version=""):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 32}
    sizes |= {"attention_head_dim": 16, "num_attention_heads": 2}
    own = {"axes_dims_rope": (4, 4, 4, 4)} if version else {"axes_dims_rope": (4, 4, 8), "pooled_projection_dim": 32}
    torch.manual_seed(0)
    return getattr(diffusers, f"Flux{version}Transformer2DModel")(**sizes | own)


def denoised(model):
    torch.manual_seed(0)
    inputs = (torch.randn(1, 8, 16), torch.randn(1, 4, 32), torch.randn(1, 32), torch.ones(1))
    with torch.no_grad():
        return model(*inputs, torch.zeros(8, 3), torch.zeros(4, 3)).sample


def test_a_flux_pipeline_loads_a_lora_and_offloads_it():
    pytest.importorskip("peft")
    names = ("scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    key = "transformer.transformer_blocks.0.attn.to_v.lora_{}.weight"
    lora = {key.format("A"): torch.randn(4, 32), key.format("B"): torch.randn(32, 4)}
    model, plain = quantize_weights(flux()), flux()
    before = denoised(model)
    for each in (plain, model):
        pipeline = pytest.importorskip("diffusers").FluxPipeline(transformer=each, **dict.fromkeys(names))
        pipeline.load_lora_weights(dict(lora))
    got = denoised(model)
    assert 0 < error(got, denoised(plain)) < 0.08 < 0.2 < error(got, before)
    pipeline.enable_sequential_cpu_offload(device="cpu")
    assert not resident(model)


def test_a_models_dtype_is_never_that_of_the_bytes():
    model = quantize_weights(flux("2").bfloat16())  # which has no biases
    assert model.dtype == torch.bfloat16 and model.float().dtype == torch.float32
    without_marker = {key: held for key, held in model.state_dict().items() if key != "stored_dtype"}
    fresh = quantize_weights(flux("2").to("meta"))
    fresh.load_state_dict(without_marker, assign=True)
    assert_same_state(fresh, model)


@pytest.mark.parametrize("store", [quantize_weights, store_in_blocks])
def test_accelerate_offloads_the_bytes(store):
    model = store(small("mixtral"))
    want = logits(model)
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    assert torch.equal(logits(model), want) and not resident(model)


def test_a_llama_that_is_built_without_weights_loads_and_runs():
    model = quantize_weights(small())
    with pytest.importorskip("accelerate").init_empty_weights():
        fresh = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    fresh.tie_weights()
    quantize_weights(fresh).load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(logits(fresh.eval()), logits(model))


def test_qwen3_30b_takes_about_half():
    sizes = {"num_hidden_layers": 48, "head_dim": 128}  # the rest are the defaults
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3MoeConfig(**sizes), dtype=torch.bfloat16
        )
    assert round(size(model) / 1e9, 1) == 61.1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert round(size(quantize_weights(model)) / 1e9, 1) == 31.3


def test_it_warns_where_most_of_a_model_is_not_stored():
    model = nn.ModuleDict({"small": nn.Linear(64, 64), "large": nn.Conv1d(64, 64, 9)})
    with pytest.warns(UserWarning, match=r"Only 10% .* the rest is large\.weight"):
        quantize_weights(model)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1.0])
def test_bad_scales_in_the_last_layer_are_refused_with_nothing_changed(bad):
    model = quantize_weights(small())
    before, state = copy.deepcopy(model), quantize_weights(small(seed=1)).state_dict()
    state["model.layers.1.mlp.down_proj.weight_scale"][5] = bad
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.down_proj\.weight_scale holds NaN"):
        model.load_state_dict(state, strict=False)
    assert_same_state(model, before)


def test_a_plain_model_refuses_stored_weights_even_when_not_strict():
    with pytest.raises(RuntimeError, match=r"size mismatch for .*q_proj\.weight"):
        small().load_state_dict(quantize_weights(small()).state_dict(), strict=False)


def test_the_first_formats_experts_were_plain_and_still_load():
    old = quantize_weights(small("mixtral", seed=1), skip=["experts"])
    state = {key: held for key, held in old.state_dict().items() if held.numel()}
    state |= {key: held.view(torch.uint8) for key, held in state.items() if held.dtype == E4M3}
    state |= {key: torch.tensor(1, dtype=torch.int32) for key in state if key.endswith("_format")}
    model = quantize_weights(small("mixtral"))
    with pytest.warns(UserWarning, match="experts are plain"):
        model.load_state_dict(state)
    assert_same_state(model, old)
    assert torch.equal(logits(model), logits(old))
