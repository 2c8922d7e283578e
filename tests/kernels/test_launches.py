"""Launches at a card's limits, and under Inductor's other modes. `test_codegen` checks their code without a GPU."""

import types
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fp8_inductor.kernels.cards.targets import TARGETS, detect
from fp8_inductor.kernels.launch.inductor import may_time
from tests.support.cases import assert_all_fp8, assert_within_limits, in_fp64
from tests.support.lockstep import through_kernels
from tests.support.programs import PROGRAMS, Case, Lambda, in_bfloat16, swiglu_block, tokens
from tests.support.running import Run, graphs_run_by
from tests.support.yardstick import error, step


def batch(count, rows, width):
    model = Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(count, width, 32) / 8)
    return model, [tokens(count, rows, width)]


@pytest.mark.internals_sample
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_of_matrices_with_several_tiles_each(dynamic):
    with through_kernels() as graphs:
        Case(None, dynamic=dynamic).run(*batch(3, 150, 144))
    assert any("band %" in source for source in graphs.sources)
    assert graphs.errors and [pair for pair in graphs.errors if not pair[0] < 0.01] == []


def test_shared_memory_comes_from_the_card():
    card = types.SimpleNamespace(name="A new card", major=12, minor=0, multi_processor_count=170)
    card.shared_memory_per_block_optin = 64 << 10
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
        assert detect(torch.device("cuda", 0)).shared_memory == 64 << 10


@pytest.mark.internals
@pytest.mark.parametrize("by_torch", [False, True])
def test_either_switch_for_determinism_stops_the_timing(by_torch):
    assert may_time()
    with (
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=by_torch),
        torch._inductor.config.patch(deterministic=not by_torch),
    ):
        assert not may_time()


@pytest.mark.internals
def test_a_late_backward_keeps_its_binaries_for_the_cpp_wrapper():
    kept = []

    def prepare(module, graphs):
        kept.append(torch._inductor.config.triton.store_cubin)
        return Run(module, graphs.ran).run

    with graphs_run_by(prepare):
        Case(None, options={"cpp_wrapper": True}).run(*batch(3, 21, 32))
    assert kept == [True, True]


def assert_as_accurate(got, usual, exact):
    ours, theirs = ([error(a, b) for a, b in zip(results, exact, strict=True)] for results in (got, usual))
    assert max(ours) > 0.01 and sum(ours) <= 1.15 * sum(theirs) and max(ours) <= 1.15 * max(theirs)


@pytest.mark.gpu
def test_more_matrices_than_a_grid_is_high():
    with torch.device("cuda"):
        model, (x,) = batch(66000, 21, 32)
    got, want = Case(None).run(model, [x]), in_fp64(model, x)
    assert_all_fp8(3)
    assert_within_limits(got, want)
    assert_within_limits(*([each[65535:] for each in results] for results in (got, want)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["gelu_block_proven", "swiglu_block_proven", "siblings", "template", "experts_library"]
)
def test_the_cpp_wrapper(name):
    case = PROGRAMS[name]
    with torch.device("cuda"):
        model, inputs = case.build()
    got = replace(case, options={**case.options, "cpp_wrapper": True}).run(model, inputs)
    assert_as_accurate(got, case.run(model, inputs), step(model, model, *inputs))


@pytest.mark.gpu
def test_a_wide_gate_with_the_shared_memory_of_a_small_card():
    with torch.device("cuda"):
        model, inputs = in_bfloat16(swiglu_block, 256, 14336, (2, 300))
    case = Case(None, options={"fp8.scaling": "rowwise", "fx_graph_cache": False})
    with mock.patch("fp8_inductor.kernels.cards.targets.detect", return_value=TARGETS["l40s"]):
        got = case.run(model, inputs)
    assert_as_accurate(got, case.run(model, inputs), in_fp64(model, *inputs))


@pytest.mark.gpu
def test_deterministic_mode_gives_the_same_bits_from_each_compile():
    with torch.device("cuda"):
        model, inputs = in_bfloat16(swiglu_block)
    case = Case(None, options={"max_autotune": True, "deterministic": True, "fx_graph_cache": False})
    with mock.patch("fp8_inductor.kernels.matmul.lowering.autotune") as timed:
        first, second = case.run(model, inputs), case.run(model, inputs)
    assert_all_fp8()
    assert not timed.called and all(map(torch.equal, first, second))
