"""No pass fails on a real layer, and each converts what converted.txt says."""

import json
from pathlib import Path

import pytest

import fp8_inductor
from bench.plans import table_row
from tests.real_size.__main__ import main
from tests.real_size.layers import LAYERS
from tests.real_size.runs import RUNS, SETTINGS, build, plans

pytestmark = pytest.mark.slow

pytest.importorskip("transformers")
pytest.importorskip("diffusers")

QUICK = {("llama3_8b", "stored_16"), ("mixtral_8x7b", "train_16384")}
INTERNALS = {("mixtral_8x7b", "train_16384")}
LETTERS = {"forward": "F", "dgrad": "D", "wgrad": "W"}
MATMUL_KERNELS = {"scaled_mm", "grouped_scaled_mm", "fp8_mm", "fp8_mm_sum", "fp8_stream"}


def read_table():
    """The roles in FP8, by layer, module and column."""
    table = {}
    for line in Path(__file__).with_name("converted.txt").read_text().splitlines():
        if not (words := line.partition("#")[0].split()):
            continue
        if not line.startswith(" "):
            modules, columns = table.setdefault(words[0], {}), words[1:]
        else:
            modules[words[0]] = {column: roles.strip("-") for column, roles in zip(columns, words[1:], strict=True)}
    return table


TABLE = read_table()


def expected(layer, run, setting):
    tokens, train, stored = RUNS[run]
    if setting != "forced" and not stored and tokens == 16:
        return {}
    column = "stored" if stored and setting != "forced" else setting
    rows = {module: row for module, row in TABLE[layer].items() if setting != "l40s" or ".experts." not in module}
    return {module: row[column] if train else "F" for module, row in rows.items() if row[column]}


def converted(plan):
    roles = {}
    for role, letter in LETTERS.items():
        for row in plan["matmuls"]:
            if row["fp8"] and row["role"] == role:
                roles[row["module"]] = roles.get(row["module"], "") + letter
    return roles


def case(layer, run, setting):
    """The settings share a trace, so they go to one process."""
    tiers = [pytest.mark.quick] * ((layer, run) in QUICK) + [pytest.mark.internals] * ((layer, run) in INTERNALS)
    return pytest.param(layer, run, setting, marks=[pytest.mark.xdist_group(f"{layer}-{run}"), *tiers])


@pytest.mark.parametrize(
    ("layer", "run", "setting"), [case(layer, run, setting) for layer in LAYERS for run in RUNS for setting in SETTINGS]
)
def test_the_plan_is_the_tables_and_is_lowered(layer, run, setting):
    plan, wanted = plans(layer, run)[setting], expected(layer, run, setting)
    assert not plan["faults"]
    assert converted(plan) == wanted
    assert TABLE[layer].keys() <= {row["module"] for row in plan["matmuls"]}

    forward, backward = plan["kernels"]["forward"], plan["kernels"]["backward"]
    assert bool(MATMUL_KERNELS & set(forward)) == bool(wanted)
    assert bool(MATMUL_KERNELS & set(backward)) == (bool(wanted) and RUNS[run].train)
    experts = "".join(roles for module, roles in wanted.items() if ".experts." in module)
    grouped = ("grouped_scaled_mm", "grouped_weight_grad", "fp8_stream_experts")
    assert sum(kernel in grouped for kernel in forward + backward) == len(experts)
    if wanted and RUNS[run].tokens == 16:
        assert ("fp8_stream" in forward) == (setting != "l40s")


@pytest.mark.xdist_group("vit_large-train_16384")
def test_a_copy_of_a_traced_graph_gets_the_plan_that_explain_gives():
    layer, kwargs = build("vit_large", "train_16384")
    explained = fp8_inductor.explain(layer, kwargs=kwargs, options=SETTINGS["forced"], train=True).to_dict()
    assert plans("vit_large", "train_16384")["forced"]["matmuls"] == explained["matmuls"]


@pytest.mark.xdist_group("vit_large-train_16384")
def test_the_manuals_table_has_todays_plan():
    assert table_row("vit_large") in (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()


def test_the_command_writes_scales_joins_and_kernels(tmp_path):
    main([str(tmp_path / "plans.json"), "--layer", "llama3_8b", "--run", "infer_16384"])
    dump = json.loads((tmp_path / "plans.json").read_text())
    assert list(dump) == [f"llama3_8b infer_16384 {setting}" for setting in SETTINGS]
    plan = dump["llama3_8b infer_16384 forced"]
    query = plan["matmuls"][0]
    assert query["kernel"] and query["joined_with"] == ["self_attn.k_proj", "self_attn.v_proj"]
    assert [operand["producer"] for operand in query["operands"]] == ["rms_norm", "parameter"]
    assert plan["kernels"]["forward"].count("scaled_mm") == 4 and plan["digests"]["forward"]
