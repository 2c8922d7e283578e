"""The fuzzer's share of CI, and checks of the fuzzer itself."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.kernels.codegen import pointwise
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.nodes import op
from fp8_inductor.passes.lower import domain
from tests.fuzz import attention, experts, losses, normed_heads, ops, oracle, sums
from tests.fuzz.case import Case, load
from tests.fuzz.generate import draw
from tests.fuzz.oracle import check, reductions

SEEDS_AN_ITEM = 12


def assert_pass(seeds, device, draw=draw):
    passed = 0
    for seed in seeds:
        verdict = check((case := draw(seed)).source, device)
        if verdict.status == "flagged":
            case, verdict = [(case, verdict), *reductions(case, verdict, device)][-1]
            pytest.fail(f"seed {seed}: {verdict.kind}: {verdict.detail}\n{case.source}", pytrace=False)
        passed += verdict.status == "passed"
    assert 2 * passed >= len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("item", [pytest.param(0, marks=pytest.mark.internals), *range(1, 6)])
def test_fuzzed_modules_in_the_interpreter(item):
    assert_pass(range(item * SEEDS_AN_ITEM, (item + 1) * SEEDS_AN_ITEM), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 12, 3))
def test_fuzzed_modules_on_a_gpu(first):
    assert_pass(range(first, first + 3), "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize(
    "kind", [experts, sums, losses, attention, normed_heads], ids=lambda kind: kind.__name__.rpartition(".")[2]
)
def test_fuzzed_blocks_of_one_kind(kind, first, where):
    assert_pass(range(first, first + 4), where, kind.draw)


def traced_ops(function, *inputs):
    """The names of a function's ops, as it calls them and as Inductor sees them."""
    graphs = (make_fx(function, select_decomp_table())(*inputs), make_fx(function, pre_dispatch=True)(*inputs))
    return {op(node) for each in graphs for node in each.graph.nodes}


def test_the_fuzzer_draws_every_op_that_a_region_takes():
    targets = domain.VIEWS | domain.COPIES | domain.CONSTANTS | domain.ROW_REDUCTIONS
    taken = {*pointwise.ARITHMETIC, *pointwise.LOGIC, *(each.overloadpacket.__name__ for each in targets)}
    tables = ops.FLOATS | ops.BOOLEANS | ops.REDUCTIONS
    assert taken | {"where", "pow", "var_mean", "cat"} <= {*tables, *ops.VIEWS}
    assert all(any(text.endswith(f"** {power}") for text in tables["pow"]) for power in domain.POWERS)
    fields = dict.fromkeys("abci", "x") | dict.fromkeys("pqrs", "p") | dict.fromkeys(["d", "dims", "last"], 1)
    scope = load("")
    for name, texts in tables.items():
        lambdas = (f"lambda x, p: {text.format(**fields, k=2, leading=0, count=4)}" for text in texts)
        inputs = torch.randn(4, 4), torch.rand(4, 4) < 0.5
        assert any(name in traced_ops(eval(each, scope), *inputs) for each in lambdas), name
    sources = "".join(draw(seed).source for seed in range(300))
    assert all(f".{name}(" in sources for name in ops.VIEWS)


def test_the_fuzzer_draws_every_option_that_bears_on_numbers():
    elsewhere = {"bounds", "force", "strict", "include", "skip", "tuning_table", "debug"}
    elsewhere.add("cast_before_gather")  # which takes several ranks
    drawn = {*ops.OPTIONS, *attention.draw(0).options} - {"emulate_precision_casts"}
    assert {f"fp8.{name}" for name in vars(Options()).keys() - elsewhere} == drawn


CASE = Case(
    parts={"fc0": "self.fc0 = nn.Linear(32, 32)", "fc1": "self.fc1 = nn.Linear(32, 32)"},
    inputs={"x0": "torch.randn(8, 32).requires_grad_()"},
    values={"v0": "self.fc0(x0)", "v1": "v0.tanh()", "v2": "self.fc1(v1)", "v3": "v2 + 1"},
    outputs=("v3",),
)


@contextlib.contextmanager
def spoiling(name, factor):
    """The backend's results, with one of them scaled."""
    compiled = oracle._Trial.compiled

    def spoilt(trial):
        results, *rest = compiled(trial)
        return results | {name: results[name] * factor}, *rest

    with mock.patch.object(oracle._Trial, "compiled", spoilt):
        yield


def test_an_error_of_a_fifth_in_one_gradient_is_flagged():
    assert check(CASE.source).status == "passed"
    with spoiling("gradient of fc1.weight", 1.2):
        assert check(CASE.source).detail.startswith("gradient of fc1.weight is")


def test_a_module_that_runs_without_fp8_is_flagged():
    assert check(replace(CASE, options={"fp8.skip": ["*"]}).source).kind == "no FP8 matmul ran"


def test_a_linear_that_inductor_turns_into_a_sum_is_discarded():
    parts, inputs = {"fc0": "self.fc0 = nn.Linear(16, 16)"}, {"x0": "torch.randn(1, 16).requires_grad_()"}
    verdict = check(Case(parts, inputs, {"v0": "self.fc0(x0)"}, outputs=("v0",)).source)
    assert (verdict.status, verdict.kind) == ("discarded", "Inductor left no forward matmul")


def test_a_wrong_kernel_is_flagged_and_reduced():
    with mock.patch.dict(pointwise.FORMULAS, approximate_tanh="{0}", tanh="{0}"):
        verdict = check(CASE.source)
        *_, (smallest, _) = reductions(CASE, verdict, seconds=float("inf"))
    assert verdict.kind == "a kernel differs from its reference"
    assert list(smallest.parts) == ["fc1"] and "tanh" in smallest.source and not smallest.training


def test_a_kernel_that_only_the_compiler_refuses_is_flagged():
    with mock.patch.dict(pointwise.FORMULAS, approximate_tanh="[each for each in {{0: {0}}}.values()][0]"):
        assert "UnsupportedLanguageConstruct" in check(replace(CASE, training=False).source).kind
