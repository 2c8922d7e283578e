"""The grouped kernels against their references, expert by expert."""

import contextlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.formats import E4M3, E5M2
from fp8_inductor.kernels.grouped import dispatch, launch, probe, reference, staging, sweep
from fp8_inductor.kernels.matmul.probe import specializes
from tests.support import grouped, interpreter
from tests.support.grouped import COUNTS, ends_of, groups_of
from tests.support.yardstick import error

TOLERANCE = 0.005  # the tensor cores' short accumulator, and a last bit of bf16


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    with torch.device("cuda"):
        yield


def on_each_tile(op, mm):
    return [op(*mm._replace(kernel=dispatch.kernel_name(tile))) for tile in tiles_for(GroupedProblem.of(mm))]


def assert_rows_close(got, mm, counts):
    want = reference.grouped_scaled_mm(*mm)
    assert got.dtype == want.dtype
    assert all(error(got[rows], want[rows]) < TOLERANCE for rows in groups_of(counts) if rows.stop > rows.start)


def assert_gradients_close(got, mm, counts):
    for ours, want, count in zip(got, reference.grouped_weight_grad(*mm), counts, strict=True):
        assert ours.dtype == want.dtype and (error(ours, want) < TOLERANCE if count else not ours.any())


@pytest.mark.slow
@pytest.mark.internals
def test_the_kernels_build_for_hopper():
    """In a process of its own, since one that has run Triton's interpreter can no longer compile."""
    command = [sys.executable, "-m", "tests.support.grouped"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@contextlib.contextmanager
def interpreted_staging():
    specializes(torch.device("cpu"))  # while this process can still compile it
    names = ("fp8_grouped_plan", "fp8_grouped_blocks")
    kernels = {name: InterpretedFunction(getattr(staging, name).fn) for name in names}
    kernels["core"] = tl.core  # the interpreter patches the modules that it sees, and tl.max calls into this one
    with (
        mock.patch.multiple(staging, create=True, **kernels),
        interpreter._fast_interpreter(),
        interpreter._faithful_interpreter(),
    ):
        yield


@pytest.mark.parametrize("gathered", [False, True])
def test_staged_blocks_hold_each_groups_product_and_the_longest_come_first(gathered):
    counts = (0, 1, 127, 128, 129, 300, 0)
    mm = grouped.weight_grad(counts, 48, 32, gathered=gathered, dtype=torch.float32)
    with interpreted_staging():
        staged = launch.stage(mm)
    entries, got = staged.schedule[1:].view(-1, 3).tolist(), torch.full((len(counts), 48, 32), torch.nan)
    for group, first, count in entries:
        a, b = (each[first : first + count].float() for each in staged[:2])
        got[group] = (a @ b.mT).sum(0) * staged.scale[group]
    assert staged.schedule[0] == 0 and [count for *_, count in entries] == [3, 2, 1, 1, 1, 0, 0]
    assert_gradients_close(got, mm, counts)


def test_the_weight_gradient_loses_nothing_to_its_common_scales():
    """Nor to another expert's tokens, which are a million times as large."""
    mm = grouped.weight_grad(COUNTS, 32, 48, dtype=torch.float32)
    mm.a_scale[groups_of(COUNTS)[2]] *= 2.0**20
    a, b = mm.a.double() * mm.a_scale, mm.b.double() * mm.b_scale
    for got, rows in zip(ops.grouped_weight_grad(*mm), groups_of(COUNTS), strict=True):
        assert error(got, a[rows].T @ b[rows]) < 1e-3 if rows.stop > rows.start else not got.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "features",
    [{}, {"gathered": True, "bias": True}, {"by_row": False, "operand": E5M2}, {"fast": False, "gathered": True}],
    ids=str,
)
def test_each_tile_gives_the_references_product(hopper, features):
    for width, depth in ((16, 16), (4112, 912)):
        mm = grouped.matmul(COUNTS, width, depth, **features)
        first, *others = on_each_tile(ops.grouped_scaled_mm, mm)
        assert_rows_close(first, mm, COUNTS)
        assert all(torch.equal(first[: sum(COUNTS)], other[: sum(COUNTS)]) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "features", [{}, {"gathered": True, "operand": E5M2, "dtype": torch.float32}, {"fast": True}], ids=str
)
def test_each_tile_gives_the_references_weight_gradient(hopper, features):
    for height, width in ((16, 16), (1168, 912)):
        mm = grouped.weight_grad(COUNTS, height, width, **features)
        for got in on_each_tile(ops.grouped_weight_grad, mm):
            assert_gradients_close(got, mm, COUNTS)


@pytest.mark.gpu
def test_the_library_takes_a_bias_and_rows_to_gather(hopper):
    mm = grouped.matmul(COUNTS, 272, 144, gathered=True, bias=True)
    assert_rows_close(ops.grouped_scaled_mm(*mm._replace(kernel="library")), mm, COUNTS)


@pytest.mark.gpu
def test_more_experts_than_the_library_takes(hopper):
    counts = torch.randint(4, (1100,)).tolist()
    mm, grad = grouped.matmul(counts, 32, 48), grouped.weight_grad(counts, 32, 48)
    assert probe.works(mm.a.device)
    assert error(ops.grouped_scaled_mm(*mm)[: sum(counts)], reference.grouped_scaled_mm(*mm)[: sum(counts)]) < TOLERANCE
    assert error(ops.grouped_weight_grad(*grad), reference.grouped_weight_grad(*grad)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.rand, lambda *size: 1 + torch.randn(size) / 8], ids=["uniform", "narrow"])
def test_16384_tokens_of_one_sign_in_one_expert(hopper, draw):
    a, b = ((x * (448 / x.max())).to(E4M3) for x in (draw(16384, 256), draw(16384, 256)))
    one = torch.ones(16384, 1)
    mm = ops.GroupedWeightGrad(a, one, b, one, ends_of((0, 16384)), False)
    for got in on_each_tile(ops.grouped_weight_grad, mm):
        assert error(got[1], a.double().T @ b.double()) < 0.01


@pytest.mark.gpu
def test_ends_that_are_out_of_order_or_past_the_rows_touch_no_other_memory(hopper):
    """The sanitizer is the judge of that. Groups before the fault are right all the same."""
    ends = torch.tensor([100, 5000, 30, -7, 2**31 - 1, 0, 2**31 - 1]).int()
    mm, grad = grouped.matmul((100,) * 7, 144, 144), grouped.weight_grad((100,) * 7, 144, 144)
    assert torch.equal(ops.grouped_scaled_mm(*mm._replace(ends=ends))[:100], ops.grouped_scaled_mm(*mm)[:100])
    assert torch.equal(ops.grouped_weight_grad(*grad._replace(ends=ends))[0], ops.grouped_weight_grad(*grad)[0])


@pytest.mark.gpu
def test_more_than_two_billion_elements(hopper):
    length, last = (1 << 19) + 200, slice(-300, None)
    mm = grouped.matmul((300,), 4096, 128)
    a, scale = (each[:300].repeat(length // 300 + 1, 1)[-length:] for each in (mm.a, mm.a_scale))
    both = mm._replace(a=a, a_scale=scale, b=mm.b.repeat(2, 1, 1), b_scale=mm.b_scale.repeat(2, 1, 1))
    ends = ends_of((length - 300, 300))
    assert torch.equal(ops.grouped_scaled_mm(*both._replace(ends=ends))[last], ops.grouped_scaled_mm(*mm)[:300])
    grad = grouped.weight_grad((300,), 4096, 128)
    long = [each[:300].repeat(length // 300 + 1, 1)[-length:] for each in grad[:4]]
    assert torch.equal(ops.grouped_weight_grad(*long, ends, False)[1], ops.grouped_weight_grad(*grad)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("wgrad", [False, True])
def test_the_sweep_times_every_tile_and_the_library(hopper, wgrad):
    problem = GroupedProblem(4, (256, 256, 256), wgrad, not wgrad)
    seconds = sweep.time_kernels(problem, torch.device("cuda", 0), swizzles=(8,))
    assert seconds.keys() == {*tiles_for(problem), *[None] * (not wgrad)} and all(seconds.values())
