"""Linears that share an input run as one matmul, with the results that they have apart."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.matmul import summed
from tests.support.interpreter import InterpreterLauncher
from tests.support.programs import Lambda, attention_block, linear, tokens
from tests.support.running import through_reference
from tests.support.yardstick import error, step

ALL = {"q": ["k", "v"], "k": ["q", "v"], "v": ["q", "k"]}


def compiled(model, dynamic=False, **options):
    torch.compiler.reset()
    ours = {
        f"fp8.{key}": held for key, held in {"strict": True, "force": True, "scaling": "rowwise", **options}.items()
    }
    return torch.compile(model, backend="fp8", dynamic=dynamic, options=ours)


def assert_as_accurate_as_apart(model, *inputs, dynamic=False, **options):
    """Leaves the report of the joined compile."""
    with through_reference():
        apart = [step(compiled(model, kernels="inductor", **options), model, x) for x in inputs]
    assert not joined("forward") and not joined("dgrad")
    function = compiled(model, dynamic, **options)
    for x, theirs in zip(inputs, apart, strict=True):
        got, exact = step(function, model, x), step(model, model, x)
        assert error(got[0], exact[0]) > 1e-3
        for ours, other, true in zip(got, theirs, exact, strict=True):
            assert error(ours, true) <= max(1.15 * error(other, true), 1e-5)


def joined(role, report=None):
    rows = (report or fp8_inductor.report()).to_dict()["matmuls"]
    assert any(row["fp8"] for row in rows)
    return {row["module"]: row["joined_with"] for row in rows if row["role"] == role and row["joined_with"]}


def three(function, **parts):
    return Lambda(function, **{"q": linear(64, 96), "k": linear(64, 96), "v": linear(64, 96), **parts})


@pytest.mark.internals_sample
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_siblings_are_joined_and_as_accurate(device, bias, dynamic):
    model, (x,) = attention_block(bias=bias)
    assert_as_accurate_as_apart(model, x, *[tokens(3, 67, 64)] * dynamic, dynamic=dynamic)
    assert joined("forward") == joined("dgrad") == ALL
    assert fp8_inductor.report().to_dict()["graphs"] == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_joining_changes_no_byte(graphs, autocast):
    model, (x,) = attention_block()
    results = []
    for kernels, forward_matmuls in (("inductor", 4), ("auto", 2)):
        graphs.ran.clear()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            results.append(step(compiled(model, kernels=kernels), model, x))
        assert graphs.fp8_matmuls == forward_matmuls + 8
    assert max(error(a, b) for a, b in zip(*results, strict=True)) < (5e-3 if autocast else 1e-5)


@pytest.mark.internals
def test_backward_keeps_no_more_for_it(graphs):
    model, (x,) = attention_block()
    kept = []
    for kernels in ("inductor", "auto"):
        storages = {}

        def pack(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        function = compiled(model, kernels=kernels)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            function(x)
        kept.append(sum(storages.values()))
    assert joined("forward") == ALL and 0 < kept[1] <= kept[0]


@pytest.mark.internals
def test_siblings_under_checkpointing(device):
    model, (x,) = attention_block()
    assert_as_accurate_as_apart(Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=model), x)
    assert len(joined("forward")) == 3


@torch.library.custom_op("siblings_test::flat", mutates_args=())
def flat(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).clone().view(x.shape)


flat.register_fake(torch.empty_like)
flat.register_autograd(lambda _, grad: grad)

PAIR = {"k": ["v"], "v": ["k"]}
NEAR_MISSES = {
    "a view that needs contiguous rows": (lambda m, x: m.q(x).view(-1, 64).sin().view(-1, 96) * m.k(x) * m.v(x), ALL),
    "a custom op": (lambda m, x: flat(m.q(x)) * m.k(x) * m.v(x), PAIR),
    "as_strided": (lambda m, x: m.q(x).as_strided((160, 96), (1, 160)) * m.k(x) * m.v(x), PAIR),
    "another input": (lambda m, x: m.q(x.sin()) * m.k(x) * m.v(x), PAIR),
    "a linear between": (lambda m, x: m.far(m.q(x)) * m.k(x) * m.v(x), PAIR),
    "a bias on some": (lambda m, x: m.plain(x) * m.k(x) * m.v(x), PAIR),
    "few tokens": (lambda m, x: m.q(x := x[:128]) * m.k(x) * m.v(x), {}),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(device, name):
    function, want = NEAR_MISSES[name]
    extra = {"a linear between": {"far": linear(96, 96)}, "a bias on some": {"plain": linear(64, 96, False)}}
    model, x = three(function, **extra.get(name, {})), tokens(160, 64)
    if "plain" in extra.get(name, {}):
        del model.q
    assert_as_accurate_as_apart(model, x)
    assert joined("forward") == want


def test_a_returned_result_stays_contiguous(device):
    model, x = three(lambda m, x: (m.q(x), m.k(x) * m.v(x))), tokens(160, 64)
    q, _ = compiled(model)(x)
    assert q.is_contiguous() and 1e-3 < error(q, model.q(x)) < 0.06
    assert joined("forward") == PAIR


def test_input_gradients_are_summed_beside_a_residual_and_a_skipped_sibling(device):
    model = Lambda(lambda m, x: m.q(x) * m.k(x) * m.v(x) * x, **{name: linear(64, 64) for name in "qkv"})
    x = tokens(2, 80, 64)
    assert_as_accurate_as_apart(model, x, skip=["q"])
    assert joined("dgrad") == PAIR


@pytest.mark.parametrize(
    ("count", "widths", "want"),
    [
        (8192, (4096, 1024, 1024), {"forward", "dgrad"}),
        (512, (4096, 1024, 1024), {"forward"}),  # too few tiles for the sum's kernel
        (8192, (57344, 57344), set()),  # nothing to gain, and the library leads
    ],
)
def test_the_cost_rule_joins_where_that_measures_faster(count, widths, want):
    with torch.device("meta"):
        parts = nn.ModuleList(linear(4096, width, False) for width in widths)
        model = Lambda(lambda m, x: torch.cat([each(x).sin() for each in m.parts], -1), parts=parts).bfloat16()
        x = torch.empty(count, 4096, dtype=torch.bfloat16, requires_grad=True)
    options = {"fp8.target": "h200", "fp8.include": ["*"]}
    report = fp8_inductor.explain(model, (x,), options=options, train=True)
    assert {role for role in ("forward", "dgrad", "wgrad") if joined(role, report)} == want


# The size of each term's gradient and weight.
SIZES = {
    "alike": [(1, 1), (3, 0.1), (0.2, 2)],
    "falling": [(1e15, 1e3), (1, 1), (1e-15, 1e-12)],
    "rising": [(1e-15, 1e-12), (1, 1), (1e15, 1e3)],
    "zero weight": [(1e-6, 1), (1e3, 0), (1e-6, 1)],
    "zero gradient": [(1, 1), (1, 1), (0, 1)],
    "tiny": [(1e-32, 1e-2), (1e-32, 1e-2)],
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SIZES)
def test_a_sum_keeps_each_terms_own_scales(name, where):
    terms = []
    for depth, (gradient, weight) in zip((144, 48, 272), SIZES[name], strict=False):
        g, w = gradient * torch.randn(150, depth, device=where), weight * torch.randn(80, depth, device=where)
        g[7] = 0
        scale = reference.scale_for(w.abs().amax().view(1, 1), E4M3, False)
        terms.append([*reference.quantize_rows(g, pow2=True), reference.cast(w, scale, E4M3), scale])
    terms[0][1][3] = float("nan")
    host = InterpreterLauncher({}, []) if where == "cpu" else EagerLauncher(torch.device("cuda", 0))
    likes = [ops.ScaledMatmul(*term, None, torch.float32, True, "row", "tensor") for term in terms]
    (got,) = summed.run([tensor for term in terms for tensor in term], host, likes, [])
    if where == "cuda":
        host()
    want = sum(reference.scaled_mm(*term, None, torch.float32, True, "row", "tensor") for term in terms)
    finite = torch.arange(150, device=where) != 3
    assert got[3].isnan().all() and not got[7].any()
    assert error(got[finite], want[finite]) < 2e-3
