"""`torch._scaled_mm` is called only in ways that its cuBLASLt and CUTLASS paths both take."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E4M3, E5M2
from fp8_inductor.kernels.matmul import torch_mm
from tests.support.cases import assert_all_fp8, assert_within_limits, in_fp64
from tests.support.portable import without_our_lowering
from tests.support.programs import Lambda
from tests.support.yardstick import step

pytestmark = pytest.mark.internals

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def as_cutlass_does(a, b, scale_a, scale_b, bias=None, _=None, out_dtype=None, use_fast_accum=False, out=None):
    """The checks of torch 2.11's CUDA op, and what it writes where CUTLASS does the work."""
    assert a.is_contiguous() and b.T.is_contiguous() and b.size(0) % 16 == b.size(1) % 16 == 0
    assert all(each.data_ptr() % 16 == 0 for each in (a, b, scale_a, scale_b))
    assert bias is None or (bias.dtype == out_dtype != torch.float32 and bias.shape == (b.size(1),))
    result = a.float() @ b.float() * scale_b * scale_a + (0 if bias is None else bias)
    if scale_a.numel() == scale_b.numel() == 1:
        result = result.to(out_dtype)
    else:
        assert (scale_a.shape, scale_b.shape) == ((a.size(0), 1), (1, b.size(1)))
        assert scale_a.is_contiguous() and scale_b.is_contiguous() and scale_b.stride(1) == 1
        assert b.dtype == E4M3 and out_dtype != torch.float32
        result = result.to(torch.bfloat16 if bias is None else out_dtype).view(out_dtype)
    return result if out is None else out.copy_(result)


def operand(batch, rows, dtype, rowwise):
    data, scale = reference.quantize_rows(torch.randn(*batch, rows, 64), dtype)
    return data, scale if rowwise else scale[..., :1, :].clone()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("batch", [(), (9,)], ids=str)
def test_every_matmul_becomes_calls_that_both_paths_take(batch, dtype):
    shapes = [(21, 32, E4M3), (48, 17, E4M3), (48, 32, E5M2)]
    for (m, n, second), by_row, by_column, biased in itertools.product(shapes, *[(False, True)] * 3):
        bias = torch.randn(n, dtype=dtype) if biased else None
        arguments = (
            *operand(batch, m, E4M3, by_row),
            *operand(batch, n, second, by_column),
            bias,
            dtype,
            True,
            *("row" if rowwise else "tensor" for rowwise in (by_row, by_column)),
        )
        with mock.patch.object(torch, "_scaled_mm", as_cutlass_does):
            got, want = torch_mm.scaled_mm(*arguments), reference.scaled_mm(*arguments)
        # To the dtype's own precision: a detour through bf16 would show in the other two.
        tolerance = 2 * torch.finfo(dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


def test_bf16_takes_one_call_and_nothing_more():
    arguments = (
        *operand((), 21, E4M3, True),
        *operand((), 32, E4M3, True),
        None,
        torch.bfloat16,
        True,
    )
    with mock.patch.object(torch, "_scaled_mm") as call:
        assert torch_mm.scaled_mm(*arguments) is call.return_value
    assert call.call_count == 1 and call.call_args.args[4] is None


def test_torchs_own_op_takes_the_calls_of_a_batch():
    arguments = (
        *operand((3,), 21, E4M3, False),
        *operand((3,), 32, E4M3, False),
        None,
        torch.float32,
        False,
        "tensor",
        "tensor",
    )
    torch.testing.assert_close(torch_mm.scaled_mm(*arguments), reference.scaled_mm(*arguments))


def test_a_rehearsal_finds_a_wrong_result_and_a_refusal():
    rehearse = functools.partial(torch_mm.rehearse.__wrapped__, torch.device("cpu"), E5M2, E4M3)
    with mock.patch.object(torch, "_scaled_mm", as_cutlass_does):
        rehearse(True, True, torch.float16, True)
        rehearse(False, False, torch.float32, True)
        with pytest.raises(ArithmeticError, match=r"wrong torch\.float16 result"):
            rehearse(True, False, torch.float16, True)
        with pytest.raises(AssertionError):
            rehearse(True, False, torch.float32, True)


@pytest.mark.gpu
def test_a_library_that_refuses_leaves_the_graph_to_plain_inductor():
    model, x = nn.Linear(256, 272, device="cuda"), torch.randn(200, 256, device="cuda")
    options = {"fp8.force": True, "fp8.gemm_backend": "library", "fx_graph_cache": False}
    torch_mm.rehearse.cache_clear()
    with (
        mock.patch.object(torch_mm.TorchCalls, "call", side_effect=RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")),
        pytest.warns(UserWarning, match="CUBLAS_STATUS_NOT_SUPPORTED"),
        torch.no_grad(),
    ):
        torch.testing.assert_close(torch.compile(model, backend="fp8", options=options)(x), model(x))


def assert_close_through_the_library(model, x, portable):
    torch.compiler.reset()
    options = {"fp8.force": True, "fp8.gemm_backend": "library", "fp8.strict": not portable, "fx_graph_cache": False}
    with without_our_lowering() if portable else contextlib.nullcontext():
        got = step(torch.compile(model, backend="fp8", options=options), model, x)
    assert_all_fp8()
    assert got[0].dtype == x.dtype
    assert_within_limits(got, in_fp64(model, x))


def experts(count, dtype):
    model = Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(count, 64, 48) / 8)
    return model.to("cuda", dtype), torch.randn(count, 21, 64, device="cuda", dtype=dtype, requires_grad=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fp8_inductor. Our own kernels")
@pytest.mark.parametrize("portable", [False, True], ids=["lowered", "portable"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_library_is_close_with_and_without_bias_and_in_a_batch(dtype, portable):
    for bias in (False, True):
        x = torch.randn(200, 256, device="cuda", dtype=dtype, requires_grad=True)
        assert_close_through_the_library(nn.Linear(256, 272, bias, "cuda", dtype), x, portable)
    assert_close_through_the_library(*experts(12, dtype), portable)


# Preloaded, this answers for cuBLASLt. Only torch's matmul is told of a version with no row scales.
OLD_CUBLAS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

size_t cublasLtGetVersion(void) {
    Dl_info caller = {0};
    dladdr(__builtin_return_address(0), &caller);
    if (caller.dli_fname && strstr(caller.dli_fname, "libtorch_cuda")) return 120800;
    size_t (*version)(void) = dlsym(dlopen(CUBLAS, RTLD_LAZY), "cublasLtGetVersion");
    return version();
}
"""
ON_CUTLASS = """
import sys, torch
from tests.kernels import test_library as tests

data, scale = torch.ones(32, 32, device="cuda").to(torch.float8_e4m3fn), torch.ones(32, 1, device="cuda")
with torch.profiler.profile() as profile:
    torch._scaled_mm(data, data.T, scale, scale.T, out_dtype=torch.bfloat16)
    torch.cuda.synchronize()
assert any("cutlass" in event.name for event in profile.events()), "torch did not take its CUTLASS path"
tests.test_the_library_is_close_with_and_without_bias_and_in_a_batch(getattr(torch, sys.argv[1]), sys.argv[2] == "True")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True], ids=["lowered", "portable"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_same_holds_on_the_cutlass_path(tmp_path, dtype, portable):
    source, built = tmp_path / "old_cublas.c", tmp_path / "old_cublas.so"
    source.write_text(f'#define CUBLAS "libcublasLt.so.{torch.version.cuda.split(".")[0]}"\n{OLD_CUBLAS}')
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", built, "-ldl"], check=True)
    environment = {**os.environ, "LD_PRELOAD": f"{built} {os.environ.get('LD_PRELOAD', '')}".strip()}
    command = [sys.executable, "-c", ON_CUTLASS, dtype, str(portable)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
