"""What is left in high precision by default, and near misses that must still be converted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.support.cases import fp8, reasons
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error

HEAD, ROUTER, ADAPTER = "output head over a vocabulary", "expert router: its output reaches a top-k", "low-rank adapter"


def linears(**sizes):
    return {name: nn.Linear(*size) for name, size in sizes.items()}


def ids():
    return torch.randint(80, (24,))


def tied_head():
    model = Lambda(
        lambda m, x: F.linear(m.fc(m.table(x)), m.table.weight), table=nn.Embedding(80, 64), fc=nn.Linear(64, 64)
    )
    return model, ids()


def mixed_precision():
    parts = {"half_": nn.Linear(64, 64).bfloat16(), "single": nn.Linear(64, 64)}
    return Lambda(lambda m, x: m.single(m.half_(x.bfloat16()).float()), **parts), tokens(24, 64)


def over_tokens(forward, **sizes):
    return lambda: (Lambda(forward, **linears(**sizes)), tokens(24, 64))


def over_ids(forward, **sizes):
    return lambda: (Lambda(forward, table=nn.Embedding(80, 64), **linears(**sizes)), ids())


# A model with its input, and each linear's reason.
MODELS = {
    "head_by_name": (
        over_tokens(lambda m, x: m.lm_head(m.fc(x)), fc=(64, 64), lm_head=(64, 80)),
        {"fc": "", "lm_head": HEAD},
    ),
    "head_by_its_table": (over_ids(lambda m, x: m.out(m.table(x)), out=(64, 80)), {"out": HEAD}),
    "head_by_its_loss": (over_tokens(lambda m, x: m.out(x).log_softmax(-1), out=(64, 80)), {"out": HEAD}),
    "head_by_its_size": (over_tokens(lambda m, x: m.out(x), out=(64, 32000)), {"out": HEAD}),
    "head_tied": (tied_head, {"fc": "", "table": HEAD}),
    "a_block_has_no_head": (over_tokens(lambda m, x: m.out(x), out=(64, 80)), {"out": ""}),
    "as_wide_as_the_vocabulary": (
        over_ids(lambda m, x: m.down(m.up(m.table(x)).relu()), up=(64, 80), down=(80, 64)),
        {"up": "", "down": ""},
    ),
    "router": (over_tokens(lambda m, x: m.pick(x).softmax(-1).topk(2).values, pick=(64, 16)), {"pick": ROUTER}),
    "gate_that_routes_nothing": (
        over_tokens(lambda m, x: F.silu(m.gate(x)) * m.router(x), gate=(64, 16), router=(64, 16)),
        {"gate": "", "router": ""},
    ),
    "linear_before_a_router": (
        over_tokens(lambda m, x: m.pick(m.fc(x).relu()).topk(2).values, fc=(64, 64), pick=(64, 16)),
        {"fc": "", "pick": ROUTER},
    ),
    "adapter_by_its_shape": (
        over_tokens(lambda m, x: m.base(x) + 2 * m.b(m.a(x)), base=(64, 64), a=(64, 16), b=(16, 64)),
        {"base": "", "a": ADAPTER, "b": ADAPTER},
    ),
    "adapter_by_name": (over_tokens(lambda m, x: m.lora_A(x), lora_A=(64, 64)), {"lora_A": ADAPTER}),
    "bottleneck_with_an_activation": (
        over_tokens(lambda m, x: m.b(m.a(x).relu()), a=(64, 16), b=(16, 64)),
        {"a": "", "b": ""},
    ),
    "fp32_among_half": (mixed_precision, {"half_": "", "single": "fp32 layer inside a half-precision model"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_default_exclusions_and_their_near_misses(graphs, name):
    build, expected = MODELS[name]
    model, x = build()
    difference = error(fp8(model)(x), model(x))
    assert reasons() == expected
    converted = sum(not reason for reason in expected.values())
    assert graphs.fp8_matmuls == converted
    assert 1e-3 < difference < 0.08 if converted else difference < 1e-5


@pytest.mark.parametrize("name", ["head_by_name", "router", "adapter_by_its_shape", "fp32_among_half"])
def test_include_overrules_a_default_exclusion(graphs, name):
    build, expected = MODELS[name]
    model, x = build()
    fp8(model, include=[linear for linear, reason in expected.items() if reason])(x)
    assert reasons() == dict.fromkeys(expected, "")
    assert graphs.fp8_matmuls == len(expected)


def test_include_cannot_overrule_an_obstacle(graphs):
    fp8(Lambda(lambda m, x: m.fc(x), fc=nn.Linear(24, 64)), include="fc")(tokens(8, 24))
    assert reasons() == {"fc": "its input width 24 is not a multiple of 16"}


def test_fused_attention_and_convolutions_are_listed(graphs):
    def forward(m, x):
        heads = m.fc(m.conv(x))[None]
        return F.scaled_dot_product_attention(heads, heads, heads)

    fp8(Lambda(forward, conv=nn.Conv1d(8, 8, 1), fc=nn.Linear(64, 64)))(tokens(2, 8, 64))
    assert reasons() == {"fc": ""}
    assert [row["reason"] for row in fp8_inductor.report().to_dict()["other"]] == ["convolution", "fused attention"]


def test_products_of_two_activations_or_of_two_parameters(graphs):
    model = Lambda(lambda m, x: (x.sin() @ x.cos().T, m.a @ m.b), a=torch.randn(32, 32), b=torch.randn(32, 32))
    fp8(model)(tokens(32, 32))
    assert sorted(reasons().values()) == ["both operands are parameters", "neither operand is a weight"]
    assert not graphs.fp8_matmuls
