"""What each option does, how bad ones are refused, and that Inductor's own pass through."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config as inductor_config

import fp8_inductor
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards import tuning
from fp8_inductor.kernels.formats import E4M3, E5M2
from fp8_inductor.options import Options, parse
from fp8_inductor.passes.rewrite.roles import Rewriter
from tests.support import cases
from tests.support.cases import TOKENS, assert_all_fp8, fp8, in_fp64, matmuls, reasons
from tests.support.programs import tokens
from tests.support.running import Run, graphs_run_by
from tests.support.yardstick import error, step


@pytest.fixture
def calls():
    """The arguments of each FP8 matmul that really ran, in order."""
    seen = []

    class Recorder(Run):
        def call_function(self, target, args, kwargs):
            if target is ops.scaled_mm:
                seen.append(ops.ScaledMatmul(*args)._asdict())
            return super().call_function(target, args, kwargs)

    with graphs_run_by(lambda module, graphs: Recorder(module, graphs.ran).run):
        yield seen


def train(model=None, count=TOKENS, **options):
    """One step's errors against fp64: the output's, then each gradient's."""
    model = model or cases.one_linear()
    x = tokens(count, cases.input_width(model))
    return list(map(error, step(fp8(model, **options), model, x), in_fp64(model, x)))


def is_pow2(scale):
    return bool((scale.frexp().mantissa == 0.5).all())


@pytest.mark.parametrize(
    ("scaling", "sizes"), [("auto", (TOKENS, 272)), ("rowwise", (TOKENS, 272)), ("tensorwise", (1, 1))]
)
def test_scaling(calls, scaling, sizes):
    train(scaling=scaling)
    assert (calls[0]["a_scale"].numel(), calls[0]["b_scale"].numel()) == sizes
    assert cases.operand("fc", "input")["granularity"] == ("tensor" if scaling == "tensorwise" else "row")


@pytest.mark.parametrize("pow2", [True, False])
def test_pow2_scales(calls, pow2):
    assert max(train(pow2_scales=pow2)) < 0.06
    assert {is_pow2(call[name]) for call in calls[:2] for name in ("a_scale", "b_scale")} == {pow2}


@pytest.mark.parametrize("trainable", [True, False])
def test_by_default_a_forwards_scales_are_exact(calls, trainable):
    train(cases.one_linear().requires_grad_(trainable))
    assert (is_pow2(calls[0]["a_scale"]), is_pow2(calls[0]["b_scale"])) == (False, False)


@pytest.mark.parametrize(("name", "dtype", "expected"), [("e4m3", E4M3, 0.037), ("e5m2", E5M2, 0.059)])
def test_grad_dtype(calls, name, dtype, expected):
    errors = train(grad_dtype=name)
    assert [{call["a"].dtype, call["b"].dtype} for call in calls] == [{E4M3}, *[{E4M3, dtype}] * 2]
    assert errors[:3] == pytest.approx([0.037, expected, expected], rel=0.1)
    assert cases.operand("fc", "grad_output")["format"] == name


ROLES = ("forward", "dgrad", "wgrad")


@pytest.mark.parametrize("mask", range(8))
def test_roles(calls, mask):
    chosen = [role for bit, role in enumerate(ROLES) if mask >> bit & 1]
    errors = dict(zip(ROLES, train(roles=chosen), strict=False))
    assert len(calls) == len(chosen)
    for role in ROLES:
        assert 0.03 < errors[role] < 0.05 if role in chosen else errors[role] < 1e-5
        assert matmuls(role=role)[0]["reason"] == ("" if role in chosen else f"fp8.roles leaves out {role}")


@pytest.mark.parametrize(
    ("value", "expected"), [("auto", [True, True, False]), (True, [True] * 3), (False, [False] * 3)]
)
def test_fast_accum(calls, value, expected):
    train(fast_accum=value)
    assert [call["fast"] for call in calls] == expected
    assert [matmuls(role=role)[0]["fast_accum"] for role in ROLES] == expected


def test_two_non_negative_operands_do_not_accumulate_fast(calls):
    fp8(lambda x, w: x.relu() @ w.sigmoid())(torch.randn(8, 32), nn.Parameter(torch.randn(32, 32)))
    assert [call["fast"] for call in calls] == [False]


@pytest.mark.parametrize(
    ("patterns", "skipped"),
    [
        (["down"], {"0.down", "1.down"}),
        ("1.down", {"1.down"}),
        (["0"], {"0.up", "0.down"}),
        (["*.u?", "1.down.weight"], {"0.up", "1.up", "1.down"}),
        (["own"], set()),
    ],
)
def test_skip(calls, patterns, skipped):
    train(nn.Sequential(cases.mlp(hidden=64), cases.mlp(hidden=64)), skip=patterns)
    assert {name for name, reason in reasons().items() if "fp8.skip" in reason} == skipped
    assert len(calls) == 3 * (4 - len(skipped))
    assert fp8_inductor.report().to_dict()["unmatched_patterns"] == ([] if skipped else ["fp8.skip 'own'"])


def test_skip_wins_over_include(calls):
    train(skip="fc", include="fc")
    assert not calls and "fp8.skip" in reasons()["fc"]


def test_a_pattern_for_one_layer_cannot_apply_to_a_block_compiled_alone(graphs):
    with pytest.warns(UserWarning, match="block compiled on its own"):
        train(cases.mlp(), skip="layers.3.down", strict=False)
    assert_all_fp8(6)


@pytest.mark.parametrize(("options", "converted"), [({}, False), ({"force": True}, True), ({"include": "fc"}, True)])
def test_force_and_include_overrule_the_cost_rule(calls, options, converted):
    train(**{"force": False, "target": "h100", **options})
    assert len(calls) == 3 * converted
    assert converted or "slower" in reasons()["fc"]


def break_passes(monkeypatch):
    monkeypatch.setattr(Rewriter, "run", lambda *_: 1 / 0)


def break_lowering(monkeypatch):
    monkeypatch.setattr(Run, "__init__", refusing_fp8(Run.__init__))


def refusing_fp8(init):
    def checked(self, module, log):
        if any(node.target is ops.scaled_mm for node in module.graph.nodes):
            raise ZeroDivisionError("division by zero")
        init(self, module, log)

    return checked


@pytest.mark.internals
@pytest.mark.parametrize("sabotage", [break_passes, break_lowering])
def test_a_failure_falls_back_with_a_warning_unless_strict(graphs, monkeypatch, sabotage):
    sabotage(monkeypatch)
    with pytest.warns(UserWarning, match="division by zero"):
        assert max(train(strict=False)) < 1e-5
    assert matmuls() and all(not row["fp8"] and "division by zero" in row["reason"] for row in matmuls())
    torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match="division by zero"):
        train(strict=True)


@pytest.mark.parametrize("backend", ["triton", "library"])
def test_gemm_backend(graphs, backend):
    train(target="h100", gemm_backend=backend)
    assert [row["kernel"].split()[0] for row in matmuls()] == [backend] * 3


@pytest.mark.parametrize("swizzle", [2, [2, 32]])
def test_swizzle(graphs, swizzle):
    train(target="h100", swizzle=swizzle)
    assert matmuls(role="forward")[0]["swizzle"] == 2


def test_tuning_table(graphs, tmp_path):
    tile = tuning.Tile(64, 32, 128, 3, 4, swizzle=2)
    tuning.write_table(tmp_path / "table.json", "a card", [tuning.Entry((TOKENS, 272, 256), tile, library=False)])
    train(target="h100", tuning_table=tmp_path / "table.json")
    assert (matmuls()[0]["kernel"], matmuls()[0]["swizzle"]) == ("triton 64x32x128", 2)


@pytest.mark.internals
def test_recompute_keeps_less_and_changes_no_bit(graphs):
    model, x = cases.mlp(), tokens(TOKENS, 128)

    def run(recompute):
        torch.compiler.reset()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            results = step(fp8(model, recompute=recompute), model, x)
        return results, sum(tensor.numel() for tensor in saved if tensor.dtype == E4M3)

    (lean, few), (full, many) = run(True), run(False)
    assert many - few == TOKENS * cases.LONG
    assert all(map(torch.equal, lean, full))


BAD = [
    ({"fp8.scalling": "auto"}, "Did you mean 'fp8.scaling'"),
    ({"skip": ["fc"]}, "Did you mean 'fp8.skip'"),
    ({"max_autotun": True}, "Did you mean 'max_autotune'"),
    ({"max_autotune": "yes"}, "must be of type bool"),
    ({"mode": "reduce_overhead"}, "Did you mean 'reduce-overhead'"),
    ({3: 1}, "Unknown option 3"),
    ({"fp8.scaling": "row"}, "Did you mean 'rowwise'"),
    ({"fp8.scaling": "ROWWISE"}, "'ROWWISE'. Did you mean 'rowwise'"),
    ({"fp8.pow2_scales": 1}, "fp8.pow2_scales cannot be 1"),
    ({"fp8.grad_dtype": torch.float8_e5m2}, "Valid: 'e4m3', 'e5m2'"),
    ({"fp8.roles": ["forward", "wgard"]}, "Did you mean 'wgrad'"),
    ({"fp8.fast_accum": "true"}, "fp8.fast_accum cannot be"),
    ({"fp8.skip": [nn.Linear]}, "list of non-empty strings"),
    ({"fp8.include": None}, "list of non-empty strings"),
    ({"fp8.force": "False"}, "fp8.force cannot be"),
    ({"fp8.strict": None}, "fp8.strict cannot be"),
    ({"fp8.target": "h10"}, "Did you mean 'h100'"),
    ({"fp8.gemm_backend": "cublas"}, "fp8.gemm_backend cannot be"),
    ({"fp8.swizzle": 0}, "from 1 to 1024"),
    ({"fp8.swizzle": []}, "from 1 to 1024"),
    ({"fp8.swizzle": True}, "from 1 to 1024"),
    ({"fp8.kernels": "ours"}, "fp8.kernels cannot be"),
    ({"fp8.recompute": 0}, "fp8.recompute cannot be"),
    ({"fp8.tuning_table": "no/such/table.json"}, "Cannot use the tuning table no/such/table.json"),
    ({"fp8.tuning_table": __file__}, "Cannot use the tuning table"),
    ({"fp8.bounds": {"fc": 1.0}}, "must look like"),
    ({"fp8.bounds": {"fc": {"inputs": 1.0}}}, "Did you mean 'input'"),
    *(({"fp8.bounds": {"fc": {"input": bad}}}, "positive finite") for bad in (0, -1, float("inf"), float("nan"), "1")),
]


@pytest.mark.parametrize(("options", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_option_is_refused_before_anything_is_compiled(graphs, options, message):
    with pytest.raises(Exception, match=re.escape(message)):
        torch.compile(torch.neg, backend="fp8", options=options)(torch.ones(2))
    assert not graphs.forward and not fp8_inductor.report().to_dict()["graphs"]


@pytest.mark.internals
@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_means_what_it_means_to_inductor(mode):
    wanted = torch._inductor.list_mode_options(mode)
    assert parse(mode)[1] == parse(options={"mode": mode})[1] == wanted


@pytest.mark.internals
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (False, False, True)),
        ({"mode": "max-autotune-no-cudagraphs"}, (True, True, True)),
        ({"options": {"mode": "max-autotune", "max_autotune": False, "epilogue-fusion": False}}, (False, True, False)),
    ],
)
def test_inductor_compiles_under_the_users_settings(arguments, expected):
    seen = []

    def prepare(module, graphs):
        config = inductor_config
        seen.append((config.max_autotune, config.coordinate_descent_tuning, config.epilogue_fusion))
        return Run(module, graphs.ran).run

    model = cases.one_linear()
    with graphs_run_by(prepare) as graphs:
        step(torch.compile(model, backend="fp8", **arguments), model, tokens(8, 256))
    assert seen == [expected] * 2
    assert graphs.fp8_matmuls == 3
    assert not inductor_config.max_autotune and inductor_config.joint_custom_pre_pass is None


@pytest.mark.internals
@pytest.mark.parametrize("as_option", [True, False])
def test_the_users_own_pass_still_runs_and_comes_first(graphs, as_option):
    seen = []
    theirs = {"joint_custom_pre_pass": lambda graph: seen.extend(node.target for node in graph.nodes)}
    with inductor_config.patch({} if as_option else theirs):
        torch.compile(cases.one_linear(), backend="fp8", options=theirs if as_option else None)(tokens(8, 256))
    assert torch.ops.aten.addmm.default in seen and ops.scaled_mm not in seen
    assert graphs.fp8_matmuls == 1


def test_the_manual_lists_exactly_the_options_that_exist():
    manual = (Path(__file__).parents[1] / "docs" / "options.md").read_text()
    assert set(re.findall(r"^\| `fp8\.(\w+)`", manual, re.M)) == {each.name for each in dataclasses.fields(Options)}
