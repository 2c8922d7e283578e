"""LoRA on stored stacks of experts, against LoRA on plain stacks of the same values."""

import copy
import pickle
from operator import attrgetter

import pytest
import torch
from torch import nn

import fp8_inductor
from fp8_inductor import quantize_weights
from fp8_inductor.kernels import ops
from tests.support.blocks import store_in_blocks
from tests.support.yardstick import error, step
from tests.weights.checkpoints import IDS, assert_same_state, logits, small, stored, transformers
from tests.workflows.common import compiled, reasons, rows

peft = pytest.importorskip("peft")

STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {
    "all-linear": {"target_modules": "all-linear"},
    "stacks": STACKS,
    "names": {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    "regex": {"target_modules": r".*\.(q|gate|up|down)_proj"},
    "a linear's weight": {"target_modules": [], "target_parameters": ["q_proj.weight", "experts.down_proj"]},
}
SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "num_experts_per_tok": 3}
EXPERTS = {"qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 3}, "gpt_oss": {"num_local_experts": 3}}


def mixture(kind="qwen3_moe", **config):
    return small(kind, **SIZES | EXPERTS.get(kind, {}) | config)


def pair(kind="qwen3_moe", store=quantize_weights, **config):
    """A stored model, and a plain one with its values."""
    model, plain = store(mixture(kind, **config)), mixture(kind, **config)
    for key in stored(model):
        plain.get_parameter(key).data.copy_(attrgetter(key)(model))
    return model, plain


def config(targets=STACKS, **settings):
    """Both factors are random, so that both get gradients."""
    return peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | copy.deepcopy(targets) | settings)


def adapted(base, targets=STACKS, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(base, config(targets, **settings))


def trainable(model):
    return [(name, held.shape, held.dtype) for name, held in model.named_parameters() if held.requires_grad]


def assert_same_step(model, plain):
    assert trainable(model) == trainable(plain) and any("experts" in name for name, _, _ in trainable(model))
    assert any("experts" in key for key in stored(model))
    got, want = (step(lambda ids, each=each: each(ids).logits, each, IDS) for each in (model, plain))
    assert all(ours.any() and torch.equal(ours, theirs) for ours, theirs in zip(got, want, strict=True))


@pytest.mark.parametrize("store_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "targets"), [*(("qwen3_moe", each) for each in TARGETS), ("mixtral", "all-linear"), ("gpt_oss", "stacks")]
)
def test_the_adapters_and_their_gradients_are_those_of_the_plain_model(kind, targets, store_first):
    base, plain = pair(kind)
    keys = base.state_dict().keys()
    model = (
        adapted(base, TARGETS[targets]) if store_first else quantize_weights(adapted(mixture(kind), TARGETS[targets]))
    )
    assert len(stored(model)) == 6
    assert_same_step(model, adapted(plain, TARGETS[targets]))
    assert all(held.numel() for held in model.parameters()) and model.unload().state_dict().keys() == keys


@pytest.mark.parametrize("store_first", [True, False])
@pytest.mark.parametrize("left", STACKS["target_parameters"])
def test_one_stack_may_stay_plain(left, store_first):
    base, plain = pair(store=lambda model: quantize_weights(model, skip=[left]))
    model = adapted(base) if store_first else quantize_weights(adapted(mixture()), skip=[left])
    assert len(stored(model)) == 5
    assert_same_step(model, adapted(plain))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_other_implementations_of_the_experts_expand_each_stack_once(implementation):
    model, plain = pair()
    for each in (model, plain):
        each.set_experts_implementation(implementation)
    model = adapted(model)
    assert_same_step(model, adapted(plain))
    with torch.profiler.profile() as profile:
        logits(model)
    assert sum(event.name == ops.dequantize.name() for event in profile.events()) == len(stored(model))


@pytest.mark.parametrize(
    "store", [lambda model: model, quantize_weights, store_in_blocks], ids=["plain", "row", "block"]
)
def test_adapters_travel_between_a_loaded_checkpoint_and_the_plain_model(tmp_path, store):
    store(mixture(moe_intermediate_size=128)).save_pretrained(tmp_path / "base")
    base, plain = fp8_inductor.from_pretrained(tmp_path / "base"), mixture(moe_intermediate_size=128)
    for key in stored(base):
        plain.get_parameter(key).data.copy_(attrgetter(key)(base))
    model = adapted(base, TARGETS["all-linear"])
    model.save_pretrained(tmp_path / "adapter")
    assert_same_step(model, peft.PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True))
    again = peft.PeftModel.from_pretrained(fp8_inductor.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    own = fp8_inductor.from_pretrained(tmp_path / "base")
    own.load_adapter(tmp_path / "adapter")  # which keeps adapters in bf16
    assert error(logits(own), logits(model)) < 0.05 < 0.3 < error(logits(own), logits(model.unload()))


def test_a_merge_is_refused_and_works_on_the_base_loaded_plain(tmp_path):
    base = quantize_weights(mixture())
    base.save_pretrained(tmp_path / "base")
    without, model = logits(base), adapted(base)
    want = logits(model)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="Merge adapters"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), want)
    model.save_pretrained(tmp_path / "adapter")
    plain = fp8_inductor.from_pretrained(tmp_path / "base", skip=["*"])
    merged = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter").merge_and_unload()
    assert error(logits(merged), want) < 0.02 < 0.2 < error(without, want)


def test_adapters_are_switched_combined_and_disabled():
    base, plain = pair()
    without, models = logits(base), (adapted(base), adapted(plain))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=8))
        model.set_adapter("other")
    assert_same_step(*models)
    alone = logits(models[0])
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    assert error(*map(logits, models)) < 0.02 < 0.2 < error(logits(models[0]), alone)
    with models[0].disable_adapter():
        assert torch.equal(logits(models[0]), without)


def test_it_is_checkpointed_pickled_and_offloaded():
    model, plain = map(adapted, pair())
    again = pickle.loads(pickle.dumps(model))
    assert_same_state(again, model)
    again.train().gradient_checkpointing_enable()
    assert_same_step(again, plain)
    experts = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    assert pytest.importorskip("accelerate").cpu_offload(experts, "cpu").down_proj_fp8.is_meta
    assert torch.equal(logits(model), logits(plain))


def test_a_call_that_fails_leaves_no_adapter_in_the_weight():
    base = quantize_weights(mixture())
    experts = base.model.layers[0].mlp.experts
    want = experts.down_proj.clone()
    with pytest.raises(TypeError):
        adapted(base).base_model.model.model.layers[0].mlp.experts(torch.ones(1, 64))
    assert torch.equal(experts.down_proj, want)


class Routed(nn.Module):
    """A model's experts under a fixed routing, in which the last one gets no token."""

    def __init__(self, model, checkpointed=False):
        super().__init__()
        self.experts, self.checkpointed = model.base_model.model.model.layers[0].mlp.experts, checkpointed

    def forward(self, x):
        arguments = x, (torch.arange(len(x), device=x.device) % 3 // 2)[:, None], x.new_ones(len(x), 1)
        if self.checkpointed:
            return torch.utils.checkpoint.checkpoint(self.experts, *arguments, use_reentrant=False)
        return self.experts(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "store", "checkpointed"),
    [("qwen3_moe", quantize_weights, False), ("gpt_oss", quantize_weights, True), ("mixtral", store_in_blocks, False)],
)
def test_compiled_the_bytes_run_in_fp8_and_the_adapters_beside_them(device, kind, store, checkpointed):
    model, plain = (Routed(adapted(each, lora_alpha=2), checkpointed) for each in pair(kind, store))
    function, x = compiled(model, fullgraph=True), torch.randn(40, 64, dtype=torch.bfloat16, requires_grad=True)
    got, want = step(function, model, x), step(plain, plain, x)
    assert len(got) == 6 and all(0.005 < error(*each) < 0.08 for each in zip(got, want, strict=True))
    assert sorted((row["role"], row["operands"][1]["producer"]) for row in rows(fp8=True)) == sorted(
        [("forward", "stored"), ("dgrad", "stored")] * 2
    )
    assert {row["reason"] for row in rows(fp8=False)} == {"low-rank adapter"}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(x), got[0])


@pytest.mark.slow
@pytest.mark.parametrize("store_first", [True, False])
def test_all_linear_compiles_as_one_graph_in_a_checkpointed_layer(graphs, store_first):
    """It adapts the router's plain parameter too."""
    base, plain = pair()
    targets = TARGETS["all-linear"]
    model = adapted(base, targets) if store_first else quantize_weights(adapted(mixture(), targets))
    model, plain = (each.base_model.model.model.layers[0].mlp for each in (model, adapted(plain, targets)))
    function = compiled(lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), fullgraph=True)
    x = torch.randn(1, 40, 64, dtype=torch.bfloat16, requires_grad=True)
    got, want = step(function, model, x), step(plain, plain, x)
    assert len(got) == 8 and all(0.002 < error(*each) < 0.08 for each in zip(got, want, strict=True))
    assert graphs.count(ops.grouped_scaled_mm) == 2 * 3  # forward, forward again, and the input's gradient
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(x), got[0]) and torch.equal(model(x), want[0])


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_compiled_an_adapter_far_below_a_step_of_fp8_is_not_rounded_away(graphs, implementation):
    base = quantize_weights(mixture())
    base.set_experts_implementation(implementation)
    model = Routed(adapted(base, STACKS | {"target_parameters": ["experts.down_proj"]}))
    experts, x = model.experts, torch.randn(40, 64, dtype=torch.bfloat16)
    up, function = experts.lora_B.default.weight, compiled(model, fullgraph=True)

    def result(call, gain):
        with torch.no_grad():
            up.copy_(first * gain)
            return call(x).float()

    first = up.detach().clone()
    small_gain = 0.01 / error(result(model, 1), result(model, 0))  # so that it moves the result by 1%
    want = (result(model, 1) - result(model, 0)) * small_gain
    assert error(result(function, small_gain) - result(function, 0), want) < 0.4  # bf16 rounds by 0.2%
    if implementation == "grouped_mm":
        assert graphs.count(ops.grouped_scaled_mm) == 2 * 2
    else:
        assert rows(fp8=True) and any("a cast would round that away" in each for each in reasons().values())


@pytest.mark.slow
def test_a_layer_of_qwen3_30b_is_converted_under_the_default_options():
    with torch.device("meta"):
        sizes = transformers.Qwen3MoeConfig(num_hidden_layers=1, head_dim=128)  # the rest are the defaults
        base = quantize_weights(transformers.AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16))
        block = adapted(base, r=16).base_model.model.model.layers[0].mlp
        x = torch.empty(4, 4096, 2048, dtype=torch.bfloat16, requires_grad=True)
    plan = fp8_inductor.explain(block, (x,), options={"fp8.target": "h100", "fp8.strict": True}, train=True)
    found = [row for row in plan.to_dict()["matmuls"] if row["fp8"]]
    assert [row["operands"][1]["producer"] for row in found] == ["stored"] * 4
