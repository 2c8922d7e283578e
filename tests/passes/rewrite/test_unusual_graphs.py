"""Whatever plain Inductor compiles, the backend compiles too, with no fallback: `fp8.strict` is set throughout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import cases
from tests.support.cases import each, fp8, matmuls
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error, step

W = 64


class Doubled(torch.autograd.Function):
    """A linear with a backward of its own, whose matmuls are not autograd's."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return 2 * grad @ weight, 2 * grad.T @ x


def in_place(m, x):
    hidden = m.a(x)
    hidden[:, :8] = 0
    return m.b(hidden.mul_(2).tanh_())


def changes_its_operand_between_two_linears(m, x):
    hidden = x * 1
    first = F.linear(hidden, m.a.weight.detach())
    return first + m.b(hidden.add_(3))


def broken(m, x):
    x = m.a(x)
    torch._dynamo.graph_break()
    return m.b(x.tanh())


def cond(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.a(x).sin(), lambda x: m.a(x).cos(), (m.b(x),))


def without_grad(m, x):
    with torch.no_grad():
        fixed = m.a(x)
    return m.b(x) * fixed


def checkpointed(m, x):
    return torch.utils.checkpoint.checkpoint(lambda x: m.b(F.gelu(m.a(x))), x, use_reentrant=False)


# A forward over two linears a and b, and how many of its forward matmuls run in FP8.
FORWARDS = {
    "no_matmul": (lambda m, x: x.sin() * m.a.bias, 0),
    "fp64": (lambda m, x: x.double() @ m.a.weight.double(), 0),
    "integers": (lambda m, x: x * ((x > 0).long().cpu() @ (m.a.weight > 0).long().cpu()).to(x), 0),
    "complex": (lambda m, x: (torch.complex(x, x) @ torch.complex(m.a.weight, m.b.weight)).abs(), 0),
    "matrix_times_vector": (lambda m, x: x @ m.a.bias, 0),
    "outer_product": (lambda m, x: x[:, :1] @ m.a.bias[None], 0),
    "no_inner_size": (lambda m, x: x + x[:, :0] @ m.a.weight[:0], 0),
    "gram_matrix": (lambda m, x: x.T @ x + m.a.weight @ m.a.weight, 0),
    "one_vector": (lambda m, x: m.a(x.sum(0)), 1),
    "five_dimensions": (lambda m, x: m.a(x.view(2, 1, 2, -1, W).permute(2, 1, 3, 0, 4)), 1),
    "in_place": (in_place, 2),
    "changed_operand": (changes_its_operand_between_two_linears, 2),
    "graph_break": (broken, 2),
    "cond": (cond, 1),
    "own_backward": (lambda m, x: Doubled.apply(x, m.a.weight), 1),
    "no_grad_inside": (without_grad, 2),
    "checkpoint": (checkpointed, 2),
    "dead_linear": (lambda m, x: (m.a(x), m.b(x))[1], 1),
    "detached_input": (lambda m, x: m.a(x.detach()) + x, 1),
    "constant_input": (lambda m, x: x + m.a(torch.arange(len(x) * W).view(-1, W).sin()), 1),
    "sliced_weight": (lambda m, x: F.linear(x[:, 16:], m.a.weight[:32, 16:]), 1),
    "computed_weight": (lambda m, x: F.linear(x, F.normalize(torch.cat([m.a.weight, m.b.weight]))), 1),
    "scalar_bias": (lambda m, x: torch.addmm(m.a.bias[0], x, m.a.weight), 1),
    "ignored_nan_bias": (lambda m, x: torch.addmm(torch.full((W,), torch.nan), x, m.a.weight, beta=0), 1),
    "baddbmm": (lambda m, x: torch.baddbmm(m.a.bias, x.view(2, -1, W), torch.stack([m.a.weight, m.b.weight])), 1),
    "expanded_weight": (lambda m, x: torch.bmm(x.view(2, -1, W), m.a.weight.expand(2, W, W)), 1),
    "shared_input_of_a_batch": (lambda m, x: x @ torch.stack([m.a.weight, m.b.weight]), 1),
    "vmap": (lambda m, x: torch.vmap(lambda row: F.linear(row, m.a.weight))(x), 1),
    "gradient_inside": (lambda m, x: torch.func.grad(lambda x: F.linear(x, m.a.weight).sin().sum())(x), 2),
}


def gradients(function, model, x):
    """Of everything that the output depends on."""
    output = function(x)
    grad = torch.randn(output.shape, device="cpu", generator=torch.Generator().manual_seed(1)).to(output)
    found = torch.autograd.grad(output, [x, *model.parameters()], grad, allow_unused=True)
    return [output, *found]


@pytest.mark.internals_sample
@each("name", FORWARDS, gpu=["cond", "in_place", "baddbmm"])
def test_training(device, name):
    forward, converted = FORWARDS[name]
    model, x = Lambda(forward, a=nn.Linear(W, W), b=nn.Linear(W, W)), tokens(40, W)
    got, want = gradients(fp8(model), model, x), gradients(model, model, x)
    assert sum(row["fp8"] for row in matmuls(role="forward")) == converted, matmuls()
    assert all(row["fp8"] or row["reason"] for row in matmuls())
    errors = [error(ours, eager) for ours, eager in zip(got, want, strict=True) if eager is not None and eager.any()]
    # This looks for wrong wiring, which errs by about 100%. The tests of values hold the precision to account.
    assert 1e-3 < max(errors) < 0.1 if converted else max(errors) < 1e-5, errors


@pytest.mark.internals
def test_inputs_buffers_and_weights_that_the_graph_changes(graphs):
    def forward(m, x):
        m.fc.weight.mul_(2)
        output = m.norm(m.fc(x))
        x.add_(1)
        return output, x[0]

    def run(compile_):
        torch.manual_seed(0)
        model, x = Lambda(forward, fc=nn.Linear(W, W), norm=nn.BatchNorm1d(W)), torch.randn(40, W)
        with torch.no_grad():
            return *compile_(model)(x), x, model.fc.weight, model.norm.running_var

    got, want = run(fp8), run(lambda model: model)
    assert graphs.fp8_matmuls == 1
    assert all(map(torch.equal, got[1:4], want[1:4]))
    assert max(map(error, got, want)) < 0.05


@pytest.mark.internals
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_number_of_tokens_that_depends_on_data(graphs):
    model, x = Lambda(lambda m, x: m.fc(x[x[:, 0] > 0]), fc=nn.Linear(W, W)), tokens(40, W)
    assert max(map(error, step(fp8(model), model, x), step(model, model, x))) < 0.05
    assert matmuls() and all(row["fp8"] or "depends on data" in row["reason"] for row in matmuls())
    assert fp8(model)(-x.abs()).shape == (0, W)


@pytest.mark.internals
def test_widths_that_are_dynamic(graphs):
    compiled = fp8(F.linear, dynamic=True)
    for width in (64, 48, 50):
        x, weight = torch.randn(8, width), torch.randn(width + 16, width)
        assert error(compiled(x, weight), F.linear(x, weight)) < 0.05
    assert all(row["fp8"] or "width" in row["reason"] for row in matmuls())


@pytest.mark.internals
def test_backward_twice_and_with_one_output_unused(graphs):
    model = Lambda(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(W, W), b=nn.Linear(W, W))
    x, grad = tokens(40, W), torch.randn(40, W)
    with torch._functorch.config.patch(donated_buffer=False):
        output = fp8(model)(x)[0]
        first, second = (torch.autograd.grad(output, [x, model.a.weight], grad, retain_graph=True) for _ in range(2))
    cases.assert_all_fp8(6)
    assert all(map(torch.equal, first, second))
    assert max(map(error, first, [grad @ model.a.weight, grad.T @ x])) < 0.05


@pytest.mark.slow
def test_the_whole_of_inductor_on_the_cpu():
    """One real compile, with generated C++ around the references."""
    model, x = nn.Sequential(nn.LayerNorm(W), cases.mlp(width=W, hidden=128)), tokens(40, W)
    errors = list(map(error, step(fp8(model), model, x), step(model, model, x)))
    cases.assert_all_fp8(6)
    assert 0.03 < max(errors) < 0.08
