"""Mixtures of experts: as a loop of linears, as batched matmuls and as grouped matmuls."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels import ops
from tests.support.programs import Lambda
from tests.support.yardstick import Yardstick, assert_close, error, step
from tests.workflows.common import (
    LLAMA_LINEARS,
    assert_like_yardstick,
    compiled,
    converted,
    counting,
    flat,
    language_model,
    left_alone,
    reasons,
    rows,
    run_recipe,
)

WIDTH, HIDDEN, COUNTS = 64, 96, (0, 1, 7, 24)


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Mixture(nn.Module):
    """The router copies a token's first 16 features, so the data says exactly where each token goes."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 16, bias=False)
        nn.init.eye_(self.gate.weight)
        self.experts = nn.ModuleList(Expert() for _ in COUNTS)

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).topk(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = torch.where(choice[:, 0] == number)[0]
            out = out.index_add(0, chosen, expert(x[chosen]) * weight[chosen])
        return out


def routed(counts):
    choice = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    x = torch.randn(sum(counts), WIDTH)
    x[:, :16] = 3 * F.one_hot(choice[torch.randperm(len(choice))], 16)
    return x.requires_grad_()


def check_changing_counts(function, model):
    results = {"got": [], "want": [], "yardstick": []}
    for shift in range(len(COUNTS)):
        counts = COUNTS[shift:] + COUNTS[:shift]
        x = routed(counts)
        results["got"].append(step(function, model, x))
        results["want"].append(step(model, model, x))
        with Yardstick(lambda a, b: HIDDEN not in (*a.shape, *b.shape)):
            results["yardstick"].append(step(model, model, x))
        for ours, eager in zip(results["got"][-1], results["want"][-1], strict=True):
            # The idle expert's gradients are exactly zero, and no other's is lost among the larger ones.
            assert error(ours, eager) < 0.15 if eager.any() else not ours.any()
    assert_like_yardstick(*([flat(parts) for parts in zip(*steps, strict=True)] for steps in results.values()))


@pytest.mark.slow
@pytest.mark.internals
def test_counts_that_depend_on_data_run_in_fp8_in_one_graph(device):
    model = Mixture()
    check_changing_counts(compiled(model, fullgraph=True), model)
    assert fp8_inductor.report().to_dict()["graphs"] == 1
    assert len(rows(fp8=True)) == len(COUNTS) * 2 * 3
    assert reasons() == {"gate": "expert router: its output reaches a top-k"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"fp8.scaling": "tensorwise"}, {"fp8.scaling": "proven"}], ids=str)
def test_no_tokens_under_other_scales(graphs, options):
    model = Lambda(lambda m, x: m.expert(x[x[:, 0] > 0]), expert=Expert())
    function = compiled(model, options, fullgraph=True)
    output, *grads = step(function, model, -torch.rand(20, WIDTH))
    assert output.shape == (0, WIDTH) and not flat(grads).any() and graphs.fp8_matmuls == 5
    x = torch.randn(300, WIDTH)
    assert_close(step(function, model, x), model, x)


@pytest.mark.parametrize("spelling", [lambda w, x: (w @ x.T).T, lambda w, x: torch.einsum("mk,nk->mn", x, w)])
def test_counts_that_depend_on_data_in_other_spellings(graphs, spelling):
    model = Lambda(lambda m, x: spelling(m.w, x[x[:, 0] > 0]).tanh(), w=torch.randn(HIDDEN, WIDTH) / 8)
    function, x = compiled(model, fullgraph=True), torch.randn(300, WIDTH, requires_grad=True)
    assert_close(step(function, model, x), model, x)
    assert graphs.fp8_matmuls == 3
    assert step(function, model, (-torch.rand(300, WIDTH)).requires_grad_())[0].shape == (0, HIDDEN)


@pytest.mark.slow
def test_a_loop_that_breaks_the_graph_compiles_each_expert(graphs):
    model = Mixture()
    check_changing_counts(compiled(model), model)
    assert converted("forward") == converted("wgrad") == {"up", "down"}
    assert {row["reason"] for row in rows(fp8=False)} <= {"it is empty", "expert router: its output reaches a top-k"}


@pytest.mark.slow
def test_switch_transformers_loop_of_modules(graphs):
    switch = pytest.importorskip("transformers.models.switch_transformers.modeling_switch_transformers")
    config = switch.SwitchTransformersConfig(d_model=WIDTH, d_ff=HIDDEN, num_experts=4, dense_act_fn="gelu")
    model, x = switch.SwitchTransformersSparseMLP(config).eval(), torch.randn(2, 48, WIDTH, requires_grad=True)
    got, want = compiled(model)(x), model(x)
    with Yardstick(left_alone):
        assert 0 < error(got, want) <= 1.15 * error(model(x), want)
    assert converted("forward") == converted("wgrad") == {"wi", "wo"}


@pytest.mark.slow
def test_llama4_batched_experts(graphs):
    model = language_model("llama4_text", intermediate_size=HIDDEN, num_local_experts=16).model.layers[0].feed_forward
    wrapped, x = Lambda(lambda m, x: m.moe(x)[0], moe=model), torch.randn(2, 24, WIDTH, requires_grad=True)
    assert_close(step(compiled(wrapped), wrapped, x), wrapped, x, leave=left_alone)
    assert len(rows(batch=16, fp8=True)) == 6
    assert list(reasons().values()) == ["expert router: its output reaches a top-k"]


def mixtral_block(implementation, dtype):
    model = language_model("mixtral", dtype, intermediate_size=HIDDEN, num_local_experts=16)
    model.set_experts_implementation(implementation)
    return model.model.layers[0].mlp


def check_against_loop(got, block, x, leave):
    loop = copy.deepcopy(block)
    loop.experts.config._experts_implementation = "eager"
    with Yardstick(leave):
        yardstick = step(loop, loop, x)
    assert_like_yardstick(got, step(loop, loop, x), yardstick)


def is_router(a, b):
    return WIDTH in (*a.shape, *b.shape) and not {HIDDEN, 2 * HIDDEN} & {*a.shape, *b.shape}


@pytest.mark.slow
def test_mixtral_with_weights_gathered_for_each_token(graphs):
    block, x = mixtral_block("batched_mm", torch.float32), torch.randn(2, 24, WIDTH, requires_grad=True)
    check_against_loop(step(compiled(block), block, x), block, x, is_router)
    assert converted("forward") == converted("dgrad") == {"gate_up_proj", "down_proj"}


@pytest.mark.slow
def test_mixtral_grouped(device):
    block = mixtral_block("grouped_mm", torch.bfloat16)
    function = compiled(block, dynamic=device == "cpu")
    for length in (75, 3) if device == "cpu" else (75,):
        x = torch.randn(2, length, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        check_against_loop(step(function, block, x), block, x, is_router)
    assert converted("forward") == converted("dgrad") == {"gate_up_proj", "down_proj"}
    assert converted("wgrad") == {"gate_up_proj", "down_proj"}
    assert reasons() == {"gate": "expert router: its output reaches a top-k"}
    assert not fp8_inductor.report().to_dict()["other"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "dtype", "weight_gradients"),
    [("Mixtures of experts", torch.bfloat16, True), ("Stacked experts as a loop", torch.float32, True)],
)
def test_recipes_train_a_mixtral(graphs, recipe, dtype, weight_gradients):
    model, plain = (language_model("mixtral", dtype, num_local_experts=3, use_cache=False) for _ in range(2))
    run_recipe(recipe, model=model)
    tokens = torch.stack([counting(32, start) for start in range(4)])
    with torch.no_grad():
        before = plain(tokens, labels=tokens).loss
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(8):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert error(losses[0], before) < 0.005 and losses[-1] < before / 2
    assert converted() == converted("dgrad") == LLAMA_LINEARS - {"gate_proj", "up_proj"} | {"gate_up_proj"}
    assert ("gate_up_proj" in converted("wgrad")) == weight_gradients


@pytest.mark.slow
def test_the_loop_over_busy_experts_is_not_compiled_as_the_docs_say(graphs):
    block, x = mixtral_block("eager", torch.float32), torch.randn(2, 24, WIDTH)
    assert error(compiled(block)(x), block(x)) < 1e-6
    assert not rows(fp8=True)


def grouped_layer(stored_transposed=False):
    shape = (4, WIDTH, HIDDEN) if stored_transposed else (4, HIDDEN, WIDTH)
    turn = (lambda w: w) if stored_transposed else (lambda w: w.mT)
    return Lambda(lambda m, x, ends: F.grouped_mm(x, turn(m.w), offs=ends), w=torch.randn(shape, dtype=torch.bfloat16))


def grouped_inputs(counts=COUNTS, spare=0):
    x = torch.randn(sum(counts) + spare, WIDTH, dtype=torch.bfloat16)
    x[sum(counts) :] = 1e30
    return x.requires_grad_(), torch.tensor(counts).cumsum(0).int()


@pytest.mark.internals
@pytest.mark.parametrize("stored_transposed", [False, True])
def test_grouped_counts_change_and_spare_rows_spoil_nothing(device, stored_transposed):
    model = grouped_layer(stored_transposed)
    function = compiled(model)
    for shift in range(len(COUNTS)):
        inputs = grouped_inputs(COUNTS[shift:] + COUNTS[:shift], spare=5)
        got, want = step(function, model, *inputs), step(model, model, *inputs)
        assert 0.01 < error(got[0][:32], want[0][:32]) <= 0.05
        assert 0.01 < error(got[1][:32], want[1][:32]) <= 0.08
        busy = inputs[1].diff(prepend=inputs[1].new_zeros(1)) > 0
        assert 0.01 < error(got[2][busy], want[2][busy]) <= 0.08 and not got[2][~busy].any()
    assert fp8_inductor.report().to_dict()["graphs"] == 1


def test_experts_with_many_tokens_each(device):
    model, inputs = grouped_layer(), grouped_inputs((150, 300, 129, 200))
    got, want = step(compiled(model), model, *inputs), step(model, model, *inputs)
    assert all(0.01 < error(ours, eager) <= 0.05 for ours, eager in zip(got[:2], want[:2], strict=True))
    assert {row["role"]: row["fp8"] for row in rows()} == {"forward": True, "dgrad": True, "wgrad": True}


def test_grouped_backward_keeps_no_fp8_weight(graphs):
    model = grouped_layer()
    step(compiled(model), model, *grouped_inputs())
    kept = [node.meta["val"] for node in graphs.backward[0].graph.find_nodes(op="placeholder")]
    assert graphs.count(ops.grouped_scaled_mm) == 2
    assert all(tensor.dtype.itemsize > 1 or tensor.ndim == 2 for tensor in kept)


@pytest.mark.parametrize(
    ("options", "role", "reason"),
    [
        ({"fp8.target": "b200"}, "forward", "no grouped FP8 matmul for the b200"),
        ({"fp8.target": "h100", "fp8.force": False}, "forward", "would be slower"),
        ({"fp8.skip": ["w"]}, "forward", "in fp8.skip"),
        ({"fp8.grad_dtype": "e5m2", "fp8.gemm_backend": "library"}, "dgrad", "only e4m3"),
        ({"fp8.gemm_backend": "library"}, "wgrad", "only our grouped matmul"),
        ({"fp8.roles": ["dgrad"]}, "forward", "leaves out forward"),
    ],
)
def test_grouped_matmuls_that_are_left_say_why(graphs, options, role, reason):
    model = grouped_layer()
    step(compiled(model, options), model, *grouped_inputs())
    assert reason in reasons(role)["w"]
    assert graphs.count(ops.grouped_scaled_mm) + graphs.count(ops.grouped_weight_grad) == len(rows(fp8=True)) < 3
    assert not fp8_inductor.report().to_dict()["unmatched_patterns"]


def test_grouped_matmuls_under_given_bounds(graphs):
    model, inputs = grouped_layer(), grouped_inputs()
    got = compiled(model, {"fp8.bounds": {"w": {"input": 8.0, "weight": 8.0}}})(*inputs)
    assert 0.01 < error(got, model(*inputs)) <= 0.05
    assert [operand["scale_source"] for operand in rows(role="forward")[0]["operands"]] == ["given", "given"]


def test_other_grouped_matmuls_are_reported(graphs):
    model = Lambda(lambda m, x: F.grouped_mm(x, m.w), w=torch.randn(4, WIDTH, HIDDEN, dtype=torch.bfloat16))
    x = torch.randn(4, 8, WIDTH, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(compiled(model)(x), model(x))
        compiled(mixtral_block("grouped_mm", torch.float32))(torch.randn(2, 8, WIDTH))
    assert "not one of sorted tokens" in rows()[0]["reason"]
    assert "on bf16 weights" in fp8_inductor.report().to_dict()["other"][0]["reason"]
