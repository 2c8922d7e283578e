"""quantize_weights: what it stores, what it leaves, and that a stored model still behaves as a model."""

import copy
import logging
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from fp8_inductor.stored import quantize_weights
from fp8_inductor.weights.layer import StoredWeight

KEYS = ("weight_fp8", "weight_scale", "weight_format")


def mlp(seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64, bias=False)).to(dtype)


def tokens(dtype=torch.bfloat16):
    return torch.randn(32, 64, generator=torch.Generator().manual_seed(9)).to(dtype)


def stored_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, StoredWeight)]


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def language_model(model_type, **sizes):
    transformers = pytest.importorskip("transformers")
    sizes |= {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 256}
    config = transformers.AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_channel_keeps_its_precision_and_the_original_is_released(dtype):
    model = mlp(dtype=dtype)
    model[0].weight.data *= torch.logspace(-2, 3, 128, dtype=dtype)[:, None]
    model[0].weight.data[5] = 0
    want, original = model[0].weight.detach().clone(), weakref.ref(model[0].weight)
    assert quantize_weights(model) is model
    layer = model[0]
    assert original() is None and isinstance(layer, nn.Linear)
    assert (layer.weight_fp8.dtype, layer.weight_fp8.shape) == (torch.float8_e4m3fn, (128, 64))
    assert (layer.weight_scale.dtype, layer.weight_scale.shape) == (torch.float32, (128, 1))
    assert torch.equal(
        layer.weight, (layer.weight_fp8.view(torch.float8_e4m3fn).float() * layer.weight_scale).to(dtype)
    )
    assert all(0.01 < error(layer.weight[row], want[row]) < 0.04 for row in range(128) if row != 5)
    assert not layer.weight[5].any()


def test_it_runs_eagerly_and_passes_gradients_even_if_stored_under_inference_mode():
    plain, model = mlp(), mlp()
    with torch.inference_mode():
        quantize_weights(model)
    assert not model[0].weight_fp8.is_inference()
    x, x_plain = tokens().requires_grad_(), tokens().requires_grad_()
    y, y_plain = model(x), plain(x_plain)
    y.backward(tokens())
    y_plain.backward(tokens())
    assert type(y) is torch.Tensor
    for got, want in ((y, y_plain), (x.grad, x_plain.grad), (model[0].bias.grad, plain[0].bias.grad)):
        assert 0.005 < error(got, want) < 0.05


@pytest.mark.internals
def test_a_traced_graph_takes_the_bytes_through_the_dequantize_op():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    model = quantize_weights(mlp())
    assert torch.equal(torch.compile(model, backend=record, fullgraph=True)(tokens()), model(tokens()))
    calls = [node for node in graphs[0].graph.nodes if "fp8_inductor.dequantize" in str(node.target)]
    assert [[argument.op for argument in call.args[:2]] for call in calls] == [["placeholder"] * 2] * 2


def test_a_second_call_changes_nothing_and_can_store_what_was_skipped():
    model = quantize_weights(mlp(), skip="2")
    assert stored_names(model) == ["0"]
    data = model[0].weight_fp8
    quantize_weights(model)
    assert stored_names(model) == ["0", "2"] and model[0].weight_fp8 is data


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.float, lambda model: model.type(torch.float16)])
def test_a_cast_changes_the_weights_dtype_and_not_what_is_stored(cast):
    before, model = quantize_weights(mlp()), cast(quantize_weights(mlp()))
    dtype = model[0].bias.dtype
    assert model[2].weight.dtype == model(tokens(dtype)).dtype == dtype != torch.bfloat16
    for name in KEYS[:2]:
        torch.testing.assert_close(getattr(model[2], name), getattr(before[2], name), rtol=0, atol=0)
    moved = model.to("meta", torch.bfloat16)[2]
    assert moved.weight_fp8.is_meta and moved.weight_scale.is_meta and moved.weight_scale.dtype == torch.float32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_equal_and_independent(duplicate):
    model = quantize_weights(mlp())
    clone, want = duplicate(model), model(tokens())
    assert type(clone[0]) is type(model[0]) and torch.equal(clone(tokens()), want)
    clone[0].weight_scale.zero_()
    duplicate(model[0].weight).zero_()
    assert torch.equal(model(tokens()), want)


def test_a_safetensors_checkpoint_loads_strictly_also_into_a_model_without_memory(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = quantize_weights(mlp())
    assert set(model.state_dict()) == {"0.bias", *(f"{layer}.{key}" for layer in "02" for key in ("weight", *KEYS))}
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    state = safetensors.load_file(tmp_path / "model.safetensors")
    for fresh, assign in ((mlp(seed=1), False), (mlp(seed=1).to("meta"), True)):
        quantize_weights(fresh).load_state_dict(state, assign=assign)
        assert torch.equal(fresh(tokens()), model(tokens()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"0.weight_format": torch.tensor(3)}, "0.weight_format is 3.*only formats 1 to 2"),
        (lambda state: mlp().state_dict(), "0.weight is a plain weight"),
        (lambda state: state | {"0.weight_scale": state["0.weight_scale"].half()}, "must be torch.float32"),
        (lambda state: state | {"0.weight_fp8": state["0.weight_fp8"].t()}, r"must be torch.float8_e4m3fn \[128, 64\]"),
        (lambda state: {key: value for key, value in state.items() if "scale" not in key}, "has no 0.weight_scale"),
    ],
)
def test_a_wrong_checkpoint_is_refused_even_when_not_strict(spoil, message):
    model = quantize_weights(mlp(seed=1))
    before = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(spoil(quantize_weights(mlp()).state_dict()), strict=False)
    assert torch.equal(model[0].weight, before)


def test_a_layer_that_was_stored_on_its_own_loads_too():
    layer, fresh = (quantize_weights(mlp(seed)[0]) for seed in range(2))
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(tokens()), layer(tokens()))


def test_a_partial_checkpoint_names_the_missing_keys():
    result = quantize_weights(mlp()).load_state_dict({"0.bias": torch.zeros(128)}, strict=False)
    assert set(result.missing_keys) == {f"{layer}.{key}" for layer in "02" for key in KEYS}


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += 1",
        "layer.weight.data = torch.zeros(128, 64)",
        "layer.weight.data.copy_(torch.zeros(128, 64))",
        "layer.weight.detach().T[3].zero_()",
        "layer.weight.chunk(2)[1].mul_(2)",
        "layer.weight[0] = 0",
        "layer.weight = nn.Parameter(torch.zeros(128, 64))",
        "layer.weight.requires_grad = True",
        "layer.weight.requires_grad_()",
        "layer.reset_parameters()",
        "torch.zeros(128, 64, dtype=torch.bfloat16, out=layer.weight)",
        "torch.ops.aten.add_.Tensor(layer.weight, 1)",
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_would_be_lost_raises(write, mode):
    layer = quantize_weights(mlp())[0]
    with mode(), pytest.raises(RuntimeError, match="stored in FP8"):
        exec(write, {"layer": layer, "torch": torch, "nn": nn})


def test_reading_and_freezing_are_not_writes():
    layer = quantize_weights(mlp())[0]
    layer.weight.requires_grad = False
    assert not layer.weight.requires_grad_(False).requires_grad
    target = torch.zeros(128, 64, dtype=torch.bfloat16).copy_(layer.weight)
    assert torch.equal(target.mul_(2), layer.weight.clone().mul_(2))


@pytest.mark.internals
@pytest.mark.parametrize("backend", [None, "fp8"])
def test_unfreezing_the_whole_model_trains_all_but_the_stored_weights(backend, graphs):
    frozen, model = quantize_weights(mlp()), quantize_weights(mlp()).requires_grad_(False)
    run = torch.compile(model, backend=backend, options={"fp8.force": True}) if backend else model
    model.requires_grad_()
    run(tokens()).backward(tokens())
    frozen(tokens()).backward(tokens())
    assert error(model[0].bias.grad, frozen[0].bias.grad) < 0.06 and model[0].weight_fp8.grad is None
    assert not backend or graphs.fp8_matmuls == 3
    model.requires_grad_()
    with pytest.warns(UserWarning, match="stay frozen"):
        assert [name for name, held in model.named_parameters() if held.requires_grad] == ["0.bias"]


def test_exclusions_go_by_structure_and_give_reasons():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(256, 64),
            "positions": nn.Embedding(128, 64),
            "swiglu": nn.ModuleDict({"gate": nn.Linear(64, 128), "down": nn.Linear(128, 64)}),
            "moe": nn.ModuleDict({"gate": nn.Linear(64, 16), "experts": nn.ModuleList([nn.Linear(64, 64)])}),
            "pair": nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 64)),
            "lora_A": nn.Linear(64, 32),
            "odd": nn.Linear(100, 64),
            "tied": nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)),
            "wide": nn.Linear(64, 64),
            "output": nn.Linear(64, 256),
        }
    ).bfloat16()
    model.tied[1].weight = model.tied[0].weight
    model.swiglu["again"] = model.swiglu.down
    model.wide.float()
    with mock.patch.object(logging.getLogger("fp8_inductor.stored"), "info") as info:
        quantize_weights(model)
    assert stored_names(model) == ["swiglu.gate", "swiglu.down", "moe.experts.0"]
    reasons = dict(call.args[1:] for call in info.call_args_list)
    expected = {"moe.gate": "router", "pair.0": "adapter", "pair.1": "adapter", "lora_A": "adapter", "odd": "16"}
    expected |= {"tied.0": "tied", "tied.1": "tied", "normed": "not a plain", "wide": "fp32", "output": "head"}
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items())


def test_it_warns_of_a_pattern_that_matches_nothing_and_of_storing_nothing():
    with pytest.warns(UserWarning, match="'dwon' matches no linear"):
        assert stored_names(quantize_weights(mlp(), skip=iter(["dwon", "0"]))) == ["2"]
    with pytest.warns(UserWarning, match="no layer to store"):
        quantize_weights(nn.Linear(100, 50))


def test_bad_input_changes_nothing():
    model = mlp()
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        quantize_weights(model.state_dict())
    for skip in ([model[0]], None, model):
        with pytest.raises(TypeError, match="globs of module names"):
            quantize_weights(model, skip=skip)
    model[2].weight.data[3, 3] = float("inf")
    with pytest.raises(ValueError, match="weight of 2 holds NaN or infinity"):
        quantize_weights(model)
    assert stored_names(model) == []


def test_gpt2_stores_its_conv1d_by_output_channel_and_saves(tmp_path):
    model, ids = language_model("gpt2"), torch.arange(32)[None]
    want = model(ids).logits
    quantize_weights(model)
    assert [name.rpartition(".")[2] for name in stored_names(model)] == ["c_attn", "c_proj", "c_fc", "c_proj"]
    layer = model.transformer.h[0].mlp.c_fc
    assert layer.weight.shape == (64, 256) and layer.weight_fp8.shape == (256, 64) and layer.weight_fp8.is_contiguous()
    assert 0.001 < error(model(ids).logits, want) < 0.05
    model.save_pretrained(tmp_path)
    fresh = quantize_weights(language_model("gpt2"))
    pytest.importorskip("safetensors.torch").load_model(fresh, tmp_path / "model.safetensors")
    assert torch.equal(fresh(ids).logits, model(ids).logits)


@pytest.mark.parametrize("store_first", [True, False])
def test_lora_learns_on_a_stored_base_and_a_merge_is_refused(store_first):
    peft = pytest.importorskip("peft")
    base, ids = language_model("llama", intermediate_size=128), torch.arange(32)[None]
    if store_first:
        quantize_weights(base)
    model = quantize_weights(peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"])))
    assert len(stored_names(model)) == 7
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2)
    first = model(ids, labels=ids).loss
    first.backward()
    optimizer.step()
    trained = model(ids, labels=ids).loss
    assert trained < first
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="Merge adapters"):
            model.merge_adapter(safe_merge=safe_merge)
    assert model(ids, labels=ids).loss == trained


@pytest.mark.slow
def test_an_exported_model_runs_without_this_package(tmp_path):
    model = quantize_weights(nn.Sequential(nn.Linear(64, 129), nn.ReLU(), nn.Linear(129, 32)).bfloat16())
    x = torch.randn(5, 64).bfloat16()
    programs = [torch.export.export(model, (x,), strict=strict) for strict in (True, False)]
    for program in programs:
        assert "fp8_inductor." not in program.graph_module.code and torch.equal(program.module()(x), model(x))
        assert sum(tensor.dtype == torch.float8_e4m3fn for tensor in program.state_dict.values()) == 2
    package = torch._inductor.aoti_compile_and_package(programs[1], package_path=str(tmp_path / "model.pt2"))
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x), rtol=0.02, atol=0.01)
