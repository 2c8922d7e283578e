"""Dynamic sizes: a short batch never decides for long ones. The models are fake, and at real widths."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import fp8_inductor
from tests.support.cases import fp8, mlp


def in_fp8_by_batch(graphs, lengths, *, train=True, mark=lambda x: None, build=lambda: mlp(width=4096, hidden=14336)):
    """Whether FP8 matmuls ran for each batch in turn."""
    ran = []
    with FakeTensorMode(), torch.set_grad_enabled(train):
        compiled = fp8(build(), force=False, target="h100")
        for length in lengths:
            before, x = graphs.fp8_matmuls, torch.empty(*length, 4096)
            mark(x)
            compiled(x)
            ran.append(graphs.fp8_matmuls > before)
    return ran


@pytest.mark.internals_sample
@pytest.mark.parametrize("train", [True, False])
def test_a_long_batch_runs_in_fp8_after_short_ones(graphs, train):
    lengths = [(4096,), (20,), (4112,), (24,), (9000,)]
    assert in_fp8_by_batch(graphs, lengths, train=train) == [True, False, True, False, True]
    assert len(graphs.forward) == 3  # one more than plain Inductor
    assert "Longer ones get a graph of their own" in str(fp8_inductor.report())


def test_a_short_batch_is_left_alone_after_long_ones(graphs):
    assert in_fp8_by_batch(graphs, [(4096,), (4112,), (20,), (5000,), (30,)]) == [True, True, False, True, False]
    assert len(graphs.forward) == 3


def test_long_batches_alone_need_no_extra_graph(graphs):
    assert all(in_fp8_by_batch(graphs, [(4096,), (4112,), (3000,), (60000,)]))
    assert len(graphs.forward) == 2


@pytest.mark.slow
def test_the_tokens_of_two_dynamic_sizes_count_together(graphs):
    lengths = [(2, 5), (3, 7), (64, 60), (2, 4000), (4, 9)]
    assert in_fp8_by_batch(graphs, lengths) == [False, False, True, True, False]
    assert len(graphs.forward) == 3


@pytest.mark.internals
def test_a_promised_range_gets_one_graph_that_suits_its_long_batches(graphs):
    def mark(x):
        torch._dynamo.mark_dynamic(x, 0, min=2, max=8192)

    assert all(in_fp8_by_batch(graphs, [(20,), (8000,)], mark=mark))
    assert len(graphs.forward) == 1


def test_a_model_that_no_length_suits_is_not_split(graphs):
    lengths = [(20,), (30,), (50000,)]
    assert not any(in_fp8_by_batch(graphs, lengths, build=lambda: nn.Linear(4096, 16)))
    assert len(graphs.forward) == 2
