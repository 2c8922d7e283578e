"""Whole expert blocks: what the routing pass makes of them, and that it changes nothing but the rounding of sums."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.kernels.codegen.program import walk
from fp8_inductor.passes import driver
from fp8_inductor.passes.graph.nodes import aten, op, value
from fp8_inductor.passes.graph.transaction import transaction
from fp8_inductor.passes.rewrite import routing
from tests.support.lockstep import TOLERANCE, through_kernels
from tests.support.mixtures import EXPERTS, Block, as_a_loop, routed
from tests.support.programs import Lambda
from tests.support.running import Run, through_reference
from tests.support.yardstick import Yardstick, error, step
from tests.workflows.common import assert_like_yardstick, compiled, converted, language_model, rows

pytestmark = pytest.mark.slow

# Each with the number of experts that its choices are among.
BLOCKS = {
    "gated": (lambda: Block("index", "inverse", "gated", shared=True), EXPERTS),
    "clamped": (lambda: Block("gather", "argsort", "clamped", masks=True, biases=True, turned=True), EXPERTS + 2),
    "sliced": (lambda: Block("repeat", "scatter_add", "sliced", 144, 80, masks=True), EXPERTS + 2),
    "plain": (lambda: Block("numbered", "einsum", "plain", biases=True), EXPERTS),
}
REAL_WIDTHS = {
    "mixtral": (lambda: Block("index", "inverse", "gated", 4096, 14336), EXPERTS),
    "gpt_oss": (lambda: Block("index", "inverse", "clamped", 2880, 2880, biases=True, turned=True), EXPERTS),
}


def built(name, device="cpu", tokens=37):
    build, experts = (BLOCKS | REAL_WIDTHS)[name]
    with torch.device(device):
        block = build().bfloat16()
        return block, routed(tokens, width=block.down.size(2 if block.turned else 1), experts=experts)


@pytest.fixture(autouse=True)
def nan_in_unused_rows(monkeypatch):
    """On a GPU they hold whatever was there."""

    def call_function(self, target, args, kwargs, own=Run.call_function):
        result = own(self, target, args, kwargs)
        if target is ops.grouped_scaled_mm:
            result[ops.GroupedMatmul(*args).ends[-1] :] = torch.nan
        return result

    monkeypatch.setattr(Run, "call_function", call_function)


def unfused(function, model, *inputs):
    torch.compiler.reset()
    with mock.patch.object(driver, "has_experts", lambda _: False), through_reference():
        return step(function, model, *inputs)


def wide_ops(graphs, length):
    """The ATen ops that ran on, or made, a matrix with a row for each choice."""
    nodes = [node for node in graphs.ran if op(node) not in ("", "getitem")]
    held = ((node, value(each)) for node in nodes for each in (node, *node.all_input_nodes))
    return {
        op(node) for node, x in held if torch.is_tensor(x) and x.ndim > 1 and x.numel() >= 16 * length == 16 * len(x)
    }


@pytest.mark.parametrize("name", [pytest.param("clamped", marks=pytest.mark.internals), "gated", "sliced", "plain"])
def test_only_our_kernels_touch_the_sorted_rows(name):
    block, inputs = built(name)
    with through_kernels(in_step=False) as graphs:
        got = step(compiled(block), block, *inputs)
    assert wide_ops(graphs, inputs[2].numel()) <= {"slice", "view"}
    calls = [routing.GROUPED[node.target](*node.args) for node in graphs.ran if node.target in routing.GROUPED]
    gathering = [call for call in calls if call.a_rows or getattr(call, "b_rows", None)]
    assert len(calls) == 6 and len(gathering) == 2
    assert sum(name_of(source) == "fp8_run_sums" for source in graphs.sources) == 2 * (block.up_bias is not None)
    with as_a_loop():
        want = step(block, block, *inputs)
        with Yardstick():
            assert_like_yardstick(got, want, step(block, block, *inputs))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_for_halves_side_by_side_match_their_references(where):
    """Those for interleaved halves are among `PROGRAMS`."""
    block, inputs = built("sliced", where)
    with through_kernels(where) as graphs:
        step(compiled(block, {"emulate_precision_casts": True}), block, *inputs)
    assert sum(">= 0) & column_ok" in source for source in graphs.sources) >= 3  # which is a gather's mask
    assert graphs.errors and [pair for pair in graphs.errors if not pair[0] < TOLERANCE] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS | REAL_WIDTHS)
def test_blocks_on_a_gpu(name):
    # On a few tokens, the odd value that rounding takes across a clamp would decide a gradient's error.
    block, inputs = built(name, "cuda", tokens=4001)
    got = step(compiled(block), block, *inputs)
    with as_a_loop():
        want = step(block, block, *inputs)
        with Yardstick():
            assert_like_yardstick(got, want, step(block, block, *inputs))


@pytest.mark.parametrize("name", ["gated", "clamped"])
def test_fusing_changes_only_the_rounding_of_sums(graphs, name):
    block, inputs = built(name)
    got = step(compiled(block), block, *inputs)
    assert graphs.count(ops.sum_rows) == 2 and graphs.count(ops.join)
    want = unfused(compiled(block), block, *inputs)
    assert all(error(*pair) < 0.01 for pair in zip(got, want, strict=True))
    for position, (key, _) in enumerate(block.named_parameters(), 3):
        assert key not in ("up", "down") or torch.equal(got[position], want[position])


def test_one_graph_serves_any_number_of_tokens(graphs):
    block, _ = built("clamped")

    def forward(*inputs):  # A router would make the weights and the choices from the tokens, and so of their length.
        for each in inputs:
            torch._check(each.size(0) == inputs[0].size(0))
        return block(*inputs)

    function = compiled(forward)
    for tokens in (21, 40):
        inputs = routed(tokens, experts=EXPERTS + 2)
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 0)
        got = step(function, block, *inputs)
    assert len(graphs.forward) == 1 and (graphs.count(ops.sum_rows), graphs.count(ops.join)) == (4, 4)
    assert all(error(*pair) < 0.01 for pair in zip(got, unfused(compiled(block), block, *inputs), strict=True))


@pytest.mark.parametrize(
    ("experts", "tokens", "keys"), [(256, 2049, torch.uint8), (257, 2049, torch.int16), (256, 2048, torch.int64)]
)
def test_a_long_sort_takes_the_narrowest_keys_that_hold_every_expert(experts, tokens, keys):
    def sort(logits):
        return logits.topk(2).indices.flatten().sort(stable=True)[:]

    logits = torch.randn(tokens, experts)
    module = make_fx(sort, tracing_mode="fake")(logits)
    with transaction(module.graph):
        routing.fuse_routing(module.graph)
    (node,) = module.graph.find_nodes(op="call_function", target=aten.sort.stable)
    assert value(node.args[0]).dtype == keys
    torch.testing.assert_close(list(Run(module, []).run(logits)), list(sort(logits)))


@pytest.mark.parametrize(
    ("sizes", "dtype", "settings", "sorts"),
    [
        ((128, 256), torch.float32, {}, True),
        ((2, 3, 60), torch.float32, {"dim": 2, "largest": False}, True),
        ((129, 256), torch.float32, {}, False),
        ((1, 257), torch.float32, {}, False),
        ((8, 60), torch.float32, {"dim": 0}, False),
        ((1, 60), torch.bfloat16, {}, False),
    ],
)
def test_on_a_gpu_a_few_tokens_scores_are_sorted(sizes, dtype, settings, sorts):
    def choose(scores):
        return [each.view(-1) for each in scores.topk(4, **settings)]

    with FakeTensorMode():
        module = make_fx(choose)(torch.empty(sizes, dtype=dtype, device="cuda"))
    with transaction(module.graph):
        routing.fuse_routing(module.graph)
    assert ("topk" not in map(op, module.graph.nodes)) == sorts
    scores = torch.randn(sizes, dtype=dtype)
    torch.testing.assert_close(list(Run(module, []).run(scores)), choose(scores), rtol=0, atol=0)


def test_a_mask_that_hides_a_used_row_stays_before_the_cast(graphs):
    block, inputs = built("sliced")
    block.hide = lambda x, ids: x.masked_fill((ids >= EXPERTS - 1)[:, None], 0)
    got = step(compiled(block), block, *inputs)
    assert not any(ops.GroupedMatmul(*n.args).a_rows for n in graphs.ran if n.target is ops.grouped_scaled_mm)
    assert all(error(*pair) < 0.01 for pair in zip(got, unfused(compiled(block), block, *inputs), strict=True))


def test_any_index_gathers_bytes_and_is_still_checked(graphs):
    model = Lambda(lambda m, x, i, ends: F.grouped_mm(x[i], m.w.mT, offs=ends), w=torch.randn(2, 32, 48).bfloat16())
    x, ends = torch.randn(10, 48).bfloat16(), torch.tensor([11, 30], dtype=torch.int32)
    function, index = compiled(model), torch.randint(-10, 10, (30,))
    with torch.no_grad():
        assert 0.01 < error(function(x, index, ends), model(x, index, ends)) < 0.05
        assert [value(n).shape for n in graphs.ran if n.target is ops.cast and value(n).ndim == 2] == [(10, 48)]
        with pytest.raises(IndexError, match="out of bounds"):
            function(x, index + 10, ends)


def test_backward_reads_the_weights_as_forward_did_when_they_then_change(graphs):
    block, (x, weights, choices) = built("gated")

    def forward(m, x, weights):
        y = m.block(x, weights.clone(), choices)
        weights.neg_()
        return y

    model = Lambda(forward, block=block)
    got = step(compiled(model), model, x, weights.detach().clone())
    want = unfused(compiled(model), model, x, weights.detach().clone())
    assert graphs.count(ops.sum_rows) == 2 and all(error(*pair) < 0.01 for pair in zip(got, want, strict=True))


def kept_bytes(graphs):
    kept = [
        value(node) for node in graphs.backward[-1].graph.find_nodes(op="placeholder") if "primals" not in node.name
    ]
    return sum(each.numel() * each.itemsize for each in kept)


def test_a_checkpoint_keeps_its_saving_and_its_gradients(graphs):
    block, inputs = built("gated")
    want, plain = step(compiled(block), block, *inputs), kept_bytes(graphs)
    got = step(compiled(lambda *given: checkpoint(block, *given, use_reentrant=False)), block, *inputs)
    assert graphs.count(ops.sum_rows) == 4 and kept_bytes(graphs) < plain / 5
    assert all(map(torch.equal, got, want))


def test_a_failure_leaves_the_grouped_matmuls(graphs):
    block, inputs = built("plain")
    with mock.patch.object(routing, "cast_once", side_effect=KeyError("boom")), pytest.warns(match="routing is not"):
        got = step(compiled(block, {"fp8.strict": False}), block, *inputs)
    assert len(rows(fp8=True)) == 6 and not graphs.count(ops.sum_rows)
    assert all(map(torch.equal, got, unfused(compiled(block), block, *inputs)))


def test_a_graph_with_no_converted_experts_is_left_as_it_is(graphs):
    block, inputs = built("gated")
    step(compiled(block, {"fp8.skip": ["up", "down"]}), block, *inputs)
    assert graphs.fp8_matmuls == 3 and not graphs.count(ops.sum_rows) and not graphs.count(ops.take_rows)


def mixture_layer(family, dtype=torch.bfloat16):
    sizes = {"intermediate_size": 48, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 80}
    sizes |= {"num_experts": 16, "num_local_experts": 16, "num_experts_per_tok": 4}
    model = language_model(family, dtype, **sizes)
    model.set_experts_implementation("grouped_mm")
    layer = model.model.layers[0]

    def forward(m, x):
        y = m.mlp(m.norm(x))
        return y[0] if isinstance(y, tuple) else y

    return Lambda(forward, mlp=layer.mlp, norm=layer.post_attention_layernorm)


def is_router(a, b):
    return (16 in (*a.shape, *b.shape) and not {48, 96} & {*a.shape, *b.shape}) or 1 in (*a.shape, *b.shape)


def kernels_before_the_router(graphs):
    """Each op that the router's choice comes from, with a kernel standing as the ops of its program."""
    pending, seen = graphs.forward[-1].graph.find_nodes(op="call_function", target=aten.topk.default), {}
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = op(node)
            if hasattr(node.target, "kernel"):
                seen[node] = sorted(each.op for each in walk(out.value for out in node.target.kernel.args[0].outputs))
            pending += node.all_input_nodes
    return list(seen.values())


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_transformers_blocks_and_what_feeds_their_routers(family, monkeypatch):
    monkeypatch.setattr("fp8_inductor.passes.lower.fuse.merged_launches", lambda *_: [])
    model, x = mixture_layer(family), torch.randn(1, 37, 64).bfloat16().requires_grad_()
    with through_kernels(in_step=False) as graphs:
        got = step(compiled(model), model, x)
    assert wide_ops(graphs, 4 * 37) <= {"slice", "view", "expand"}
    assert {"gate_up_proj", "down_proj"} <= converted("wgrad")
    with as_a_loop():
        want = step(model, model, x)
        with Yardstick(is_router):
            yardstick = step(model, model, x)
    assert 0 < error(got[0], want[0]) <= 1.15 * error(yardstick[0], want[0])
    torch.compiler.reset()
    with through_kernels(in_step=False) as without:
        compiled(model, {"fp8.skip": ["*.experts.*"]})(x)
    assert "gate_up_proj" not in converted()
    assert kernels_before_the_router(graphs) == kernels_before_the_router(without)


def test_fp32_weights_under_autocast(device):
    model, x = mixture_layer("mixtral", torch.float32), torch.randn(1, 37, 64, requires_grad=True)
    loop = copy.deepcopy(model)
    loop.mlp.experts.config._experts_implementation = "eager"
    got = step(torch.autocast(device, torch.bfloat16)(compiled(model)), model, x)
    assert converted() == converted("dgrad") == converted("wgrad") == {"gate_up_proj", "down_proj"}
    eager = torch.autocast(device, torch.bfloat16)(loop)
    with Yardstick(lambda a, b: not {48, 96} & {*a.shape, *b.shape}):
        yardstick = step(eager, loop, x)
    assert_like_yardstick(got, step(eager, loop, x), yardstick)
