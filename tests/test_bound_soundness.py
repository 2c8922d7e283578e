"""Random graphs on hostile inputs: no value of any node, forward or backward, passes its bound."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.bound_graphs import Traced
from tests.support.bound_layers import ACTIVATIONS, NEAR_MISSES, NORMS, SOFTMAXES

pytestmark = pytest.mark.internals

N = 8
SHAPE = (2, N, N)


def _attend(x, y, p):
    return F.scaled_dot_product_attention(y[None], y[None], F.linear(x, p["w"])[None], is_causal=True)[0]


# Each step maps the latest tensor x, an earlier one y and the parameters p to a tensor of the same shape.
FAMILIES = [
    [lambda x, y, p, f=f: f(x) for _, f in ACTIVATIONS.values()],
    [lambda x, y, p, f=f: f(x, p["gamma"], p["beta"]) for _, f in NORMS.values()],
    [lambda x, y, p, f=f: f(x) for f in SOFTMAXES.values()],
    [lambda x, y, p, f=f: f(x, y) for name, f in NEAR_MISSES.items() if "keepdim" not in name],
    [
        lambda x, y, p: F.linear(x, p["w"], p["beta"]),
        lambda x, y, p: x @ p["w"],
        lambda x, y, p: torch.einsum("bsd,fd->bsf", x, p["w"]),
        lambda x, y, p: F.silu(F.linear(x, p["w"])) * (y @ p["w"]),
        lambda x, y, p: F.dropout(y.softmax(-1), 0.3) @ x,
        _attend,
    ],
    [
        lambda x, y, p: x + y,
        lambda x, y, p: x * y,
        lambda x, y, p: torch.sub(x, y, alpha=3),
        lambda x, y, p: x * (1 + F.linear(y[:, :1], p["w"])),
        lambda x, y, p: x + y.sum(-1, keepdim=True),
        lambda x, y, p: x - y.mean(1, keepdim=True),
        lambda x, y, p: x / (y.abs() + 0.5),
        lambda x, y, p: torch.where(y > 0, x, y),
        lambda x, y, p: torch.maximum(x, p["beta"]),
        lambda x, y, p: F.dropout(x, 0.25),
        lambda x, y, p: F.leaky_relu(x, 3.0),
        lambda x, y, p: x.clamp(-2, 5) ** 2,
        lambda x, y, p: x.half().to(x.dtype),
    ],
    [
        lambda x, y, p: x.mT,
        lambda x, y, p: x.flip(1),
        lambda x, y, p: x.softmax(1),
        lambda x, y, p: x.transpose(0, 1).reshape(SHAPE),
        lambda x, y, p: x.reshape(-1, 2 * N).tanh().view(SHAPE),
        lambda x, y, p: torch.cat([x[..., 3:], y[..., :3]], -1),
        lambda x, y, p: torch.cat([x[:, 3:], y[:, :3]], 1),
        lambda x, y, p: x[:, :1].expand(SHAPE),
    ],
]


def hostile(rng, shape, dtype):
    values = torch.randn(shape)
    match rng.randrange(7):
        case 0:
            values = values.sign()
        case 1:
            values = torch.full(shape, rng.choice([0.0, 1.0, 1.126, -1.063]))
        case 2:
            values = F.one_hot(values.argmax(-1), shape[-1]).float()
        case 3:
            values = values * 10 ** (2 * torch.randn(*shape[:-1], 1))
        case 4:
            values = values + 200
        case 5:
            values = values**5
    extremes = [1e-6, 100] if dtype == torch.float16 else [1e-22, 1e20]
    return (values * rng.choice([1, 1, 1, 1, 0.01, 30, *extremes])).to(dtype)


@pytest.mark.parametrize("seed", range(18))
def test_no_value_passes_its_bound(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [torch.bfloat16, torch.float32, torch.float16][seed % 3]
    program = [(rng.choice(rng.choice(FAMILIES)), rng.randrange(index + 1)) for index in range(5)]
    shapes = {"w": (N, N), "gamma": (N,), "beta": (N,)}

    def function(x, *parameters):
        history = [x]
        for step, earlier in program:
            history.append(step(history[-1], history[earlier], dict(zip(shapes, parameters, strict=True))))
        return history[-1]

    parameters = {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    traced = Traced(function, [torch.zeros(SHAPE, dtype=dtype, requires_grad=True)], parameters)
    for fp8 in [None, torch.float8_e4m3fn, torch.float8_e5m2] * 3:
        args = [hostile(rng, shape, dtype) for shape in (SHAPE, *shapes.values())]
        usage = traced.usage(args=args, tangents=[hostile(rng, SHAPE, dtype)], fp8=fp8)
        assert usage
        assert not {node: (ratio, traced.ranges.bound(node).formula) for node, ratio in usage.items() if ratio > 1}
