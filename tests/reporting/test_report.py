"""`fp8_inductor.report()`: its data, its table, and its notes."""

import json

import pytest
import torch
from torch import nn

import fp8_inductor
from tests.support import cases
from tests.support.cases import fp8, matmuls
from tests.support.programs import Lambda, tokens
from tests.support.yardstick import step


def test_before_anything_is_compiled_and_after_a_reset(graphs):
    for _ in range(2):
        assert not matmuls()
        assert "Nothing has been compiled" in str(fp8_inductor.report())
        fp8(cases.one_linear())(tokens(8, 256))
        assert matmuls()
        torch.compiler.reset()


def test_the_data_is_json_and_agrees_with_what_ran(graphs):
    model = nn.Sequential(nn.RMSNorm(64, eps=1e-6), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))
    step(fp8(model, scaling="proven"), model, tokens(2, 12, 64))
    data = fp8_inductor.report().to_dict()
    assert json.loads(json.dumps(data)) == data
    assert sum(row["fp8"] for row in data["matmuls"]) == graphs.fp8_matmuls == 3
    assert all(bool(row["reason"]) != row["fp8"] and bool(row["operands"]) == row["fp8"] for row in data["matmuls"])
    assert {row["role"]: (row["shape"], [each["name"] for each in row["operands"]]) for row in matmuls("1")} == {
        "forward": ([24, 96, 64], ["input", "weight"]),
        "dgrad": ([24, 64, 96], ["grad_output", "weight"]),
        "wgrad": ([96, 64, 24], ["grad_output", "input"]),
    }
    held = [(each["scale_source"], each["bound"]) for each in matmuls("1", "forward")[0]["operands"]]
    assert held == [("proven", "sqrt(64)*max|0.weight|"), ("measured", None)]


def test_the_table_has_a_line_for_each_matmul_and_the_share_of_work(graphs):
    with torch.no_grad():
        fp8(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)), skip="2")(tokens(8, 64))
    _, first, second, summary, *_ = (" ".join(line.split()) for line in str(fp8_inductor.report()).splitlines())
    assert first == "0 0 forward 8 x 96 x 64 yes input measured; weight measured"
    assert second == "0 2 forward 8 x 32 x 96 no matches '2' in fp8.skip"
    assert summary == "1 of 2 matmuls run in FP8: 67% of the compiled arithmetic."


@pytest.mark.internals
def test_a_symbolic_size_is_a_string_and_the_graph_is_listed_once(graphs):
    fp8(cases.one_linear(), dynamic=True)(tokens(8, 256))
    ((count, *widths),) = (row["shape"] for row in matmuls(role="forward"))
    assert isinstance(count, str) and widths == [272, 256]


@pytest.mark.internals
def test_a_pattern_needs_to_match_in_only_one_of_several_graphs(graphs):
    def forward(m, x):
        x = m.first(x)
        torch._dynamo.graph_break()
        return m.second(x)

    model = Lambda(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32))
    fp8(model, skip=["second", "secnod"], bounds={"third": {"input": 1}})(tokens(8, 32))
    data = fp8_inductor.report().to_dict()
    assert [(row["graph"], row["fp8"]) for row in matmuls(role="forward")] == [(0, True), (1, False)]
    assert data["unmatched_patterns"] == ["fp8.skip 'secnod'", "fp8.bounds 'third'"]
    assert "fp8.skip 'secnod' matched no linear" in str(fp8_inductor.report())


@pytest.mark.internals
def test_a_row_points_at_the_users_line(graphs):
    def forward(m, x):
        return m.fc(x)

    fp8(Lambda(forward, fc=nn.Linear(32, 32)))(tokens(8, 32))
    assert matmuls()[0]["source"] == f"{__file__}:{forward.__code__.co_firstlineno + 1}"


def test_a_graph_break_is_noted_until_the_next_reset(graphs):
    def broken(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        return y + 1

    x, w = torch.randn(8, 32), torch.randn(32, 32)
    torch.compile(broken, backend="fp8")(x, w)
    assert "broke a graph" in str(fp8_inductor.report())
    torch.compiler.reset()
    torch.compile(lambda x, w: x @ w, backend="fp8")(x, w)
    assert "1 of 1" in str(fp8_inductor.report()) and "broke a graph" not in str(fp8_inductor.report())
