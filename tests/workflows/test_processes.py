"""Processes that share Inductor's real cache, and machines that are not what FP8 needs."""

import os
import shutil
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import fp8_inductor.backend
import fp8_inductor.fallback
from tests.support.programs import Lambda
from tests.support.yardstick import error
from tests.workflows.common import compiled, converted, reasons, rows

PACKAGE = Path(fp8_inductor.__file__).parent
SETTINGS = {"plain": None, "fp8": {}, "other options": {"fp8.pow2_scales": True}}
PROGRAM = """
import sys, torch, fp8_inductor
from torch._dynamo.utils import counters
from torch._inductor import config

# In an empty cache, probing the processor and precompiling headers would take most of the time.
config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers, config.compile_threads = False, False, 1
layer, x, settings = torch.load(sys.argv[1], weights_only=False)
results = {}
for name, options in settings.items():
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        output = torch.compile(layer, backend="inductor" if options is None else "fp8", options=options)(x)
    results[name] = output, counters["aot_autograd"]["autograd_cache_hit"], fp8_inductor.report().to_dict()["matmuls"]
torch.save(results, sys.argv[1])
"""


@pytest.mark.slow
@torch.no_grad()
def test_processes_that_share_a_cache_each_get_their_cold_result(graphs, tmp_path):
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(8, 64)
    cold = {name: (layer if given is None else compiled(layer, given))(x) for name, given in SETTINGS.items()}
    assert error(cold["fp8"], cold["plain"]) > 0.01 < error(cold["fp8"], cold["other options"])
    # A copy, so that it can become another version of the package.
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}

    def run(*names):
        torch.save((layer, x, {name: SETTINGS[name] for name in names}), tmp_path / "job.pt")
        subprocess.run(
            [sys.executable, "-W", "ignore", "-c", PROGRAM, "job.pt"], cwd=tmp_path, env=environment, check=True
        )
        return torch.load(tmp_path / "job.pt")

    first, repeat = run(*SETTINGS), run(*reversed(SETTINGS))
    for name in SETTINGS:
        (output, hits, report), (output_again, hits_again, report_again) = first[name], repeat[name]
        assert error(output, cold[name]) < 1e-6 and torch.equal(output, output_again)
        assert (hits, hits_again) == (0, 1)
        assert report == report_again and [row["fp8"] for row in report] == [True] * (name != "plain")

    with (tmp_path / PACKAGE.name / "passes" / "plan" / "exclusions.py").open("a") as source:
        source.write("\n\ndef obstacle(linear):\n    return 'this version converts nothing'\n")
    output, hits, report = run("fp8")["fp8"]
    assert error(output, cold["plain"]) < 1e-6 and hits == 0
    assert report[0]["reason"] == "this version converts nothing"


def graph_on(devices):
    """As Dynamo would hand it over, with one weight on each device."""
    graph = torch.fx.Graph()
    with FakeTensorMode():
        for number, device in enumerate(devices):
            weight = nn.Parameter(torch.empty(64, 64, device=device), requires_grad=False)
            graph.placeholder(f"weight_{number}").meta["example_value"] = weight
    graph.output(())
    return torch.fx.GraphModule({}, graph)


@pytest.mark.parametrize(
    ("card", "major", "devices", "words"),
    [
        ("NVIDIA A100", 8, ["cuda:0"], ["NVIDIA A100 has no FP8 units", "8.9 or higher", "H100"]),
        ("NVIDIA H200", 9, ["cuda:0", "cpu"], ["on the CPU", "needs a GPU", "move it to the NVIDIA H200"]),
    ],
)
def test_one_early_message_names_the_card_the_need_and_the_remedy(monkeypatch, card, major, devices, words):
    module, warned_before_compiling = graph_on(devices), []
    properties = types.SimpleNamespace(name=card, major=major, minor=0, multi_processor_count=108)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        monkeypatch.setattr(
            fp8_inductor.fallback, "compile_fx", lambda *_, **__: warned_before_compiling.append(bool(caught))
        )
        for _ in range(2):
            fp8_inductor.backend.backend(module, [])
    messages = [str(warning.message) for warning in caught if card in str(warning.message)]
    assert len(messages) == 1 and all(part in messages[0] for part in words)
    assert warned_before_compiling == [True, True]
    with pytest.raises(RuntimeError, match=card):
        fp8_inductor.backend.backend(module, [], options={"fp8.strict": True})


@torch.no_grad()
def test_a_card_without_fp8_units_converts_nothing(graphs):
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    assert torch.equal(compiled(layer, {"fp8.target": "a100"})(x), layer(x))
    assert [row["reason"] for row in rows()] == ["a100 has no FP8 units"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_partly_on_the_cpu_converts_the_rest():
    parts = {"near": nn.Linear(256, 256), "far": nn.Linear(256, 256).cuda()}
    model, x = Lambda(lambda m, x: m.far(m.near(x).cuda()), **parts), torch.randn(200, 256)
    with pytest.warns(UserWarning, match="Part of this model is on the CPU"):
        assert 0.01 < error(compiled(model, {"fp8.strict": False})(x), model(x)) <= 0.05
    assert converted() == {"far"} and "on the CPU" in reasons()["near"]
