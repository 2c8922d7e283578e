"""Inductor's CUDA code for each kind of kernel is generated, and built for sm_90, with no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import PROGRAMS

pytestmark = [pytest.mark.internals, pytest.mark.xdist_group("codegen")]

SHARED_MEMORY = 227 * 1024
# These add no kind of kernel to the others'.
REPEATS = ("gelu_block", "gelu_block_rowwise", "gelu_block_proven", "gelu_block_tensorwise", "swiglu_block_exact")
REPEATS += ("swiglu_block", "chunked_rows", "siblings", "siblings_tensorwise")
NAMES = [name for name in PROGRAMS if name not in REPEATS]


@pytest.fixture(scope="module")
def built():
    command = [sys.executable, "-m", "tests.support.codegen", *NAMES]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {each["name"]: each for each in map(json.loads, done.stdout.splitlines())}


def kernels(program, prefix):
    return [kernel for kernel in program["kernels"] if kernel["name"].startswith(prefix)]


@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_builds_and_fits_the_card(built, name):
    assert all(kernels(built[name], prefix) for prefix in PROGRAMS[name].kernels)
    assert max(kernel["shared"] for kernel in built[name]["kernels"]) <= SHARED_MEMORY
    assert set(built[name]["calls"]) <= {"extern_kernels._scaled_mm", "launch"}  # no twin is left to run


@pytest.mark.parametrize("name", ["template", "template_dynamic", "experts"])
def test_the_template_uses_the_tensor_cores_and_tma(built, name):
    templates = kernels(built[name], "triton_tem")
    assert len(templates) >= 3 and "extern_kernels._scaled_mm" not in built[name]["calls"]
    assert all({"wgmma", "cp.async.bulk.tensor"} <= set(kernel["uses"]) for kernel in templates)


@pytest.mark.parametrize("name", ["library", "experts_library"])
def test_the_library_can_run_every_matmul(built, name):
    assert built[name]["calls"].count("extern_kernels._scaled_mm") >= 3
    assert not kernels(built[name], ("triton_tem", "fp8_mm", "fp8_stream"))


def test_epilogues_are_warp_specialised(built):
    matmuls = kernels(built["gelu_block_bfloat16"], "fp8_mm")
    assert len(matmuls) >= 2 and all("setmaxnreg" in kernel["uses"] for kernel in matmuls)


def test_two_programs_of_a_gated_epilogue_share_a_multiprocessor(built):
    matmuls = [kernel for kernel in kernels(built["swiglu_block_proven"], "fp8_mm") if "sum" not in kernel["name"]]
    plain = [kernel for kernel in matmuls if "setmaxnreg" not in kernel["uses"]]
    assert plain and all(2 * kernel["shared"] <= SHARED_MEMORY for kernel in plain)
