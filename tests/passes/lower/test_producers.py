import pytest
import torch
import torch.nn.functional as F

from fp8_inductor.passes.match.producers import producer
from tests.support.bound_graphs import Traced, tiny_model
from tests.support.bound_layers import ACTIVATIONS, NEAR_MISSES, NORMS, SOFTMAXES


def tensor(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device, requires_grad=True)


def both_ways(function, *inputs):
    traced = Traced(function, inputs)
    return producer(traced.output), producer(traced.grad)


@pytest.mark.internals_sample
@pytest.mark.parametrize("spelling", ACTIVATIONS)
def test_activation_through_dropout_and_views(spelling):
    name, function = ACTIVATIONS[spelling]
    found = both_ways(lambda x: F.dropout(function(x.view(2, 2, 8)), 0.1).flatten(0, 1).float(), tensor(4, 8))
    assert found == (name, f"{name}_backward")


@pytest.mark.internals_sample
@pytest.mark.parametrize(("function", "name"), [(F.silu, "swiglu"), (F.gelu, "geglu")])
def test_gated_unit(function, name):
    def chunked(x):
        gate, up = x.chunk(2, -1)
        return function(gate) * up

    expected = name, f"{name}_backward"
    assert both_ways(lambda gate, up: function(gate) * up, tensor(4, 8), tensor(4, 8)) == expected
    assert both_ways(lambda up, gate: up * function(gate), tensor(4, 8), tensor(4, 8)) == expected
    assert both_ways(chunked, tensor(4, 8)) == expected


@pytest.mark.internals
@pytest.mark.parametrize("spelling", NORMS)
def test_norm_on_a_residual_stream(spelling):
    name, function = NORMS[spelling]

    def block(x, residual, weight, bias):
        total = x + residual
        return function(total, weight, bias), total

    assert both_ways(block, tensor(2, 4, 8), tensor(2, 4, 8), tensor(8), tensor(8)) == (name, f"{name}_backward")


@pytest.mark.internals
def test_rms_norm_as_cuda_decomposes_it():
    inputs = tensor(4, 8, device="meta"), tensor(8, device="meta")
    found = both_ways(lambda x, weight: torch.ops.aten._fused_rms_norm(x, [8], weight, 1e-6)[0], *inputs)
    assert found == ("rms_norm", "rms_norm_backward")


@pytest.mark.internals
@pytest.mark.parametrize("spelling", SOFTMAXES)
def test_softmax(spelling):
    assert both_ways(SOFTMAXES[spelling], tensor(2, 8, 8)) == ("softmax", "softmax_backward")


@pytest.mark.slow
def test_attention_matmul_input_and_other():
    heads = [tensor(1, 2, 4, 8) for _ in range(3)]
    assert both_ways(F.scaled_dot_product_attention, *heads) == ("attention", "attention_backward")
    assert both_ways(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *heads)[0] == "attention"
    assert both_ways(F.linear, tensor(2, 4, 8), tensor(8, 8), tensor(8)) == ("matmul", "matmul_backward")
    assert both_ways(lambda x: x.t().float(), tensor(4, 8)) == ("input", "input")
    assert both_ways(lambda x: x.cumsum(0), tensor(4, 8))[0] == "other"


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_near_miss_is_not_taken_for_a_layer(spelling):
    traced = Traced(NEAR_MISSES[spelling], [torch.zeros(8, 8), torch.zeros(8, 8)])
    assert producer(traced.output) in ("other", "input")
    bound = traced.ranges.bound(traced.output)
    assert bound is None or bound.formula.endswith("row_max(factor)")


def test_llama_block():
    traced = tiny_model("llama", layers=1)
    expected = {
        ("self_attn.q_proj", "forward"): "rms_norm",
        ("self_attn.o_proj", "forward"): "attention",
        ("self_attn.o_proj", "dgrad"): "rms_norm_backward",
        ("mlp.gate_proj", "dgrad"): "swiglu_backward",
        ("mlp.up_proj", "dgrad"): "swiglu_backward",
        ("mlp.down_proj", "forward"): "swiglu",
    }
    assert {key: producer(traced.operand(f"m.layers.0.{key[0]}.weight", key[1])) for key in expected} == expected
