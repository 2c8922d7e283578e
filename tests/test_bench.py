"""The step benchmark, at tiny sizes on the CPU. Its contenders here run eagerly, which keeps these tests quick."""

import gc
import json
import os
import signal
import time

import pytest
import torch

from bench import page, results
from bench.__main__ import define_contenders, main
from bench.card import Card
from bench.contenders import CONTENDERS, Contender
from bench.race import plan_waves, race
from bench.steps import kind_of, prepare
from bench.worker import Settings
from bench.workloads import BLOCKS, MLP_GRID, TRANSFORMERS, WORKLOADS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Preparing a step ends in a full collection, which over all that the suite has imported outlasts the step."""
    gc.freeze()
    yield
    gc.unfreeze()


def rows_for(workloads, contenders):
    return [{"workload": workload, "contender": contender} for workload in workloads for contender in contenders]


def double_weights(model, workload):
    for parameter in model.parameters():
        parameter.data *= 2


def raise_then_hang(model, workload):
    if workload.cuda_graphs:
        raise RuntimeError("no such kernel")
    if not workload.train:
        time.sleep(600)


def die(model, workload):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("name", [*BLOCKS, *(name for name in TRANSFORMERS if name.endswith("train"))])
def test_a_workload_repeats_exactly_and_a_wrong_answer_shows(name, tmp_path):
    if name in TRANSFORMERS:
        pytest.importorskip("transformers")
    workload, card = WORKLOADS[name].tiny(), Card("cpu", tmp_path / "lock")
    step, facts = prepare(workload, Contender(None), card)
    assert set(facts["error"].values()) == {0}
    assert ("weight_grad" in facts["error"]) == workload.train
    assert torch.equal(step.once(), step.once())
    _, facts = prepare(workload, Contender(None, convert=double_weights), card)
    assert facts["error"]["output"] > 0.1 and facts["error"].get("input_grad", 1) > 0.1
    if workload.train and name != "sigmoid_linear":  # A lone linear's weight gradient does not depend on its weight.
        assert facts["error"]["weight_grad"] > 0.1


def test_stored_weights_are_counted_at_their_stored_size(tmp_path):
    stored = Contender(None, convert=CONTENDERS["fp8_stored"].convert)
    workload, card = WORKLOADS["llama8b_prefill"].tiny(), Card("cpu", tmp_path / "lock")
    sizes = [prepare(workload, contender, card)[1]["weight_bytes"] for contender in (stored, Contender(None))]
    assert 0.5 < sizes[0] / sizes[1] < 0.55
    assert CONTENDERS["fp8_stored"].reason_to_skip(WORKLOADS["llama8b_train"], "cuda")


def test_a_crash_an_error_and_a_hang_lose_only_their_own_rows(tmp_path):
    contenders = {"unlucky": Contender(None, convert=raise_then_hang), "dead": Contender(None, convert=die)}
    rows = rows_for(["mlp_w256_t16_train", "mlp_w256_t16_train_graphs", "mlp_w256_t16_infer"], contenders)
    settings = Settings("cpu", True, tmp_path, jobs=2, live=2, rounds=2, round_s=0.01, deadline=time.time() + 30)
    race(rows, contenders, settings, save=lambda: None)
    timed, raised, hung = rows[::2]
    assert len(timed["rounds_ms"]) == 2 and timed["ms"] > 0 and timed["launches"] > 0 and "failed" not in timed
    assert results.last_line(raised["failed"]) == "RuntimeError: no such kernel"
    assert hung["failed"] == "timed out"
    assert [row["failed"] for row in rows[1::2]] == ["its process died with exit code -9"] * 3


def test_the_command_writes_results_and_ends_with_a_table(tmp_path, capsys):
    out = tmp_path / "new" / "steps.json"
    assert main(["--device", "cpu", "--tiny", "--case", "sigmoid_linear:eager,torchao_row*", "--out", str(out)]) == 0
    run = results.read(out)
    eager, torchao = run["rows"]
    assert "CPU" in run["card"] and run["tiny"] and torch.__version__.startswith(run["versions"]["torch"])
    assert eager["weight_bytes"] == 64 * 64 * 2 and "torchao" in torchao["skipped"]
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["eager", f"{eager['ms']:.3f}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "lama*"], "no workload matches 'lama*'"),
        (["--case", "dit_infer"], "takes WORKLOADS:CONTENDERS"),
        (["--define", "x=[1]"], "a JSON object"),
        (["--define", "stored={}"], "already a contender named fp8_stored"),
    ],
)
def test_bad_arguments_stop_the_run_before_it_starts(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, "--device", "cpu", "--out", str(tmp_path / "steps.json")])
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_cuda_graphs_combine_with_modes_and_options():
    mine = define_contenders(['mine={"fp8.swizzle": 4}'])["fp8_stored_mine"]
    assert mine.compile_arguments(cuda_graphs=False)["options"] == {"fp8.swizzle": 4}
    assert mine.compile_arguments(cuda_graphs=True)["options"] == {"fp8.swizzle": 4, "mode": "reduce-overhead"}
    assert CONTENDERS["fp8_tuned"].compile_arguments(cuda_graphs=True)["mode"] == "max-autotune"
    assert CONTENDERS["bf16"].compile_arguments(cuda_graphs=True)["mode"] == "reduce-overhead"


def test_waves_keep_rivals_together_and_share_out_the_grid():
    rows = rows_for([*BLOCKS, *MLP_GRID], ["bf16", "bf16_again", "fp8"])
    waves = plan_waves(rows, jobs=16, live=20)
    sizes = [len(wave) for wave in waves]
    assert max(sizes) <= 20 and all(size + 3 > 20 for size in sizes[:-1])
    on_the_grid = [process for wave in waves for process in wave if process[0]["workload"] in MLP_GRID]
    assert 16 - 3 < len(on_the_grid) <= 16
    assert sorted(id(row) for wave in waves for process in wave for row in process) == sorted(map(id, rows))
    names = [{row["workload"] for process in wave for row in process} for wave in waves]
    assert sum(map(len, names)) == len(BLOCKS) + len(MLP_GRID)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("fp8_mm_0", "matmul"),
        ("triton_tem_fused__scaled_dot_product_flash_attention_3", "matmul"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("fp8_grouped_wgrad", "matmul"),
        ("fp8_tiles_2", "fp8_overhead"),
        ("fp8_grouped_blocks", "fp8_overhead"),
        ("fp8_attention_guard_0", "fp8_overhead"),
        ("fp8_attention", "attention"),
        ("void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_1", "other"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel", "other"),
    ],
)
def test_kernels_are_sorted_by_name(kernel, kind):
    assert kind_of(kernel) == kind


def run_with(times):
    shared = {"spread": 0, "error": {"output": 0.04}, "card": "card", "weight_bytes": 0, "host_ms": 0, "compile_s": 0}
    rows = [
        {"workload": workload, "contender": contender, "ms": ms, "rounds_ms": [ms], **shared}
        for workload, by_contender in times.items()
        for contender, ms in by_contender.items()
    ]
    return {**results.describe_run([], tiny=False), "card": "card", "rows": rows}


def test_the_page_takes_ratios_within_a_run_and_keeps_its_prose(tmp_path):
    pytest.importorskip("matplotlib")
    old = run_with({"big": {"bf16": 99, "fp8": 1}, "noisy": {"bf16": 1, "bf16_again": 1.2, "fp8": 1.1}})
    new = run_with({"big": {"bf16": 12, "torchao_tensorwise": 9, "torchao_rowwise": 10, "fp8": 6}})
    last = run_with({"lost": {"bf16": 1, "fp8": 1.1}})
    blocks = (f"<!-- bench:{kind} -->\nstale\n<!-- /bench -->" for kind in ("speed b*", "grid", "cost", "plot", "runs"))
    path = tmp_path / "performance.md"
    path.write_text("\nProse.\n".join(blocks))
    page.update(path, [old, new, last])
    text = path.read_text()
    assert "| big | fp8 | 6.000 | 0.0% | 2.00 | 1.50 | 4.0 |" in text
    assert [line.split()[1] for line in text.splitlines() if "slower" in line] == ["lost"]
    assert text.count("Prose.") == 4 and "stale" not in text and "99.000" not in text
    assert (tmp_path / "performance-1.png").read_bytes().startswith(b"\x89PNG")
    page.update(path, [old, new, last])
    assert path.read_text() == text


def test_the_page_is_untouched_by_an_unclosed_marker_or_another_format(tmp_path):
    path, text = tmp_path / "page.md", "<!-- bench:speed -->\nProse.\n<!-- bench:cost -->\n<!-- /bench -->"
    path.write_text(text)
    with pytest.raises(ValueError, match="after each"):
        page.update(path, [run_with({"big": {"bf16": 1}})])
    assert path.read_text() == text
    (tmp_path / "old.json").write_text(json.dumps({"format": 0}))
    with pytest.raises(ValueError, match="its format is 0"):
        results.read(tmp_path / "old.json")
