import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from tests.cli import models


def row(rows, **wanted):
    (found,) = [each for each in rows if wanted.items() <= each.items()]
    return found


def audited(*args, **kwargs):
    return json.loads(json.dumps(fp8_inductor.audit(*args, **kwargs).to_dict(), allow_nan=False))


@pytest.mark.internals
def test_matmul_errors_are_those_of_the_compiled_model(device):
    model, (x,), grad = nn.Linear(64, 96, bias=False), models.tokens(count=50), torch.randn(50, 96)
    options = {"fp8.force": True}
    data = audited(model, (x,), options=options, loss_fn=lambda y: (y * grad).sum())

    def results(run):
        y = run(x)
        return y, *torch.autograd.grad(y, (x, model.weight), grad)

    got, want = results(torch.compile(model, backend="fp8", options=options)), results(model)
    for role, a, b in zip(("forward", "dgrad", "wgrad"), got, want, strict=True):
        error = ((a - b).norm() / b.norm()).item()
        assert error > 0.02 and row(data["matmuls"], role=role)["error"] == pytest.approx(error, rel=0.02)
    assert len(data["operands"]) == 4 and all(30 < each["snr_mean_db"] < 34 for each in data["operands"])
    assert all(each["clipped"] == 0 for each in data["operands"])
    assert data["first_non_finite"] is None and not data["offenders"]


def test_an_operands_figures_by_hand():
    x = torch.ones(4, 32)  # The bound makes the scale 1.
    x[0, :8], x[1, :16], x[2], x[3] = 896, 2.0**-12, 1.0625, 0
    data = audited(nn.Sequential(nn.Linear(32, 32)), (x,), options={"fp8.bounds": {"0": {"input": 448.0}}})
    figures = row(data["operands"], operand="input")
    assert (figures["scale_source"], figures["bound"], figures["max"]) == ("given", "448", 896)
    assert figures["slack"] == pytest.approx(0.5)
    assert (figures["clipped"], figures["flushed"]) == (8 / 96, 16 / 96)
    clipped_row, flushed_row, rounded_row = 6.0206, 60, 24.609  # 20 log10 of 2, the cap, and 20 log10 of 17
    assert figures["snr_worst_db"] == pytest.approx(clipped_row, rel=1e-4)
    assert figures["snr_mean_db"] == pytest.approx((clipped_row + flushed_row + rounded_row) / 3, rel=1e-4)


def test_rows_are_tokens_however_the_operand_is_stored():
    weight, x = nn.Parameter(torch.randn(32, 64)), torch.randn(64, 48)
    x[:, 0] *= 1e-7
    for scaling, lost in (("rowwise", False), ("tensorwise", True)):
        data = audited(lambda x: x.T @ weight.T, (x,), options={"fp8.scaling": scaling})
        assert (row(data["operands"], operand="input")["snr_worst_db"] < 1) == lost


@pytest.mark.slow
@pytest.mark.parametrize("operand", ["input", "weight", "grad_output"])
def test_a_bound_that_clips_comes_first_and_the_options_cure_it(operand):
    options = {"fp8.bounds": {"layers.1.down": {operand: 0.01}}, "fp8.skip": ["layers.0.up"]}
    result = fp8_inductor.audit(*models.stack(), options=options, train=True)
    data, lines = result.to_dict(), str(result).splitlines()
    assert data["offenders"] == ["layers.1.down"] and "layers.1.down" in lines[0]
    assert data["operands"][0]["operand"] == operand and data["operands"][0]["clipped"] > 0.3
    pasted = eval(f"dict({lines[-1]})")["options"]
    assert pasted == result.options == {"fp8.skip": ["layers.0.up", "layers.1.down"]}
    cured = audited(*models.stack(), options=options | pasted, train=True)
    assert len(cured["matmuls"]) == 12 and not cured["offenders"]


@pytest.mark.parametrize("name", ["layers.1.up.weight", "layers.2.down.bias", "layers.1.norm.weight"])
@pytest.mark.parametrize("planted", ["NaN", "inf"])
def test_a_planted_value_is_traced_to_its_parameter(name, planted):
    model, args = models.stack()
    model.get_parameter(name).data.view(-1)[3] = float(planted)
    data = audited(model, args)
    module, _, leaf = name.rpartition(".")
    found = data["first_non_finite"]
    assert (found["module"], found["where"], found["value"]) == (module, f"its {leaf}", planted)
    assert data["layers"][0] == module and not found["made_by_fp8"]


def test_masks_are_not_blamed_and_a_backward_op_is():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            weights = (super().forward(x) + mask).softmax(-1)
            return (weights - weights.detach()).sqrt() + weights

    mask = torch.zeros(48, 64).masked_fill(torch.rand(48, 64) < 0.3, float("-inf"))
    args = (*models.tokens(), mask)
    assert audited(Masked(64, 64), args)["first_non_finite"] is None
    found = audited(Masked(64, 64), args, train=True)["first_non_finite"]
    assert (found["phase"], found["where"]) == ("backward", "the result of div") and "test_audit.py" in found["source"]


class FusedQK(nn.Module):
    def __init__(self, ratio):
        super().__init__()
        self.qk = nn.Linear(64, 128, bias=False)
        self.qk.weight.data[:64] *= ratio

    def forward(self, x):
        return F.normalize(self.qk(x).unflatten(-1, (2, 64)), dim=-1)


def test_a_weight_gradient_that_is_lost_in_some_channels_is_named_and_cured(graphs):
    model, x, grad = FusedQK(1e5), torch.randn(200, 64), torch.randn(200, 2, 64)
    result = fp8_inductor.audit(model, (x,), loss_fn=lambda y: (y * grad).sum())
    figures = row(result.to_dict()["matmuls"], role="wgrad")
    assert figures["error"] < 0.06 and figures["channel_error"] > 0.5 and result.to_dict()["offenders"] == ["qk"]
    assert "some channels of qk" in str(result) and "fp8.roles without wgrad" in str(result)

    def half_error(options):
        runs = torch.compile(model, backend="fp8", options=options), model
        got, want = (torch.autograd.grad(run(x), model.qk.weight, grad)[0][:64] for run in runs)
        return (got - want).norm() / want.norm()

    assert half_error({}) > 0.5 and half_error(result.options) < 1e-5
    assert 1e-3 < half_error({"fp8.roles": ["forward", "dgrad"]}) < 0.03
    even = audited(FusedQK(100), (x,), train=True)
    assert row(even["matmuls"], role="wgrad")["channel_error"] < 0.06 and not even["offenders"]


def test_a_model_with_nothing_to_convert():
    result = fp8_inductor.audit(*models.nothing(), train=True)
    assert "Nothing ran in FP8" in str(result) and result.options == {}


def test_blocks_that_share_a_graph_are_told_apart():
    model = models.Stack(breaks=True)
    model.layers[1].down.weight.data[0, 0] = float("nan")
    data = audited(model, models.tokens(), train=True)
    assert data["layers"][0] == "layers.1.down" and data["options"] == {"fp8.skip": ["down"]}
    assert len(data["matmuls"]) == 18 and row(data["matmuls"], module="layers.0.up", role="forward")["error"] > 0.02


def test_checkpoints_autocast_batches_and_stored_weights():
    stored = fp8_inductor.quantize_weights(nn.Sequential(nn.Linear(64, 64)))
    block, experts = models.Block(), nn.Parameter(torch.randn(3, 64, 32))

    def model(x):
        return torch.bmm(checkpoint(block, stored(x), use_reentrant=False).view(3, 16, 64), experts)

    with torch.autocast("cpu", torch.bfloat16):
        data = audited(model, models.tokens(), train=True)
    assert len(data["matmuls"]) == 2 + 6 + 3 and all(0.015 < each["error"] < 0.06 for each in data["matmuls"])
    assert experts.grad is None and block.up.weight.grad is None


def test_grouped_matmuls():
    weight = nn.Parameter(torch.randn(2, 32, 64, dtype=torch.bfloat16))
    x, ends = torch.randn(48, 64, dtype=torch.bfloat16, requires_grad=True), torch.tensor([20, 48], dtype=torch.int32)
    data = audited(lambda x: F.grouped_mm(x, weight.mT, offs=ends), (x,), train=True)
    assert {each["role"] for each in data["matmuls"] if 0.02 < each["error"] < 0.06} == {"forward", "dgrad", "wgrad"}


def test_what_cannot_be_audited():
    model, args = models.block()
    with pytest.raises(ValueError, match="one number"):
        fp8_inductor.audit(model, args, loss_fn=lambda y: y)
    with pytest.raises(ValueError, match="no backward"):
        fp8_inductor.audit(model.requires_grad_(False), args[0].detach(), train=True)
    with pytest.raises(ValueError, match="meta device"):
        fp8_inductor.audit(model.to("meta"), args)


@pytest.mark.pretrained
def test_a_sabotaged_layer_of_gpt2_is_named_first(cli):
    transformers = pytest.importorskip("transformers")
    name, layer = "openai-community/gpt2", "transformer.h.7.mlp.c_fc"
    bounds = "fp8.bounds=" + json.dumps({"h.7.mlp.c_fc": {"input": 0.5}})
    data = json.loads(cli("audit", name, "--seq", 64, "--dtype", "fp32", "--set", bounds, "--json").stdout)
    assert data["offenders"] == [layer] and data["operands"][0]["module"] == data["matmuls"][0]["module"] == layer
    assert len(data["matmuls"]) == 48

    model, layer = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=3), "transformer.h.1.mlp.c_fc"
    model.get_submodule(layer).weight.data[5, 9] = float("nan")
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The tide came in early that year.", return_tensors="pt")
    result = fp8_inductor.audit(model, kwargs=inputs)
    assert str(result).startswith(f"First non-finite value: NaN in {layer}, its weight")
    assert result.to_dict()["layers"][0] == result.options["fp8.skip"][0] == layer
