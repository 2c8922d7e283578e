"""Widths that are no multiples of 16 run in FP8 in all three roles, and padding them takes no pass of its own."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from fp8_inductor.kernels import ops
from tests.support import cases, programs
from tests.support.cases import assert_all_fp8, assert_within_limits, each, fp8, in_fp64, reasons
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error, step

WIDTHS = [(1368, 64), (64, 1368), (129, 255)]
SPELLINGS = {
    "linear": lambda m, x: m.fc(x),
    "weight first": lambda m, x: (m.fc.weight @ x.flatten(0, 1).T).T,
    "as [in, out]": lambda m, x: x @ m.turned,
    "einsum": lambda m, x: torch.einsum("bsk,nk->bsn", x, m.fc.weight),
    "checkpointed": lambda m, x: checkpoint(m.fc, x, use_reentrant=False),
}


def assert_converted_and_close(model, x, **options):
    assert_within_limits(step(fp8(model, **options), model, x), in_fp64(model, x))
    assert_all_fp8(3)


@each("widths", WIDTHS, gpu=WIDTHS)
def test_any_width(device, widths):
    assert_converted_and_close(cases.one_linear(*widths), tokens(37, widths[0]))


@each("spelling", list(SPELLINGS), gpu=["weight first", "as [in, out]"])
def test_any_spelling(device, spelling):
    parts = {"turned": torch.randn(129, 255)} if "in, out" in spelling else {"fc": nn.Linear(129, 255, False)}
    assert_converted_and_close(Lambda(SPELLINGS[spelling], **parts), tokens(2, 19, 129))


@each("options", [{"scaling": "tensorwise"}, {"dynamic": True}, {"gemm_backend": "library"}], gpu=[{"dynamic": True}])
def test_with_options(device, options):
    assert_converted_and_close(cases.one_linear(129, 255), tokens(37, 129), **options)


def test_padding_changes_no_bit(graphs):
    """Beside a model whose owner has padded it with zeros."""
    model, x = cases.swiglu(64, 172), tokens(40, 64)
    wide = cases.swiglu(64, 176)
    with torch.no_grad():
        for small, large in zip(model.parameters(), wide.parameters(), strict=True):
            large.zero_()[: small.size(0), : small.size(1)] = small
    got, want = (step(fp8(each, gemm_backend="library", scaling="rowwise"), each, x) for each in (model, wide))
    assert graphs.fp8_matmuls >= 17
    assert all(error(a, b[: a.size(0), : a.size(1)]) < 1e-6 for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("recompute", [True, False])
def test_each_cast_stores_its_values_once_and_padded(recompute):
    model, inputs = programs.swiglu_block(64, 172)
    with through_kernels() as graphs:
        step(fp8(model, scaling="rowwise", recompute=recompute), model, *inputs)
    assert graphs.matmuls == 9 and not graphs.faults
    made = [node for node in graphs.ran if isinstance(node.meta.get("val"), torch.Tensor) and node.op != "placeholder"]
    in_fp8 = [node for node in made if node.meta["val"].dtype == torch.float8_e4m3fn]
    assert {node.target.__name__ for node in in_fp8} <= {"getitem", "slice.Tensor"}
    # An input that backward makes again is only transposed, and needs no padding before that.
    assert sum(node.meta["val"].stride(0) % 16 != 0 for node in in_fp8) == recompute
    assert not any(node.target is ops.pad for node in graphs.ran)


def test_a_stack_of_weights_is_not_padded(graphs):
    fp8(Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(3, 130, 32)))(tokens(3, 8, 130))
    assert "only a single weight is padded" in reasons()["w"]


def test_the_audit_sees_a_padded_linears_operands():
    result = fp8_inductor.audit(cases.one_linear(129, 255), (tokens(37, 129),), train=True).to_dict()
    assert {row["operand"] for row in result["operands"]} == {"input", "weight", "grad_output"}
    assert all(0.02 < row["error"] < 0.06 for row in result["matmuls"]) and len(result["matmuls"]) == 3
