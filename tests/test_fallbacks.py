"""What runs when something fails: late, in backward alone, half way through a rewrite, or for want of a name."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from setuptools.config.setupcfg import read_configuration
from torch._inductor import config as inductor_config

import fp8_inductor
from fp8_inductor.kernels import ops
from fp8_inductor.passes.rewrite import joining
from tests.support import cases
from tests.support.cases import TOKENS, fp8, matmuls
from tests.support.programs import tokens
from tests.support.running import Run, graphs_run_by
from tests.support.yardstick import error, step

ROOT = Path(__file__).parents[1]


def said_during(run):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = run()
    return result, [text for each in said if "fp8_inductor" in (text := str(each.message)) and "emulated" not in text]


def breaking_backward(times):
    """The first compiles of backward fail, having spoilt their graph as Inductor's passes would."""
    left = [times]

    def prepare(module, graphs):
        if module in graphs.backward and left[0]:
            left[0] -= 1
            for node in module.graph.find_nodes(op="call_function", target=ops.cast):
                node.target = None
            raise ZeroDivisionError
        return Run(module, graphs.ran).run

    return graphs_run_by(prepare)


@pytest.mark.internals_sample
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("failures", "warning", "in_fp8"), [(1, "the library's", 6), (2, "plain Inductor", 2)])
def test_a_failure_in_backward_alone_falls_back(dynamic, failures, warning, in_fp8):
    model = cases.mlp(hidden=256)
    compiled = fp8(model, strict=False, dynamic=dynamic)
    inputs = [tokens(count, 128) for count in ((TOKENS, 233) if dynamic else (TOKENS,))]
    with breaking_backward(failures) as graphs:
        results, (said,) = said_during(lambda: [step(compiled, model, x) for x in inputs])
    assert warning in said and said.endswith("ZeroDivisionError")
    assert said[14:] in fp8_inductor.report().to_dict()["notes"]
    assert sum(row["fp8"] for row in matmuls()) == graphs.fp8_matmuls / len(inputs) == in_fp8
    for got, x in zip(results, inputs, strict=True):
        assert 0.03 < max(map(error, got, step(model, model, x))) < 0.08


@pytest.mark.internals
def test_strict_raises_from_backward():
    output = None
    with breaking_backward(1), pytest.raises(ZeroDivisionError):
        output = fp8(cases.one_linear())(tokens(8, 256))
        output.sum().backward()
    assert output is not None


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("library_too", [False, True])
def test_a_kernel_of_backward_that_does_not_compile(monkeypatch, dynamic, library_too):
    from fp8_inductor.kernels.cast import align
    from fp8_inductor.kernels.matmul import torch_mm

    monkeypatch.setattr(align, "run", lambda *_: 1 / 0)
    with torch.device("cuda"), inductor_config.patch(force_disable_caches=True):
        model, x = cases.mlp(hidden=256).bfloat16(), tokens(TOKENS, 128).bfloat16()
        if library_too:
            monkeypatch.setattr(torch_mm, "scaled_mm", lambda *_: 1 / 0)
        got, (said,) = said_during(lambda: step(fp8(model, strict=False, dynamic=dynamic), model, x))
    assert ("plain Inductor" if library_too else "the library's") in said and "division by zero" in said
    assert 0.03 < max(map(error, got, step(model, model, x))) < 0.08


def test_a_rewrite_that_fails_at_its_last_step_leaves_the_graph_as_it_was(graphs, monkeypatch):
    def add_up_and_fail(matmuls, add_up=joining.add_up):
        add_up(matmuls)
        raise ValueError

    model, x = cases.swiglu(), tokens(TOKENS, 128)
    step(fp8(model, skip="*"), model, x)
    torch.compiler.reset()
    monkeypatch.setattr(joining, "add_up", add_up_and_fail)
    got, (said,) = said_during(lambda: step(fp8(model, strict=False), model, x))
    assert said.endswith("ValueError") and not graphs.fp8_matmuls
    assert all(plain.code == failed.code for plain, failed in (graphs.forward, graphs.backward))
    assert max(map(error, got, step(model, model, x))) < 1e-5
    assert sorted(row["role"] for row in matmuls()) == sorted(3 * ["forward", "dgrad", "wgrad"])


@pytest.mark.internals
def test_a_torch_that_does_not_describe_inputs_gets_a_warning(graphs):
    def forget(graph):
        for node in graph.find_nodes(op="placeholder"):
            kept.append((node, node.meta.pop("desc")))

    def remember(graph):
        for node, description in kept:
            node.meta["desc"] = description

    kept = []
    options = {"joint_custom_pre_pass": forget, "joint_custom_post_pass": remember}
    _, (said,) = said_during(lambda: torch.compile(cases.one_linear(), backend="fp8", options=options)(tokens(8, 256)))
    assert "which of a graph's inputs are parameters" in said
    assert all("inputs are parameters" in row["reason"] for row in matmuls())


def in_a_process(module):
    done = subprocess.run([sys.executable, "-m", module], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.internals
@pytest.mark.slow
def test_a_torch_that_lacks_any_one_private_name():
    outcomes = in_a_process("tests.support.without_names")
    assert len(outcomes) > 12
    for name, (said, difference, in_fp8) in outcomes.items():
        assert len(said) <= 1 and all(name in text for text in said), (name, said)
        assert 0.02 < difference < 0.08 if in_fp8 else difference < 1e-5 and said, name
    assert outcomes["counters"][2] and not outcomes["detect_fake_mode"][2]


@pytest.mark.slow
def test_plans_diffs_and_emulation_need_no_triton():
    seen = in_a_process("tests.support.without_triton")
    assert 0.02 < seen["error"] < 0.05 and "6 of 6 matmuls run in FP8" in seen["explain"]
    assert "def fp8_rows" in seen["diff"]


@pytest.mark.parametrize(("system", "wanted"), [("Linux", True), ("Darwin", False), ("Windows", False)])
def test_triton_is_required_only_where_it_has_wheels(system, wanted):
    requirements = map(Requirement, read_configuration(ROOT / "setup.cfg")["options"]["install_requires"])
    (triton,) = (each for each in requirements if each.name == "triton")
    assert (triton.marker is None or triton.marker.evaluate({"platform_system": system})) == wanted
