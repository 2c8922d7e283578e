"""Views of a weight that was gathered in FP8."""

import pytest
import torch
from torch import nn

from tests.support.gathering import as_gathered
from tests.workflows.common import compiled

CHANGES = {
    "assigned": lambda weight: weight.__setitem__(0, 1.0),
    "a_row": lambda weight: weight[0].zero_(),
    "a_view_of_a_view": lambda weight: weight.view(-1)[3:].mul_(2),
    "a_chunk": lambda weight: weight.chunk(2)[1].add_(1),
    "through_data": lambda weight: weight.data[:2].clamp_(0, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_write_to_a_view_raises(change):
    with torch.no_grad(), pytest.raises(RuntimeError, match="would change a weight that was gathered"):
        CHANGES[change](as_gathered(nn.Linear(16, 16)).weight)


def test_a_view_is_read_and_trained_as_the_rounded_weights_is(graphs):
    weight, x = as_gathered(nn.Linear(16, 32)).weight, torch.randn(4, 16)
    plain = (weight.detach() * 1).requires_grad_()
    got, want = (x @ each.chunk(2)[1].T + each[3] for each in (weight, plain))
    assert torch.equal(got, want) and type(got) is torch.Tensor
    assert torch.equal(*(torch.autograd.grad(y.sum(), w)[0] for y, w in ((got, weight), (want, plain))))
    with torch.no_grad():
        assert torch.equal(compiled(lambda part: part * 2)(weight[3:]), plain[3:] * 2)
        assert weight[0, 1].item() == plain[0, 1].item() and weight[0].tolist() == plain[0].tolist()
