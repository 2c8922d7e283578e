"""Graphs that look like ones that the passes know, and are not: each must come out close to eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.support.cases import TOKENS, assert_all_fp8, fp8, matmuls, operand
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import Dithered, assert_close, error, step

W = 64
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def linears(forward, names="ab", **parts):
    return Lambda(forward, **{name: nn.Linear(W, W) for name in names}, **parts)


def masked_pooling(m, x):
    mask = (x[..., :1] > 0).float()
    return m.a(x) + m.b(x - (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True))


def booleans(m, x):
    return m.a(x * (torch.where(x > 0, x < 1, x < -1) & (x.abs() > 0.2)))


def gated(first):
    return lambda m, x: m.d(F.silu(m.g(h := first(m, x))) * m.u(h))


# A model, and its input's shape.
REGIONS = {
    "column_sum_used_again": (
        lambda: linears(lambda m, x: m.a(x) + m.b(x - x.sum(0, keepdim=True) / TOKENS)),
        (TOKENS, W),
    ),
    "batch_norm": (lambda: linears(lambda m, x: m.norm(m.a(x)) + m.b(x), norm=nn.BatchNorm1d(W)), (TOKENS, W)),
    "masked_pooling": (lambda: linears(masked_pooling), (1, TOKENS, W)),
    "negative_dims": (lambda: linears(lambda m, x: m.a(F.silu(x.permute(-2, 0, 2)).contiguous()), "a"), (5, 40, W)),
    "negative_dims_square": (lambda: linears(lambda m, x: m.a(F.silu(x.permute(-1, 0)).contiguous()), "a"), (W, W)),
    "booleans": (lambda: linears(booleans, "a"), (TOKENS, W)),
    "siblings_after_a_linear": (lambda: linears(gated(lambda m, x: m.a(x)), "agud"), (TOKENS, W)),
    "siblings_after_a_norm": (lambda: linears(gated(lambda m, x: F.rms_norm(x, (W,))), "gud"), (TOKENS, W)),
}


def worst_error(got, want):
    """A bias before a batch norm has a gradient of zero, apart from rounding."""
    return max(error(ours, eager) for ours, eager in zip(got, want, strict=True) if eager.norm() > 0.01)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("name", REGIONS)
def test_a_kernel_takes_in_only_what_it_can_compute(name, where):
    build, sizes = REGIONS[name]
    with torch.device(where):
        model, x = build(), tokens(*sizes)
    if where == "cpu":
        with through_kernels() as graphs:
            got = step(fp8(model), model, x)
        assert graphs.errors and [pair for pair in graphs.errors if not pair[0] < 0.01] == []
    else:
        got = step(fp8(model), model, x)
    assert_all_fp8()
    want, limit = step(model, model, x), 0.1
    for seed in range(20):  # Three linears deep, some of the yardstick's own roundings pass 0.1.
        with Dithered(seed):
            rounded = step(model, model, x)
        limit = max(limit, worst_error(rounded, want))
    assert 0.02 < worst_error(got, want) < limit < 0.15


def recurrent(m, x):
    out = m.a(m.state + x.sin())
    m.state.copy_(out.detach()[: len(m.state)])
    return out


def recurrent_across_a_break(m, x):
    out = m.a(m.state + x.sin())
    torch._dynamo.graph_break()
    m.state.data.copy_(out.detach())
    return out


def codebook(m, x):
    out = m.a(x).bfloat16() @ m.state.bfloat16().T
    m.state.mul_(-0.5)
    return out.float()


def codebook_across_a_break(m, x):
    out = m.a(x).bfloat16() @ m.state.bfloat16().T
    torch._dynamo.graph_break()
    m.state.data.mul_(-0.5)
    return out.float()


def cloned_codebook(m, x):
    out = m.a(x) @ m.state.clone().T
    m.state.mul_(-0.5)
    return out


def scaled_codebook(m, x):
    out = m.a(x) @ (m.state * 2).T
    m.state.mul_(-0.5)
    return out


@pytest.mark.internals_sample
@pytest.mark.parametrize("scaling", ["auto", "proven"])
@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (recurrent, TOKENS),
        (recurrent, 1),
        (recurrent_across_a_break, TOKENS),
        (codebook, 80),
        (codebook_across_a_break, 80),
        (cloned_codebook, 80),
        (scaled_codebook, 80),
    ],
)
def test_backward_uses_a_buffer_as_forward_read_it(device, forward, rows, scaling):
    model, x = linears(forward, "a"), tokens(TOKENS, W)
    model.register_buffer("state", torch.randn(rows, W))
    eager = copy.deepcopy(model)
    got, want = step(fp8(model, scaling=scaling, include="a"), model, x), step(eager, eager, x)
    assert_all_fp8()
    assert 0.02 < worst_error([*got, model.state], [*want, eager.state]) < 0.08


@pytest.mark.internals
def test_backward_uses_an_argument_as_forward_read_it(device):
    def forward(m, x, shift):
        out = m.a(shift + x.sin())
        shift.add_(5)
        return out

    model, x, shift = linears(forward, "a"), tokens(TOKENS, W), torch.randn(W)
    got, want = step(fp8(model), model, x, shift.clone()), step(model, model, x, shift.clone())
    assert_all_fp8(3)
    assert 0.02 < worst_error(got, want) < 0.08


# What is done to a stored weight on its way into a linear, and whether its bytes still serve.
STORED = {
    "transposed_copy": (lambda w: w.t().contiguous(), False),
    "heads_interleaved": (lambda w: w.view(4, 8, 2, W).transpose(1, 2).reshape(W, W), False),
    "through_integers": (lambda w: w.to(torch.int8).float(), False),
    "through_booleans": (lambda w: w.bool().float(), False),
    "one_row_repeated": (lambda w: w[:1].expand(W, W).contiguous(), False),
    "transposed_twice": (lambda w: w.t().contiguous().t(), True),
    "reshaped_and_widened": (lambda w: w[None].double().view(W, W).float(), True),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_bytes_serve_only_where_every_element_is_in_place(graphs, name):
    change, serves = STORED[name]
    model, x = linears(lambda m, x: F.linear(x, change(m.a.weight)), "a"), tokens(TOKENS, W)
    nn.init.normal_(model.a.weight, std=3)
    fp8_inductor.quantize_weights(model).requires_grad_(False)
    assert 0.02 < worst_error(step(fp8(model), model, x), step(model, model, x)) < 0.05
    assert graphs.fp8_matmuls == 2
    assert (matmuls()[0]["operands"][1]["producer"] == "stored") == serves


def test_one_input_for_a_batch_of_weights_and_for_a_shared_one(graphs):
    def forward(m, x):
        return torch.bmm(x, m.stack) + torch.bmm(x, m.shared.expand(2, W, W))

    model, x = Lambda(forward, stack=torch.randn(2, W, W), shared=torch.randn(W, W)), tokens(2, 48, W)
    assert 0.02 < worst_error(step(fp8(model), model, x), step(model, model, x)) < 0.05
    assert graphs.fp8_matmuls == 5


class TwoGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.tanh() @ weight, (100 * grad).T @ x


def test_a_proof_for_one_gradient_is_not_used_for_another(graphs):
    model, x = Lambda(lambda m, x: TwoGradients.apply(x, m.w), w=torch.randn(W, W)), tokens(TOKENS, W)
    assert_close(step(fp8(model, scaling="proven"), model, x), model, x)
    assert graphs.fp8_matmuls == 3 and operand("w", "grad_output")["scale_source"] == "measured"
