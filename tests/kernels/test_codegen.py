"""Inductor's CUDA code for each kind of kernel is generated, and built for sm_90, with no GPU."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.building import SHARED_MEMORY
from tests.support.programs import PROGRAMS
from tests.support.real_widths import SAMPLES
from tests.support.tiers import sampled

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("codegen")]

# These add no kind of kernel to the others'.
REPEATS = ("gelu_block", "gelu_block_rowwise", "gelu_block_proven", "gelu_block_tensorwise", "swiglu_block_exact")
REPEATS += ("swiglu_block", "chunked_rows", "siblings", "siblings_tensorwise")
NAMES = [name for name in PROGRAMS if name not in REPEATS]

QUICK = {"template_dynamic", "library"}
# One program for each way into Inductor's lowering, and the kernels that come nearest to filling shared memory.
INTERNALS = QUICK | {"sigmoid_linear_bfloat16", "few_tokens_stored", "library_batch_dynamic", "portable_float16"}
INTERNALS |= {"swiglu_14336-bfloat16", "templates"}


def programs(names):
    return sampled(names, QUICK.intersection(names), INTERNALS.intersection(names))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Builds a program when it is first asked for, in one process for the whole file."""
    log, command = tmp_path_factory.mktemp("codegen") / "stderr", [sys.executable, "-m", "tests.support.codegen"]
    options = {"cwd": Path(__file__).parents[2], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    @functools.cache
    def built(name):
        print(name, file=builder.stdin, flush=True)
        answer = builder.stdout.readline()
        assert answer, log.read_text()[-3000:]
        found = json.loads(answer)
        assert "error" not in found, found["error"]
        return found

    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **options) as builder:
        yield built


# Our grouped ops, and the matmuls of adapters and of attention, which stay out of FP8.
OTHER_CALLS = {
    "routed_experts": {"grouped_scaled_mm", "grouped_weight_grad"},
    "adapted": {"extern_kernels.mm", "extern_kernels.addmm"},
    "adapted_siblings": {"extern_kernels.mm"},
    "stacked_heads": {"extern_kernels.bmm"},
}


def kernels(program, prefix):
    return [kernel for kernel in program["kernels"] if kernel["name"].startswith(prefix)]


@pytest.mark.parametrize("name", programs(NAMES))
def test_every_kernel_builds_and_fits_the_card(built, name):
    assert all(kernels(built(name), prefix) for prefix in PROGRAMS[name].kernels)
    assert max(kernel["shared"] for kernel in built(name)["kernels"]) <= SHARED_MEMORY[90]
    # No op is left to run as its reference.
    in_fp8 = {"extern_kernels._scaled_mm", "each_scaled_mm", "block_scaled_mm"}
    assert set(built(name)["calls"]) - in_fp8 <= OTHER_CALLS.get(name, set())


@pytest.mark.internals
def test_a_weight_gradient_in_bf16_gets_its_tokens_down_the_columns(built):
    backward = built("experts_wgrad_in_bf16")["codes"][-1]
    assert "empty_strided_cuda((16, 48), (1, 16)" in backward and "_grouped_mm(" in backward


@pytest.mark.parametrize("name", programs(["template", "template_dynamic", "experts"]))
def test_the_template_uses_the_tensor_cores_and_tma(built, name):
    templates = kernels(built(name), "triton_tem")
    wanted = {"ttng.warp_group_dot", "ttng.async_tma_copy_global_to_local"}
    assert len(templates) >= 3 and "extern_kernels._scaled_mm" not in built(name)["calls"]
    assert all(wanted <= set(kernel["operations"]) for kernel in templates)


@pytest.mark.parametrize(
    "name", programs(["library", "experts_library", "library_batch", "library_batch_dynamic", "portable_batch"])
)
def test_the_library_can_run_every_matmul(built, name):
    assert built(name)["calls"] == ["extern_kernels._scaled_mm" if name == "library" else "each_scaled_mm"] * 3
    assert not kernels(built(name), ("triton_tem", "fp8_mm", "fp8_stream"))


def test_block_scales_go_to_the_librarys_kernel_for_them(built):
    assert built("stored_blocks")["calls"] == ["block_scaled_mm"] * 4


def test_epilogues_are_warp_specialised(built):
    matmuls = kernels(built("gelu_block_bfloat16"), "fp8_mm")
    assert len(matmuls) >= 2 and all("ttg.warp_specialize" in kernel["operations"] for kernel in matmuls)


def test_two_programs_of_a_gated_epilogue_share_a_multiprocessor(built):
    matmuls = [kernel for kernel in kernels(built("swiglu_block_proven"), "fp8_mm") if "sum" not in kernel["name"]]
    plain = [kernel for kernel in matmuls if "ttg.warp_specialize" not in kernel["operations"]]
    assert plain and all(2 * kernel["shared"] <= SHARED_MEMORY[90] for kernel in plain)


@pytest.mark.internals
def test_each_launch_keeps_its_own_constants(built):
    code = "".join(built("shared_source")["codes"])
    assert len(set(re.findall(r"(fp8_stream\w*)\.run\(", code))) == 2
    assert set(re.findall(r"'A_STEP': (\d)", code)) == {"0", "1"}


def library_calls(program):
    """The tensors that each call passes, with a matrix's or a vector's shape where the code spells it."""
    lines = re.findall(r"extern_kernels\._scaled_mm\((.*?), out_dtype", "".join(program["codes"]))
    return [re.findall(r"reinterpret_tensor\(\w+, (\([^)]*\))|\bbuf\d+", line) for line in lines]


@pytest.mark.parametrize("name", programs(["library_float16", "tuned_float16", "portable_float16"]))
def test_fp16_with_row_scales_gets_a_bias(built, name):
    # Forward and the input's gradient have row scales. The weight's gradient has one scale for each operand.
    assert sorted(map(len, library_calls(built(name)))) == [4, 5, 5]


@pytest.mark.parametrize("name", programs(["library_float32", "portable_float32"]))
def test_fp32_never_gives_the_library_row_scales(built, name):
    calls = library_calls(built(name))
    assert len(calls) == 3 and all(call[2:] == ["", ""] for call in calls)


@pytest.mark.internals_sample
@pytest.mark.parametrize(("name", "offered"), [("tuned_float16", True), ("tuned_float32", False)])
def test_the_autotuner_is_offered_the_library_only_where_one_call_is_right(built, name, offered):
    assert ["ExternKernelCaller" in choices for choices in built(name)["timed"]] == [offered] * 2


@pytest.mark.internals
def test_deterministic_mode_times_nothing(built):
    def most_choices(name):
        return max(kernel["choices"] for kernel in kernels(built(name), "fp8_"))

    assert built("tuned_float16")["timed"] and most_choices("tuned_float16") > 1
    assert not built("deterministic")["timed"] and most_choices("deterministic") == 1


@pytest.mark.internals
@pytest.mark.parametrize(
    ("name", "kinds"), [("cpp_wrapper", [r"fp8_mm_\d", "fp8_mm_sum"]), ("cpp_wrapper_template", ["triton_tem"])]
)
def test_the_cpp_wrapper_gives_every_program_its_scratch(built, name, kinds):
    users = [kernel for kernel in built(name)["kernels"] if kernel["scratch"]]
    assert all(any(re.match(kind, kernel["name"]) for kernel in users) for kind in kinds)
    sizes = re.findall(r"global_scratch\w+_size\[\] = \{(.*)\};", "".join(built(name)["codes"]))
    found = [re.fullmatch(r"(?:static_cast<int64_t>\()?(\d+)(?:\)|LL) \* grid_0 \* grid_1 \* grid_2", s) for s in sizes]
    assert all(found) and sorted(int(each[1]) for each in found) == sorted(kernel["scratch"] for kernel in users)


@pytest.mark.internals
@pytest.mark.parametrize("name", ["cpp_wrapper", "cpp_wrapper_template"])
def test_the_cpp_wrapper_declares_each_array_before_it_is_used(built, name):
    for code in built(name)["codes"]:
        first = {}
        for array, declares in re.findall(r"\b(int_array_\d+)(\[\] =|=nullptr)?", code):
            first.setdefault(array, declares)
        assert first and [array for array, declares in first.items() if not declares] == []


@pytest.mark.parametrize("name", programs([*SAMPLES, "templates"]))
def test_kernels_at_real_sizes_fit_each_card(built, name):
    found = built(name)["kernels"]
    assert {kernel["sm"] for kernel in found} == ({90} if name == "templates" else set(SHARED_MEMORY))
    assert [kernel for kernel in found if kernel["shared"] > SHARED_MEMORY[kernel["sm"]]] == []
    assert [kernel for kernel in found if max(kernel["grid"][1:], default=1) > 65535] == []


@pytest.mark.internals
def test_hopper_keeps_its_deep_pipelines(built):
    wide = [kernel for kernel in kernels(built("swiglu_14336-bfloat16"), "fp8_rows") if kernel["shared"] > 100 << 10]
    assert {(kernel["sm"], kernel["STAGES"]) for kernel in wide} == {(90, 3), (100, 3)}
