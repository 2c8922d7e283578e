"""The benchmark of whole models, at tiny sizes on the CPU."""

import pytest

from bench import page, results, whole
from bench.__main__ import main
from bench.card import Card
from bench.contenders import CONTENDERS, Contender
from tests.test_bench import double_weights, frozen_heap, run_with  # noqa: F401

pytestmark = pytest.mark.slow

for library in ("transformers", "diffusers", "peft", "timm"):
    pytest.importorskip(library)


@pytest.mark.parametrize("name", [name for name in whole.WHOLE if not name.endswith("_graphs")])
def test_a_model_repeats_exactly_and_a_wrong_answer_shows(name, tmp_path):
    workload, card = whole.WHOLE[name].tiny(), Card("cpu", tmp_path / "lock")
    _, facts = whole.prepare(workload, Contender(None), card)
    assert set(facts["error"].values()) == {0} and ("weight_grad" in facts["error"]) == workload.train
    _, facts = whole.prepare(workload, Contender(None, convert=double_weights), card)
    assert max(facts["error"].values()) > 0.1


def test_a_deep_model_runs_on_the_shallow_ones_graphs(graphs, tmp_path):
    workload, contender = whole.WHOLE["llama8b_lora"].tiny(), CONTENDERS["fp8_stored"]
    assert not contender.reason_to_skip(workload, "cpu")
    step, facts = whole.prepare(workload, contender, Card("cpu", tmp_path / "lock"))
    compiled, ran = len(graphs.forward), graphs.fp8_matmuls
    grown = step.grow()
    assert 0.01 < facts["error"]["weight_grad"] < 0.15 and grown["summary"]["converted"] > 0
    assert len(graphs.forward) == compiled and graphs.fp8_matmuls - ran > ran


def test_the_command_times_and_profiles_a_whole_model(tmp_path):
    out = tmp_path / "whole.json"
    arguments = ["--case", "vit_l_autocast:eager", "--commit", "abc", "--round-seconds", "0.01"]
    assert main(["--device", "cpu", "--tiny", *arguments, "--out", str(out)]) == 0
    run = results.read(out)
    (row,) = run["rows"]
    assert run["commit"] == "abc" and len(row["rounds_ms"]) == 3 and row["launches"] > 0 and row["weight_bytes"] > 0


def test_the_table_sets_each_row_beside_bf16_and_another_card(tmp_path):
    run = run_with({"big": {"bf16": 120, "torchao_tensorwise": 90, "fp8": 60}})
    rows, other = run["rows"], run_with({"big": {"bf16": 140, "fp8": 100}}) | {"card": "NVIDIA H100 80GB"}
    rows[0] |= {"launches": 100, "peak_bytes": 4 << 30, "kernel_ms": {"total": 90}}
    rows[2] |= {"launches": 125, "peak_bytes": 3 << 30, "kernel_ms": {"total": 50}, "summary": {"estimated_gain": 1.7}}
    (path := tmp_path / "page.md").write_text("<!-- bench:whole -->\n<!-- /bench -->")
    page.update(path, [run, other])
    assert "| big | fp8 | 60 | 2.00 | 1.50 | 1.80 / 1.70 | 1.25 | 3.0 / 4.0 | 1.40 |" in path.read_text()
    assert "| Over bf16 on an H100 |" in path.read_text()
