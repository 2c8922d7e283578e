"""`explain`, `diff` and `audit` show experts as they do linears."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.inspect.test_audit import audited, row
from tests.support.yardstick import error, step
from tests.workflows.common import compiled

ROLES, EXPERTS, COUNTS = ("forward", "dgrad", "wgrad"), 32, (40, 0, 1, *[8] * 29)
USED = sum(COUNTS)


class Experts(nn.Module):
    num_experts, is_transposed = EXPERTS, False

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, 96, 64, dtype=torch.bfloat16) / 8)

    def forward(self, x, route):
        if route.dtype == torch.int32:
            return F.grouped_mm(x, self.up.mT, offs=route)
        return torch.bmm(self.up[route], x[..., None])[..., 0]


def sorted_tokens(spare=0):
    x = torch.randn(USED + spare, 64, dtype=torch.bfloat16)
    return Experts(), (x.requires_grad_(), torch.tensor(COUNTS).cumsum(0).int())


def picked_tokens():
    return fp8_inductor.quantize_weights(Experts()), (torch.randn(9, 64).bfloat16(), torch.randint(EXPERTS, (9,)))


def test_audit_gives_the_compiled_errors_of_all_three_roles_and_ignores_unused_rows(device):
    model, (x, ends) = sorted_tokens(spare=5)
    grad = torch.randn(USED, 96).bfloat16()
    got, want = (
        step(lambda *a, run=run: run(*a)[:USED], model, x, ends, grad=grad) for run in (compiled(model), model)
    )
    with torch.no_grad():
        x[-1], x[-2] = torch.nan, 1e30
    data = audited(model, (x, ends), options={"fp8.force": True}, loss_fn=lambda y: (y[:USED] * grad).sum())
    busy = torch.tensor(COUNTS) > 0
    for role, ours, eager, part in zip(ROLES, got, want, (slice(USED), slice(USED), busy), strict=True):
        wanted = error(ours[part], eager[part])
        assert wanted > 0.02 and row(data["matmuls"], module="up", role=role)["error"] == pytest.approx(
            wanted, rel=0.03
        )
    assert len(data["operands"]) == 4 and all(
        each["max"] < 6 and not each["non_finite_rows"] for each in data["operands"]
    )
    assert data["first_non_finite"] is None and not data["offenders"]


def test_audit_finds_nan_in_a_row_that_is_used():
    model, (x, ends) = sorted_tokens(spare=5)
    origin = audited(model, (x.detach().index_fill(0, torch.tensor([3]), torch.nan), ends))["first_non_finite"]
    assert origin["value"] == "NaN" and not origin["made_by_fp8"]


def test_audit_names_a_stack_in_which_one_expert_loses_channels():
    model, (x, ends) = sorted_tokens()
    with torch.no_grad():
        x[: COUNTS[0], :16] *= 1e-6
    data = audited(model, (x, ends), train=True)
    figures = row(data["matmuls"], role="wgrad")
    assert figures["error"] < 0.05 and figures["channel_error"] > 0.5 and data["offenders"] == ["up"]


def test_audit_of_picked_experts(graphs):
    model, inputs = picked_tokens()
    wanted, data = error(compiled(model)(*inputs), model(*inputs)), audited(model, inputs)
    assert wanted > 0.02 and row(data["matmuls"], module="up")["error"] == pytest.approx(wanted, rel=0.03)
    assert row(data["operands"])["operand"] == "input"


def test_explain_has_each_role_with_its_kernel():
    plan = fp8_inductor.explain(*sorted_tokens(), train=True, options={"fp8.target": "h200", "fp8.force": True})
    rows = plan.to_dict()["matmuls"]
    assert {each["role"] for each in rows if each["fp8"] and "grouped" in each["kernel"]} == set(ROLES)
    assert row(rows, role="wgrad")["kept_bytes"] >= USED * 64 and re.search(r"^up +32 of ", str(plan), re.MULTILINE)


def test_diff_has_each_role_and_the_kernel_for_few_tokens(cli):
    forced = "--target", "h200", "--set", "fp8.force=true"
    output = cli("diff", f"{__name__}:sorted_tokens", "--train", *forced).stdout
    assert all(f"{role} matmul" in output for role in ROLES)
    assert len(re.findall(r"^\+ .* = grouped_(scaled_mm|weight_grad)\(.*# .*grouped", output, re.MULTILINE)) == 3
    output = cli("diff", f"{__name__}:picked_tokens", *forced, "--pass", "picked", "--pass", "fuse", "--code").stdout
    assert re.search(r"^\+ .* = picked_scaled_mm\(.*# streaming experts", output, re.MULTILINE)
    assert "def fp8_stream_experts" in output
