"""The generated kernels against the twins, tightly: in Triton's interpreter here, and for real on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.interpreter import through_kernels
from tests.support.programs import PROGRAMS, Case
from tests.support.running import through_twins
from tests.support.yardstick import error

pytestmark = pytest.mark.internals


def assert_same(got, want):
    # A last-bit difference flips the odd FP8 rounding, each worth 6% of one element. FP8's own error is 4% and up.
    assert [each.dtype for each in got] == [each.dtype for each in want]
    errors = [error(a, b) for a, b in zip(got, want, strict=True)]
    assert max(errors) < 0.01, errors


@pytest.mark.parametrize("name", PROGRAMS)
def test_interpreted_kernels_match_the_twins(name):
    case = PROGRAMS[name]
    model, inputs = case.build()
    with through_twins() as graphs:
        want = case.run(model, inputs)
    assert graphs.fp8_matmuls
    with through_kernels() as graphs:
        got = case.run(model, inputs)
    assert_same(got, want)
    launched = [source.removeprefix("def ").partition("(")[0] for source in graphs.sources]
    assert set(case.kernels) <= set(launched)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_match_the_twins(name):
    case = PROGRAMS[name]
    with torch.device("cuda"):
        model, inputs = case.build()
    with through_twins() as graphs:
        want = case.run(model, inputs)
    assert graphs.fp8_matmuls
    assert_same(case.run(model, inputs), want)


def test_the_twins_spelt_out_for_inductor_match():
    model, inputs = PROGRAMS["gelu_block"].build()
    with through_twins():
        want = PROGRAMS["gelu_block"].run(model, inputs)
    with through_kernels(own_kernels=False) as graphs:
        got = PROGRAMS["gelu_block"].run(model, inputs)
    assert not graphs.sources
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def test_a_norm_and_its_backward_are_one_kernel_each():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.second = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)

        def forward(self, x):
            x = x + self.first(x)
            return F.relu(self.second(self.norm(x))) + x

    with through_kernels() as graphs:
        Case(Model).run(Model(), [torch.randn(40, 64, requires_grad=True)])
    left = [node for node in graphs.ran if "sum" in str(node.target) or "var_mean" in str(node.target)]
    assert not left
    # In backward, one kernel makes the residual's gradient, its cast, and the sums for gamma, beta and the bias.
    assert max(source.count("tl.store") for source in graphs.sources if "fp8_rows" in source) == 6
