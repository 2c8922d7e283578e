"""`fp8.attention` through the whole backend."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels.attention import ops, probe
from fp8_inductor.passes.rewrite import attention as rewrite
from tests.support import rotary
from tests.support.attention import ON_HOPPER, kernels_beside_reference
from tests.support.running import through_reference
from tests.support.yardstick import error
from tests.workflows.common import compiled, rows

ON = {"fp8.attention": True}
ALONE = ON | {"fp8.skip": ["qkv", "out"]}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_HOPPER)])
def where(request):
    if request.param == "cpu":
        request.getfixturevalue("graphs")
    return request.param


class Layer(nn.Module):
    """Four heads of queries on two of keys and values, which it repeats as transformers does."""

    def __init__(self, width=64, causal=True):
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(128, 8 * width), nn.Linear(4 * width, 128), causal
        self.gain, self.width = nn.Parameter(1 + torch.randn(width) / 4), width

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(-1, (8, self.width)).split([4, 2, 2], 2)
        q, k = (rotary.rotate_half(rotary.rms_norm(each, cos, sin, self.gain), cos, sin, None) for each in (q, k))
        k, v = (each.transpose(1, 2)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
        result = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=self.causal)
        return self.out(result.transpose(1, 2).flatten(2))

    def inputs(self, batch, tokens):
        angles = torch.randn(tokens, 1, self.width)
        return [each.to(self.gain) for each in (torch.randn(batch, tokens, 128), angles.cos(), angles.sin())]


def attention_rows():
    return fp8_inductor.report().to_dict()["other"]


@torch.no_grad()
def test_one_graph_serves_every_length_and_writes_the_projections_input(where):
    layer = Layer().to(where, torch.bfloat16)
    function = compiled(layer, ON, dynamic=True)
    for batch, tokens in ((2, 200), (3, 513), (5, 131)):
        inputs = layer.inputs(batch, tokens)
        assert 0.02 < error(function(*inputs), layer(*inputs)) < 0.09
    assert [row["fp8"] for row in attention_rows()] == [True]
    (operand, _), *_ = (row["operands"] for row in rows(module="out"))
    assert (operand["scale_source"], operand["bound"], operand["guarded"]) == ("proven", "max|V|", True)


@torch.no_grad()
def test_the_casts_read_the_projections_result_under_dynamic_shapes():
    layer = Layer()
    with kernels_beside_reference() as graphs:
        compiled(layer, ON | {"fp8.scaling": "rowwise"}, dynamic=True)(*layer.inputs(2, 37))
    (node,) = (node for node in graphs.ran if node.target is ops.attention)
    assert node.args[1].meta["val"].size(1) == 2 and error(*graphs.pairs[0]) < 0.004
    assert all(each.op == "placeholder" or each.name.startswith("getitem") for each in graphs.loaded[0])


@torch.no_grad()
def test_attention_alone(graphs):
    layer = Layer(128, causal=False)
    inputs = layer.inputs(2, 150)
    assert 0.01 < error(compiled(layer, ALONE)(*inputs), layer(*inputs)) < 0.04
    assert attention_rows()[0]["fp8"] and not rows(fp8=True)


@torch.no_grad()
def test_a_returned_result_keeps_its_strides(where):
    q, k = torch.randn(2, 3, 70, 64, device=where).half(), torch.randn(2, 3, 33, 64, device=where).half()
    found, expected = (
        each(q, k, k + 0) for each in (compiled(F.scaled_dot_product_attention, ON), F.scaled_dot_product_attention)
    )
    assert found.stride() == expected.stride() and 0.01 < error(found, expected) < 0.045


def test_training_keeps_its_attention_and_its_bits(graphs):
    layer = Layer()
    inputs = layer.inputs(2, 20)
    assert torch.equal(compiled(layer, ON)(*inputs), compiled(layer)(*inputs))
    assert not graphs.count(ops.attention) and "a gradient goes through it" in attention_rows()[0]["reason"]


def test_a_projection_may_be_trained_behind_frozen_attention(graphs):
    layer = Layer().requires_grad_(False)
    layer.out.requires_grad_()
    inputs, function = layer.inputs(2, 20), compiled(layer, ON)
    trained = function(*inputs)
    found, expected = (torch.autograd.grad(y.square().sum(), layer.out.weight)[0] for y in (trained, layer(*inputs)))
    with torch.no_grad():
        assert torch.equal(trained, function(*inputs))
    assert graphs.count(ops.attention_to_fp8) == 2 and error(found, expected) < 0.1


@torch.no_grad()
def test_short_and_long_sequences_get_a_graph_each():
    def attend(q):
        return F.scaled_dot_product_attention(q, q + 1, q + 2)

    function = torch.compile(attend, backend="fp8", options=ON | {"fp8.target": "h200", "fp8.strict": True})
    # Only the plans matter here, and long attention is slow on a CPU.
    with through_reference(), mock.patch("tests.support.running.Run.run", lambda _, *held: [held[-1]]):
        for tokens in (40, 100, 8000, 9001, 77):
            q = torch.empty(1, 16, tokens, 128, dtype=torch.bfloat16)
            torch._dynamo.maybe_mark_dynamic(q, 2)
            function(q)
    assert [row["fp8"] for row in attention_rows()] == [False, True]
    assert "Longer ones get a graph of their own" in str(fp8_inductor.report())


@torch.no_grad()
def test_a_failed_rewrite_is_rolled_back(graphs, monkeypatch):
    def fail(decision, own=rewrite.rewrite_attention):
        own(decision)
        raise KeyError("late")

    monkeypatch.setattr(rewrite, "rewrite_attention", fail)
    layer = Layer()
    inputs = layer.inputs(2, 20)
    with pytest.warns(UserWarning, match="attention runs without FP8, because the passes failed: KeyError"):
        found = compiled(layer, ALONE | {"fp8.strict": False})(*inputs)
    assert error(found, layer(*inputs)) < 1e-5 and not attention_rows()[0]["fp8"]


@torch.no_grad()
@pytest.mark.parametrize("card", [pytest.param("cuda", marks=ON_HOPPER)])
def test_a_kernel_that_fails_its_probe_is_not_used(card, monkeypatch):
    monkeypatch.setattr(probe, "works", lambda _: False)
    layer = Layer().to(card, torch.bfloat16)
    inputs = layer.inputs(2, 90)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert error(compiled(layer, ALONE)(*inputs), layer(*inputs)) < 0.01
    assert "does not work with this Triton" in attention_rows()[0]["reason"]


@torch.no_grad()
@pytest.mark.parametrize("card", [pytest.param("cuda", marks=ON_HOPPER)])
def test_cuda_graphs_replay_it_on_new_inputs(card):
    layer = Layer(128, causal=False).to(card, torch.bfloat16)
    function, skips = compiled(layer, ON | {"mode": "reduce-overhead"}), torch._dynamo.utils.counters["inductor"]
    before = skips["cudagraph_skips"]
    for _ in range(5):
        inputs = layer.inputs(2, 400)
        assert 0.02 < error(function(*inputs), layer(*inputs)) < 0.09
    assert attention_rows()[0]["fp8"] and skips["cudagraph_skips"] == before


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_it_adds_little_divergence_to_a_language_model(name):
    from bench.attention_accuracy import language

    figures = language(name, windows=1, length=192)
    assert figures["calls"] >= 12 and 1e-4 < figures["kl"] <= 0.004
    assert figures["proven"] < 1.15 * figures["measured"] and figures["fell_back"] < 0.1


@pytest.mark.pretrained
def test_a_vits_tokens_keep_their_direction():
    from bench.attention_accuracy import vision

    figures = vision()
    assert figures["calls"] == 12 and 0.998 <= figures["cosine"] < 0.99999
