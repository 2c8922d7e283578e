"""Fuzzes stored experts that are picked for each row, and spellings that only look like that. Its seeds are its own."""

import random

import pytest

import fp8_inductor
from tests.fuzz.case import Case
from tests.fuzz.oracle import check

PARTS = """self.experts0 = nn.Module()
self.experts0.num_experts, self.experts0.has_gate = {experts}, False
self.experts0.is_transposed, self.experts0.has_bias = {turned}, False
self.experts0.up_proj = nn.Parameter(torch.randn({experts}, *{up}) / 8)
self.experts0.down_proj = nn.Parameter(torch.randn({experts}, *{down}) / 8)
{store}(self)"""
REPEATS = [
    "x0.repeat_interleave({k}, 0)",
    "x0[:, None].expand(-1, {k}, -1).flatten(0, 1)",
    "x0.repeat(1, {k}).view(-1, {width})",
    "x0.repeat({k}, 1)",
    "x0[None].expand({k}, -1, -1).flatten(0, 1)",
    "x0[..., None].expand(-1, -1, {k}).reshape(-1, {width})",
    "x0.repeat_interleave({k}, 0).flip(0)",
]
PICKS = ["{stack}[v1]", "{stack}.index_select(0, v1)", "{stack}.mT[v1].mT", "{stack}[v1.int()]", "{stack}[-1 - v1]"]
PRODUCTS = [
    "torch.bmm({w}, {x}[..., None])[..., 0]",
    "torch.bmm({x}[:, None], {w}.mT)[:, 0]",
    "({w} @ {x}.unsqueeze(-1)).squeeze(-1)",
    "torch.einsum('snk,sk->sn', {w}, {x})",
]


def draw(seed):
    pick = random.Random(seed).choice
    width, inner, k, experts = pick([32, 144]), pick([48, 160]), pick([1, 2, 3]), pick([2, 5])
    store = pick(["quantize_weights", "store_in_blocks"])
    turned = store == "quantize_weights" and pick([False, True])
    up, down = ((width, inner), (inner, width))[:: 1 if turned else -1]

    def linear(name, x):
        chosen = pick(PICKS).format(stack=f"self.experts0.{name}")
        return pick(PRODUCTS).format(w=chosen + ".mT" * turned, x=x)

    values = {"v0": pick(REPEATS).format(k=k, width=width), "v1": "i0.flatten()", "v2": linear("up_proj", "v0")}
    values |= {"v3": pick(["v2", "F.silu(v2)", "v2 * v2.flip(1).tanh()"]), "v4": linear("down_proj", "v3")}
    return Case(
        {"experts0": PARTS.format(experts=experts, turned=turned, up=up, down=down, store=store)},
        {"x0": f"torch.randn(n, {width}).requires_grad_()", "i0": f"torch.randint({experts}, (n, {k}))"},
        values,
        outputs=("v4",),
        sizes=pick([(1,), (2,), (2, 3)]),
        dtype=pick(["float32", "bfloat16", "float16"]),
        training=pick([False, False, True]),
        options=pick([{}, {"fp8.kernels": "inductor"}, {"emulate_precision_casts": True}, {"fp8.pow2_scales": True}]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fuzzed_picks(where):
    stored = 0
    for seed in range(6 if where == "cpu" else 4):
        verdict = check((case := draw(seed)).source, where)
        assert verdict.status == "passed", f"seed {seed}: {verdict.kind}: {verdict.detail}\n{case.source}"
        rows = [row for row in fp8_inductor.report().to_dict()["matmuls"] if row["fp8"] and row["role"] == "forward"]
        stored += any(row["operands"][1]["producer"] == "stored" for row in rows)
    assert stored > seed / 2
