"""The `torch.compile` backend: Inductor, with our passes in its hooks."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_inductor import cache, debugging, reporting
from fp8_inductor.diff.watch import Watcher
from fp8_inductor.internals import (
    RestartAnalysis,
    SkipFrame,
    cached_backends,
    compile_fx,
    functorch_config,
    reset_cudagraph_trees,
)
from fp8_inductor.kernels.targets import detect
from fp8_inductor.options import Options, parse
from fp8_inductor.passes.inputs import describe_inputs
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.passes.records import GraphRecord

log = logging.getLogger("fp8_inductor")

_PORTABLE = (
    f"Our own kernels did not compile under torch {torch.__version__}, so FP8 runs on the library's matmuls and "
    "Inductor's kernels, which is slower."
)


def check_devices(module: fx.GraphModule, record: GraphRecord) -> None:
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [example for example in examples if isinstance(example, torch.Tensor) and example.dim() >= 2]
    cards = [detect(device) for device in {tensor.device for tensor in tensors if tensor.is_cuda}]
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and tensor.is_floating_point()]
    for card in cards:
        if not card.has_fp8:
            record.faults.append(
                f"{card.name} has no FP8 units that this backend can use, so the model runs under plain Inductor. "
                "FP8 needs an NVIDIA GPU of compute capability 8.9 or higher, such as an L40S, H100 or H200."
            )
        elif any(isinstance(tensor, torch.nn.Parameter) for tensor in on_cpu):
            record.faults.append(
                "Part of this model is on the CPU, and stays in high precision. "
                f"FP8 needs a GPU: move it to the {card.name}."
            )
    if on_cpu and not cards:
        record.notices.append("On the CPU, FP8 is emulated: the numerics are a GPU's, and it is slower than fp32.")


class Backend:
    compiler_name = "fp8"

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._used_cudagraphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        ours, inductor = parse(mode, options)
        # A reset forgets its backends, and a model that was wrapped before it does not remind Dynamo of them.
        cached_backends.setdefault(id(self), self)
        self._used_cudagraphs |= bool(inductor.get("triton.cudagraphs"))
        outlet = debugging.Outlet(ours)
        inputs = describe_inputs(module)
        key = cache.key(module, inputs, ours, inductor)
        failure: Exception | None = None
        compiled: Any
        # Our kernels first, then the portable path, and last plain Inductor.
        for portable in (False, True):
            chosen = replace(ours, gemm_backend="library", kernels="inductor") if portable else ours
            pipeline = (Watcher if outlet.is_open else Pipeline)(chosen, inputs)
            pipeline.portable, record, variant = portable, pipeline.record, key + "-portable" * portable
            check_devices(module, record)
            self._announce(record, ours)
            try:
                # A hit in AOTAutograd's cache would skip the passes, and leave no diff. Generated code is still cached.
                with functorch_config.patch({"enable_autograd_cache": False} if outlet.is_open else {}):
                    patches = {**inductor, **pipeline.hooks(variant, inductor)}
                    compiled = compile_fx(module, example_inputs, config_patches=patches)
            except (RestartAnalysis, SkipFrame):
                raise
            except Exception as error:
                if ours.strict or not pipeline.ran:
                    raise
                log.debug("Compiling the FP8 graph failed", exc_info=True)
                failure = failure or error
                continue
            if pipeline.ran:
                cache.save(variant, record)
            else:
                record = cache.load(variant) or _without_report(record)
            if failure:
                record.faults.append(f"{_PORTABLE} The cause: {_first_line(failure)}")
            break
        else:
            compiled = compile_fx(module, example_inputs, config_patches=inductor)
            _record_failure(record, _first_line(failure))
        reporting.compiled[key] = record
        self._announce(record, ours)
        log.info("%s", reporting.Report([record], first=list(reporting.compiled).index(key)))
        if isinstance(pipeline, Watcher):
            outlet.publish(key, pipeline.history)
        return compiled

    def _announce(self, record: GraphRecord, options: Options) -> None:
        if record.faults and options.strict:
            raise RuntimeError(f"{record.faults[0]} (This is an error because fp8.strict is set.)")
        for message in (*record.faults, *record.notices):
            if message not in self._said:
                self._said.add(message)
                warnings.warn(f"fp8_inductor: {message}", stacklevel=1)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reporting.reset()
        debugging.histories.clear()
        self._said.clear()
        if self._used_cudagraphs:
            reset_cudagraph_trees()


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _record_failure(record: GraphRecord, cause: str) -> None:
    record.faults.append(f"A graph runs under plain Inductor, because its FP8 form did not compile: {cause}")
    for row in record.matmuls:
        if row.fp8:
            row.fp8, row.reason, row.operands, row.kernel = False, f"the FP8 graph did not compile: {cause}", [], None


def _without_report(record: GraphRecord) -> GraphRecord:
    record.patterns = {}
    record.notices.append(
        "A graph came from a compile cache that holds no report for it, so its matmuls are not listed."
    )
    return record


backend = Backend()
