"""Stored mixtures on a few tokens: only the chosen experts' bytes are read."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.kernels.matmul.picked import picked_mm
from tests.support.blocks import store_in_blocks
from tests.support.lockstep import TOLERANCE, through_kernels
from tests.support.programs import Lambda
from tests.support.yardstick import Yardstick, error, step
from tests.workflows.common import compiled, language_model, reasons, rows

QWEN = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 144}
MIXTURES = {
    "rows": ("qwen3_moe", QWEN, fp8_inductor.quantize_weights),
    "blocks": ("qwen3_moe", QWEN, store_in_blocks),
    "biased_in_out": ("gpt_oss", {"num_local_experts": 16, "num_experts_per_tok": 2}, fp8_inductor.quantize_weights),
}
IMPLEMENTATIONS = pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])


def mixture(kind="rows", implementation="batched_mm"):
    """A norm and its stored experts."""
    family, sizes, store = MIXTURES[kind]
    model = language_model(family, torch.bfloat16, **sizes)
    model.set_experts_implementation(implementation)
    layer = model.model.layers[0]
    for name, bias in layer.mlp.experts.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(bias, std=0.02)
    parts = {"norm": layer.post_attention_layernorm, "mlp": layer.mlp}
    first = (lambda out: out[0]) if family == "gpt_oss" else (lambda out: out)
    return store(Lambda(lambda m, x: first(m.mlp(m.norm(x))), **parts).requires_grad_(False))


def tokens(count):
    return torch.randn(1, count, 64, dtype=torch.bfloat16)


def assert_like_the_loop(got, block, x):
    loop = copy.deepcopy(block)
    loop.mlp.experts.config._experts_implementation = "eager"
    with Yardstick(lambda a, b: b.shape == (64, 16)):
        yardstick = loop(x)
    assert 0.005 < error(got, loop(x)) <= 1.15 * error(yardstick, loop(x))


@pytest.mark.slow
@IMPLEMENTATIONS
@pytest.mark.parametrize("kind", MIXTURES)
def test_each_matmul_is_one_launch_on_the_stored_bytes(kind, implementation):
    block, x = mixture(kind, implementation), tokens(2)
    with through_kernels() as graphs:
        compiled(block, {"emulate_precision_casts": True})(x)
    assert [name for name in map(name_of, graphs.sources) if name != "fp8_rows"] == ["fp8_stream_experts"] * 2
    assert graphs.errors and max(distance for distance, _ in graphs.errors) < TOLERANCE
    made = [node.meta.get("val") for node in graphs.ran if node.op == "call_function"]
    assert max(each.numel() for each in made if torch.is_tensor(each)) < 64 * 64  # less than one expert's matrix
    assert {row["operands"][1]["granularity"] for row in rows(fp8=True)} == {"block" if kind == "blocks" else "row"}


@IMPLEMENTATIONS
@pytest.mark.parametrize("kind", MIXTURES)
def test_as_accurate_as_the_yardstick(device, kind, implementation):
    block, x = mixture(kind, implementation), tokens(24)
    # Without that option the router's input is rounded less often, and a near tie may go the other way.
    assert_like_the_loop(compiled(block, {"emulate_precision_casts": True})(x), block, x)
    assert len(rows(fp8=True)) == 2
    assert device == "cpu" or all(row["kernel"].startswith("streaming experts") for row in rows(fp8=True))


@pytest.mark.internals
def test_a_token_is_cast_once_and_gradients_change_no_bit(graphs):
    block, x = mixture(), tokens(3)
    function = compiled(block, dynamic=True)
    served = function(x)
    casts = [node.meta["val"] for node in graphs.ran if node.target is ops.cast]
    assert [int(each.size(0)) for each in casts] == [3, 12] and graphs.count(ops.dequantize) == 0
    got, want = (step(each, block, x.requires_grad_()) for each in (function, block))
    assert torch.equal(got[0], served) and error(got[1], want[1]) < 0.05 and graphs.count(picked_mm) == 4
    assert "only forward" in reasons("dgrad")["mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("options", "kernel"),
    [({}, "streaming experts"), ({"fp8.target": "l40s"}, "a reduction"), ({"fp8.kernels": "inductor"}, "a reduction")],
    ids=str,
)
def test_qwen3_at_its_real_size_converts_unforced(options, kernel):
    sizes = {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    with torch.device("meta"):
        model, x = language_model("qwen3_moe", torch.bfloat16, **sizes), torch.empty(1, 1, 2048, dtype=torch.bfloat16)
    model.set_experts_implementation("batched_mm")
    block = fp8_inductor.quantize_weights(model.model.layers[0].mlp)
    plan = fp8_inductor.explain(block, (x,), options={"fp8.target": "h200", "fp8.strict": True, **options}).to_dict()
    experts = [row for row in plan["matmuls"] if row["module"].startswith("experts")]
    assert len(experts) == 2 and all(row["fp8"] and row["kernel"].startswith(kernel) for row in experts)
    assert plan["summary"]["estimated_gain"] > 2  # bf16 copies each expert and then reads it: 6 bytes for FP8's 1


def test_skipped_experts_are_listed_once_and_stay_as_they_are(graphs):
    block, x = mixture(), tokens(2)
    compiled(block, {"fp8.skip": ["down_proj"]})(x)
    assert [row["fp8"] for row in rows() if "experts" in row["module"]] == [True, False]
    assert graphs.count(picked_mm) == graphs.fp8_matmuls == 1


@pytest.mark.parametrize(("count", "dynamic", "streams"), [(256, False, True), (272, False, False), (200, True, False)])
def test_sorted_rows_stream_only_if_they_are_few_in_every_call(graphs, count, dynamic, streams):
    model = Lambda(lambda m, x, ends: F.grouped_mm(x, m.w.mT, offs=ends), w=torch.randn(4, 32, 48).bfloat16())
    vars(model).update(num_experts=4, is_transposed=False)
    fp8_inductor.quantize_weights(model)
    x = torch.randn(count, 48).bfloat16()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        compiled(model, {"fp8.target": "h200"})(x, torch.tensor([0, 1, 7, count], dtype=torch.int32))
    assert rows(fp8=True)[0]["kernel"].startswith("streaming experts") == streams


@pytest.mark.gpu
@IMPLEMENTATIONS
def test_a_cuda_graph_follows_the_routing(implementation):
    with torch.device("cuda"):
        block, batches = mixture("rows", implementation), [tokens(24) * 10**power for power in range(-2, 3)]
    function = compiled(block, {"triton.cudagraphs": True, "emulate_precision_casts": True})
    for x in batches:
        assert_like_the_loop(function(x).clone(), block, x)
    assert len(rows(fp8=True)) == 2 and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "experts"), [(1, 128), (100, 60)])
def test_sorted_scores_choose_as_top_k_does_among_ties_and_nans(count, experts):
    def forward(m, x, logits):
        return m.block(x), *logits.softmax(-1).topk(8), *logits.topk(8)

    with torch.device("cuda"):
        model, x = Lambda(forward, block=mixture()), tokens(1)
        function = compiled(model)
        for levels in (2, 20, 2000):
            logits = torch.randint(levels, (count, experts)) * (8 / levels)
            logits[1::2, 40:43] = torch.nan
            with torch.profiler.profile() as trace:
                got = function(x, logits)
            for pair in zip(got[1:], model(x, logits)[1:], strict=True):
                torch.testing.assert_close(*(each.sort().values for each in pair), equal_nan=True)
    assert len(rows(fp8=True)) == 2 and not any("gatherTopK" in event.key for event in trace.key_averages())
