"""Runs the fuse pass for a GPU that need not be there, and has each of our kernels write its source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fp8_inductor.inspect.diff.snapshot import CODE
from fp8_inductor.inspect.diff.watch import Watcher
from fp8_inductor.inspect.replica import boxed
from fp8_inductor.kernels.cards.targets import TARGETS, Target
from fp8_inductor.kernels.codegen.program import Extent, Layout
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.nodes import extent, value
from fp8_inductor.passes.lower.fuse import fuse
from fp8_inductor.passes.plan.devices import target_for


@dataclass(frozen=True)
class _Buffer(Layout):
    dtype: torch.dtype


class _SourceRecorder:
    """A launcher whose tensors are only layouts, and whose launches only note the source."""

    tune = False
    specializes = False  # Whether Gluon can be used takes a real card to find out.

    def __init__(self, target: Target) -> None:
        self.multiprocessors, self.shared_memory = target.multiprocessors, target.shared_memory
        self.sources: list[str] = []

    def layout(self, tensor: Layout) -> Layout:
        return tensor

    def empty(self, shape: Sequence[Extent], dtype: torch.dtype) -> Layout:
        strides: list[Extent] = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return _Buffer(tuple(shape), tuple(strides[: len(shape)]), True, dtype)

    def launch(self, source: str, *_: Any, **__: Any) -> None:
        self.sources.append(source)

    launch_specialized = launch


def _layout(tensor: torch.Tensor) -> Layout:
    start = extent(tensor.storage_offset()) * tensor.itemsize
    return _Buffer(tuple(map(extent, tensor.shape)), tuple(map(extent, tensor.stride())), start % 16 == 0, tensor.dtype)


def fuse_and_watch(
    watcher: Watcher, options: Options, module: fx.GraphModule, _: Sequence[Any], is_backward: bool = False, **__: Any
) -> Callable[..., Any]:
    """Stands in for Inductor's compile of a forward or backward graph."""
    graph = module.graph

    def card(device: torch.device) -> Target:
        return target_for(device, options) or TARGETS["h100"]

    with watcher.watching("fuse", graph, "backward" if is_backward else "forward"):
        fuse(graph, card, options.picker())
        for node in graph.nodes:
            if hasattr(node.target, "kernel"):
                recorder = _SourceRecorder(card(value(node)[0].device))
                node.target.kernel([_layout(value(source)) for source in node.args], recorder)
                node.meta[CODE] = recorder.sources
    return boxed(module)  # which is never called
