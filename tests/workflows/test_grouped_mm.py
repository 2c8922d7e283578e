"""Any `F.grouped_mm` of sorted tokens with a stack of weights, whatever is around it. Experts are scored one by one."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.tuning import Entry, Tile, best_entry, read_table, write_table
from fp8_inductor.kernels.grouped import probe
from tests.support.grouped import ends_of
from tests.support.programs import Lambda
from tests.support.yardstick import Yardstick, error, step
from tests.workflows.common import compiled, reasons, rows

WIDTH, HIDDEN, COUNTS = 256, 272, (0, 1, 127, 128, 129)
ALL = {"forward": True, "dgrad": True, "wgrad": True}


def layer(in_out=False, dtype=torch.bfloat16, wrap=lambda f, *args: f(*args)):
    def product(x, w, ends):
        return F.grouped_mm(x.bfloat16(), (w if in_out else w.mT).bfloat16(), offs=ends)

    shape = (len(COUNTS), WIDTH, HIDDEN) if in_out else (len(COUNTS), HIDDEN, WIDTH)
    return Lambda(lambda m, x, ends: wrap(product, x, m.w, ends), w=torch.randn(shape, dtype=dtype))


def inputs(counts=COUNTS, spare=0, dtype=torch.bfloat16):
    """Tokens, ends and a gradient, with NaN in the rows that no expert has."""
    x, grad = (torch.randn(sum(counts) + spare, width) for width in (WIDTH, HIDDEN))
    x[sum(counts) :] = grad[sum(counts) :] = torch.nan
    return x.to(dtype).requires_grad_(), ends_of(counts), grad.bfloat16()


def run(function, model, x, ends, grad):
    return step(function, model, x, ends, grad=grad)


def by_expert(model, x, ends, grad):
    """Each expert's output and two gradients, in fp64."""
    for w, (start, end) in zip(model.w.detach().double(), itertools.pairwise([0, *ends.tolist()]), strict=True):
        mine, g, in_out = x[start:end].detach().double(), grad[start:end].double(), w.size(0) == WIDTH
        w = w.T if in_out else w
        yield mine @ w.T, g @ w, mine.T @ g if in_out else g.T @ mine


def assert_each_like_yardstick(got, model, x, ends, grad):
    truth = list(by_expert(model, x, ends, grad))
    with Yardstick():
        yardstick = list(by_expert(model, x, ends, grad))
    for number, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        results = got[0][start:end], got[1][start:end], got[2][number]
        for ours, theirs, true in zip(results, yardstick[number], truth[number], strict=True):
            if end - start > 1:
                assert 0.01 < error(ours, true) <= 1.15 * error(theirs, true)
            else:  # one token's error is too noisy a yardstick
                assert 0.01 < error(ours, true) <= 0.05 if end > start else not ours.any()


def roles():
    return {row["role"]: row["fp8"] for row in rows()}


@pytest.mark.internals_sample
@pytest.mark.parametrize(("in_out", "dtype"), [(False, torch.bfloat16), (True, torch.bfloat16), (True, torch.float32)])
def test_counts_change_and_nan_in_spare_rows_spoils_nothing(device, in_out, dtype):
    model = layer(in_out, dtype)
    function = compiled(model)
    for shift in range(3):
        given = inputs(COUNTS[shift:] + COUNTS[:shift], spare=5, dtype=dtype)
        got = run(function, model, *given)
        assert_each_like_yardstick(got, model, *given)
    assert roles() == ALL and fp8_inductor.report().to_dict()["graphs"] == 1
    assert got[2].dtype == dtype and torch.equal(got[2], got[2].bfloat16()) == (dtype == torch.bfloat16)


def test_values_at_the_edges(device):
    model = layer()
    function = compiled(model)
    for factor, place in itertools.product((1e-8, 1e-20, 1e30), (0, 2)):
        given = list(inputs())
        given[place].data *= factor
        assert_each_like_yardstick(run(function, model, *given), model, *given)

    x, ends, grad = inputs()
    x.data[1:60], x.data[200], grad[300:] = 0, 1e-38, 0
    assert_each_like_yardstick(run(function, model, x, ends, grad * 1e-4), model, x, ends, grad * 1e-4)

    for bad, place in itertools.product((torch.inf, torch.nan), (0, 2)):
        given = list(inputs())
        given[place].data[5, 0] = bad
        got = run(function, model, *given)
        assert not got[place // 2][5].isfinite().any() and got[place // 2][6:].isfinite().all()
        assert [bool(each.isfinite().all()) for each in got[2]] == [True, True, False, True, True]


def test_one_entry_of_a_million_spoils_no_column_of_its_experts_gradient(device):
    model, (x, ends, grad) = layer(), inputs((0, 1, 4096, 0, 100))
    x.data[5, 0] = 1e6
    got, want = run(compiled(model), model, x, ends, grad)[2][2], list(by_expert(model, x, ends, grad))[2][2]
    assert 0.01 < max(error(got[:, column], want[:, column]) for column in range(WIDTH)) < 0.08


def test_forward_has_the_same_bits_without_gradients_and_under_a_checkpoint(device):
    model, given = layer(in_out=True), inputs()
    want = run(compiled(model), model, *given)
    with torch.no_grad():
        assert torch.equal(compiled(model)(*given[:2]), want[0])
    again = layer(in_out=True, wrap=lambda *args: checkpoint(*args, use_reentrant=False))
    again.load_state_dict(model.state_dict())
    assert all(map(torch.equal, run(compiled(again), again, *given), want))


def test_tokens_that_lie_by_columns(device):
    model, (x, ends, grad) = layer(), inputs((0, 8, 120, 128, 136))
    given = x.detach().T.contiguous().T.requires_grad_(), ends, grad
    assert_each_like_yardstick(run(compiled(model), model, *given), model, *given)
    assert roles() == ALL


@pytest.mark.internals
def test_a_number_of_tokens_that_depends_on_data(device):
    """As after the all-to-all of expert parallelism."""
    model = layer(wrap=lambda f, x, w, ends: f(x[x[:, 0] < 100], w, ends))
    function, given = compiled(model, fullgraph=True), inputs()
    assert_each_like_yardstick(run(function, model, *given), model, *given)
    x, ends, grad = given
    x.data[:, 0] = 200
    output, *grads = run(function, model, x, ends * 0, grad[:0])
    assert output.shape == (0, HIDDEN) and not any(each.any() for each in grads) and roles() == ALL


def test_e5m2_gradients(device):
    model, given = layer(), inputs()
    got, want = run(compiled(model, {"fp8.grad_dtype": "e5m2"}), model, *given), run(model, model, *given)
    assert 0.045 < error(got[1], want[1]) < 0.08 and 0.045 < error(got[2][1:], want[2][1:]) < 0.08


def test_backward_keeps_the_tokens_bytes_and_no_fp8_weight(graphs):
    model, (x, ends, grad) = layer(wrap=lambda f, x, *rest: f(x.flip(0), *rest)), inputs()
    run(compiled(model), model, x, ends, grad)
    kept = [node.meta["val"] for node in graphs.backward[0].graph.find_nodes(op="placeholder")]
    assert [each.dtype.itemsize for each in kept if each.shape == x.shape] == [1]
    assert all(each.dtype.itemsize > 1 for each in kept if each.ndim == 3)
    assert (graphs.count(ops.grouped_scaled_mm), graphs.count(ops.grouped_weight_grad), graphs.count(ops.cast)) == (
        2,
        1,
        4,
    )


def biased(change=lambda ids: ids, bins=5, descending=False, uses_product=False):
    def forward(m, x, choices):
        ids, order = choices.sort(descending=descending, stable=True)
        ends = torch.histc(ids.float(), len(COUNTS), 0, bins - 1).cumsum(0, dtype=torch.int32)
        product = F.grouped_mm(x[order], m.w.mT, offs=ends)
        return product + m.bias[change(ids)] + (product if uses_product else 0)

    w, bias = torch.randn(len(COUNTS), HIDDEN, WIDTH).bfloat16(), 16 * torch.randn(len(COUNTS), HIDDEN).bfloat16()
    return Lambda(forward, w=w, bias=bias)


@pytest.mark.parametrize(
    ("model", "folded"),
    [
        ({}, True),
        ({"change": lambda ids: ids.clamp(max=len(COUNTS) - 1)}, True),
        ({"change": lambda ids: ids.clamp(max=2)}, False),
        ({"change": lambda ids: ids.flip(0)}, False),
        ({"bins": 2 * len(COUNTS)}, False),
        ({"descending": True}, False),
        ({"uses_product": True}, False),
    ],
)
def test_a_bias_moves_into_the_matmul_only_if_it_is_each_rows_experts(graphs, model, folded):
    model, x, choices = biased(**model), torch.randn(400, WIDTH).bfloat16(), torch.randint(len(COUNTS), (400,))
    with torch.no_grad():
        assert 0.01 < error(compiled(model)(x, choices), model(x, choices)) < 0.04
    (node,) = (node for node in graphs.ran if node.target is ops.grouped_scaled_mm)
    assert (ops.GroupedMatmul(*node.args).bias is not None) == folded


def test_a_bias_learns(device):
    model, x, choices = biased(), torch.randn(400, WIDTH).bfloat16(), torch.randint(len(COUNTS), (400,))
    got, want = step(compiled(model), model, x, choices), step(model, model, x, choices)
    errors = [error(ours, eager) for ours, eager in zip(got, want, strict=True)]
    assert errors[0] > 0.01 and max(errors) < 0.05, errors


def kernels(**options):
    model = layer()
    plan = fp8_inductor.explain(
        model, inputs()[:2], options={"fp8.target": "h100", "fp8.force": True, **options}, train=True
    )
    return {row["role"]: row["kernel"] or row["reason"] for row in plan.to_dict()["matmuls"]}


def test_the_library_runs_where_it_is_asked_for_or_ours_fails_its_probe():
    assert all(kernel.startswith("triton") for kernel in kernels().values())
    with mock.patch.object(probe, "works", lambda _: False):
        fallen_back = kernels()
    for found in (fallen_back, kernels(**{"fp8.gemm_backend": "library"})):
        assert found["forward"] == found["dgrad"] == "library, grouped" and "only our grouped" in found["wgrad"]
    assert set(kernels(mode="max-autotune").values()) == {"autotuned"}


def test_a_tuning_table_picks_grouped_kernels_and_no_dense_ones(tmp_path):
    wide, tall, path = Tile(128, 256, 128, 4, 8, 4), Tile(256, 128, 128, 4, 8, 4), str(tmp_path / "table.json")
    entries = [Entry((77, HIDDEN, WIDTH), wide, False, 5), Entry((77, WIDTH, HIDDEN), wide, True, 5)]
    write_table(path, "H100", entries := [*entries, Entry((HIDDEN, WIDTH, 77), tall, False, 5, True)])
    assert set(read_table(path)) == set(entries)
    wanted = {
        "forward": "triton 128x256x128, grouped",
        "dgrad": "library, grouped",
        "wgrad": "triton 256x128x128, grouped",
    }
    assert kernels(**{"fp8.tuning_table": path}) == wanted
    assert best_entry(entries[0].shape, path, streaming=False) == best_entry(entries[0].shape, None, streaming=False)


def test_a_width_that_is_no_multiple_of_16_is_left_with_its_reason(graphs):
    model = Lambda(lambda m, x, ends: F.grouped_mm(x, m.w.mT, offs=ends), w=torch.randn(2, 264, WIDTH).bfloat16())
    x, ends = torch.randn(40, WIDTH).bfloat16(), ends_of((10, 30))
    assert torch.equal(compiled(model)(x, ends), model(x, ends))
    assert "not a multiple of 16" in reasons()["w"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_counts_and_magnitudes_change_under_cuda_graph_replay(mode):
    from torch._dynamo.utils import counters

    with torch.device("cuda"):
        model = layer()
        batches = [inputs(COUNTS[shift:] + COUNTS[:shift], spare=5) for shift in range(len(COUNTS))]
    function = compiled(model, {"mode": mode})
    counters.clear()
    for number, given in enumerate(batches):
        given[0].data *= 100.0**number
        torch.compiler.cudagraph_mark_step_begin()
        assert_each_like_yardstick([each.clone() for each in run(function, model, *given)], model, *given)
    assert roles() == ALL and not counters["inductor"]["cudagraph_skips"]
