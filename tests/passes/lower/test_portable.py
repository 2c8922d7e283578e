"""On a torch whose lowering interface we cannot use: one warning, and FP8 all the same."""

import warnings

import pytest
import torch

import fp8_inductor
from tests.support.portable import without_our_lowering
from tests.support.programs import PROGRAMS
from tests.support.yardstick import error, step

pytestmark = pytest.mark.internals


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_warning_and_the_portable_path(where):
    with torch.device(where):
        model, (x,) = PROGRAMS["conv1d"].build()
    compiled = torch.compile(model, backend="fp8", options={"fp8.force": True, "fx_graph_cache": False})
    with without_our_lowering(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        # The second length makes a second graph, with dynamic shapes.
        results = [(step(compiled, model, rows), step(model, model, rows)) for rows in (x, x[:21].detach())]
    assert sum("Our own kernels did not compile" in str(each.message) for each in said) == 1
    assert all(row["fp8"] for row in fp8_inductor.report().to_dict()["matmuls"])
    for got, want in results:
        assert 0.01 < error(got[0], want[0]) < 0.05
        assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 0.08


def test_strict_raises_instead():
    model, inputs = PROGRAMS["conv1d"].build()
    compiled = torch.compile(model, backend="fp8", options={"fp8.strict": True, "fx_graph_cache": False})
    with without_our_lowering(), pytest.raises(Exception, match=r"lower\.fuse"):
        compiled(*inputs)
