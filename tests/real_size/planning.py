"""Traces a layer once, and runs every pass on a copy of its graph for each set of options.

This is the only module of these tests that imports internals, the package's or torch's.
"""

import contextlib
import copy
import hashlib
import re
from unittest import mock

import torch
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx as inductor
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_map_only

from fp8_inductor.inspect.diff.snapshot import CODE
from fp8_inductor.inspect.kernel_text import fuse_and_watch
from fp8_inductor.kernels.ops import grouped_scaled_mm, grouped_weight_grad
from fp8_inductor.options import parse
from fp8_inductor.passes.graph.inputs import describe_inputs
from fp8_inductor.passes.hooks import autograd_settings
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.reporting.report import Report

_CPU = torch.device("cpu")


class _Traced(BaseException):
    """Ends a compile before code is generated. It is no Exception, so that the compiler's handlers let it through."""


class _Unwatched:
    """What `fuse_and_watch` needs of a watcher, without the snapshots, which are slow."""

    def watching(self, *_):
        return contextlib.nullcontext()


def _launches(graph):
    """Our kernels by name and with a digest of their source, and the FP8 matmuls that are left to Inductor."""
    for node in graph.nodes:
        for source in node.meta.get(CODE, ()):
            yield re.search(r"def (fp8_\w+)", source)[1], hashlib.sha256(source.encode()).hexdigest()[:8]
        if node.target in (grouped_scaled_mm, grouped_weight_grad):
            yield "grouped_scaled_mm", None
        elif getattr(node.target, "__name__", None) == "fp8_mm":
            yield "scaled_mm", None


class _Plan:
    """What the passes make of a layer's graphs under one set of options."""

    def __init__(self, options):
        self.options, self.inductor = parse(None, options)
        self.records, self.launches = [], {"forward": [], "backward": []}

    def add(self, inputs, traced, stages):
        """`stages` takes a graph through Inductor's joint passes, to its forward graph and its backward one, if any."""
        pipeline = Pipeline(self.options, inputs)
        module = _LazyGraphModule(traced, copy.deepcopy(traced.graph))  # It never runs, so it needs no Python code.
        module.meta.update(traced.meta)
        hooks = pipeline.hooks("", self.inductor)

        def partition_if_converted(joint, *args, **kwargs):
            """With no FP8 in it, a graph goes to the fuse pass whole."""
            converted = any(row.fp8 for row in pipeline.record.matmuls)
            return min_cut_rematerialization_partition(joint, *args, **kwargs) if converted else [joint]

        with (
            inductor_config.patch(hooks),
            autograd_settings(observed=True),
            mock.patch.object(inductor, "min_cut_rematerialization_partition", partition_if_converted),
        ):
            for phase, part in zip(self.launches, stages(module), strict=False):
                fuse_and_watch(_Unwatched(), self.options, part, (), is_backward=phase == "backward")
                part.graph.lint()
                self.launches[phase] += _launches(part.graph)
        pipeline.driver.finish()
        self.records.append(pipeline.record)

    def to_dict(self):
        return {
            **Report(self.records).to_dict(),
            "faults": [fault for record in self.records for fault in record.faults],
            "kernels": {phase: [name for name, _ in held] for phase, held in self.launches.items()},
            "digests": {phase: [digest for _, digest in held if digest] for phase, held in self.launches.items()},
        }


def _faked(layer, kwargs):
    """Puts fake CPU tensors in place of meta ones, in the layer itself and in the arguments that it returns."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor):
        if not tensor.is_meta:
            return tensor
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)

    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(fake(parameter), parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, fake(buffer))
    return tree_map_only(torch.Tensor, fake, kwargs)


def plans(layer, kwargs, train, options):
    """For each dict in `options`, the report's `to_dict()` with the launched kernels. It uses up the meta `layer`."""
    made = [_Plan(each) for each in options]
    partition = inductor.partition_fn

    def backend(module, example_inputs):
        inputs = describe_inputs(module)

        def plan_all(traced, stages):
            for plan in made:
                plan.add(inputs, traced, stages)
            raise _Traced

        def training(joint, *args, **kwargs):
            plan_all(joint, lambda graph: partition(graph, *args, **kwargs))

        def inference(forward, *_, **__):
            plan_all(forward, lambda graph: [inductor._recursive_joint_graph_passes(graph, input_device=_CPU)])

        with (
            mock.patch.multiple(inductor, partition_fn=training, compile_fx_forward=inference),
            functorch_config.patch(enable_autograd_cache=False),
            contextlib.suppress(_Traced),
        ):
            inductor.compile_fx(module, example_inputs)
        return module

    torch.compiler.reset()
    with torch.set_grad_enabled(train):
        torch.compile(layer, backend=backend, dynamic=False)(**_faked(layer, kwargs))
    return [plan.to_dict() for plan in made]
