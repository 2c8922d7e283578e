"""Everything that is measured about one contender on one workload."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.profiler import DeviceType, ProfilerActivity, profile

from bench.card import Card
from bench.contenders import Contender
from bench.workloads import Workload

KINDS = ("matmul", "attention", "fp8_overhead", "other")
COOLING_S = 0.3  # Or a contender's kernels run at the clock that the one before it left behind.
TOP_KERNELS = 40
MOST_STEPS = 500


def kind_of(kernel: str) -> str:
    """Sort a kernel by its name. Casts that Inductor generates, torchao's among them, count as "other"."""
    name = kernel.lower()
    if name.startswith(("fp8_mm", "fp8_stream", "streamed", "fp8_grouped_mm", "fp8_grouped_wgrad", "triton_tem")):
        return "matmul"
    if name == "fp8_attention":
        return "attention"
    if name.startswith("fp8_"):
        return "fp8_overhead"
    # Inductor names its kernels after the ops around them, and cuDNN also runs convolutions.
    if name.startswith("triton_") or any(word in name for word in ("nchw", "nhwc", "convolve")):
        return "other"
    if any(word in name for word in ("flash", "sdpa", "fmha", "cudnn")):
        return "attention"
    if any(word in name for word in ("nvjet", "gemm", "gemv", "cutlass", "cublas", "matmul")):
        return "matmul"
    return "other"


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float | None:
    """The L2 error of several (result, reference) pairs taken as one vector. None if it is not finite."""
    squares = [torch.stack([(got.float() - want).norm(), want.float().norm()]).square() for got, want in pairs]
    difference, reference = torch.stack(squares).sum(0)
    error = (difference / reference).sqrt().item()
    return error if math.isfinite(error) else None


def stored_bytes(tensor: Tensor) -> int:
    """A tensor subclass, such as torchao's weight, takes the size of the tensors inside it."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


class Timed(Protocol):
    card: Card
    fewest: int  # steps in a round
    profiled: int

    def once(self) -> Tensor: ...

    def repeat(self, count: int) -> None: ...

    def rest(self) -> None: ...


class Step:
    """A workload's model and data, which are the same each time they are built."""

    fewest, profiled = 10, 10

    def __init__(self, workload: Workload, contender: Contender, card: Card) -> None:
        self.train, self.card = workload.train, card
        self.cuda_graphs = workload.cuda_graphs and card.is_cuda and contender.backend is not None
        torch.manual_seed(0)
        with torch.device(card.device):
            self.model: nn.Module = workload.build(workload.shape).bfloat16().train(workload.train)
            self.input = torch.randn(workload.shape, dtype=torch.bfloat16)
        self.input.requires_grad_(workload.train and not workload.images)
        if contender.convert:
            contender.convert(self.model, workload)
        self.leaves = [self.input, *self.model.parameters()] if workload.train else []
        self.grad_output: Tensor | None = None
        self.function: Callable[[Tensor], Tensor] = contender.compile(self.model, self.cuda_graphs)

    def clear(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def forward(self) -> Tensor:
        self.clear()
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(self.train):
            return self.function(self.input)

    def backward(self, output: Tensor) -> None:
        if self.grad_output is None:
            generator = torch.Generator(output.device).manual_seed(1)
            self.grad_output = torch.randn(output.shape, dtype=output.dtype, device=output.device, generator=generator)
        output.backward(self.grad_output)

    def once(self) -> Tensor:
        output = self.forward()
        if self.train:
            self.backward(output)
        return output

    def repeat(self, count: int) -> None:
        for _ in range(count):
            self.once()

    def rest(self) -> None:
        """Give the other processes all the memory that is not needed between steps."""
        self.clear()
        self.card.release_memory()


def prepare(workload: Workload, contender: Contender, card: Card) -> tuple[Step, dict[str, Any]]:
    """Compile the step and check it. Returns it with the figures that need no clock."""
    if contender.backend == "fp8":
        from fp8_inductor.reporting import report as reporting

        reporting.compiled.clear()  # The report is to cover this workload alone.
    step = Step(workload, contender, card)
    skips_before = cuda_graphs_skipped() if step.cuda_graphs else 0
    step.rest()
    began, waited = time.perf_counter(), card.waited_s
    step.once()
    card.synchronize()
    waited = card.waited_s - waited
    facts: dict[str, Any] = {"compile_s": time.perf_counter() - began - waited, "waited_to_tune_s": waited}
    if step.cuda_graphs:
        step.repeat(2)  # The first call warms up, the second records and the third replays.
        facts["cuda_graphs_skipped"] = cuda_graphs_skipped() - skips_before
    step.rest()
    facts["weight_bytes"] = sum(stored_bytes(tensor) for tensor in step.model.state_dict().values())
    if contender.backend == "fp8":
        facts["matmuls"] = summarize_matmuls(reporting.report().to_dict()["matmuls"])

    # Checking comes after compiling, which has loaded the libraries: that would take most of the turn.
    eager = Step(workload, Contender(None), card)
    with card.alone():
        if step.train and card.is_cuda and not step.cuda_graphs:
            facts["saved_bytes"] = bytes_kept_for_backward(step)
        facts["error"] = errors(step, eager)
    eager.clear()
    del eager
    gc.collect()
    step.rest()
    return step, facts


def cuda_graphs_skipped() -> int:
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]


def summarize_matmuls(matmuls: list[dict[str, Any]]) -> dict[str, Any]:
    left_alone: dict[str, list[str]] = {}
    for matmul in matmuls:
        if not matmul["fp8"]:
            left_alone.setdefault(matmul["reason"], []).append(f"{matmul['module']} {matmul['role']}")
    return {"total": len(matmuls), "fp8": sum(matmul["fp8"] for matmul in matmuls), "left_alone": left_alone}


def bytes_kept_for_backward(step: Step) -> int:
    """What forward leaves allocated, apart from its output."""
    step.clear()
    before = torch.cuda.memory_allocated()
    output = step.forward()
    return max(0, torch.cuda.memory_allocated() - before - output.nbytes)


def errors(step: Step, eager: Step) -> dict[str, float | None]:
    expected = eager.once().detach()
    found = {"output": relative_error([(step.once().detach(), expected)])}
    if step.train:
        found["weight_grad"] = relative_error(
            (gradient(step.model.get_parameter(name)), parameter.grad)
            for name, parameter in eager.model.named_parameters()
            if parameter.grad is not None
        )
    if eager.input.grad is not None:
        found["input_grad"] = relative_error([(gradient(step.input), eager.input.grad)])
    return found


def gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def time_round(step: Timed, seconds: float) -> dict[str, float]:
    """Milliseconds per step when steps run back to back, and those that the host takes to launch one."""
    card = step.card
    host_s, whole_s = [], []
    gc.disable()  # One full collection of a compiler's heap would outlast the round.
    try:
        with card.alone():
            # The host is timed on an empty queue, since a full one would make it wait for the device.
            for _ in range(min(4, step.fewest)):
                began = time.perf_counter()
                step.once()
                host_s.append(time.perf_counter() - began)
                card.synchronize()
                whole_s.append(time.perf_counter() - began)
            count = min(max(round(seconds / min(whole_s)), step.fewest), MOST_STEPS)
            step.repeat(count // 4)
            ms = card.elapsed_ms(lambda: step.repeat(count)) / count
            step.rest()
    finally:
        gc.enable()
    return {"ms": ms, "host_ms": statistics.median(host_s[1:]) * 1e3}


def profile_kernels(step: Timed) -> dict[str, Any]:
    """Kernel time per step; on the CPU, operators stand in. Launches stay slower afterwards, so this comes last."""
    card = step.card
    # The profiler is slow to start and to stop, and does both outside the turn.
    with profile(activities=[ProfilerActivity.CUDA if card.is_cuda else ProfilerActivity.CPU]) as trace, card.alone():
        time.sleep(COOLING_S * card.is_cuda)
        step.repeat(step.profiled)
        card.synchronize()
        step.rest()
    kernels = []
    for event in trace.key_averages():
        if card.is_cuda and (event.device_type != DeviceType.CUDA or event.is_user_annotation):
            continue
        us = event.device_time_total if card.is_cuda else event.self_cpu_time_total
        per_step = {"ms": us / 1e3 / step.profiled, "count": event.count / step.profiled}
        kernels.append({"name": event.key[:160], "kind": kind_of(event.key), **per_step})
    if not kernels:
        raise RuntimeError("the profiler recorded no kernels")
    kernels.sort(key=lambda kernel: -kernel["ms"])
    split = {kind: sum(kernel["ms"] for kernel in kernels if kernel["kind"] == kind) for kind in KINDS}
    return {
        "kernel_ms": {"total": sum(split.values()), **split},
        "launches": sum(kernel["count"] for kernel in kernels),
        "kernels": kernels[:TOP_KERNELS],
    }
