"""Launches with one source and other constants, and other faults that only Inductor's own code shows."""

import pytest
import torch
from torch import nn

import fp8_inductor
from tests.fuzz.case import Case
from tests.fuzz.oracle import check
from tests.support.programs import Lambda

OPTIONS = {"fp8.strict": True, "fp8.force": True, "fp8.bounds": {"fc1": {"input": 1.0}}}
PARTS = {name: f"self.{name} = nn.Linear(32, 32)" for name in ("fc0", "fc1")}
INPUTS = {"x0": "torch.randn(30, 32).requires_grad_()"}
# Two matmuls of one shape. The first has a scale for each row, and the second has one for all.
TWO_KINDS_OF_SCALE = Case(PARTS, INPUTS, {"v0": "self.fc1(self.fc0(x0).tanh())"}, outputs=("v0",), options=OPTIONS)
VIEWED = "torch.ops.aten._unsafe_view(self.fc0(x0) * 1.25, [30, 32])"
BEHIND_A_VIEW = f"self.fc1((lambda h: h - 0.1 * h.amax(-1, True))({VIEWED}).tanh())"
MAXIMUM = Case(PARTS, INPUTS, {"v0": BEHIND_A_VIEW}, outputs=("v0",), dtype="bfloat16")


def test_backward_keeps_the_very_values_that_a_maximum_was_taken_of(graphs):
    def forward(m, x):
        y = m.fc(x)
        return y, torch.ops.aten._unsafe_view(y * 1.25, [30, 32]).amax(-1) * y.tanh().sum(-1)

    model, x = Lambda(forward, fc=nn.Linear(32, 32)).bfloat16(), torch.randn(30, 32).bfloat16()
    torch.compile(model, backend="fp8")(x)[1].sum().backward()
    assert all(row["fp8"] for row in fp8_inductor.report().to_dict()["matmuls"]) and graphs.fp8_matmuls == 2
    assert len([node for node in graphs.backward[0].graph.nodes if 1.25 in node.args]) == 1  # the gradient's own


@pytest.mark.gpu
@pytest.mark.parametrize("case", [TWO_KINDS_OF_SCALE, MAXIMUM], ids=["two kinds of scale", "a maximum behind a view"])
def test_the_numbers_are_right(case):
    verdict = check(case.source, "cuda", reraise=True)
    assert verdict.status == "passed", verdict
