"""Which launches of casts run as one."""

import pytest
import torch

from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.passes.lower import merging
from tests.support.cases import GRADIENT_LIMIT, in_fp64
from tests.support.forwards import programs_of
from tests.support.lockstep import through_kernels
from tests.support.programs import Case, Lambda, linear, stacked_heads, tokens
from tests.support.yardstick import error


def parts_of_each_launch(**options):
    """A chain of three linears, whose weights' casts wait for nothing."""
    model = Lambda(lambda m, x: m.c(m.b(m.a(x).sin()).sin()), **{name: linear(64, 64) for name in "abc"})
    with through_kernels() as graphs, torch.no_grad():
        Case(None, options={"fp8.scaling": "rowwise", **options}).run(model, [tokens(64, 64)])
    assert graphs.errors and not graphs.faults
    counts = [count for node in graphs.ran if (count := len(programs_of([node])))]
    assert [name_of(source) for source in graphs.sources].count("fp8_rows") == len(counts)
    return counts


def test_a_weights_cast_joins_the_launch_before_it_and_an_inputs_waits_for_its_values():
    assert parts_of_each_launch() == [2, 2, 2]


@pytest.mark.parametrize(("spare", "wanted"), [(0, [2] * 3), (-1, [1] * 6)])
def test_only_so_many_bytes_are_written_early(monkeypatch, spare, wanted):
    monkeypatch.setattr(merging, "_MOST_BYTES", 64 * (64 + 4) + spare)
    assert parts_of_each_launch() == wanted


def chain(*steps):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    nodes = [graph.call_function(step, (x,)) for step in steps]
    for node in nodes:
        node.meta["val"] = [torch.empty(4)]
    return graph, {node: "kind" for node in nodes if node.target is torch.abs}


def test_a_launch_has_only_so_many_parts():
    assert [*map(len, merging.merged_launches(*chain(*[torch.abs] * 10)))] == [8, 2]


@pytest.mark.parametrize(("between", "groups"), [(torch.ops.aten.neg.default, 1), (torch.ops.aten.neg_.default, 0)])
def test_no_launch_moves_up_past_a_write(between, groups):
    assert len(merging.merged_launches(*chain(torch.abs, between, torch.abs))) == groups


@pytest.mark.parametrize(
    ("read", "spare", "groups"), [(None, 0, 1), (None, -1, 0), ("a view", 0, 1), ("the view's values", 0, 0)]
)
def test_a_launch_waits_for_a_later_one_while_nothing_reads_its_results(monkeypatch, read, spare, groups):
    monkeypatch.setattr(merging, "_MOST_BYTES", 16 + spare)
    graph, kinds = chain(torch.abs, torch.neg, torch.abs)
    _, first, between, second = graph.nodes
    second.args = (between,)
    with graph.inserting_before(between):
        view = read and graph.call_function(torch.ops.aten.t.default, (first,))
        if read == "the view's values":
            graph.call_function(torch.sin, (view,))
    assert len(merging.merged_launches(graph, kinds)) == groups


def test_a_cast_waits_for_one_whose_input_inductor_makes_later():
    def forward(m, x):
        return m.a(x).cumsum(0) * m.b(x).cumsum(0)

    model, x = Lambda(forward, a=linear(64, 64, False), b=linear(64, 64, False)), tokens(160, 64)
    with through_kernels() as graphs:
        Case(None, options={"fp8.scaling": "rowwise"}).run(model, [x])
    assert graphs.errors and not graphs.faults
    assert [name_of(source) for source in graphs.sources].count("fp8_rows") == 2  # one in each direction


def test_the_gradients_of_all_biases_are_finished_in_one_launch_and_in_their_own_dtype():
    model = Lambda(lambda m, x: m.b(m.a(x).sin()).sin(), a=linear(64, 144), b=linear(144, 48))
    x = tokens(70, 64)
    with through_kernels(in_step=False) as graphs, torch.autocast("cpu", torch.bfloat16):
        got = Case(None, options={"fp8.scaling": "rowwise"}).run(model, [x])
    assert [name_of(source) for source in graphs.sources].count("fp8_sums") == 1
    biases = [pair for pair in zip(got, in_fp64(model, x), strict=True) if pair[0].dim() == 1]
    assert len(biases) == 2 and all(error(*pair) < GRADIENT_LIMIT for pair in biases)
    assert not any(torch.equal(ours, ours.bfloat16().float()) for ours, _ in biases)


def test_a_permuted_stack_of_gradients_is_cast_where_its_pieces_lie():
    with through_kernels() as graphs:
        Case(None).run(*stacked_heads())
    assert graphs.errors and not graphs.faults
    assert not graphs.backward[0].graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
