"""Q and K of torch's own attention come from one kernel each, where a head is normed and rotated in pairs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.real_size import planning
from tests.real_size.runs import build
from tests.support import rotary
from tests.support.lockstep import through_kernels
from tests.support.yardstick import error
from tests.workflows.common import compiled, rows

KERNEL = "fp8_normed_heads"


class Layer(nn.Module):
    """Only the output projection is to be converted, so that any error before it shows."""

    def __init__(self, norm=rotary.rms_norm, turn=rotary.stacked_pairs, width=64, heads_first=False):
        super().__init__()
        self.out, self.gain = nn.Linear(5 * width, 32), nn.Parameter(1 + torch.randn(width) / 4)
        self.norm, self.turn, self.heads_first = norm, turn, heads_first

    def forward(self, q, k, cos, sin):
        if self.heads_first:
            q, k, cos, sin = (each.transpose(-3, -2).contiguous() for each in (q, k, cos, sin))
        operands = [self.turn(self.norm(each, cos, sin, self.gain), cos, sin, None) for each in (q, k)] + [k]
        result = F.scaled_dot_product_attention(*(x if self.heads_first else x.transpose(1, 2) for x in operands))
        return result, self.out(result.transpose(1, 2).flatten(2))

    def inputs(self, batch=2, tokens=37):
        angles, heads = torch.randn(tokens, 1, len(self.gain)), torch.randn(2, batch, tokens, 5, len(self.gain))
        return [each.to(self.gain, copy=True) for each in (*heads, angles.cos(), angles.sin())]


def launches(graphs):
    assert graphs.matmuls and not graphs.faults
    return sum(f"def {KERNEL}(" in source for source in graphs.sources)


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        ({}, 2),
        ({"norm": rotary.two_sequences, "width": 128}, 2),
        ({"norm": rotary.layer_norm, "turn": rotary.scattered_pairs}, 2),
        ({"heads_first": True}, 2),
        ({"turn": rotary.rotate_half}, 0),
        ({"norm": rotary.norm_over_all_heads}, 0),
        ({"width": 96}, 0),
    ],
)
def test_attention_gets_the_same_operands(settings, taken):
    layer = Layer(**settings)
    inputs = layer.inputs()
    with through_kernels(in_step=False) as graphs:
        assert error(compiled(layer)(*inputs)[0], layer(*inputs)[0]) < 1e-5
    assert launches(graphs) == taken


@torch.no_grad()
def test_one_graph_serves_every_length():
    layer = Layer(rotary.two_sequences)
    with through_kernels(in_step=False) as graphs:
        function = compiled(layer, dynamic=True)
        for inputs in (layer.inputs(2, 37), layer.inputs(3, 65)):
            assert error(function(*inputs)[0], layer(*inputs)[0]) < 1e-5
    assert launches(graphs) == 4 and len(graphs.forward) == 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_has_the_bits_of_inference_and_the_right_gradients(checkpointed):
    layer = Layer()
    q, k, *angles = layer.inputs()
    leaves = q.requires_grad_(), k.requires_grad_(), layer.gain
    with through_kernels(in_step=False) as graphs:
        function = compiled((lambda *held: checkpoint(layer, *held, use_reentrant=False)) if checkpointed else layer)
        trained = function(q, k, *angles)[0]
        found = torch.autograd.grad(trained.square().sum(), leaves)
        with torch.no_grad():
            assert torch.equal(trained, function(q, k, *angles)[0])
    expected = torch.autograd.grad(layer(q, k, *angles)[0].square().sum(), leaves)
    assert max(map(error, found, expected)) < 1e-5 and launches(graphs) == 4 + 2 * checkpointed


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_on_a_gpu(dynamic):
    layer = Layer(rotary.two_sequences, width=128).to("cuda", torch.bfloat16)
    inputs, function = layer.inputs(2, 1001), compiled(layer, dynamic=dynamic)
    with torch.profiler.profile() as profile:
        trained = function(*inputs)[0]
    assert rows(fp8=True) and any(event.name.startswith(KERNEL) for event in profile.events())
    with torch.no_grad():
        assert torch.equal(trained, function(*inputs)[0]) and error(trained, layer(*inputs)[0]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "taken"), [("flux_double", 2), ("flux_single", 2), ("qwen3_32b", 0), ("wan_14b", 0)])
def test_real_layers(layer, taken):
    pytest.importorskip("diffusers")
    (data,) = planning.plans(*build(layer, "infer_16384"), False, [{"fp8.target": "h200", "fp8.strict": True}])
    assert not data["faults"] and data["kernels"]["forward"].count(KERNEL) == taken
    assert (seconds_saved(data) > 0) == bool(taken)


def seconds_saved(data):
    assert data["other"]
    return sum(row["estimate"]["before"] - row["estimate"]["after"] for row in data["other"])


@pytest.mark.slow
def test_the_estimate_counts_the_kernel_only_where_it_gains():
    pytest.importorskip("diffusers")
    changes = [{}, {"fp8.attention": True}, {"fp8.kernels": "inductor"}, {"fp8.skip": ["*"]}]
    options = [{"fp8.target": "h200", "fp8.strict": True, **change} for change in changes]
    ours, in_8_bits, *without = planning.plans(*build("flux_single", "infer_16384"), False, options)
    without += planning.plans(*build("flux_single", "train_16384"), True, options[:1])
    # In Flux's step it saves 3.35 ms on 57 blocks of 4608 tokens.
    assert seconds_saved(ours) == pytest.approx(3.35e-3 / 57 * (16384 + 512) / 4608, rel=0.1)
    assert [*map(seconds_saved, without)] == [0, 0, 0]
    (converted,), (left,) = in_8_bits["other"], ours["other"]
    assert converted["fp8"] and converted["estimate"]["before"] == pytest.approx(left["estimate"]["before"], rel=0.05)
