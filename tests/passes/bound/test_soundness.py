"""Random graphs on hostile inputs: no value of any node, forward or backward, passes its bound."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8_inductor.kernels import ops
from fp8_inductor.passes.bound import margins
from tests.support import cases
from tests.support.bound_graphs import Traced
from tests.support.bound_layers import ACTIVATIONS, NEAR_MISSES, NORMS, SOFTMAXES
from tests.support.programs import Lambda
from tests.support.running import Run, graphs_run_by
from tests.support.tiers import sampled
from tests.support.yardstick import step

N = 16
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", sampled(range(18), quick=range(3), internals=[0]))
def test_no_value_passes_its_bound(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [torch.bfloat16, torch.float32, torch.float16][seed % 3]
    program = [(rng.choice(rng.choice(FAMILIES)), rng.randrange(index + 1)) for index in range(5)]
    shapes = {"w": (N, N), "gamma": (N,), "beta": (N,)}

    def function(x, *parameters):
        history = [x]
        for apply, earlier in program:
            history.append(apply(history[-1], history[earlier], dict(zip(shapes, parameters, strict=True))))
        return history[-1]

    parameters = {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    traced = Traced(function, [torch.zeros(SHAPE, dtype=dtype, requires_grad=True)], parameters)
    for fp8 in [None, torch.float8_e4m3fn, torch.float8_e5m2] * 3:
        args = [hostile(rng, shape, dtype) for shape in (SHAPE, *shapes.values())]
        usage = traced.usage(args=args, tangents=[hostile(rng, SHAPE, dtype)], fp8=fp8)
        assert usage
        assert not {node: (ratio, traced.ranges.bound(node).formula) for node, ratio in usage.items() if ratio > 1}


class Witness(Run):
    """Notes how close the finite values of each cast come to the bound or maximum that set its scale."""

    def __init__(self, module, graphs):
        super().__init__(module, graphs.ran)
        self.usage, self.bounds = vars(graphs).setdefault("usage", []), vars(graphs).setdefault("bounds", {})

    def call_function(self, target, args, kwargs):
        result = super().call_function(target, args, kwargs)
        if target is ops.scale_for:
            self.bounds[result.data_ptr()] = result, args[0].expand_as(result).clone()
        if target is ops.cast and args[1].data_ptr() in self.bounds:
            values, bound = args[0].double().abs(), self.bounds[args[1].data_ptr()][1].reshape(args[1].shape)
            ratios = torch.where(values.isfinite() & (values > 1e-36) & ~bound.isnan(), values / bound, 0)
            self.usage.append(float(ratios.max()))
        return result


def witnessed():
    return graphs_run_by(lambda module, graphs: Witness(module, graphs).run)


@pytest.mark.slow
@pytest.mark.parametrize("seed", sampled(range(9), quick=[0], internals=[0]))
def test_no_cast_clips_in_what_the_backend_really_runs(seed):
    """Here the leaves of a bound come from FP8 bytes, and the matmuls see operands that were scaled by other bounds."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [torch.bfloat16, torch.float32, torch.float16][seed % 3]
    program = [(rng.choice(rng.choice(FAMILIES)), rng.randrange(index + 1)) for index in range(4)]

    def forward(m, x):
        history = [m.layers[-1](x)]
        for (apply, earlier), layer in zip(program, m.layers, strict=False):
            history.append(layer(apply(history[-1], history[earlier], {"w": m.w, "gamma": m.gamma, "beta": m.beta})))
        return history[-1]

    parts = {"w": torch.ones(N, N), "gamma": torch.ones(N), "beta": torch.ones(N)}
    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(N, N) for _ in range(5)), **parts).to(dtype)
    with witnessed() as graphs:
        compiled = cases.fp8(model, scaling="proven", grad_dtype=rng.choice(["e4m3", "e5m2"]), include="*")
        for _ in range(8):
            for parameter in model.parameters():
                parameter.data = hostile(rng, parameter.shape, dtype).clamp(-30, 30)
            x = hostile(rng, SHAPE, dtype).requires_grad_()
            compiled(x).backward(hostile(rng, SHAPE, dtype))
    assert any(held["scale_source"] == "proven" for row in cases.matmuls() for held in row["operands"])
    assert 0 < max(graphs.usage) <= 1


def test_a_row_norm_taken_from_bytes_needs_its_margin(monkeypatch):
    parts = {name: nn.Linear(64, 64, bias=False) for name in "ab"}
    model = Lambda(lambda m, x: F.rms_norm(m.a(x), (64,), eps=1e-6) + m.b(x), **parts)
    model.a.weight.data = torch.eye(64)
    # The gradient is at right angles to the input, and e5m2 rounds it down by nearly an eighth.
    # Under an input of 1.75, both scales are powers of 2.
    x, grad = (1.75 * (1 - torch.eye(1, 64))).requires_grad_(), 1.124 * torch.eye(1, 64)

    def usage():
        torch.compiler.reset()
        with witnessed() as graphs:
            step(cases.fp8(model, scaling="proven", grad_dtype="e5m2"), model, x, grad=grad)
        return max(graphs.usage)

    assert usage() <= 1
    monkeypatch.setattr(margins, "FP8_ROW_NORM", 1.0)
    assert usage() > 1
