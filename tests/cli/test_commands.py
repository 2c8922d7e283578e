import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8_inductor
from fp8_inductor.cli import actions, hub, settings
from fp8_inductor.kernels.cards import tuning
from tests.cli.conftest import MODELS
from tests.support.yardstick import error

ROOT = Path(__file__).parents[2]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def linears(result):
    return json.loads(result.stdout)["linears"]


@pytest.mark.parametrize("words", [["--help"], ["diff", "--help"]])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "fp8_inductor", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fp8-inductor" in done.stdout and "click" in imported and "torch" not in imported


@pytest.mark.slow
def test_a_terminal_gets_colour():
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": "200",
    }
    command = [sys.executable, "-m", "fp8_inductor", "explain", f"{MODELS}:block"]
    subprocess.run(command, cwd=ROOT, env=environment, stdout=theirs, check=True)
    assert b"\x1b[32myes" in os.read(ours, 1 << 16)


@pytest.mark.parametrize("words", [["explain"], ["diff", "--code"], ["diff", "-y"], ["audit"]])
def test_a_pipe_gets_no_escape_codes_even_from_the_models_names(cli, monkeypatch, words):
    monkeypatch.setenv("FORCE_COLOR", "1")
    output = cli(*words, ":hostile").output
    assert "<img src=x" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain absent.py:make", "There is no file absent.py."),
        ("explain ./absent", "There is no file or folder ./absent."),
        ("explain absent.module:make", "No module named 'absent'"),
        (f"explain {MODELS}", "models.py:FACTORY"),
        ("explain typo.py:make", "SyntaxError"),
        ("explain :stak", "Did you mean 'stack'?"),
        ("explain :HOSTILE", "must be a function"),
        ("explain :needs", "must take no arguments"),
        ("explain :bare", "must return (model, example_args), not Block"),
        ("explain :swapped", "model must be a torch.nn.Module or a function, not tuple"),
        ("diff :failing", "no checkpoint"),
        ("diff :exiting", "it called exit(0)"),
        ("explain :raising", f"The model failed: KeyError at {MODELS}:"),
        ("audit :raising", "no such adapter"),
        ("explain :mismatched", f"The model failed: RuntimeError at {MODELS}:"),
        ("explain :block --batch 2", "--batch does not apply to a factory"),
        ("explain :block --set fp8.scalng=rowwise", "Did you mean 'fp8.scaling'?"),
        ("explain :block --set fp8.force", "takes KEY=VALUE"),
        ("explain :block --target h1000", "Did you mean 'h100'?"),
        ("explain :block --target a100 --set fp8.tuning_table=absent", "Cannot use the tuning table"),
        ("diff :block --against fp8.scaling=rowise", "Did you mean 'rowwise'?"),
        ("diff :block --module dwon", "matches no module"),
        ("diff :raising --html absent/diff.html", "Cannot write absent/diff.html: No such file"),
        ("tune :raising -o typo.py/table.json", "Cannot write typo.py/table.json: Not a directory"),
        ("explain .", "transformers model that can be read"),
        ("explain example-mpl", "There are: example-mlp"),
        ("audit example-llama3-8b", "no weights"),
        pytest.param("tune :block", "needs a Hopper GPU", marks=without_gpu),
    ],
)
def test_each_fault_gives_one_line(cli, words, message):
    Path("typo.py").write_text("def make(:\n")
    result = cli(*words.split(), status=2)
    assert not result.stdout and result.stderr.count("\n") == 1 and message in result.stderr, result.stderr
    assert [path.name for path in Path().iterdir() if path.is_file()] == ["typo.py"]


def test_a_traceback_on_request(cli):
    assert 'raise OSError("no checkpoint")' in cli("explain", ":failing", "--traceback", status=2).stderr


def test_require(cli):
    cli("explain", ":stack", "--require", "layers.*", "--require", "down")
    words = ("--set", "fp8.skip=layers.1", "--require", "layers.0", "--require", "up", "--require", "absent", "--json")
    result = cli("explain", ":stack", *words, status=1)
    assert len(linears(result)) == 6 and result.stderr.splitlines() == [
        "--require 'up' fails: layers.1.up is not in FP8: matches 'layers.1' in fp8.skip.",
        "--require 'absent' fails: it matches no linear.",
    ]
    partly = cli("explain", ":block", "--train", "--set", "fp8.roles=forward,dgrad", "--require", "up", status=1)
    assert "partly" in partly.stdout and "wgrad: fp8.roles leaves out wgrad" in partly.stderr


def test_the_target_brings_in_the_cost_rule(cli):
    rows = linears(cli("explain", ":block", "--target", "H100", "--json"))
    assert ["slower" in row["reasons"]["forward"] for row in rows] == [True, True]


def test_fold(cli):
    for flags in ([], ["--fold"]):
        assert "layers.{0..2}.down" in cli("explain", ":stack", *flags).stdout
    assert "layers.1.down" in cli("explain", ":stack", "--no-fold").stdout


def test_a_factorys_weights_are_never_made(cli):
    assert linears(cli("explain", ":terabyte", "--train", "--json"))[0]["shape"] == [48, 1 << 19, 1 << 19]


@pytest.mark.parametrize(
    ("factory", "count"), [(":on_gpu", 2), (":reads_values", 1), (":branching", 2), (":closure", 2)]
)
def test_factories_that_need_a_gpu_or_values(cli, factory, count):
    words = (factory, "--json", "--set", "fp8.force=true")
    assert [row["fp8"] for row in linears(cli("explain", *words))] == [True] * count
    assert len(json.loads(cli("audit", *words).stdout)["matmuls"]) == count


def test_a_script_imports_its_neighbours_and_sees_no_arguments(cli):
    Path("my project").mkdir()
    Path("my project/neighbour_of_script.py").write_text("WIDTH = 32\n")
    Path("my project/train-it.py").write_text(
        "import argparse, torch\nfrom neighbour_of_script import WIDTH\nargparse.ArgumentParser().parse_args()\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n        return super().forward(torch.relu(x) * WIDTH)\n"
        "def make():\n    return Net(WIDTH, WIDTH), [torch.ones(8, WIDTH)]\n"
    )
    assert linears(cli("explain", "my project/train-it.py:make", "--json"))[0]["shape"] == [8, 32, 32]


def test_stored_and_autocast(cli):
    rows = linears(cli("explain", ":block", "--stored", "--json"))
    assert [row["operands"][1]["producer"] for row in rows] == ["stored"] * 2
    assert "bf16[48, 128] = scaled_mm(" in cli("diff", ":block", "--autocast", "bf16").stdout


@pytest.mark.parametrize(("name", "count"), [("mlp", 2), ("sigmoid", 1), ("transformer", 8)])
def test_the_examples_are_worth_converting(cli, name, count):
    rows = linears(cli("explain", f"example-{name}", "--train", "--target", "h100", "--json"))
    assert sum(row["fp8"] for row in rows) == count


@pytest.mark.slow
def test_a_transformers_folder(cli):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "max_position_embeddings": 128}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=320, **sizes)
    config.save_pretrained("llama")
    rows = linears(cli("explain", "llama", "--batch", 3, "--seq", 40, "--train", "--json", "--require", "*_proj"))
    assert [row["shape"][0] for row in rows if row["fp8"]] == [120] * 7
    assert rows[-1]["reasons"] == {"forward": "output head over a vocabulary", "dgrad": "", "wgrad": ""}
    assert "128 positions" in cli("explain", "llama", "--seq", 129, status=2).stderr
    assert "Cannot load llama" in cli("audit", "llama", status=2).stderr

    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    result = cli("audit", "llama", "--train", "--seq", 32, "--top", 2)
    assert "random tokens" in result.stderr and "The worst 2 of 23 matmuls" in result.stdout
    pasted = shlex.split(result.stdout.splitlines()[-2])
    assert sum(row["fp8"] for row in linears(cli("explain", "llama", *pasted, "--json"))) == 6


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["fp8.force=True"], {"fp8.force": True}),
        (["fp8.force = FALSE"], {"fp8.force": False}),
        (["fp8.swizzle=4,8", "mode=max-autotune"], {"fp8.swizzle": (4, 8), "mode": "max-autotune"}),
        (["fp8.skip=0", "fp8.skip=1.10, *.up"], {"fp8.skip": ["0", "1.10", "*.up"]}),
        (["fp8.skip=[a,b]", "fp8.skip=['c']", 'fp8.skip=["h.[01]"]'], {"fp8.skip": ["a", "b", "c", "h.[01]"]}),
        (
            ["fp8.bounds={'a': {'input': 1}}", 'fp8.bounds={"b": {"weight": 2e-1}}'],
            {"fp8.bounds": {"a": {"input": 1}, "b": {"weight": 0.2}}},
        ),
    ],
)
def test_settings_as_people_type_them(typed, expected):
    assert settings.read(typed) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Caf\xe9\r\nau lait".encode(encoding))
    assert hub.read_text(tmp_path / "text") == "Caf\xe9\nau lait"


def test_tune_sweeps_each_fast_shape_once_and_its_table_is_used(cli, monkeypatch):
    asked = []

    def sweep(shapes, progress):
        asked.extend(shapes)
        progress()
        return [tuning.Entry(shape, tuning.Tile(64, 128, 128, 4, 4, swizzle=2), False) for shape in shapes]

    monkeypatch.setattr(actions, "_hopper", lambda: "H100")
    monkeypatch.setattr(actions.sweep, "tune", sweep)
    words = (":wide", "--train", "--target", "h100", "--set", "fp8.scaling=rowwise")
    last = cli("tune", *words, "-o", "table.json").stdout.splitlines()[-1]
    assert asked == [(8192, 4096, 8192), (8192, 8192, 4096)]
    table = eval(f"dict({last})")["options"]["fp8.tuning_table"]
    rows = linears(cli("explain", *words, "--set", f"fp8.tuning_table={table}", "--json"))
    assert {row["kernels"]["dgrad"] for row in rows} == {"triton 64x128x128 swizzle 2"}
    assert "nothing to tune" in cli("tune", ":nothing", status=2).stderr


@pytest.mark.gpu
def test_tune_on_a_card_makes_a_table_that_a_compile_uses(cli):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    Path("one.py").write_text(
        "import torch\n"
        "def make():\n"
        "    return torch.nn.Linear(1024, 2048).cuda().bfloat16(), (torch.randn(512, 1024).cuda().bfloat16(),)\n"
    )
    assert "512 x 2048 x 1024" in cli("tune", "one.py:make", "--set", "fp8.force=True", "-o", "table.json").stdout
    (entry,) = tuning.read_table("table.json")
    model, x = torch.nn.Linear(1024, 2048).cuda().bfloat16(), torch.randn(512, 1024).cuda().bfloat16()
    options = {"fp8.tuning_table": "table.json", "fp8.gemm_backend": "triton", "fp8.force": True, "fp8.strict": True}
    with torch.no_grad():
        assert 0.01 < error(torch.compile(model, backend="fp8", options=options)(x), model(x)) < 0.05
    (row,) = fp8_inductor.report().to_dict()["matmuls"]
    assert (row["kernel"], row["swizzle"]) == (str(entry.tile), entry.tile.swizzle)
