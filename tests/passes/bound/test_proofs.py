"""Proven and given scales as a user meets them: the planner's choice, the report's formulas, and the guard."""

import math
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.formats import E4M3
from tests.support import cases
from tests.support.cases import LONG, TOKENS, assert_all_fp8, fp8, operand
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import assert_close, error, step


def sandwich():
    layers = {"squash": nn.Sigmoid(), "fc": nn.Linear(LONG, LONG), "norm": nn.LayerNorm(LONG), "out": nn.Sigmoid()}
    return nn.Sequential(OrderedDict(layers))


def sources():
    """Where the scale of each linear's input and output gradient comes from."""
    rows = [row for row in cases.matmuls() if row["role"] != "wgrad"]
    return {(row["module"], row["operands"][0]["name"]): row["operands"][0]["scale_source"] for row in rows}


def proven():
    return {key for key, source in sources().items() if source == "proven"}


def test_sigmoid_linear_layer_norm_sigmoid_has_both_bounds(device):
    model, x = sandwich(), tokens(TOKENS, LONG)
    assert_close(step(fp8(model, scaling="proven"), model, x), model, x)
    assert_all_fp8(3)
    assert proven() == {("fc", "input"), ("fc", "grad_output")}
    assert operand("fc", "input")["bound"] == "1"
    assert operand("fc", "grad_output")["bound"] == "row_norm(grad)*rstd*max|norm.weight|"
    assert operand("fc", "grad_output")["derivation"][-1].startswith("layer_norm backward")
    assert "grad_output proven <= row_norm(grad)*rstd*max|norm.weight|" in str(fp8_inductor.report())


def test_by_default_a_producer_that_holds_whole_rows_measures_them(graphs):
    model = sandwich()
    step(fp8(model), model, tokens(TOKENS, LONG))
    assert_all_fp8(3)
    assert not proven() and not graphs.count(ops.guard)


def test_by_default_a_matmul_that_can_write_fp8_gets_a_guarded_proof(graphs):
    model, x = cases.mlp(), tokens(TOKENS, 128)
    assert_close(step(fp8(model), model, x), model, x)
    assert proven() == {("down", "input"), ("up", "grad_output")}
    assert all(operand(*key)["guarded"] for key in proven())
    assert graphs.count(ops.guard) == 2


@pytest.mark.parametrize("scaling", ["auto", "proven"])
def test_a_gated_units_loose_bounds_are_taken_only_on_request(graphs, scaling):
    model, x = cases.swiglu(), tokens(TOKENS, 128)
    assert_close(step(fp8(model, scaling=scaling), model, x), model, x)
    bounded = {("down", "input"), ("up", "grad_output"), ("gate", "grad_output")}
    assert proven() == (bounded if scaling == "proven" else set())


@pytest.mark.parametrize(
    "options",
    [{"scaling": "rowwise"}, {"scaling": "tensorwise"}, {"gemm_backend": "library"}, {"target": "l40s"}],
    ids=str,
)
def test_no_proof_is_taken_where_none_is_wanted_or_none_saves_a_pass(graphs, options):
    model = cases.mlp()
    step(fp8(model, **options), model, tokens(TOKENS, 128))
    assert_all_fp8(6)
    assert not proven()


def test_an_unknown_op_gives_way_to_a_measured_scale(graphs):
    model, x = Lambda(lambda m, x: m.fc(x.tanh().cumsum(-1)), fc=nn.Linear(256, 256)), tokens(TOKENS, 256)
    assert_close(step(fp8(model, scaling="proven"), model, x), model, x)
    assert sources()["fc", "input"] == "measured"


def norm(y):
    return y.norm(dim=-1, keepdim=True)


NORMALISED = {
    "normalize": F.normalize,
    "plus_epsilon": lambda y: y / (norm(y) + 1e-6),
    "under_the_root": lambda y: y / (y.square().sum(-1, keepdim=True) + 1e-12).sqrt(),
    "rsqrt": lambda y: y * y.square().sum(-1, keepdim=True).clamp_min(1e-12).rsqrt(),
    "reciprocal": lambda y: y * norm(y).clamp(min=1e-8).reciprocal(),
    "clamped_reciprocal": lambda y: y * norm(y).reciprocal().clamp(max=1e8),
    "negative": lambda y: y / (-1e-6 - norm(y)),
}


@pytest.mark.parametrize("name", NORMALISED)
def test_an_epsilon_proves_nothing(graphs, name):
    model = Lambda(lambda m, x: m.b(NORMALISED[name](m.a(x))), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    x = tokens(TOKENS, 64)
    errors = [*map(error, step(fp8(model, scaling="proven"), model, x), step(model, model, x))]
    assert_all_fp8(6)
    assert 0.01 < max(errors) < cases.GRADIENT_LIMIT


def test_the_guard_keeps_a_proven_scale_only_within_its_budget():
    budget = reference.SLACK_BUDGET
    measured = torch.tensor([1.0, 1 / budget, 0.99 / budget, 1.01, math.nan])
    chosen = reference.guard(torch.ones(5), measured)
    torch.testing.assert_close(chosen, torch.cat([torch.ones(2), measured[2:]]), rtol=0, atol=0, equal_nan=True)
    assert (
        reference.guard(torch.tensor(math.nan), torch.tensor(2.0)) == 2
    )  # A bound can overflow where its values do not.


def test_the_guards_whole_budget_costs_under_half_a_decibel():
    x = F.gelu(torch.randn(256, 4096)) * torch.randn(256, 4096)
    scale = reference.quantize_rows(x, pow2=True)[1]
    errors = [error(reference.cast(x, s, E4M3).float() * s, x) for s in (scale, scale * reference.SLACK_BUDGET)]
    assert 0 <= 20 * math.log10(errors[1] / errors[0]) < 0.5


def test_given_bounds_set_the_scales_and_saturate(device):
    model = cases.one_linear(bias=False)
    x, grad = tokens(TOKENS, 256), torch.randn(TOKENS, 272)
    bounds = {"input": 1.0, "weight": 0.03, "grad_output": 0.5}
    got = step(fp8(model, bounds={"fc": bounds}), model, x, grad=grad)
    assert_all_fp8(3)
    for name, bound in bounds.items():
        assert (operand("fc", name)["scale_source"], float(operand("fc", name)["bound"])) == ("given", bound)
    x, weight, grad = (t.clamp(-b, b) for t, b in zip((x, model.fc.weight, grad), bounds.values(), strict=True))
    # Half of all values sit at their bound, where they are exact, so the error is below FP8's usual 3.7%.
    assert max(map(error, got, [x @ weight.T, grad @ weight, grad.T @ x])) < 0.03


def test_a_given_bound_overrules_a_proof_and_touches_nothing_else(graphs):
    model = cases.mlp()
    step(fp8(model, bounds={"*": {"input": 9.0}, "down": {"input": 4.0}}), model, tokens(TOKENS, 128))
    assert [operand(name, "input")["bound"] for name in ("up", "down")] == ["9", "4"]
    assert [operand("down", name)["scale_source"] for name in ("weight", "grad_output")] == ["measured"] * 2


def test_siblings_with_different_bounds_do_not_share_a_cast(graphs):
    model = Lambda(lambda m, x: torch.stack([m.a(x), m.b(x)]), a=nn.Linear(256, 256), b=nn.Linear(256, 256))
    x = tokens(TOKENS, 256)
    output, _, a_grad, _, b_grad, _ = step(fp8(model, bounds={"a": {"input": 0.5}}), model, x)
    clipped, plain = step(model, model, x.clamp(-0.5, 0.5)), step(model, model, x)
    assert_all_fp8(6)
    assert max(map(error, [output[0], a_grad], [clipped[0][0], clipped[2]])) < 0.05
    assert max(map(error, [output[1], b_grad], [plain[0][1], plain[4]])) < 0.05


def test_a_proof_does_not_rest_on_bytes_that_a_siblings_bound_has_clipped(graphs):
    parts = {name: nn.Linear(128, 128, bias=False) for name in ("up", "side", "down")}

    def forward(m, x):
        hidden, side = m.up(x), m.side(x)
        return torch.stack([m.down(F.gelu(hidden)), side])

    model, x = Lambda(forward, **parts), tokens(TOKENS, 128)
    output = fp8(model, scaling="proven", bounds={"side": {"input": 0.01}})(x)
    assert operand("down", "input")["scale_source"] == "proven"
    assert error(output[0], model(x)[0]) < 0.06
