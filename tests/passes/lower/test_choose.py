"""The report names the kernel that really runs."""

import collections
import re
from unittest import mock

import pytest
import torch
from torch import nn

from fp8_inductor.kernels.cards.tuning import Entry, Tile, write_table
from fp8_inductor.kernels.matmul import streaming
from tests.support.cases import fp8, matmuls
from tests.support.lockstep import through_kernels
from tests.support.programs import PROGRAMS, Lambda, tokens
from tests.support.yardstick import step

EPILOGUES = ("triton, writes FP8", "triton, with epilogue")


def launches(graphs):
    return collections.Counter(re.search(r"def (fp8_\w+)", source)[1] for source in graphs.sources)


@pytest.mark.parametrize(
    ("name", "options", "in_epilogues"),
    [
        ("sigmoid_linear_bfloat16", {}, {("1", "dgrad"): "triton, with epilogue"}),
        ("loose_bound", {}, {("up", "forward"): "triton, writes FP8", ("down", "dgrad"): "triton, writes FP8"}),
        ("loose_bound", {"scaling": "proven"}, {("up", "forward"): EPILOGUES[0], ("down", "dgrad"): EPILOGUES[0]}),
        ("loose_bound", {"scaling": "rowwise"}, {}),
    ],
)
def test_an_epilogue_is_named_with_a_guard_or_without(name, options, in_epilogues):
    model, inputs = PROGRAMS[name].build()
    with through_kernels(in_step=False) as graphs:
        step(fp8(model, target="h200", **options), model, *inputs)
    named = {(row["module"], row["role"]): row["kernel"] for row in matmuls() if row["kernel"] in EPILOGUES}
    assert named == in_epilogues and launches(graphs)["fp8_mm"] == len(named)


def test_siblings_on_few_tokens_are_given_the_tile_of_their_one_launch(tmp_path):
    alone, together = (Tile(16, n, 128, 4, 4, 1, tma=False) for n in (32, 64))
    entries = [Entry((5, 64, 256), alone, False), Entry((5, 192, 256), together, False)]
    write_table(tmp_path / "table.json", "a card", entries)
    model = Lambda(lambda m, x: m.q(x) * m.k(x) * m.v(x), **{name: nn.Linear(256, 64) for name in "qkv"})
    with through_kernels() as graphs, mock.patch.object(streaming, "run", wraps=streaming.run) as run, torch.no_grad():
        fp8(model, target="h200", tuning_table=tmp_path / "table.json")(tokens(5, 256))
    assert [call.kwargs["tile"] for call in run.call_args_list] == [together] and not graphs.faults
    assert [row["kernel"] for row in matmuls()] == ["streaming 16x64x128"] * 3


def test_where_the_autotuner_chooses_the_report_says_so(graphs):
    options = {"fp8.target": "h200", "fp8.force": True, "mode": "max-autotune-no-cudagraphs"}
    torch.compile(nn.Linear(256, 256), backend="fp8", options=options)(tokens(200, 256))
    kernels = {row["role"]: row["kernel"] for row in matmuls()}
    assert kernels == {"forward": "autotuned", "dgrad": "autotuned", "wgrad": "library"}
