import json
import queue
from dataclasses import replace

import pytest
import torch

import fp8_inductor
from bench import convergence

pytestmark = pytest.mark.slow


def test_seeds_see_the_same_passages_once_each_in_another_order():
    text = torch.randint(256, (20_000,), dtype=torch.uint8).numpy().tobytes()
    first, second = (convergence.passages(text, convergence.TINY, 40, seed).flatten(0, 1) for seed in (0, 1))
    assert not torch.equal(first, second)
    assert len(first.unique(dim=0)) == len(torch.cat([first, second]).unique(dim=0)) == 320


def test_a_tiny_run_learns_in_fp8_as_in_bf16(graphs, monkeypatch, tmp_path):
    compile_blocks = convergence.compile_blocks
    monkeypatch.setattr(convergence, "compile_blocks", lambda m, name: name == "fp8" and compile_blocks(m, name))
    size, rows = replace(convergence.TINY, layers=1), []
    for name in ("bf16, seed 0", "FP8, seed 0"):
        progress = queue.LifoQueue()
        convergence.train(name, size, "cpu", progress)
        rows.append(json.loads(progress.get()))
    assert rows[1]["matmuls"] == {"total": 21, "fp8": 21}
    assert graphs.fp8_matmuls >= 21 * size.steps
    assert rows[1]["held_out"][-1]["loss"] < 0.7 * rows[1]["training"][0]
    assert 0 < abs(convergence.gaps(rows)["FP8, seed 0"]) <= convergence.TOLERANCE

    pytest.importorskip("matplotlib")
    (tmp_path / "runs.json").write_text(json.dumps({"rows": rows}))
    assert convergence.main(["plot", str(tmp_path / "runs.json"), str(tmp_path / "runs.png")]) == 0
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_a_mixture_trains_its_experts_in_fp8_or_says_that_it_did_not(graphs, monkeypatch):
    size, progress = replace(convergence.TINY, layers=1, steps=10, held_out_batches=1, experts=4), queue.LifoQueue()
    convergence.train("FP8, seed 0", size, "cpu", progress)
    record = json.loads(progress.get())
    assert record["matmuls"] == {"total": 18, "fp8": 18}
    assert record["held_out"][-1]["loss"] < 0.9 * record["training"][0]
    report = fp8_inductor.report().to_dict()
    report["matmuls"] = [row for row in report["matmuls"] if (row["module"], row["role"]) != ("experts.down", "wgrad")]
    monkeypatch.setattr(type(fp8_inductor.report()), "to_dict", lambda _: report)
    with pytest.raises(RuntimeError, match="Not every matmul"):
        convergence.count_matmuls(size)
