"""cuDNN's attention gets a plan for each layout of its gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8_inductor.passes.lower.layouts import part_cudnn_plans
from tests.support.programs import Lambda
from tests.support.yardstick import error, step
from tests.workflows.common import compiled, rows

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("width", "dropout", "passed"), [(640, 0.0, "-0.0"), (128, 0.0, "0.0"), (640, 0.1, "0.1")], ids=str
)
def test_only_a_sliced_gradient_gets_another_key(width, dropout, passed):
    def backward(wide, x):
        grad = wide[..., :128].unflatten(2, (2, 64)).transpose(1, 2)
        return aten._scaled_dot_product_cudnn_attention_backward(grad, *[x] * 10, 50, 50, dropout, False)

    with FakeTensorMode():
        graph = make_fx(backward)(torch.empty(3, 50, width), torch.empty(3, 2, 50, 64)).graph
    part_cudnn_plans(graph)
    assert f"50, 50, {passed}, False)" in graph.python_code("self").src


def attend(x):
    heads = x.unflatten(2, (-1, 128)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


@pytest.mark.gpu
def test_a_sliced_gradient_and_then_a_dense_one():
    """Flux's two kinds of block. No other test has this shape, so none has left a plan for it."""

    def forward(m, x):
        x = m.first(attend(x)) * 4
        return m.second(torch.cat([attend(x), x], 2))

    model = Lambda(forward, first=nn.Linear(384, 384), second=nn.Linear(768, 384)).to("cuda", torch.bfloat16)
    x, grad = torch.randn(2, 2, 328, 384, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):
        want = step(model, model, x.clone().requires_grad_(), grad=grad)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = step(compiled(model), model, x.clone().requires_grad_(), grad=grad)
    assert len(rows(fp8=True)) == 6 and all(error(*pair) < 0.12 for pair in zip(got, want, strict=True))
