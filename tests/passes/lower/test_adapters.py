"""An adapter's scaling moves into its thin matmuls, and no other product does."""

import pytest
import torch

from tests.support.lockstep import through_kernels
from tests.support.programs import Case, adapted
from tests.support.running import through_reference
from tests.support.yardstick import error

aten = torch.ops.aten


@pytest.mark.parametrize(("rank", "moved"), [(4, 2), (8, 2), (9, 0)])
def test_the_gradient_is_not_scaled_in_a_pass_of_its_own(rank, moved):
    model, inputs = adapted(rank)
    with through_reference():
        want = Case(None).run(model, inputs)
    with through_kernels(in_step=False) as graphs:
        got = Case(None).run(model, inputs)
    (backward,) = graphs.backward
    assert [node.kwargs["alpha"] for node in graphs.ran if node.target is aten.addmm.default] == [0.3] * moved
    assert any(node.args[1] == 0.3 for node in backward.graph.nodes if node.target is aten.mul.Tensor) == (not moved)
    assert graphs.matmuls == 2 and len(got) == 4 and all(error(*pair) < 1e-3 for pair in zip(got, want, strict=True))
