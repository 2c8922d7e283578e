"""Generates Inductor's CUDA code and builds each kernel for sm_90, on a machine with no GPU.

It makes the process believe in a card that is not there, so it runs as a program of its own:
`python -m tests.support.codegen NAME...` prints one line of JSON for each of `programs.PROGRAMS` named.
"""

import ast
import copy
import json
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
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
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import _recursive_post_grad_passes, _recursive_record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fp8_inductor.kernels import probe, specialized
from tests.support.running import Run, graphs_run_by

SM90 = GPUTarget("cuda", 90, 32)
CUDA = torch.device("cuda", 0)
SHARED_MEMORY = 227 * 1024


def pretend_hopper():
    card = types.SimpleNamespace(name="NVIDIA H200", major=9, minor=0, multi_processor_count=132, warp_size=32)
    vars(card).update(regs_per_multiprocessor=1 << 16, max_threads_per_multi_processor=2048, max_threads_per_block=1024)
    vars(card).update(total_memory=139 << 30, L2_cache_size=50 << 20, gcnArchName="", shared_memory_per_block=48 << 10)
    vars(card).update(shared_memory_per_block_optin=SHARED_MEMORY, shared_memory_per_multiprocessor=228 << 10)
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
    """The Python module that Inductor writes for a forward or backward graph."""
    module = _moved_to_cuda(module)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        _recursive_record_original_output_strides(module)
        view_to_reshape(module)
        _recursive_post_grad_passes(module, is_inference=False)
        graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value


def tuners(code):
    """Each kernel that the code defines, by name. Some versions hold a kernel's text in a string, and some inline."""
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    texts = [call.args[1].value for call in calls if ast.unparse(call.func) == "async_compile.triton"]
    modules = [PyCodeCache.load(text) for text in texts or [code.partition("async_compile.wait(")[0]]]
    return [(name, held) for each in modules for name, held in vars(each).items() if isinstance(held, CachingAutotuner)]


def needs(name, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    uses = [word for word in ("wgmma", "cp.async.bulk.tensor", "setmaxnreg") if word in kernel.asm["ptx"]]
    return {"name": name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack, "uses": uses}


def build(name, tuner):
    """Compiles each configuration of one kernel, and says what it needs."""
    meta, built = tuner.triton_meta, []
    for config in tuner.configs if name.startswith(("fp8_", "triton_tem")) else tuner.configs[:1]:
        program = ASTSource(tuner.fn, meta["signature"], {**meta["constants"], **config.kwargs}, meta["configs"][0])
        kernel = triton.compile(program, SM90, {"num_warps": config.num_warps, "num_stages": config.num_stages})
        built.append(needs(name, kernel))
    return built


def generated_code(run):
    """The code for each graph that `run` compiles. The graphs themselves run on the CPU, through the twins."""
    codes = []

    def prepare(module, graphs):
        codes.append(generate(module, module in graphs.backward))
        return Run(module, graphs.ran).run

    with graphs_run_by(prepare):
        run()
    return codes


def main(names):
    from tests.support.programs import PROGRAMS

    pretend_hopper()
    assert probe.specializes(torch.device("cpu")) and probe.specializes(CUDA)
    for name in names:
        case = PROGRAMS[name]
        with mock.patch.object(specialized, "build", wraps=specialized.build) as gluon:
            codes = generated_code(lambda case=case: case.run(*case.build()))
        kernels = [each for code in codes for pair in tuners(code) for each in build(*pair)]
        kernels += [needs("fp8_mm", specialized.build(*call.args)) for call in gluon.call_args_list]
        calls = [
            call
            for code in codes
            for call in re.findall(r"extern_kernels\.\w+|(?<=torch\.ops\.fp8_inductor\.)\w+(?=\.default\()", code)
        ]
        print(json.dumps({"name": name, "kernels": kernels, "calls": calls}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
