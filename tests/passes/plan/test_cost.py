"""The cost rule and the choice of kernel, for an H200 that need not be there."""

import json

import pytest
import torch

import fp8_inductor
from bench.vision import qwen_vision
from bench.whole_models import Setup
from bench.workloads import WORKLOADS
from fp8_inductor.kernels.cards.targets import TARGETS
from fp8_inductor.kernels.cards.tuning import HOPPER_TABLE, Entry, Tile, read_table, write_table
from fp8_inductor.kernels.matmul.table import LIBRARY, Picker, Problem
from tests.support.programs import Lambda

H200 = TARGETS["h200"]


def plan(name, **options):
    workload = WORKLOADS[name]
    with torch.device("meta"):
        model, x = workload.build(workload.shape).bfloat16(), torch.empty(workload.shape, dtype=torch.bfloat16)
    options = {"fp8.target": "h200", "mode": "reduce-overhead" if workload.cuda_graphs else "default", **options}
    return fp8_inductor.explain(model, (x,), options=options, train=workload.train).to_dict()["matmuls"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sigmoid_linear", ""),
        ("mlp_w4096_t8192_train", ""),
        ("mlp_w1024_t8192_train_graphs", ""),
        ("mlp_w1024_t8192_train", "extra launches"),
        ("mlp_w1024_t8192_infer", "extra launches"),
        ("mlp_w4096_t16_infer_graphs", "an estimated"),
        ("mlp_w256_t8192_train_graphs", "an estimated"),
    ],
)
def test_a_linear_is_left_alone_where_the_device_or_the_host_would_lose(name, reason):
    rows = plan(name)
    assert rows and all(row["fp8"] == (not reason) and reason in row["reason"] for row in rows)


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_vision_block_in_one_graph_affords_all_its_launches(card):
    with torch.device("meta"):
        (block,), _ = qwen_vision(True, Setup(1, False, lambda _: None, None))
        x, turn = torch.empty(16384, 1280, dtype=torch.bfloat16, requires_grad=True), torch.empty(16384, 80)
        given = {
            "cu_seqlens": torch.empty(257, dtype=torch.int32),
            "position_embeddings": (turn, turn),
            "max_seqlen": 64,
        }
    options = {"fp8.target": card, "fp8.strict": True}
    summary = fp8_inductor.explain(block, (x,), given, options=options, train=True).to_dict()["summary"]
    assert summary["converted"] == summary["matmuls"] == 15


@pytest.mark.slow
def test_an_epilogue_is_planned_only_where_it_pays():
    def proven(rows):
        return {(row["module"], o["name"]) for row in rows for o in row["operands"] if o["scale_source"] == "proven"}

    assert proven(plan("mlp_w4096_t8192_train")) == set()
    assert proven(plan("mlp_w4096_t8192_train", **{"fp8.force": True})) == {("down", "input"), ("up", "grad_output")}
    assert proven(plan("gpt2_medium_train")) == set()
    slower_memory = plan("gpt2_medium_train", **{"fp8.target": "h100"})
    assert proven(slower_memory) >= {("0.mlp.down", "input"), ("1.mlp.down", "input")}


@pytest.mark.parametrize(
    ("count", "tokens", "width", "options", "converted"),
    [
        (64, 3072, 2048, {"fp8.target": "h100"}, True),
        (64, 3072, 2048, {"fp8.target": "h100", "fp8.gemm_backend": "library"}, False),
        (64, 3072, 2048, {"fp8.target": "b200"}, False),
        (12, 16384, 4096, {"fp8.target": "b200"}, True),
    ],
)
def test_a_batch_through_the_library_is_priced_matrix_by_matrix(count, tokens, width, options, converted):
    with torch.device("meta"):
        model = Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.empty(count, width, width)).bfloat16()
        x = torch.empty(count, tokens, width, dtype=torch.bfloat16)
    (row,) = fp8_inductor.explain(model, (x,), options=options, train=False).to_dict()["matmuls"]
    assert row["fp8"] == converted, row


def test_a_users_table_comes_before_the_shipped_one(tmp_path):
    shape, tile = (8192, 4096, 4096), Tile(64, 128, 128, 4, 4, swizzle=2)
    write_table(tmp_path / "table.json", "a card", [Entry(shape, tile, library=False)])
    picker = Picker(table=str(tmp_path / "table.json"))
    assert Picker().alone(Problem(shape), H200).kernel == LIBRARY
    assert picker.alone(Problem((8000, 4096, 4096)), H200).tile == tile
    assert picker.alone(Problem(shape, fast=False), H200).kernel == LIBRARY  # only it promotes at speed
    assert not picker.streaming(Problem((1, 4096, 4096)), H200).tile.tma
    assert picker.alone(Problem(shape), TARGETS["l40s"]).kernel == LIBRARY


def typed_table(folder, encoding="utf-8", library=False, **changes):
    tile = {"m": 128, "n": 256, "k": 128, "stages": 3, "warps": 8, "swizzle": 4, "parts": 1, "resident": 1, "tma": True}
    entry = {"shape": [512, 1024, 2048], "tile": tile | changes, "library": library}
    (folder / "table.json").write_text(json.dumps({"version": 1, "card": "NVIDIA H200", "entries": [entry]}), encoding)
    return folder / "table.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_of_version_1_opens(tmp_path, encoding):
    entry = Entry((512, 1024, 2048), Tile(128, 256, 128, 3, 8, 4), False)
    assert read_table(typed_table(tmp_path, encoding)) == (entry,)
    assert len(read_table(HOPPER_TABLE)) > 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"library": "false"}, "true or false as 'library'"),
        ({"tma": 0}, "true or false as 'tma'"),
        ({"m": 1024, "n": 1024}, "a tile of 1024x1024x128"),
    ],
)
def test_a_table_that_would_mislead_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_table(typed_table(tmp_path, **changes))


@pytest.mark.gpu
def test_the_sweep_finds_a_kernel_of_the_right_kind_for_each_shape():
    from fp8_inductor.kernels.matmul.sweep import tune

    done = []
    few, many = tune([(5, 272, 528), (300, 272, 528)], lambda: done.append(True))
    assert len(done) == 2 and not few.tile.tma and many.tile.tma


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"mode": "max-autotune-no-cudagraphs"}, {"fp8.swizzle": [2, 8]}], ids=str)
def test_the_autotuner_times_our_template(options):
    counters = torch._dynamo.utils.counters  # a process's first compile replaces its entries
    before = counters["inductor"]["select_algorithm_autotune"]
    model, x = torch.nn.Linear(528, 272).cuda().bfloat16(), torch.randn(300, 528).cuda().bfloat16()
    with torch.no_grad(), torch._inductor.utils.fresh_cache():
        got, want = (
            torch.compile(model, backend="fp8", options={"fp8.force": True, "fp8.strict": True, **options})(x),
            model(x),
        )
    assert counters["inductor"]["select_algorithm_autotune"] > before
    assert 0.02 < (got - want).float().norm() / want.float().norm() < 0.05
