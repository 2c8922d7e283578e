"""The converted head in the ways that people train: options, dtypes, shapes, checkpoints and whole models."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from fp8_inductor.kernels.formats import E5M2
from fp8_inductor.kernels.loss import probe
from fp8_inductor.kernels.loss.ops import softmax_rows
from tests.support import heads
from tests.support.cases import GRADIENT_LIMIT, each, fp8, matmuls, operand
from tests.support.heads import IGNORED, WORDS, Head, batch, plain, results
from tests.support.running import planned_matmuls
from tests.support.yardstick import error
from tests.workflows.common import language_model

MANUAL = Path(__file__).parents[2] / "docs/head.md"


def converted():
    return {row["role"] for row in matmuls("lm_head") if row["fp8"]}


def saved_by(function, *inputs):
    """The result, and the tensors that are kept for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return function(*inputs), saved


def per_logit(saved, labels):
    return [tensor.dtype for tensor in saved if tensor.numel() >= labels.numel() * WORDS]


LINEARS = {
    "einsum": lambda layer, x: torch.einsum("btd,vd->btv", x, layer.weight) + layer.bias,
    "weight_by_columns": lambda layer, x: x @ layer.weight.T.contiguous() + layer.bias,
    "input_with_gaps": lambda layer, x: layer(torch.cat([x, x], 1)[:, : x.size(1)]),
}


@each("name", LINEARS, gpu=["weight_by_columns"])
def test_a_spelling_of_the_linear(device, name):
    model = Head(plain, bias=True, linear=LINEARS[name])
    heads.assert_right(fp8(model), model, *batch())
    assert heads.route() == "proven"


@each("frozen", ["weight", "input"], gpu=["weight"])
def test_only_the_gradients_that_are_wanted_are_made(device, frozen):
    model, (x, labels) = Head(heads.padded_shift).bfloat16(), batch(dtype=torch.bfloat16)
    (model.lm_head.weight if frozen == "weight" else x).requires_grad_(False)
    heads.assert_right(fp8(model), model, x, labels)
    assert converted() == {"dgrad" if frozen == "weight" else "wgrad"} and len(matmuls()) == 2


@each("loss", [heads.sliced_shift, lambda z, y: (plain(z, y, label_smoothing=0.1), z)], gpu=[heads.sliced_shift])
def test_one_graph_serves_every_shape(device, loss):
    model = Head(loss)
    function = fp8(model, dynamic=True)
    for shape in [(4, 75), (3, 128), (7, 33)]:
        heads.assert_right(function, model, *batch(shape))
    assert fp8_inductor.report().to_dict()["graphs"] == 1 and heads.route() == "proven"


@each("dtype", [torch.bfloat16, torch.float16], gpu=[torch.bfloat16, torch.float16])
def test_autocast_with_fp32_weights(device, dtype):
    """Under a loss scale that is too large, fp16's gradients must overflow as they do without FP8."""
    model, inputs = Head(plain, bias=True), batch()
    function = torch.autocast(device, dtype)(fp8(model))
    heads.assert_right(function, model, *inputs, scale=1024.0, output_limit=1e-3)
    assert heads.route() == "proven"
    assert [bool(grad.isfinite().all()) for grad in results(function, model, *inputs, 2.0**40)[1][:2]] == [
        dtype == torch.bfloat16
    ] * 2


def test_extreme_values(device):
    """One graph, on gradients of any size, on tokens that are all ignored or nearly certain, and on a NaN."""
    model, (x, labels) = Head(lambda z, y: plain(z, y, reduction="sum")), batch()
    function = fp8(model)
    for scale in (1e-20, 1e30):
        heads.assert_right(function, model, x, labels, scale)
    assert all(grad.isfinite().all() for grad in results(function, model, x, labels, 1e-38)[1])
    assert not any(grad.any() for grad in results(function, model, x, torch.full_like(labels, IGNORED))[1])

    sure = (model.lm_head.weight[labels.clamp_min(0)] * 4).detach().requires_grad_()
    (loss,), grads = results(function, model, sure, labels)
    assert loss / labels.numel() < 0.05
    assert max(map(error, grads, heads.truth(model, sure, labels)[1])) < GRADIENT_LIMIT

    clean = results(function, model, x, labels)[1][0]
    x.data[0, 0, 0] = torch.nan
    (loss,), (dx, dw) = results(function, model, x, labels.index_fill(1, labels.new_zeros(1), 5))
    assert loss.isnan() and dx[0, 0].isnan().all() and dw.isnan().all() and torch.equal(dx[:, 1:], clean[:, 1:])


def test_backward_keeps_one_byte_for_each_logit_and_can_run_twice(device):
    model, (x, labels) = Head(lambda z, y: (heads.padded_shift(z, y), z)).bfloat16(), batch(dtype=torch.bfloat16)
    with torch._functorch.config.patch(donated_buffer=False):
        (loss, logits), saved = saved_by(fp8(model), x, labels)
        for _ in range(2):  # The logits get no gradient of their own.
            loss.backward(retain_graph=True)
    assert per_logit(saved, labels) == [E5M2]
    assert error(logits, model(x, labels)[1]) < (1e-9 if device == "cpu" else 1e-3)
    (true,) = torch.autograd.grad(2 * model(x, labels)[0], model.lm_head.weight)
    assert 1e-3 < error(model.lm_head.weight.grad, true) < 0.02


@each("reentrant", [False, True], gpu=[False])
def test_a_checkpoint_keeps_no_logits(device, reentrant):
    model, (x, labels) = Head(plain), batch()
    function = fp8(lambda x, labels: checkpoint(model, x, labels, use_reentrant=reentrant))
    heads.assert_right(function, model, x, labels)
    assert heads.route() == "proven" and not per_logit(saved_by(function, x, labels)[1], labels)


def test_a_loss_that_is_taken_in_parts(graphs):
    model = Head(lambda z, y: plain(z, y, reduction="sum"))
    model.forward = lambda x, y, whole=model.forward: whole(x[:2], y[:2]) + whole(x[2:], y[2:])
    x, labels = batch()
    whole = Head(model.loss)
    whole.load_state_dict(model.state_dict())
    grads = results(fp8(model), model, x, labels)[1]
    assert 1e-3 < max(map(error, grads, heads.truth(whole, x, labels)[1])) < GRADIENT_LIMIT
    assert [row["role"] == "forward" for row in matmuls()] == [True, False, False] * 2 and heads.in_chunks(graphs)


@each("include", [[], ["lm_head"]], gpu=[[], ["lm_head"]])
def test_log_probabilities_have_the_same_bits_without_gradients(device, include, request):
    model, inputs = Head(lambda z, y: heads.picked(heads.wide(z).log_softmax(-1), y), bias=True), batch()
    function = fp8(model, include=include)
    heads.assert_right(function, model, *inputs, output_limit=0.02 if include else None)
    assert converted() == {"dgrad", "wgrad", *["forward"] * len(include)} and heads.route() == "proven"
    if device == "cpu":
        graphs = request.getfixturevalue("graphs")
        assert heads.in_chunks(graphs) and graphs.fp8_matmuls == planned_matmuls(matmuls())
    with torch.no_grad():
        without = function(*inputs)
    assert torch.equal(without, function(*inputs))


@pytest.mark.parametrize(
    ("options", "roles", "said"),
    [
        ({"skip": "lm_head"}, set(), "fp8.skip"),
        ({"kernels": "inductor"}, set(), "needs our own kernels"),
        ({"kernels": "inductor", "include": "lm_head"}, {"forward", "dgrad", "wgrad"}, ""),
        ({"roles": ["forward", "dgrad"]}, {"dgrad"}, "output head"),
    ],
)
def test_options_that_leave_the_loss_or_a_matmul_alone(graphs, options, roles, said):
    model, inputs = Head(plain), batch()
    found, eager = results(fp8(model, **options), model, *inputs), results(model, model, *inputs)
    assert converted() == roles and said in matmuls(role="wgrad")[0]["reason"]
    assert graphs.count(softmax_rows) == ("roles" in options) and not heads.in_chunks(graphs)
    assert error(found[1][1], eager[1][1]) < (0.15 if "wgrad" in roles else 1e-5)


def test_kernels_that_fail_their_trial_are_not_used(graphs):
    model = Head(plain)
    with mock.patch.object(probe, "works", return_value=False):
        results(fp8(model), model, *batch())
    assert not converted() and "failed their trial" in matmuls(role="dgrad")[0]["reason"]


@each("scaling", ["auto", "rowwise"], gpu=["rowwise"])
def test_the_report_has_the_proof_unless_scales_are_to_be_measured(device, scaling):
    model = Head(lambda z, y: plain(heads.capped(z), y))
    heads.assert_right(fp8(model, scaling=scaling), model, *batch())
    grad = operand("lm_head", "grad_output")
    assert grad["format"] == "e5m2" and not any(row["fast_accum"] for row in matmuls())
    steps = [step.partition(":")[0] for step in grad["derivation"][:3]]
    proof = ("proven", "|g|", ["softmax", "soft cap", "cross-entropy"]) if scaling == "auto" else ("measured", None, [])
    assert (grad["scale_source"], grad["bound"], steps) == proof


def test_an_audit_measures_both_backward_matmuls():
    found = fp8_inductor.audit(Head(plain), batch(), train=True).to_dict()
    assert sorted(row["role"] for row in found["matmuls"]) == ["dgrad", "wgrad"]


@pytest.mark.parametrize(
    ("tokens", "width", "words", "options", "said"),
    [
        (16384, 2048, 128256, {}, ""),
        (4096, 1024, 50257, {"fp8.target": "l40s"}, ""),
        (256, 4096, 128256, {}, "slower on 256 tokens"),
        (4096, 1024, 8192, {}, "without CUDA graphs"),
        (4096, 1024, 8192, {"mode": "reduce-overhead"}, ""),
        (4096, 1000, 50257, {}, "not a multiple of 16"),
    ],
)
def test_at_real_size(tokens, width, words, options, said):
    with torch.device("meta"):
        model = Head(heads.padded_shift, words, width=width).bfloat16()
        inputs = batch((2, tokens // 2), words, torch.bfloat16, width)
    options = {"fp8.target": "h100", "fp8.strict": True, **options}
    rows = fp8_inductor.explain(model, inputs, options=options, train=True).to_dict()["matmuls"]
    assert [row["fp8"] for row in rows] == [False, not said, not said] and said in rows[-1]["reason"]


@pytest.mark.parametrize(("words", "roles"), [(112, set()), (128, {"dgrad", "wgrad"})])
def test_a_classifier_is_no_vocabulary(graphs, words, roles):
    model = Head(plain, words)
    results(fp8(model), model, *batch(words=words))
    assert converted() == roles


@pytest.mark.slow
def test_a_whole_model_with_tied_weights_accumulates_gradients(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=WORDS, tie_word_embeddings=True, use_cache=False)
    model, batches = transformers.LlamaForCausalLM(config), torch.randint(WORDS // 2, (2, 2, 96))
    exact, function = copy.deepcopy(model), fp8(model, skip="layers")
    for ids in batches:
        found, wanted = (each(ids, labels=ids, num_items_in_batch=(batches > 0).sum()) for each in (function, exact))
        assert error(found.loss, wanted.loss) < 1e-5 and error(found.logits, wanted.logits) < 1e-5
        (found.loss + wanted.loss).backward()
    assert heads.route() == "proven"
    errors = [error(ours.grad, true.grad) for ours, true in zip(model.parameters(), exact.parameters(), strict=True)]
    assert 1e-4 < max(errors) < 0.02


@pytest.mark.slow
def test_the_manuals_recipe_converts_the_head_of_a_model_that_is_compiled_by_block(graphs):
    model, hidden = language_model(vocab_size=WORDS), torch.randn(2, 40, 64, requires_grad=True)
    recipe, labels = re.search("```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], torch.randint(WORDS, (2, 40))
    exec(recipe, scope := {"torch": torch, "model": model, "__name__": __name__})
    found, wanted = (each(hidden, labels) for each in (scope["loss_of"], scope["loss_of"].__wrapped__))
    grads = (torch.autograd.grad(each, model.lm_head.weight)[0] for each in (found, wanted))
    assert heads.route() == "proven" and error(found, wanted) < 1e-5 and 1e-4 < error(*grads) < 0.02


@pytest.mark.gpu
def test_cuda_graphs_follow_the_data():
    with torch.device("cuda"):
        model = Head(lambda z, y: (heads.padded_shift(z, y), z)).bfloat16()
        batches = [batch(dtype=torch.bfloat16) for _ in range(4)]
    options = {"mode": "reduce-overhead", "fp8.force": True, "fp8.strict": True}
    function, counts = torch.compile(model, backend="fp8", options=options), torch._dynamo.utils.counters["inductor"]
    skips = counts["cudagraph_skips"]
    for inputs, scale in zip(batches, (1.0, 1.0, 1e6, 1e-6), strict=True):
        torch.compiler.cudagraph_mark_step_begin()
        heads.assert_right(function, model, *inputs, scale)
    assert counts["cudagraph_skips"] == skips and heads.route() == "proven"
