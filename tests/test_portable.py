"""On a torch whose lowering interface we cannot use: one warning, and FP8 all the same."""

import sys
import warnings
from unittest import mock

import pytest
import torch

import fp8_inductor
from fp8_inductor.kernels import library, twins
from tests.support.programs import PROGRAMS
from tests.support.yardstick import error, step

pytestmark = pytest.mark.internals


def without_our_lowering():
    return mock.patch.dict(sys.modules, {"fp8_inductor.passes.fuse": None})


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
    with without_our_lowering(), pytest.raises(Exception, match=r"passes\.fuse"):
        compiled(*inputs)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(("rows", "dtype"), [(32, twins.E4M3), (17, twins.E4M3), (32, twins.E5M2)])
def test_the_library_is_called_only_as_a_gpu_allows(batch, rows, dtype):
    def scaled_mm(a, b, a_scale, b_scale, out_dtype, use_fast_accum):
        assert b.dtype == twins.E4M3 and b.size(1) % 16 == 0 and a.is_contiguous() and b.T.is_contiguous()
        assert (a_scale.shape, b_scale.shape) == ((a.size(0), 1), (1, b.size(1)))
        return (a.float() @ b.float() * a_scale * b_scale).to(out_dtype)

    a, b = twins.quantize_rows(torch.randn(*batch, 48, 64)), twins.quantize_rows(torch.randn(*batch, rows, 64), dtype)
    arguments = (*a, *b, torch.randn(rows), torch.float32, True)
    with mock.patch.object(torch, "_scaled_mm", scaled_mm):
        torch.testing.assert_close(library.scaled_mm(*arguments), twins.scaled_mm(*arguments))
