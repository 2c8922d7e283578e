"""Sizes, layouts, dtypes and spellings of a linear."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import fp8_inductor
from tests.support import cases
from tests.support.cases import TOKENS, assert_all_fp8, assert_within_limits, each, fp8, in_fp64
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import assert_close, error, step

K, N = 256, 272


@each("count", [1, 17, 4092], gpu=[1, 17, 4092])
def test_training_on_any_number_of_tokens(device, count):
    model, x = cases.one_linear(), tokens(count, K)
    assert_within_limits(step(fp8(model), model, x), in_fp64(model, x))
    assert_all_fp8(3)
    assert cases.matmuls(role="wgrad")[0]["shape"] == [N, K, count]


def test_training_on_no_tokens(device):
    model, x = cases.one_linear(), tokens(0, K)
    got, want = step(fp8(model), model, x), step(model, model, x)
    assert all(torch.equal(ours, eager) for ours, eager in zip(got, want, strict=True))
    assert cases.reasons() == {"fc": "it is empty"}


@each("widths", [(100, 64), (100, 50), (1368, 10)], gpu=[(100, 64)])
def test_narrow_widths_that_would_need_padding_are_declined(device, widths):
    model, x = cases.one_linear(*widths), tokens(17, widths[0])
    got, want = step(fp8(model), model, x), in_fp64(model, x)
    assert max(map(error, got, want)) < 1e-3
    assert len(cases.matmuls()) == 3
    assert all(not row["fp8"] and "not a multiple of 16" in row["reason"] for row in cases.matmuls())


LENGTHS = [edge + offset for edge in (16, 32, 48, 64, 96, 128, 144, 160, 256, 384, 512, 1024) for offset in (-1, 0, 1)]
LENGTHS += [2, 1, 4097, 3]


def graphs_compiled(run):
    before = counters["stats"]["unique_graphs"]
    run()
    return counters["stats"]["unique_graphs"] - before


@pytest.mark.slow
@each("first", [15, 257], gpu=[257])
def test_forty_lengths_need_no_more_graphs_than_inductor_does(device, first):
    model = cases.mlp(width=64, hidden=128, bias=False)
    inputs = [tokens(length, 64) for length in (first + 2, first, *LENGTHS)]
    # On the CPU the baseline stops before Inductor, which could only add graphs.
    plain = torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager")
    allowed = 1 + graphs_compiled(lambda: [step(plain, model, x) for x in inputs])
    torch.compiler.reset()
    compiled, results = fp8(model), []
    assert 0 < graphs_compiled(lambda: results.extend(step(compiled, model, x) for x in inputs)) <= allowed
    assert_all_fp8()
    for x, got in zip(inputs, results, strict=True):
        if len(x) > 60:
            assert_close(got, model, x)
        else:  # Too few values for the ratio of two errors to be steady. Two linears in a row err by 5.5%.
            assert max(map(error, got, in_fp64(model, x))) < 0.1, len(x)


# A view that holds an input in the named layout, and an ending whose backward hands the linear such a gradient.
LAYOUTS = {
    "transposed": (lambda: torch.randn(K, TOKENS).T, lambda y: y.T.contiguous()),
    "strided": (lambda: torch.randn(2 * TOKENS, 2 * K)[::2, ::2], lambda y: torch.stack([y, y.detach()], -1)),
    "chunked": (lambda: torch.randn(TOKENS, 3 * K).chunk(3, -1)[1], lambda y: torch.cat([y.detach(), y], -1)),
    "expanded": (lambda: torch.randn(1, K).expand(TOKENS, K), lambda y: y.sum(0)),
    "expanded_across": (lambda: torch.randn(TOKENS, 1).expand(TOKENS, K), lambda y: y.sum(1)),
    "odd_offset": (
        lambda: torch.randn(TOKENS * K + 1)[1:].view(TOKENS, K),
        lambda y: torch.cat([y.new_zeros(1), y.flatten()]),
    ),
}


def storage_of(tensor):
    return tensor.detach().as_strided([tensor.untyped_storage().size() // tensor.itemsize], [1], 0).clone()


@each("layout", LAYOUTS, gpu=["transposed", "strided", "chunked", "expanded", "odd_offset"])
def test_layouts_give_what_a_contiguous_copy_does(device, layout):
    view, ending = LAYOUTS[layout]
    model, x = cases.one_linear(), view().requires_grad_()
    probe = tokens(TOKENS, N)
    grad = torch.randn_like(ending(probe))
    (linear_grad,) = torch.autograd.grad(ending(probe), probe, grad)
    before = storage_of(x), storage_of(grad)
    got = step(fp8(lambda x: ending(model(x))), model, x, grad=grad)
    assert torch.equal(storage_of(x), before[0]) and torch.equal(storage_of(grad), before[1])
    assert_all_fp8(3)

    dense = torch.empty(TOKENS, K).copy_(x.detach()).requires_grad_()
    output, *grads = step(fp8(model), model, dense, grad=linear_grad.contiguous())
    # The FP8 values are the same. Only the order of sums may differ.
    assert max(map(error, got, [ending(output), *grads])) < 1e-3


def test_an_input_that_moves_to_an_odd_offset_after_compiling(device):
    model, x, grad = cases.one_linear(), tokens(TOKENS, K), torch.randn(TOKENS, N)
    compiled = fp8(model)
    want = step(compiled, model, x, grad=grad)
    x, grad = (torch.cat([t.new_zeros(1), t.detach().flatten()])[1:].view(t.shape) for t in (x, grad))
    assert max(map(error, step(compiled, model, x.requires_grad_(), grad=grad), want)) < 1e-3
    assert_all_fp8()


# The parameters' dtype, and autocast's.
PRECISIONS = {
    "fp32": (torch.float32, None),
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
    "autocast_fp16": (torch.float32, torch.float16),
    "autocast_bf16": (torch.float32, torch.bfloat16),
}
SETTINGS = itertools.product(PRECISIONS, ["bias", "plain"], ["auto", "rowwise", "tensorwise", "proven"])
GPU_SETTINGS = ["fp16 bias auto", "bf16 bias rowwise", "bf16 plain tensorwise", "autocast_bf16 bias proven"]


@each("setting", list(map(" ".join, SETTINGS)), gpu=GPU_SETTINGS)
def test_dtypes_are_eagers_and_the_bias_is_never_quantised(device, setting):
    precision, bias, scaling = setting.split()
    dtype, autocast = PRECISIONS[precision]
    model = Lambda(lambda m, x: m.fc(x.tanh()), fc=nn.Linear(K, N, bias == "bias")).to(dtype)
    x, grad = torch.randn(2, 20, K, dtype=dtype), torch.randn(2, 20, N, dtype=autocast or dtype)
    x[0, 0] = 0

    def run(function):
        return step(torch.autocast(device, autocast, autocast is not None)(function), model, x, grad=grad)

    x.requires_grad_()
    got, eager, want = run(fp8(model, scaling=scaling)), run(model), in_fp64(model, x, grad=grad)
    assert_all_fp8(3)
    assert [result.dtype for result in got] == [result.dtype for result in eager]
    assert_within_limits(got, want)
    if bias == "bias":
        assert torch.equal(got[0][0, 0], model.fc.bias.to(grad.dtype))
        assert error(got[-1], want[-1]) < 4 * torch.finfo(grad.dtype).eps


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Lambda(lambda m, x: m.fc(x), fc=Conv1D(N, K))


def over(function, *shape):
    return lambda: Lambda(lambda m, x: function(x, m.w, m.b), w=torch.randn(*shape) / 16, b=torch.randn(N))


SPELLINGS = {
    "module": cases.one_linear,
    "functional": over(F.linear, N, K),
    "matmul": over(lambda x, w, b: x @ w + b, K, N),
    "matmul_transposed": over(lambda x, w, b: x @ w.T + b, N, K),
    "matmul_of_a_view": over(lambda x, w, b: x.transpose(0, 1) @ w + b, K, N),
    "weight_on_the_left": over(lambda x, w, b: (w @ x.flatten(0, 1).T).T + b, N, K),
    "weight_on_the_left_of_a_batch": over(lambda x, w, b: (w @ x.mT).mT + b, N, K),
    "einsum": over(lambda x, w, b: torch.einsum("bsd,df->bsf", x, w) + b, K, N),
    "einsum_transposed": over(lambda x, w, b: torch.einsum("fd,bsd->bsf", w, x) + b, N, K),
    "tensordot": over(lambda x, w, b: torch.tensordot(x, w, 1) + b, K, N),
    "addmm": over(lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w), K, N),
    "addmm_scaled": over(lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w, beta=0.5, alpha=-2), K, N),
    "addmm_full_bias": over(lambda x, w, b: torch.addmm(b.repeat(40, 1), x.flatten(0, 1), w), K, N),
    "conv1d": conv1d,
}


@each("spelling", SPELLINGS, gpu=["weight_on_the_left", "einsum", "addmm_scaled"])
def test_every_spelling_is_converted_the_right_way_round(device, spelling):
    model, x = SPELLINGS[spelling](), tokens(2, 20, K)
    assert_within_limits(step(fp8(model), model, x), in_fp64(model, x))
    assert_all_fp8(3)
    shapes = {row["role"]: row["shape"] for row in cases.matmuls()}
    assert shapes == {"forward": [40, N, K], "dgrad": [40, K, N], "wgrad": [N, K, 40]}


@each("spelling", SPELLINGS, gpu=["matmul_of_a_view"])
def test_a_frozen_weight_gets_no_weight_gradient(device, spelling):
    model, x = SPELLINGS[spelling]().requires_grad_(False), tokens(2, 20, K)
    assert_within_limits(step(fp8(model), model, x), in_fp64(model, x))
    assert_all_fp8(2)
    assert {row["role"]: row["shape"] for row in cases.matmuls()} == {"forward": [40, N, K], "dgrad": [40, K, N]}


TWICE = {
    "in_a_row": lambda m, x: m.fc(m.fc(x).tanh()),
    "side_by_side": lambda m, x: m.fc(x) + m.fc(x.flip(0)),
    "on_one_input": lambda m, x: m.fc(x) * m.fc(x),
    "tied_transposed": lambda m, x: m.fc(x).tanh() @ m.fc.weight,
}


@each("use", TWICE, gpu=["tied_transposed"])
def test_one_square_weight_used_twice(device, use):
    width = cases.LONG
    model, x = Lambda(TWICE[use], fc=nn.Linear(width, width)), tokens(width, width)
    assert_close(step(fp8(model), model, x), model, x)
    assert_all_fp8(6)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
def test_more_than_2_to_the_31_elements(training):
    width, tail = 1024, 256
    with torch.device("cuda"):
        model = (cases.normed(width) if training else cases.mlp(width=width, hidden=width)).bfloat16()
        x = torch.randn(2**31 // width + tail, width, dtype=torch.bfloat16)
    grad = x.new_zeros(len(x), 256) if training else None
    if training:
        grad[-tail:].normal_()
    compiled = fp8(model, dynamic=False)
    with torch.set_grad_enabled(training):
        alone = step(
            compiled, model, x[-tail:].clone().requires_grad_(training), grad=grad[-tail:] if training else None
        )
        whole = step(compiled, model, x.requires_grad_(training), grad=grad)
    assert_all_fp8()
    assert fp8_inductor.report().to_dict()["graphs"] == 2
    errors = [
        error(ours[-tail:] if len(ours) == len(x) else ours, want) for ours, want in zip(whole, alone, strict=True)
    ]
    del x, grad, whole
    torch.cuda.empty_cache()
    # The two sizes may get different kernels, whose sums round differently in bf16. FP8's own error is 4%.
    assert max(errors) < 0.005, errors
