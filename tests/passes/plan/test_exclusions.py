"""What is left in high precision by default, and near misses that must still be converted."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.support.cases import fp8, reasons
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import error

HEAD, ROUTER, ADAPTER = "output head over a vocabulary", "expert router: its output reaches a top-k", "low-rank adapter"
SEARCH = "its output only decides a choice, such as an argmin"
HIDDEN = "perhaps an expert router: a graph break hides what its narrow output decides"
STEP = "optimizer step: it is no layer, and its result updates an input"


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


def chunked_loss(total):
    def forward(m, x):
        hidden = m.fc(x)
        return torch.stack([total(hidden @ part.T) for part in m.output.weight.chunk(8)]).logsumexp(0) - math.log(128)

    return over_tokens(forward, fc=(64, 64), output=(64, 128))


def sparse_autoencoder(m, x):
    codes = m.encode(x)
    # Nearly all are kept, so that no swap between near ties hides the rounding.
    values, indices = codes.abs().topk(2040)
    return m.decode(torch.zeros_like(codes).scatter(-1, indices, values))


def with_z_loss(m, x):
    logits = m.pick(x)
    return logits.topk(2).values + logits.logsumexp(-1, keepdim=True)


def with_a_prediction(m, x):
    logits = m.wide(x)
    return logits + 0 * logits.argmax(-1, keepdim=True)


def broken(before, after):
    def forward(m, x):
        held = before(m, x)
        torch._dynamo.graph_break()
        return after(held)

    return forward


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
    "head_in_chunks": (chunked_loss(lambda logits: logits.logsumexp(-1)), {"fc": "", "output": HEAD}),
    "head_in_chunks_by_hand": (chunked_loss(lambda logits: logits.exp().sum(-1).log()), {"fc": "", "output": HEAD}),
    "logsumexp_over_tokens": (over_tokens(lambda m, x: m.fc(x).logsumexp(0), fc=(64, 80)), {"fc": ""}),
    "router_with_a_z_loss": (over_tokens(with_z_loss, pick=(64, 16)), {"pick": ROUTER}),
    "max_pool": (over_tokens(lambda m, x: m.wide(x).max(0).values, wide=(64, 2048)), {"wide": ""}),
    "min_pool": (over_tokens(lambda m, x: m.fc(x).min(0).values, fc=(64, 80)), {"fc": ""}),
    "sparse_autoencoder": (
        over_tokens(sparse_autoencoder, encode=(64, 2048), decode=(2048, 64)),
        {"encode": "", "decode": ""},
    ),
    "values_beside_their_argmax": (over_tokens(with_a_prediction, wide=(64, 2048)), {"wide": ""}),
    "router_before_a_break": (
        over_tokens(broken(lambda m, x: m.pick(x).softmax(-1), lambda p: p.topk(2).values), pick=(64, 16)),
        {"m.pick": HIDDEN},
    ),
    "mlp_before_a_break": (
        over_tokens(broken(lambda m, x: m.down(m.up(x).relu()), torch.sin), up=(64, 128), down=(128, 64)),
        {"m.up": "", "m.down": ""},
    ),
    "heads_before_a_break": (
        over_tokens(broken(lambda m, x: m.v(x).view(24, 2, 16), torch.sin), v=(64, 32)),
        {"m.v": ""},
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


@pytest.mark.parametrize(
    "name", ["head_by_name", "router", "router_before_a_break", "adapter_by_its_shape", "fp32_among_half"]
)
def test_include_overrules_a_default_exclusion(graphs, name):
    build, expected = MODELS[name]
    model, x = build()
    fp8(model, include=[linear for linear, reason in expected.items() if reason])(x)
    assert reasons() == dict.fromkeys(expected, "")
    assert graphs.fp8_matmuls == len(expected)


CHOICES = {
    "argmin": lambda distances: distances.argmin(-1),
    "argmax": lambda distances: (-distances).argmax(-1),
    "min": lambda distances: distances.min(-1).indices,
    "top-k": lambda distances: distances.topk(2, largest=False).indices[:, 1],
    "argsort": lambda distances: distances.argsort(-1)[:, 0],
    "kthvalue": lambda distances: distances.kthvalue(2).indices,
}


@pytest.mark.parametrize(("choice", "codes"), [("argmin", 256), *((choice, 2048) for choice in CHOICES)])
def test_a_codebook_search_finds_eagers_codes(graphs, choice, codes):
    def forward(m, z):
        distances = -2 * z @ m.book.T + m.book.square().sum(-1) + z.square().sum(-1, keepdim=True)
        indices = CHOICES[choice](distances)
        return indices, m.decode(m.book[indices]), distances.mean()

    model, z = Lambda(forward, book=torch.randn(codes, 64), decode=nn.Linear(64, 64)), tokens(200, 64)
    assert torch.equal(fp8(model)(z)[0], model(z)[0])
    assert reasons() == {"book": SEARCH, "decode": ""} and graphs.fp8_matmuls == 1


def test_the_encoder_before_a_search_is_converted(graphs):
    def forward(m, x):
        z = m.encode(x)
        return (z.square().sum(-1, keepdim=True) - 2 * z @ m.book.T).min(-1)

    fp8(Lambda(forward, book=torch.randn(256, 64), encode=nn.Linear(64, 64)))(tokens(24, 64))
    assert reasons() == {"encode": "", "book": SEARCH} and graphs.fp8_matmuls == 1


@pytest.mark.parametrize("cut", [lambda y: y.split([16, 2048], -1), lambda y: (y[..., :16], y[..., 16:])])
def test_a_router_joined_to_a_shared_expert_picks_eagers_experts(graphs, cut):
    def forward(m, x):
        logits, hidden = cut(F.linear(x, torch.cat([m.pick.weight, m.up.weight])))
        return logits.softmax(-1).topk(2).indices, m.down(hidden.relu())

    model, x = Lambda(forward, **linears(pick=(64, 16), up=(64, 2048), down=(2048, 64))), tokens(2, 100, 64)
    assert torch.equal(fp8(model)(x)[0], model(x)[0])
    assert reasons() == {"pick": ROUTER, "down": ""} and graphs.fp8_matmuls == 1


def subtract(p, step):
    p -= step


UPDATES = {
    "in_place": (torch.clone, subtract),
    "parameter": (nn.Parameter, torch.no_grad()(subtract)),
    "data": (nn.Parameter, lambda p, step: p.data.add_(step, alpha=-1)),
    "foreach": (torch.clone, lambda p, step: torch._foreach_sub_([p], [step])),
    "copied": (torch.clone, lambda p, step: p.copy_(0.9 * p - step)),
    "returned": (torch.clone, lambda p, step: 0.9 * p - step),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_optimizer_step_is_left_alone(graphs, name):
    hold, update = UPDATES[name]

    def step(p, g, left, right, v):
        return update(p, left @ ((left.T @ g @ right) / v) @ right.T)

    start, *state = torch.randn(5, 64, 64).unbind()
    state = [tensor.clone() for tensor in state]
    ours, eager = hold(start.clone()), hold(start.clone())
    got, want = fp8(step)(ours, *state), step(eager, *state)
    assert list(reasons().values()) == [STEP] * 4 and not graphs.fp8_matmuls
    assert error(*((got, want) if name == "returned" else (ours, eager))) < 1e-5


def accumulate(x, w, total):
    total += F.linear(x, w)
    return total


def fill_cache(x, w, cache):
    cache[:8] = x[:8] @ w
    return cache[:8]


LAYER = nn.Linear(64, 64, bias=False)
# A function of an input, a weight and one more tensor, and whether the weight takes a gradient.
FUNCTIONAL = {
    "linear": (lambda x, w, _: F.linear(x, w), False),
    "matmul": (lambda x, w, _: x + x @ w, False),
    "accumulated": (accumulate, False),
    "cached": (fill_cache, False),
    "functional_call": (lambda x, w, y: y - torch.func.functional_call(LAYER, {"weight": w}, x), False),
    "trained": (lambda x, w, y: y - x @ w, True),
    "trained_in_the_graph": (lambda x, w, _: w - torch.func.grad(lambda w: (x @ w).square().sum())(w), False),
}


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_model_on_plain_tensors_is_converted(graphs, name):
    function, trained = FUNCTIONAL[name]
    x, w, other = torch.randn(64, 64), torch.randn(64, 64, requires_grad=trained), torch.randn(64, 64)
    assert 1e-3 < error(fp8(function)(x, w, other.clone()), function(x, w, other.clone())) < 0.08
    assert graphs.fp8_matmuls == (2 if name == "trained_in_the_graph" else 1)


def test_include_cannot_overrule_an_obstacle(graphs):
    fp8(Lambda(lambda m, x: m.fc(x), fc=nn.Linear(24, 64)), include="fc")(tokens(8, 24))
    assert reasons() == {"fc": "its input width 24 is not a multiple of 16, and is too narrow to pad"}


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
