import ast
import json
import re

import pytest

from fp8_inductor.reporting.folding import folded


def titles(output):
    return re.findall(r"^@@ (.*) @@", output, re.MULTILINE)


def marked(output):
    return [line for line in output.splitlines() if line.startswith(("+ ", "- "))]


@pytest.mark.internals
def test_hunks_are_folded_and_name_their_rules_and_lines(cli):
    output = cli("diff", ":stack", "--train", "--module", "up", "--module", "down").stdout
    assert titles(output) == [
        f"layers.{{0..2}}.{name} (3 alike), {phase}" for name in ("up", "down") for phase in ("forward", "backward")
    ]
    assert re.search(r"rules: .*cast input, cast weight, forward matmul\n +at .*models.py:\d+: hidden = F.gelu", output)
    assert re.search(r"^- addmm: fp32\[48, 128\] = addmm\(", output, re.MULTILINE)
    assert re.search(r"^\+ addmm: fp32\[48, 128\] = scaled_mm\(input_cast, ", output, re.MULTILINE)
    assert "wgrad matmul" in output and "dgrad matmul" in output


@pytest.mark.slow
def test_names_do_not_depend_on_other_layers(cli):
    common = ("diff", ":stack", "--train", "--module", "layers.2")
    everything = cli(*common).stdout.partition("18 of 18")[0]
    assert (
        marked(everything) and everything == cli(*common, "--set", "fp8.skip=layers.0").stdout.partition("12 of 18")[0]
    )


def test_only_real_changes_show(cli):
    output = cli("diff", ":block", "--set", "fp8.skip=down").stdout
    assert titles(output) == ["up, forward"] and "Left alone: down: matches 'down' in fp8.skip" in output
    removed = [line.partition(" = ")[2].partition("(")[0] for line in marked(output) if line[0] == "-"]
    assert sorted(removed) == ["addmm", "permute"]


def test_a_layer_that_differs_is_not_folded(cli):
    bounds = 'fp8.bounds={"layers.1.up": {"input": 4}}'
    assert titles(cli("diff", ":stack", "--module", "up", "--set", bounds).stdout) == [
        "layers.{0,2}.up (2 alike), forward",
        "layers.1.up, forward",
    ]
    assert len(titles(cli("diff", ":stack", "--module", "up", "--no-fold").stdout)) == 3


def test_against_shows_what_an_option_changes(cli):
    output = cli("diff", ":block", "--train", "--against", "fp8.grad_dtype=e5m2").stdout
    assert output.startswith("--- fp8.grad_dtype=e5m2\n+++ default fp8.grad_dtype\n")
    assert titles(output) == ["up, backward", "down, backward"]
    assert all(("e5m2" if line[0] == "-" else "e4m3") in line for line in marked(output))
    assert cli("diff", ":block", "--against", "fp8.grad_dtype=e5m2").stdout.startswith("No changes.")


def test_against_shows_a_change_of_kernel(cli):
    words = ("--target", "h100", "--set", "fp8.gemm_backend=triton", "--set", "fp8.scaling=rowwise", "--module", "up")
    before, after = marked(cli("diff", ":wide", *words, "--set", "fp8.swizzle=4", "--against", "fp8.swizzle=32").stdout)
    assert before.endswith("swizzle 32") and after.endswith("swizzle 4")


def test_side_by_side_puts_a_node_beside_its_replacement(cli):
    assert re.search(r"- addmm: .* = addmm\(.*│ \+ addmm: .* = scaled_mm\(", cli("diff", ":block", "-y").stdout)


def test_code_and_the_fuse_pass(cli):
    words = ("--train", "--target", "h100", "--set", "fp8.force=true", "--code", "--pass", "fuse", "--json")
    data = json.loads(cli("diff", ":wide", *words).stdout)
    assert {change["stage"] for change in data["changes"]} == {"fuse"}
    names = {ast.parse(kernel["source"]).body[-1].name for kernel in data["kernels"]}
    assert {"fp8_rows", "fp8_mm"} <= names
    rows = [row for change in data["changes"] for hunk in change["hunks"] for row in hunk["rows"]]
    assert {row["after"]["op"] for row in rows if row["after"] and row["after"]["code"]} <= names
    assert "def fp8_rows(" in cli("diff", ":block", "--code").stdout


def test_several_graphs_and_none(cli):
    output = cli("diff", ":broken").stdout
    assert "@@ up, forward @@ graph 0" in output and "@@ down, forward @@ graph 1" in output and "graph break" in output
    output = cli("diff", ":nothing").stdout
    assert output.startswith("No changes.") and "nothing to convert" in output


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["h.0.a"], "h.0.a"),
        ([""], "(top level)"),
        (["h.10.a", "h.2.a", "h.0.a", "h.1.a"], "h.{0..2,10}.a"),
        ([f"h.{i}.e.{j}" for i in range(2) for j in range(3)], "h.{0..1}.e.{0..2}"),
        (["h.0.e.0", "h.0.e.1", "h.1.e.0"], "h.0.e.{0..1}, h.1.e.0"),
    ],
)
def test_folded_names_list_exactly_their_modules(names, expected):
    assert folded(names) == expected
