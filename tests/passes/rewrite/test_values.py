"""Values that break FP8 tools: zeros, extremes, outliers and non-finite numbers, on every way of finding a scale."""

import contextlib
import itertools
import math

import pytest
import torch
from torch import nn

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E4M3, E5M2
from tests.support import cases
from tests.support.cases import TOKENS, assert_all_fp8, assert_within_limits, each, fp8, in_fp64, row_errors
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda
from tests.support.yardstick import assert_close, error, step

GIVEN = {"fc": {"input": 6.0, "weight": 0.1, "grad_output": 6.0}}
# Each way of finding a scale: a model, options, and the linear whose input has a scale from the named source.
PATHS = {
    "rows": (cases.one_linear, {}, "fc", "measured"),
    "exact": (cases.one_linear, {"pow2_scales": False}, "fc", "measured"),
    "e5m2": (cases.one_linear, {"grad_dtype": "e5m2"}, "fc", "measured"),
    "tensor": (cases.one_linear, {"scaling": "tensorwise"}, "fc", "measured"),
    "given": (cases.one_linear, {"bounds": GIVEN}, "fc", "given"),
    "norm": (cases.normed, {}, "fc", "measured"),
    "norm_proven": (cases.normed, {"scaling": "proven"}, "fc", "proven"),
    "guarded": (cases.mlp, {}, "down", "proven"),
    "proven": (cases.mlp, {"scaling": "proven"}, "down", "proven"),
    "gated": (cases.swiglu, {}, "down", "measured"),
    "gated_proven": (cases.swiglu, {"scaling": "proven"}, "down", "proven"),
}


class Path:
    """A compiled model with an input and a gradient. Tests change their values, so that one compile serves many."""

    def __init__(self, name, **sizes):
        build, options, linear, source = PATHS[name]
        self.model = build(**sizes)
        self.compiled = fp8(self.model, **options)
        self.is_one_linear = build is cases.one_linear
        self.x = torch.randn(TOKENS, cases.input_width(self.model))
        self.grad = torch.randn_like(self.model(self.x))
        self.run(self.x, self.grad)
        assert_all_fp8()
        assert cases.operand(linear, "input")["scale_source"] == source

    def run(self, x, grad, function=None):
        return step(function or self.compiled, self.model, x.clone().requires_grad_(), grad=grad)

    def check(self, x, grad):
        got, x = self.run(x, grad), x.clone().requires_grad_()
        if self.is_one_linear:
            assert_within_limits(got, in_fp64(self.model, x, grad=grad))
        else:
            assert_close(got, self.model, x, grad=grad)
        return got

    def drop_biases(self):
        for name, parameter in self.model.named_parameters():
            if name.endswith("bias"):
                parameter.data.zero_()


def all_finite(results):
    return all(result.isfinite().all() for result in results)


@each("name", PATHS, gpu=["rows", "guarded", "gated"])
def test_rows_of_zeros_and_a_gradient_of_zeros(device, name):
    path = Path(name)
    x, grad = path.x.clone(), path.grad.clone()
    x[::2], grad[::3] = 0, 0
    output, input_grad, *_ = path.check(x, grad)
    assert not input_grad[::3].any()
    if path.is_one_linear:
        assert torch.equal(output[::2], path.model.fc.bias.expand_as(output[::2]))
    assert not any(result.any() for result in path.run(path.x, 0 * grad)[1:])
    assert all_finite(path.run(0 * x, grad))


@each("name", ["rows", "exact", "tensor", "norm", "guarded", "gated"], gpu=["rows", "guarded"])
def test_padding_does_not_spoil_small_gradients(device, name):
    path = Path(name)
    x, grad = path.x.clone(), 1e-4 * path.grad
    x[:50], grad[25:75] = 0, 0
    path.check(x, grad)


@each("name", ["rows", "exact", "tensor", "given"], gpu=["rows"])
def test_a_weight_of_zeros_gets_its_gradient(device, name):
    path = Path(name)
    path.model.fc.weight.data.zero_()
    output, input_grad, weight_grad, _ = path.run(path.x, path.grad)
    assert torch.equal(output, path.model.fc.bias.expand_as(output))
    assert not input_grad.any()
    assert 0.01 < error(weight_grad, path.grad.double().T @ path.x.double()) <= cases.GRADIENT_LIMIT


@each("name", ["guarded", "proven"], gpu=["guarded"])
def test_a_bound_of_zero_is_harmless(device, name):
    """A last layer that starts at zero, as in adaLN-Zero, makes the bound on the gradient below it zero."""
    path = Path(name)
    path.model.down.weight.data.zero_()
    got, want = path.run(path.x, path.grad), path.run(path.x, path.grad, path.model)
    assert not any(result.any() for result in got[1:4])
    assert 0.01 < error(got[4], want[4]) <= cases.GRADIENT_LIMIT


@pytest.mark.slow
@each("name", ["rows", "exact", "e5m2", "tensor", "guarded", "proven"], gpu=["rows", "tensor", "guarded"])
def test_extreme_magnitudes(device, name):
    # The first bias's gradient is one row of the model's width times a matrix, so that width sets the ratio's noise.
    path = Path(name, width=512)
    path.drop_biases()
    for factor in (1e-8, 1e-20, 1e30):
        path.check(factor * path.x, path.grad)
        path.check(path.x, factor * path.grad)
    assert all_finite(path.run(1e-38 * path.x, path.grad))
    assert all_finite(path.run(path.x, 1e-38 * path.grad))


@each("name", PATHS, gpu=["rows", "e5m2", "tensor", "given", "norm_proven", "guarded", "proven", "gated_proven"])
def test_non_finite_wherever_eager_is(device, name):
    path = Path(name)
    for position, bad in itertools.product(range(2), (math.nan, math.inf, -math.inf)):
        operands = [path.x.clone(), path.grad.clone()]
        operands[position][131, 7] = bad
        got, want = path.run(*operands), path.run(*operands, path.model)
        assert not all_finite(want)
        hidden = [int((ours.isfinite() & ~eager.isfinite()).sum()) for ours, eager in zip(got, want, strict=True)]
        assert not any(hidden), (position, bad, hidden)


@each("scaling", ["auto", "tensorwise", "proven"], gpu=["auto"])
def test_grad_scaler_skips_steps_until_the_gradients_fit(device, scaling):
    model, x = cases.mlp(), torch.randn(TOKENS, 128)
    compiled, optimizer = fp8(model, scaling=scaling), torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-8)
    start, moved = model.up.weight.detach().clone(), []
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = compiled(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model.up.weight, start))
    assert_all_fp8()
    assert not moved[0] and moved[-1]
    assert all_finite(model.parameters())


@pytest.mark.parametrize(
    ("dtype", "as_eager"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
def test_under_bf16_autocast_a_weight_gradient_is_written_in_fp32(device, dtype, as_eager):
    model, x = cases.one_linear(), torch.randn(TOKENS, 256, requires_grad=True)
    options = {"fp8.force": True, "fp8.strict": True, "emulate_precision_casts": as_eager}
    with torch.autocast(device, dtype):
        got = step(torch.compile(model, backend="fp8", options=options), model, x)[2]
    assert_all_fp8(3)
    assert got.dtype == torch.float32 and 0.02 < error(got, in_fp64(model, x)[2]) < 0.05
    assert torch.equal(got, got.to(dtype).float()) == (as_eager or dtype == torch.float16)


MODELS = {"linear": cases.one_linear, "norm": cases.normed, "mlp": cases.mlp, "gated": cases.swiglu}


@each("name", MODELS, gpu=["linear", "mlp"])
@torch.no_grad()
def test_rows_do_not_depend_on_their_neighbours(device, name):
    model = MODELS[name]()
    compiled, width = fp8(model), cases.input_width(model)
    real = torch.randn(5, width)
    outputs = [compiled(torch.cat([real, torch.full((TOKENS, width), fill)]))[:5] for fill in (0.0, 1e30, math.nan)]
    assert_all_fp8()
    assert 0.01 < error(outputs[0], model(real)) < 0.08
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


@each("pow2", ["auto", False], gpu=["auto"])
def test_one_outlier_spoils_no_other_row_or_column(device, pow2):
    model, x, grad = cases.one_linear(), torch.randn(4096, 256), torch.randn(4096, 272)
    x[0, 0] = 1e6
    got = step(fp8(model, pow2_scales=pow2), model, x, grad=grad)
    want = in_fp64(model, x, grad=grad)
    assert_all_fp8(2)
    assert row_errors(got[0], want[0])[1:].max() <= cases.OUTPUT_LIMIT
    assert row_errors(got[1].T, want[1].T)[1:].max() <= cases.GRADIENT_LIMIT


def exact_in_fp8(*shape):
    """Positive values that keep every bit in e4m3, under a scale from their maximum or from a power of 2."""
    return torch.randint(8, 15, shape) / 8


def test_a_weight_gradient_over_many_tokens_of_one_sign(device):
    model, x, grad = cases.one_linear(32, 32, bias=False), exact_in_fp8(131072, 32), exact_in_fp8(131072, 32)
    _, weight_grad = step(fp8(model), model, x, grad=grad)
    assert_all_fp8(2)
    assert cases.matmuls(role="wgrad")[0]["fast_accum"] is False
    assert error(weight_grad, grad.double().T @ x.double()) < 0.01


@torch.no_grad()
def test_a_flat_softmax_times_positive_values(device):
    values = exact_in_fp8(65536, 32)
    output = fp8(lambda scores, values: scores.softmax(-1) @ values)(torch.zeros(16, 65536), values)
    assert_all_fp8(1)
    assert cases.matmuls()[0]["fast_accum"] is False
    assert error(output, values.double().mean(0).expand(16, -1)) < 0.01


def rows_at_the_edge(dtype):
    """Rows whose maximum is just under, at and just over the format's largest value times a power of 2.

    Each also holds the format's smallest value times that power, which a scale twice as large would flush to zero.
    """
    info = torch.finfo(dtype)
    powers = torch.tensor([2.0**exponent for exponent in (-60, -9, -1, 0, 1, 7, 40)]).repeat_interleave(3)
    tops = info.max * powers
    tops[0::3], tops[2::3] = tops[0::3].nextafter(0 * tops[0::3]), tops[2::3].nextafter(2 * tops[2::3])
    x = (torch.rand(21, 64) - 0.5) * tops[:, None]
    x[:, 0], x[:, 1] = -tops, info.smallest_normal * info.eps * powers
    powers[2::3] *= 2
    return x, powers[:, None]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_reference_takes_the_smallest_power_of_2_that_fits(dtype):
    x, scales = rows_at_the_edge(dtype)
    assert torch.equal(reference.quantize_rows(x, dtype, pow2=True)[1], scales)


@pytest.mark.internals
@pytest.mark.parametrize("pow2", [True, False])
def test_kernels_and_references_agree_at_the_edge_of_a_scale(device, pow2):
    """Through an identity weight, the output and the input's gradient are the FP8 values times their scales."""
    model = Lambda(lambda m, x: nn.functional.linear(x, m.weight), weight=torch.eye(64))
    x, grad = rows_at_the_edge(E4M3)[0], rows_at_the_edge(E5M2)[0]
    with through_kernels() if device == "cpu" else contextlib.nullcontext():
        got = step(fp8(model, pow2_scales=pow2, grad_dtype="e5m2"), model, x.requires_grad_(), grad=grad)
    assert_all_fp8(3)
    for ours, source, dtype in zip(got, (x.detach(), grad), (E4M3, E5M2), strict=False):
        data, scale = reference.quantize_rows(source, dtype, pow2)
        want = data.float() * scale
        torch.testing.assert_close(ours, want, rtol=0 if pow2 else 1e-6, atol=0)
