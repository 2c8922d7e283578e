"""Wrote the files beside it, with the package of commit 6307ded on the path: `python tests/released/write.py`.

They stand for what users have on disk, so later code must never write them again.
"""

import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from click.testing import CliRunner
from torch import nn

import fp8_inductor
from fp8_inductor.cli import actions, commands

HERE = Path(__file__).parent
OPTIONS = {
    "fp8.scaling": ["auto", "rowwise", "tensorwise", "proven"],
    "fp8.pow2_scales": ["auto", True, False],
    "fp8.bounds": [{"0": {"input": 1.0, "weight": 0.5, "grad_output": 1}}],
    "fp8.grad_dtype": ["e4m3", "e5m2"],
    "fp8.roles": ["forward", ["forward", "dgrad", "wgrad"]],
    "fp8.fast_accum": ["auto", True, False],
    "fp8.skip": ["0", ["0", "*_proj"]],
    "fp8.include": ["0", ["0", "*_proj"]],
    "fp8.force": [True, False],
    "fp8.strict": [True, False],
    "fp8.target": ["auto", "h100", "h200", "b200", "l40s", "a100"],
    "fp8.gemm_backend": ["auto", "triton", "library"],
    "fp8.swizzle": ["auto", 1, 1024, [4, 8]],
    "fp8.kernels": ["auto", "inductor"],
    "fp8.recompute": [True, False],
    "fp8.tuning_table": [None],
    "fp8.debug": [True, False, "folder"],
    "mode": ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"],
}


def linears():
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16, bias=False))


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return nn.Sequential(Conv1D(48, 32))


def arguments(function):
    """One line for each argument. One that can be given by position must keep its place."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if argument.kind is argument.KEYWORD_ONLY else f"at {place}"
        yield f"{argument.replace(annotation=argument.empty)} {where}"


def attributes(result):
    for name in (name for name in dir(result) if not name.startswith("_")):
        yield name
        if callable(method := getattr(result, name)):
            yield from (f"{name}: {line}" for line in arguments(method))


def keys(data, path=""):
    if isinstance(data, list):
        for item in data:
            yield from keys(item, f"{path}[]")
    elif isinstance(data, dict):
        for key, item in data.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def flags(*command):
    """The commands, flags and choices that `--help` lists."""
    words = [sys.executable, "-m", "fp8_inductor", *command, "--help"]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    yield from re.findall(r"^  (\w+)  ", text.partition("Commands:")[2].partition("\n\n")[0], re.M)
    for spelling in re.findall(r"^  (-.*?)(?:  |$)", text, re.M):
        names = re.findall(r"(?<![\w-])--?[\w-]+", spelling)
        yield from names
        for choices in re.findall(r"\[(.*\|.*)\]", spelling):
            yield from (f"{names[-1]} {choice}" for choice in choices.split("|"))


def printed_keys(command, *words):
    """The keys that a command prints under `--json`, for a small model that is planned for an H100."""
    settings = ("--set", "fp8.force=true", "--set", "fp8.scaling=rowwise")
    words = [command, "example-mlp", "--target", "h100", *settings, "--json", *words]
    result = CliRunner().invoke(commands.main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    # A node's inputs are keyed by their names, which are the graph's and no part of the interface.
    return sorted({key for key in keys(json.loads(result.stdout)) if ".inputs." not in key})


def json_interface():
    """The other commands print a `to_dict()`. The card and its timings, which `tune` needs, are stood in for."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(actions, "_hopper", lambda: "NVIDIA H100"),
        mock.patch.object(actions.sweep, "tune", lambda shapes, progress: []),
    ):
        return {
            "fp8-inductor diff --json": printed_keys("diff", "--train", "--code"),
            "fp8-inductor tune --json": printed_keys("tune", "--output", f"{folder}/table.json"),
        }


def interface():
    """Lines by subject. The report is that of whatever the caller has compiled."""
    model, x = nn.Sequential(nn.Conv1d(8, 8, 1), *linears()), torch.randn(2, 8, 32, requires_grad=True)
    results = {"explain": fp8_inductor.explain(model, (x,), train=True), "report": fp8_inductor.report()}
    model[3].weight.data[0, 0] = float("nan")
    results["audit"] = fp8_inductor.audit(model, (x,), train=True)
    found = {"names": fp8_inductor.__all__, "fp8-inductor": list(flags())}
    found |= {f"{name}()": arguments(getattr(fp8_inductor, name)) for name in fp8_inductor.__all__}
    found |= {f"{name}().": attributes(result) for name, result in results.items()}
    found |= {f"{name}().to_dict()": keys(result.to_dict()) for name, result in results.items()}
    found |= {f"fp8-inductor {name}": flags(name) for name in found["fp8-inductor"] if name[0] != "-"}
    return {subject: sorted(set(lines)) for subject, lines in found.items()} | json_interface()


def accepts(options):
    """Options are checked even where there is nothing to compile."""
    return fp8_inductor.explain(lambda: None, options=options).to_dict()["graphs"] == 0


def main():
    from fp8_inductor.kernels.tuning import Entry, Tile, write_table  # where that commit had them

    torch.manual_seed(0)
    x, outputs = torch.randn(24, 32), {}
    for build in (linears, conv1d):
        model, name = fp8_inductor.quantize_weights(build()), build.__name__
        torch.save(model.state_dict(), HERE / f"{name}_weights.pt")
        torch.save(model, HERE / f"{name}_pickled.pt")
        outputs[name] = model(x).detach()
    compiled = torch.compile(linears(), backend="fp8", options={"fp8.scaling": "rowwise", "fp8.skip": ["2"]})
    torch.save(compiled, HERE / "compiled_pickled.pt")
    outputs["compiled"] = torch.load(HERE / "compiled_pickled.pt", weights_only=False)(x).detach()
    torch.save({"input": x, **outputs}, HERE / "outputs.pt")
    write_table(HERE / "tuning.json", "NVIDIA H100", [Entry((4096, 2048, 8192), Tile(64, 128, 128, 4, 4, 2), False)])
    assert all(accepts({key: value}) for key, values in OPTIONS.items() for value in values)
    (HERE / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")


if __name__ == "__main__":
    main()
