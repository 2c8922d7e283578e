"""The bounds that whole models get, and the interface that the planner uses."""

import cProfile
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._inductor import lowering

from fp8_inductor.passes.bound import op_rules
from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.bound.ranges import Ranges
from fp8_inductor.passes.graph.builder import RULE, Builder
from fp8_inductor.passes.graph.nodes import value
from fp8_inductor.passes.match.producers import producer
from tests.support.bound_graphs import Traced, tiny_model

aten = torch.ops.aten


def check(traced, prefix, expected):
    """Compares formulas, without the prefix of their names, and runs the bounds."""
    operands = {key: traced.operand(f"{prefix}{key[0]}.weight", key[1]) for key in expected}
    assert {key: traced.ranges.bound(node).formula.replace(prefix, "") for key, node in operands.items()} == expected
    assert max(traced.usage(list(operands.values()), fp8=torch.float8_e5m2).values()) <= 1
    added = {node.target for node in traced.graph.nodes if RULE in node.meta}
    assert added <= lowering.lowerings.keys() - lowering.fallbacks | {aten.pow.Tensor_Scalar}


@pytest.mark.internals_sample
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2(attention):
    traced = tiny_model("gpt2", layers=1, attention=attention, dtype=torch.bfloat16, resid_pdrop=0.0, attn_pdrop=0.5)
    values = "2*sqrt(32)*max_col_norm(attn.c_attn.weight*ln_1.{})"
    expected = {
        ("attn.c_attn", "forward"): "sqrt(32)*max|ln_1.weight| + max|ln_1.bias|",
        ("attn.c_proj", "forward"): f"{values.format('bias')} + {values.format('weight')} + 2*max|attn.c_attn.bias|",
        ("attn.c_proj", "dgrad"): "row_max(residual) + row_norm(grad)*rstd*max|ln_2.weight|",
        ("mlp.c_fc", "dgrad"): "1.129*row_norm(grad)*max_row_norm(mlp.c_proj.weight)",
        ("mlp.c_proj", "forward"): "row_norm(input)*max_col_norm(mlp.c_fc.weight) + max|mlp.c_fc.bias|",
    }
    check(traced, "m.h.0.", expected)


def test_llama():
    norm, down = "max|post_attention_layernorm.weight|", "row_norm(grad)*max_col_norm(mlp.down_proj.weight)"
    gate, up = "max_row_norm(mlp.gate_proj.weight)", "max_row_norm(mlp.up_proj.weight)"
    expected = {
        ("self_attn.o_proj", "forward"): "sqrt(32)*max_row_norm(self_attn.v_proj.weight*input_layernorm.weight)",
        ("self_attn.o_proj", "dgrad"): f"row_max(residual) + row_norm(grad)*rstd*{norm}",
        ("mlp.up_proj", "forward"): f"sqrt(32)*{norm}",
        ("mlp.up_proj", "dgrad"): f"row_max(factor)*{down}",
        ("mlp.gate_proj", "dgrad"): f"1.1*row_max(factor)*{down}",
        ("mlp.down_proj", "forward"): f"row_norm(input)^2*{gate}*{up}",
    }
    check(tiny_model("llama", layers=1, dtype=torch.bfloat16), "m.layers.0.", expected)


def test_sigmoid_linear_layer_norm_sigmoid():
    model = nn.Sequential(nn.Sigmoid(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Sigmoid())
    traced = Traced.of_module(model, torch.randn(4, 16, requires_grad=True))
    check(traced, "", {("1", "forward"): "1", ("1", "dgrad"): "row_norm(grad)*rstd*max|2.weight|"})


def mlp(dynamic=False):
    def function(x, up, bias, down):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.gelu(F.linear(x, up, bias)), down)

    parameters = {"up": torch.randn(24, 16), "bias": torch.randn(24), "down": torch.randn(16, 24)}
    return Traced(function, [torch.randn(3, 5, 16, requires_grad=True)], parameters, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_bound_is_emitted_before_the_matmul_and_follows_its_inputs(dynamic):
    traced = mlp(dynamic)
    (matmul,) = traced.graph.find_nodes(op="call_function", target=aten.addmm.default)
    hidden = traced.operand("down", "forward").args[0]
    shape_env = value(matmul).fake_mode.shape_env
    guards = dynamic and len(shape_env.guards)
    bound = traced.ranges.bound(hidden)
    limit = bound.emit(Builder(matmul, "bound"), lambda leaf: None)
    traced.graph.lint()
    assert guards == (dynamic and len(shape_env.guards))
    assert (bound.per_row, bound.cauchy_schwarz) == (True, 1)
    assert [step.partition(":")[0] for step in bound.steps] == ["matmul", "gelu"]
    weights = {(traced.names[leaf.node], leaf.kind) for leaf in bound.leaves if not leaf.per_row}
    assert weights == {("up", "max_row_norm"), ("bias", "max")}

    x = torch.randn(7, 2, 16) if dynamic else torch.randn(3, 5, 16)
    up, bias, down = (9 * parameter for parameter in traced.args[1:])
    values = traced.run([x, up, bias, down], [torch.ones_like(x).bfloat16()])
    by_hand = x.norm(dim=-1, keepdim=True) * up.norm(dim=1).max() + bias.abs().max()
    torch.testing.assert_close(values[limit], by_hand * bound.margin, rtol=0.01, atol=0)


def test_caller_supplies_leaves():
    traced = mlp()
    bound, build = traced.ranges.bound(traced.operand("down", "forward").args[0]), traced.builder()
    limit = bound.emit(build, lambda leaf: build(aten.full.default, [15] if leaf.per_row else [1], 2.0))
    torch.testing.assert_close(traced.run()[limit], torch.full((3, 5, 1), 6 * bound.margin))


@pytest.mark.internals
def test_symbolic_width():
    traced = Traced(lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), [torch.ones(3, 4).requires_grad_()], dynamic=True)
    usage = traced.usage([traced.output, traced.grad], [torch.eye(2, 100)], [torch.eye(2, 100).flip(1)])
    assert all(0.7 < usage[node] <= 1 for node in (traced.output, traced.grad))


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_row_norm_neither_overflows_nor_underflows(scale):
    x = scale * torch.randn(4, 16)
    traced = Traced(torch.neg, [x])
    norm = Leaf(traced.output, "row_norm").emit(traced.builder())
    torch.testing.assert_close(traced.run()[norm], x.double().norm(dim=1, keepdim=True).float(), rtol=1e-5, atol=0)


def test_adaptive_layer_norm_follows_its_run_time_factor():
    def function(x, condition, weight):
        shift, scale = F.linear(condition, weight)[:, None].chunk(2, -1)
        return (F.layer_norm(x, (16,)) * (1 + scale) + shift).view(-1, 16)

    condition = torch.tensor([[1e-3], [1e3]]).expand(2, 16)
    traced = Traced(function, [100 * torch.eye(16).view(2, 8, 16), condition], {"weight": torch.ones(32, 16)})
    assert 0.6 < traced.usage([traced.output])[traced.output] <= 1
    limits = traced.run()[traced.emit(traced.output)]
    assert limits[:8].max() < 1e-3 * limits[8:].min()


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        torch.neg,
        lambda x: F.dropout(F.gelu(x)),
        lambda x: x.tanh().cumsum(0),
        lambda x: x.tanh() / (x.sigmoid() + 1e-3),
        lambda x: x.tanh() / (1e4 * x.abs().clamp_min(1e-4)),
        lambda x: x.tanh() / torch.maximum(x, torch.full((), 1e-6)),
        lambda x: x.clamp(-65504, 65504),
        lambda x: x.tanh().view(torch.int32),
    ],
)
def test_unknown_values_stay_unbounded(function):
    traced = Traced(function, [torch.randn(4, 8)])
    assert traced.ranges.bound(traced.output) is None


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.dropout(x.relu()).t().bfloat16() ** 2, True),
        (lambda x: x.softmax(-1) @ x.sigmoid(), True),
        (lambda x: x.softmax(-1) @ x, False),
        (lambda x: x.sigmoid() * -2, False),
        (F.gelu, False),
    ],
)
def test_non_negative(function, expected):
    traced = Traced(function, [torch.randn(8, 8)])
    assert traced.ranges.non_negative(traced.output) == expected


@pytest.mark.slow
def test_deep_graph_takes_linear_work(monkeypatch):
    traced = Traced(torch.tanh, [torch.randn(2, 4)], {})
    build, stream, depth = traced.builder(), traced.output, sys.getrecursionlimit()
    weight = traced.graph.find_nodes(op="placeholder")[0]
    for _ in range(depth):
        stream = build(aten.maximum.default, build(aten.add.Tensor, stream, stream), weight)
    calls = []
    rule = op_rules.RULES["maximum"]
    monkeypatch.setitem(op_rules.RULES, "maximum", lambda scope: calls.append(scope) or rule(scope))
    assert len(Ranges(traced.graph, {weight: "w"}).bound(stream).formula) < 1000
    assert depth <= len(calls) <= 3 * depth


def calls_made(function):
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
def test_nested_activations_take_linear_work():
    def work(depth):
        def function(x, weight):
            hidden = F.linear(x, weight)
            for _ in range(depth):
                hidden = hidden * torch.sigmoid(hidden) + 0.3 * hidden
            return hidden

        traced = Traced(function, [torch.randn(4, 16)], {"weight": torch.randn(16, 16)})
        calls = calls_made(lambda: (traced.ranges.bound(traced.output), producer(traced.output)))
        return calls, traced.ranges.bound(traced.output)

    (_, small), (shallow, _), (deep, large) = work(2), work(10), work(20)
    assert shallow < 2_000_000 and deep < 3 * shallow
    assert small is not None and large is None


def test_a_producer_is_sought_only_so_far():
    traced = Traced(torch.tanh, [torch.randn(2, 4)])
    build, chain = traced.builder(), [traced.output]
    for _ in range(200):
        chain.append(build(aten.add.Tensor, chain[-1], 1.0))
    assert producer(chain[0]) == "tanh"
    assert calls_made(lambda: producer(chain[200])) < 1.1 * calls_made(lambda: producer(chain[100]))


@pytest.mark.internals
@pytest.mark.parametrize(
    ("op", "args", "expected"),
    [("all_gather_into_tensor", (4,), "1"), ("reduce_scatter_tensor", ("sum", 4), "4"), ("all_reduce", ("sum",), "8")],
)
def test_collective_keeps_only_bounds_that_hold_on_every_rank(op, args, expected, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    graph, ops = fx.Graph(), torch.ops._c10d_functional
    shard = graph.placeholder("shard")
    unit = graph.call_function(aten.tanh.default, (shard,))
    sent = [graph.call_function(getattr(ops, op).default, (source, *args, "group")) for source in (unit, shard)]
    of_unit, of_shard = (graph.call_function(ops.wait_tensor.default, (node,)) for node in sent)
    for node in graph.nodes:
        node.meta["val"] = torch.empty(4, 8)
    ranges = Ranges(graph, {shard: "weight"})
    assert ranges.bound(of_unit).formula == expected
    assert all(leaf.node is not shard for leaf in ranges.bound(of_shard).leaves)


@pytest.mark.internals
@pytest.mark.parametrize(
    ("op", "args"),
    [("flash", (0.5,)), ("efficient", (None, False, 0.5)), ("cudnn", (None, False, 0.5))],
)
def test_fused_attention_ops_of_cuda(op, args):
    target = getattr(aten, f"_scaled_dot_product_{op}_attention")
    traced = Traced(lambda x: target(x, x, x.tanh(), *args)[0], [torch.empty(1, 2, 8, 8, device="meta").half()])
    assert traced.ranges.bound(traced.output).formula == "2"
