"""The `torch.compile` backend: Inductor, with our passes in its hooks."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fp8_inductor import cache
from fp8_inductor.fallback import Compilation
from fp8_inductor.inspect import debugging
from fp8_inductor.inspect.diff.watch import Watcher
from fp8_inductor.internals import cached_backends, reset_cudagraph_trees, substituted
from fp8_inductor.kernels.cards.targets import detect
from fp8_inductor.options import Options, parse
from fp8_inductor.passes.graph.inputs import describe_inputs
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.reporting import report as reporting
from fp8_inductor.reporting.records import GraphRecord

log = logging.getLogger("fp8_inductor")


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
        outlet = debugging.DebugOutput(ours)
        inputs = describe_inputs(module)
        key = cache.key(module, inputs, ours, inductor)
        pipelines = []

        def start(chosen: Options) -> Pipeline:
            pipelines.append((Watcher if outlet.is_open else Pipeline)(chosen, inputs))
            check_devices(module, pipelines[-1].record)
            self._announce(pipelines[-1].record, ours)
            return pipelines[-1]

        compilation = Compilation(key, inductor, start, lambda record: self._announce(record, ours))
        compiled, record = compilation.run(module, example_inputs, ours)
        if substituted:
            record.notices.append(f"This torch has no {' or '.join(substituted)}. FP8 runs all the same.")
        reporting.compiled[key] = record
        self._announce(record, ours)
        log.info("%s", reporting.Report([record], first=list(reporting.compiled).index(key)))
        if isinstance(pipelines[-1], Watcher):
            outlet.publish(key, pipelines[-1].history)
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


backend = Backend()
