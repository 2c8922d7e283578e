"""The casts of attention's operands take in norms and rotary embeddings, and only what they can show to be right."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.kernels.attention.ops import attention
from fp8_inductor.passes.graph.nodes import op, origin
from tests.support import rotary
from tests.support.attention import Beside
from tests.support.running import Graphs
from tests.support.yardstick import error


def loads_of(function, batch=2):
    """Checks the kernels on a function's result as Q and as K, and returns what they read, behind any views."""
    inputs = torch.randn(batch, 9, 2, 64), torch.randn(9, 1, 64), torch.randn(9, 1, 64), torch.randn(64)

    def attend(x, *rest):
        q = function(x, *rest).transpose(1, 2)
        return attention(q, q, x.transpose(1, 2), False, 0.01)

    module = make_fx(attend, select_decomp_table(), tracing_mode="fake")(*inputs)
    module = make_fx(torch.func.functionalize(module), select_decomp_table(), tracing_mode="fake")(*inputs)
    Beside(module, graphs := Graphs()).run(*inputs)
    assert error(*graphs.pairs[0]) < 0.004
    return {op(origin(node)) or "input" for node in graphs.loaded[0]}


@pytest.mark.parametrize("function", rotary.TAKEN_WHOLE)
def test_a_spelling_is_taken_in_whole(function):
    assert loads_of(function) == {"input"}


@pytest.mark.parametrize("function", rotary.NEAR_MISSES)
def test_a_near_miss_keeps_its_values(function):
    assert loads_of(function, batch=1)


def test_a_norm_over_all_heads_leaves_only_its_mean_to_inductor():
    assert loads_of(lambda x, *rest: rotary.scattered_pairs(rotary.norm_over_all_heads(x, *rest), *rest)) == {
        "input",
        "mean",
    }


def test_a_sum_of_many_tensors_is_read_once():
    assert loads_of(lambda x, *_: x.sin() + x.cos() + x.tan()) == {"input", "add"}
