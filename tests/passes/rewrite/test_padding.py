"""Widths that are no multiples of 16 run in FP8 in all three roles, and padding them takes no pass of its own."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from fp8_inductor.kernels import ops
from tests.support import cases, programs
from tests.support.blocks import store_in_blocks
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


@each("spelling", [name for name in SPELLINGS if "in, out" not in name], gpu=["linear", "weight first"])
@pytest.mark.parametrize("count", [2, 70])
def test_a_stored_weight_in_any_spelling(device, spelling, count):
    plain = Lambda(SPELLINGS[spelling], fc=nn.Linear(129, 255)).requires_grad_(False)
    model, x = fp8_inductor.quantize_weights(copy.deepcopy(plain)), tokens(2, count, 129)
    assert model.fc.weight_fp8.shape == (255, 129) and model.fc.weight_fp8.is_contiguous()
    assert_within_limits(step(fp8(model), model, x), in_fp64(plain, x))
    assert_all_fp8(2)


def test_stored_blocks_of_any_width(device):
    plain, x = cases.one_linear(129, 255).requires_grad_(False), tokens(37, 129)
    model = store_in_blocks(copy.deepcopy(plain))
    assert_within_limits(step(fp8(model), model, x), in_fp64(plain, x))
    assert_all_fp8(2)


@pytest.mark.parametrize(("count", "copies"), [(5, 0), (150, 1)])
def test_few_tokens_read_a_stored_weight_as_it_is_and_backward_keeps_no_copy(count, copies):
    model, x = fp8_inductor.quantize_weights(cases.one_linear(129, 255).requires_grad_(False)), tokens(count, 129)
    with through_kernels() as graphs:
        step(fp8(model), model, x)
    assert graphs.matmuls == 2 and not graphs.faults
    forward, backward = (
        [(node.op, tuple(held.shape)) for node in half.graph.nodes if torch.is_tensor(held := node.meta.get("val"))]
        for half in (*graphs.forward, *graphs.backward)
    )
    assert forward.count(("call_function", (256, 144))) == copies
    assert ("placeholder", (255, 129)) in backward and ("placeholder", (256, 144)) not in backward


def test_a_stored_weights_state_has_its_own_shape_and_a_plain_one_still_loads():
    plain = nn.Linear(129, 255)
    model, other = (fp8_inductor.quantize_weights(each) for each in (copy.deepcopy(plain), nn.Linear(129, 255)))
    state = model.state_dict()
    assert [state[f"weight_{part}"].shape for part in ("fp8", "scale")] == [(255, 129), (255, 1)]
    other.load_state_dict(state)
    assert state["weight_format"] == 2 and torch.equal(other.weight, model.weight)
    with pytest.warns(UserWarning, match="odd widths are plain"):  # as a release that did not store them wrote it
        other.load_state_dict(plain.state_dict())
    assert type(other) is nn.Linear and torch.equal(other.weight, plain.weight)


def test_a_stack_of_weights_is_not_padded(graphs):
    fp8(Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(3, 130, 32)))(tokens(3, 8, 130))
    assert "only a single weight is padded" in reasons()["w"]


def test_the_audit_sees_a_padded_linears_operands():
    result = fp8_inductor.audit(cases.one_linear(129, 255), (tokens(37, 129),), train=True).to_dict()
    assert {row["operand"] for row in result["operands"]} == {"input", "weight", "grad_output"}
    assert all(0.02 < row["error"] < 0.06 for row in result["matmuls"]) and len(result["matmuls"]) == 3
