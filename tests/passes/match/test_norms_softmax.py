"""Norms, softmax and bounded activations in front of a linear, where a scale can be proven or go wrong."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import cases
from tests.support.cases import LONG, TOKENS, assert_all_fp8, assert_within_limits, each, fp8, in_fp64, row_errors
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import assert_close, error, step

WIDTH = 256


def one_hot():
    return 1e3 * torch.eye(TOKENS, WIDTH)


def adaptive_norm(m, x):
    shift, scale = (300 * m.condition).chunk(2, -1)
    return F.layer_norm(x, (WIDTH,)) * (1 + scale * x.mean(-1, keepdim=True)) + shift


# A producer, and an input that drives it to its bound.
AT_THE_BOUND = {
    "dropout": (lambda m, x: F.dropout(x.sigmoid(), 0.7), lambda: 20 * torch.randn(TOKENS, WIDTH)),
    "adaptive_norm": (adaptive_norm, one_hot),
    "layer_norm": (lambda m, x: F.layer_norm(x, (WIDTH,), m.gain, m.gain), one_hot),
    "rms_norm": (lambda m, x: F.rms_norm(x, (WIDTH,), m.gain, 1e-6), one_hot),
    "softmax": (lambda m, x: F.dropout(x.softmax(-1), 0.3), one_hot),
}


@each(
    "case",
    [f"{name} {scaling}" for name in AT_THE_BOUND for scaling in ("auto", "proven")],
    gpu=["dropout proven", "adaptive_norm proven", "layer_norm proven", "rms_norm auto"],
)
def test_nothing_clips(device, case):
    name, scaling = case.split()
    produce, make_input = AT_THE_BOUND[name]

    def forward(m, x):
        hidden = produce(m, x)
        return F.linear(hidden, m.weight), hidden

    parts = {"weight": torch.eye(WIDTH), "gain": torch.full((WIDTH,), 3.0), "condition": torch.randn(2 * WIDTH)}
    model = Lambda(forward, **parts).requires_grad_(False)  # Frozen, so that scales are exact and leave no room.
    output, hidden = fp8(model, scaling=scaling)(make_input())
    assert_all_fp8(1)
    assert cases.matmuls()[0]["operands"][0]["scale_source"] == ("proven" if scaling == "proven" else "measured")
    # Through an identity weight the output is the FP8 input, whose large values are within half a step of the truth.
    large = hidden.abs() > hidden.abs().amax(-1, keepdim=True) / 4
    assert ((output - hidden)[large] / hidden[large]).abs().max() <= 2**-4


@pytest.mark.slow
@each("scaling", ["auto", "proven"], gpu=["proven"])
def test_bounds_follow_parameters_that_change(device, scaling):
    model, x = nn.Sequential(nn.LayerNorm(LONG), cases.mlp(width=LONG)), tokens(TOKENS, LONG)
    compiled = fp8(model, scaling=scaling)
    assert_close(step(compiled, model, x), model, x)
    assert_all_fp8(6)
    assert "1.up.weight" in cases.operand("1.down", "input")["bound"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, factor in itertools.product(("0.weight", "1.up.weight", "1.up.bias", "1.down.weight"), (1e3, 1e-3)):
            model.get_parameter(name).data.mul_(factor)
            assert_close(step(compiled, model, x), model, x)


def test_sigmoid_of_an_input_far_below_zero(device):
    model = Lambda(lambda m, x: m.fc(x.sigmoid()), fc=nn.Linear(WIDTH, LONG, bias=False))
    compiled = fp8(model)
    for centre in (-12, -14):
        x = (centre + torch.randn(TOKENS, WIDTH) / 2).requires_grad_()
        assert_close(step(compiled, model, x), model, x)
    assert_all_fp8(3)


def test_sigmoid_of_a_matmul_far_below_zero(device):
    model, x = cases.mlp(torch.sigmoid, LONG), tokens(TOKENS, LONG)
    model.down.bias.data.zero_()
    compiled = fp8(model)
    for centre in (-12, -14):
        model.up.bias.data.fill_(centre)
        assert_close(step(compiled, model, x), model, x)
    assert_all_fp8(6)
    assert cases.operand("down", "input")["guarded"]


def far_below_its_bound():
    """A dead unit's bias sets the bound. Every other row is large enough to live with that."""
    model, x = cases.mlp(F.relu), torch.randn(TOKENS, 128)
    model.up.bias.data[0] = -1e5
    model.down.bias.data.zero_()
    x[::2] *= 1e4
    return model, x.requires_grad_()


def test_the_guard_rescues_rows_far_below_their_bound(device):
    model, x = far_below_its_bound()
    got = step(fp8(model), model, x)
    assert cases.operand("down", "input")["guarded"]
    assert_close(got, model, x)
    assert_close([got[0][1::2]], model.requires_grad_(False), x[1::2].detach())


def test_without_the_guard_those_rows_underflow(graphs):
    model, x = far_below_its_bound()
    output = fp8(model, scaling="proven")(x)
    assert not cases.operand("down", "input")["guarded"]
    assert error(output[::2], model(x)[::2]) < 0.06
    assert error(output[1::2], model(x)[1::2]) > 0.15


@each("scaling", ["auto", "proven"], gpu=["auto"])
def test_uniform_softmax_over_262144_columns(device, scaling):
    width = 262144
    model = Lambda(lambda m, x: F.linear(x.softmax(-1), m.weight), weight=torch.randn(16, width).sign())
    compiled = fp8(model, scaling=scaling)
    for spread in (0.0, 0.5):
        x = (spread * torch.randn(4, width)).requires_grad_()
        assert_within_limits(step(compiled, model, x), in_fp64(model, x))
    assert_all_fp8(3)


@each("case", ["float32 auto", "float32 proven", "bfloat16 auto", "bfloat16 proven"], gpu=["bfloat16 auto"])
def test_masked_softmax_rows_are_as_in_eager(device, case):
    dtype, scaling = getattr(torch, case.split()[0]), case.split()[1]
    model = Lambda(lambda m, x: m.fc(x.softmax(-1)), fc=nn.Linear(WIDTH, 1024, bias=False)).to(dtype)
    x, grad = torch.randn(16, WIDTH, dtype=dtype), torch.randn(16, 1024, dtype=dtype)
    x[1], x[3, ::2], x[4, WIDTH // 2 :] = torch.finfo(dtype).min, -math.inf, torch.finfo(dtype).min
    x[2] -= 2e5
    compiled = fp8(model, scaling=scaling)
    got = step(compiled, model, x.requires_grad_(), grad=grad)
    want = in_fp64(model, x, grad=grad)
    assert_all_fp8(3)
    assert_within_limits(got, want)
    assert row_errors(got[0], want[0]).max() <= cases.OUTPUT_LIMIT
    # A row's gradient is the linear's times the probabilities, so a few large ones decide its error. Dividing them out
    # leaves the linear's own gradient, less its mean, where every column counts.
    probabilities = x.detach().double().softmax(-1).clamp_min(1e-30)
    assert row_errors(got[1] / probabilities, want[1] / probabilities).max() <= cases.GRADIENT_LIMIT
    assert not got[1][3, ::2].any()

    x.data[0] = -math.inf
    spoilt, eager = step(compiled, model, x, grad=grad), step(model, model, x, grad=grad)
    assert all(torch.equal(ours.isnan(), theirs.isnan()) for ours, theirs in zip(spoilt, eager, strict=True))
    assert torch.equal(spoilt[0][1:], got[0][1:]) and torch.equal(spoilt[1][1:], got[1][1:])


FORMS = {
    "plain": lambda x, dim: x.softmax(dim),
    "wide": lambda x, dim: x.softmax(dim, dtype=torch.float32),
    "wide_then_narrow": lambda x, dim: x.softmax(dim, dtype=torch.float32).to(x.dtype),
}


@each(
    "case",
    list(map(" ".join, itertools.product(FORMS, ("float16", "bfloat16"), ("-1", "1", "0")))),
    gpu=["plain float16 -1", "wide bfloat16 -1", "wide_then_narrow bfloat16 1"],
)
def test_each_form_of_softmax_keeps_its_dtype_and_is_returned_unrounded(device, case):
    form, dtype, dim = case.split()
    softmax, dtype, dim = FORMS[form], getattr(torch, dtype), int(dim)

    def forward(m, x):
        probabilities = softmax(x, dim)
        return m.fc(probabilities.to(x.dtype)), probabilities

    model = Lambda(forward, fc=nn.Linear(WIDTH, WIDTH, bias=False)).to(dtype)
    x = torch.randn(4, 12, WIDTH, dtype=dtype, requires_grad=True)
    got, want = fp8(model)(x), model(x)
    assert_all_fp8(3)
    assert [result.dtype for result in got] == [result.dtype for result in want]
    # One step of a half-precision result, or a few of an fp32 one. FP8's step is 12%.
    torch.testing.assert_close(got[1], want[1], rtol=max(torch.finfo(got[1].dtype).eps, 1e-5), atol=0)
    grads = [torch.randn_like(result) for result in want]
    ours, eager = (torch.autograd.grad(results, [x, model.fc.weight], grads) for results in (got, want))
    assert_within_limits([got[0], *ours], [want[0], *eager])
    if device == "cpu":
        assert torch.equal(got[1], fp8(model, skip="fc")(x)[1])


@each("scaling", ["auto", "proven"], gpu=["auto"])
def test_attention_that_stays_unfused_multiplies_its_probabilities_in_fp8(device, scaling):
    def forward(m, q, k, v):
        scores = (q.tanh() @ k.tanh().mT / 4).tanh() * 4  # A soft cap, which no fused attention has.
        return scores.softmax(-1) @ v

    model, inputs = Lambda(forward), [tokens(2, 3, 64, width) for width in (32, 32, 48)]
    got = step(fp8(model, scaling=scaling), model, *inputs)
    assert [row["reason"] for row in cases.matmuls(role="forward")] == ["neither operand is a weight", ""]
    assert_close(got, model, *inputs, leave=lambda a, b: 32 in (*a.shape, *b.shape))
    assert error(got[0], model(*inputs)) > 0.01


@each("case", ["affine auto", "affine proven", "plain auto", "plain proven"], gpu=["affine auto", "plain proven"])
def test_layer_norm_far_from_zero_with_constant_rows_and_a_second_user(device, case):
    affine, scaling = case.split()
    width = 1008

    def forward(m, x):
        normalised = m.norm(x)
        return torch.cat([m.fc(normalised), normalised], -1)

    model = Lambda(forward, norm=nn.LayerNorm(width, elementwise_affine=affine == "affine"), fc=nn.Linear(width, 512))
    for parameter in model.norm.parameters():
        parameter.data.normal_()
    x, grad = 1e4 + torch.randn(40, width), torch.randn(40, 512 + width)
    x[0], x[1], x[2] = 0, 0.1, 12345.678
    got = step(fp8(model, scaling=scaling), model, x.requires_grad_(), grad=grad)
    want = in_fp64(model, x, grad=grad)
    assert_all_fp8(3)
    assert_within_limits(got, want)
    assert row_errors(got[0][:, :512], want[0][:, :512]).max() <= cases.OUTPUT_LIMIT
    assert row_errors(got[1], want[1]).max() <= cases.GRADIENT_LIMIT
    # The second user sees no FP8: only the rounding of a mean near 1e4, whose step in fp32 is 1e-3.
    assert error(got[0][:, 512:], want[0][:, 512:]) < 2e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_hand_written_rms_norm_after_a_residual_add(graphs, dtype):
    def forward(m, x, residual):
        total = (x + residual).float()
        return m.fc(m.gain * (total * (total.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype))

    model = Lambda(forward, gain=torch.randn(WIDTH), fc=nn.Linear(WIDTH, WIDTH)).to(dtype)
    inputs = [torch.randn(40, WIDTH, dtype=dtype, requires_grad=True) for _ in range(2)]
    assert_within_limits(step(fp8(model, scaling="proven"), model, *inputs), in_fp64(model, *inputs))
    assert cases.operand("fc", "input")["bound"] == "sqrt(256)*max|gain|"
    assert graphs.fp8_matmuls == 3
