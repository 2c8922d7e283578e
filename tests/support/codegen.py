"""Generates Inductor's CUDA code and builds each kernel for sm_90, on a machine with no GPU.

It makes the process believe in a card that is not there, so it runs as a program of its own:
`python -m tests.support.codegen` reads names from `CASES` or `real_widths`, and answers each with one line of JSON.
"""

import ast
import collections
import contextlib
import copy
import json
import re
import sys
import traceback
import types
from dataclasses import replace
from unittest import mock

import torch
import torch._inductor.codegen.triton
import torch._inductor.runtime.triton_helpers
import torch._inductor.scheduler
import torch._inductor.utils
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor.codecache import CudaKernelParamCache, PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import _recursive_post_grad_passes, _recursive_record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, config_to_dict
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fp8_inductor.kernels.launch import gluon
from fp8_inductor.kernels.matmul import lowering, probe
from fp8_inductor.passes.lower import fuse, portable
from tests.support import real_widths
from tests.support.building import AS_INDUCTOR, SHARED_MEMORY, needs, needs_of_built
from tests.support.programs import PROGRAMS, Case, Lambda, linear, swiglu_block, tokens
from tests.support.running import Run, graphs_run_by

SM90 = GPUTarget("cuda", 90, 32)
CUDA = torch.device("cuda", 0)


def one_linear(dtype):
    return linear(48, 80, False).to(dtype), [tokens(150, 48).detach().to(dtype).requires_grad_()]


def gelu_mlp():
    parts = {"norm": torch.nn.LayerNorm(80), "up": linear(80, 160), "down": linear(160, 80)}
    gelu = torch.nn.GELU("tanh")
    return Lambda(lambda m, x: x + m.down(gelu(m.up(m.norm(x)))), **parts), [tokens(2, 75, 80)]


def twelve_matrices():
    return Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(12, 48, 32)), [tokens(12, 21, 48)]


def two_kinds_of_scale():
    """Two matmuls of one shape. The first has a scale for each row, and the second, under a bound, has one for all."""
    model = Lambda(lambda m, x: m.fc1(m.fc0(x).tanh()), fc0=linear(32, 32), fc1=linear(32, 32))
    return model, [torch.randn(30, 32)]


def masked_experts():
    """Backward makes the weight gradient's tokens again, and transposes them."""

    def forward(m, x, ends):
        hidden = torch.nn.functional.rms_norm(x, [16])[torch.arange(48) // 3]
        hidden = hidden.masked_fill((torch.arange(48) >= ends[-1])[:, None], 0)
        return torch.nn.functional.grouped_mm(hidden, m.w, offs=ends)

    ends = torch.tensor([5, 41], dtype=torch.int32)
    return Lambda(forward, w=torch.randn(2, 16, 160)).bfloat16(), [torch.randn(16, 16).bfloat16(), ends]


class _Inference(Case):
    @torch.no_grad()
    def run(self, model, inputs):
        torch.compiler.reset()
        torch.compile(model, backend="fp8", options={"fp8.strict": True, "fp8.force": True, **self.options})(*inputs)


_LIBRARY, _TUNED = {"fp8.gemm_backend": "library"}, {"max_autotune": True}
_PORTABLE = {**_LIBRARY, "fp8.kernels": "inductor"}
_BOUNDED = {"fp8.bounds": {"fc1": {"input": 1.0}}}
_HALF, _FLOAT = (Case(lambda dtype=dtype: one_linear(dtype)) for dtype in (torch.float16, torch.float32))
CASES = PROGRAMS | {
    "library_float16": replace(_HALF, options=_LIBRARY),
    "library_float32": replace(_FLOAT, options=_LIBRARY),
    "library_batch": Case(twelve_matrices, options=_LIBRARY),
    "library_batch_dynamic": Case(twelve_matrices, options=_LIBRARY, dynamic=True),
    "portable_float16": replace(_HALF, options=_PORTABLE),
    "portable_float32": replace(_FLOAT, options=_PORTABLE),
    "portable_batch": Case(twelve_matrices, options=_PORTABLE, dynamic=True),
    "tuned_float16": replace(_HALF, options=_TUNED),
    "tuned_float32": replace(_FLOAT, options=_TUNED),
    "deterministic": replace(_HALF, options={**_TUNED, "deterministic": True, "fp8.swizzle": [2, 8]}),
    "cpp_wrapper": Case(swiglu_block, options={"fp8.scaling": "proven", "cpp_wrapper": True}),
    "cpp_wrapper_template": replace(_HALF, options={"fp8.gemm_backend": "triton", "cpp_wrapper": True}),
    "experts_wgrad_in_bf16": Case(masked_experts, options={"fp8.roles": ["forward", "dgrad"]}),
    "shared_source": _Inference(two_kinds_of_scale, options={**_BOUNDED, "fp8.target": "h200"}),
    # Its epilogues are in this half. `padded_dynamic` has the other half's kernels.
    "gelu_block_dynamic": replace(PROGRAMS["gelu_block_dynamic"], build=gelu_mlp),
}


def pretend_hopper():
    card = types.SimpleNamespace(name="NVIDIA H200", major=9, minor=0, multi_processor_count=132, warp_size=32)
    vars(card).update(regs_per_multiprocessor=1 << 16, max_threads_per_multi_processor=2048, max_threads_per_block=1024)
    vars(card).update(total_memory=139 << 30, L2_cache_size=50 << 20, gcnArchName="", shared_memory_per_block=48 << 10)
    vars(card).update(shared_memory_per_block_optin=SHARED_MEMORY[90], shared_memory_per_multiprocessor=228 << 10)
    driver = types.SimpleNamespace()
    answers = [
        (driver, {"get_current_target": SM90, "get_current_device": 0, "get_current_stream": 0}),
        (torch.cuda, {"get_device_properties": card, "get_device_capability": (9, 0), "current_device": 0}),
        (CudaInterface, {"get_device_properties": card, "get_compute_capability": 90, "current_device": 0}),
        (CudaInterface.Worker, {"get_device_properties": card}),
        (torch.utils._triton, dict.fromkeys(["has_triton", "has_triton_stable_tma_api"], True)),
        (torch._inductor.scheduler, {"has_triton": True}),
        (torch._inductor.runtime.triton_helpers, {"set_driver_to_gpu": None}),
        (torch._inductor.codegen.triton, {"has_triton_stable_tma_api": True}),
        (torch._inductor.utils, {"get_max_num_sms": 132, "get_num_sms": 132}),
    ]
    for owner, values in answers:
        for name, answer in values.items():
            function = lambda *_, answer=answer, **__: answer  # noqa: E731
            setattr(owner, name, staticmethod(function) if isinstance(owner, type) else function)
    triton.runtime.driver.set_active(driver)


def _moved_to_cuda(module):
    moved = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in moved.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
        node.meta.pop("eager_input_vals", None)
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(torch.Tensor, _fake_on_cuda, node.meta["val"])
    return moved


def _fake_on_cuda(tensor):
    with tensor.fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)


def generate(module, is_backward):
    """The module that Inductor writes for a forward or backward graph."""
    module = _moved_to_cuda(module)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        _recursive_record_original_output_strides(module)
        view_to_reshape(module)
        _recursive_post_grad_passes(module, is_inference=False)
        options = {"is_backward": is_backward, "cpp_wrapper": torch._inductor.config.cpp_wrapper}
        graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env, **options)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value


def tuners(code):
    """Each kernel that the code defines, by name. Some versions hold a kernel's text in a string, and some inline."""
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    texts = [call.args[1].value for call in calls if ast.unparse(call.func) == "async_compile.triton"]
    modules = [PyCodeCache.load(text) for text in texts or [code.partition("async_compile.wait(")[0]]]
    return [(name, held) for each in modules for name, held in vars(each).items() if isinstance(held, CachingAutotuner)]


_assembled = set()  # the kinds of kernel, and the operations, that ptxas has seen


def build(name, tuner):
    """What one kernel needs. It goes all the way through ptxas if its kind, or one of its operations, is new."""
    meta, config = tuner.triton_meta, tuner.configs[0]
    program = ASTSource(tuner.fn, meta["signature"], {**meta["constants"], **config.kwargs}, meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, **AS_INDUCTOR}
    kind = re.match(r"triton_\w{3}|[a-z8_]*[a-z]", name)[0]
    if not kind.startswith(("fp8_", "triton_tem")) and "fp8" not in str(meta["signature"]):
        return {"name": name, "shared": 0, "scratch": 0}  # Inductor's own, with nothing of ours in it
    found = needs(program, 90, options)
    if not _assembled.issuperset(traits := [kind, *found["operations"]]):
        assert needs_of_built(triton.compile(program, SM90, options)) == found
        _assembled.update(traits)
    return {"name": name, "choices": len(tuner.configs), **found}


@contextlib.contextmanager
def no_launches(kernels):
    """A C++ wrapper learns each kernel's needs by running it. Here they come from compiling it."""
    known = {}

    def learn(wrapper):
        for _, tuner in tuners(wrapper.kernel_autotune_defs.getvalue()):
            meta, name = tuner.inductor_meta, tuner.inductor_meta["kernel_name"]
            kernels.append(build(name, tuner))
            passed = [each.name for each in tuner.fn.params if not each.is_constexpr]
            known[name] = collections.defaultdict(str, inductor_meta=meta, triton_meta=tuner.triton_meta)
            known[name] |= {"call_args": passed, "def_args": passed + meta.get("extra_launcher_args", [])}
            known[name] |= {"config": config_to_dict(tuner.configs[0]), "global_scratch": kernels[-1]["scratch"]}

    with (
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", learn),
        mock.patch.object(CudaKernelParamCache, "get", known.get),
        # Freed objects may share an address. Here they always do.
        mock.patch("torch._inductor.codegen.cpp_wrapper_cpu.id", lambda _: 0, create=True),
        torch._inductor.config.patch({"triton.autotune_at_compile_time": True}),
    ):
        yield


def generated_code(run):
    """The code for each graph that `run` compiles. The graphs themselves run on the CPU, through the references."""
    codes = []

    def prepare(module, graphs):
        codes.append(generate(module, module in graphs.backward))
        return Run(module, graphs.ran).run

    with graphs_run_by(prepare):
        run()
    return codes


def spell_out_all(graph, *_, **__):
    portable.spell_out(graph)


def describe(name):
    case = CASES[name]
    kernels, timed, in_cpp = [], [], case.options.get("cpp_wrapper")

    def take_the_first(name, choices, inputs, layout):
        timed.append([type(choice).__name__ for choice in choices])
        return choices[0].output_node()

    with (
        mock.patch.object(gluon, "build", wraps=gluon.build) as builds,
        mock.patch.object(lowering, "autotune", take_the_first),
        mock.patch.object(fuse, "fuse", spell_out_all if name.startswith("portable") else fuse.fuse),
        no_launches(kernels) if in_cpp else contextlib.nullcontext(),
    ):
        codes = generated_code(lambda: case.run(*case.build()))
    kernels += [] if in_cpp else [build(*pair) for code in codes for pair in tuners(code)]
    kernels += [{"name": "fp8_mm", **needs_of_built(gluon.build(*call.args))} for call in builds.call_args_list]
    calls = re.findall(r"extern_kernels\.\w+|(?<=torch\.ops\.fp8_inductor\.)\w+(?=\.default\()", "".join(codes))
    return {"kernels": kernels, "calls": calls, "timed": timed, "codes": codes}


def main(names):
    triton.knobs.compilation.disable_line_info = True
    pretend_hopper()
    assert probe.specializes(torch.device("cpu")) and probe.specializes(CUDA)
    for name in names:
        try:
            found = describe(name) if name in CASES else {"kernels": real_widths.sample(name)}
        except Exception:
            found = {"error": traceback.format_exc()}
        print(json.dumps({"name": name, **found}), flush=True)


if __name__ == "__main__":
    main(line.strip() for line in sys.stdin)
