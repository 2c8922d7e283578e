"""In decoding, cuDNN's attention reads a cache that has not been repeated for each head."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.passes.graph.nodes import shape
from fp8_inductor.passes.lower.shared_keys import share_keys
from fp8_inductor.passes.match.attention import match_fused_attention
from tests.support.cases import fp8
from tests.support.yardstick import error

aten = torch.ops.aten


def repeated(x):
    return x.unsqueeze(2).expand(-1, -1, 8 // x.size(1), -1, -1).flatten(1, 2)


def tiled(x):
    return x.unsqueeze(1).expand(-1, 4, -1, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("kernel", "queries", "repeat", "results", "heads"),
    [
        ("cudnn", 1, repeated, 1, 2),
        ("efficient", 1, repeated, 1, 8),
        ("cudnn", 2, repeated, 1, 8),
        ("cudnn", 1, repeated, 2, 8),  # Backward would read the repeated keys.
        ("cudnn", 1, tiled, 1, 8),
        ("cudnn", 1, lambda x: repeated(x.mT), 1, 8),
    ],
)
def test_only_cudnn_on_one_query_takes_the_keys_as_they_were(kernel, queries, repeat, results, heads):
    def attend(q, k, mask):
        return getattr(aten, f"_scaled_dot_product_{kernel}_attention")(q, repeat(k), repeat(k), mask, True)[:results]

    sizes = (3, 8, queries, 64), (3, 2, 64, 64), (3, 1, queries, 64)
    with FakeTensorMode():
        graph = make_fx(attend)(*(torch.empty(size, dtype=torch.bfloat16) for size in sizes)).graph
    graph.eliminate_dead_code()
    share_keys(graph)
    (found,) = match_fused_attention(graph)
    assert [shape(each)[1] for each in found.node.args[1:3]] == [heads, heads]


@pytest.mark.gpu
@pytest.mark.parametrize(("groups", "dynamic"), [(2, False), (1, True)])
@torch.no_grad()
def test_a_cache_is_read_as_it_was_when_it_was_repeated(groups, dynamic):
    def step(q, k, v, mask, place):
        k.index_copy_(2, place, q[:, :groups])
        v.index_copy_(2, place, q[:, -groups:])
        result = F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)
        k.mul_(-2)
        return result, k.clone()

    with torch.device("cuda"):
        q, k, v = (torch.randn(2, *size, 128).bfloat16() for size in ((8, 1), (groups, 577), (groups, 577)))
        mask, place = torch.arange(577) < torch.tensor([9, 400]).view(2, 1, 1, 1), torch.tensor([8])
    ours = q, k.clone(), v.clone(), mask, place
    for each, dim in ((ours[1], 2), (ours[2], 2), (mask, 3)) if dynamic else ():
        torch._dynamo.mark_dynamic(each, dim)
    assert max(map(error, fp8(step)(*ours), step(q, k, v, mask, place))) < 0.01
