"""The pipeline, with a snapshot before and after each pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fp8_inductor.inspect.diff.snapshot import MATMUL, Snapshotter, Step, hand_on_labels
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import Input, locate_inputs
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.passes.plan.planner import Decision
from fp8_inductor.reporting.records import GraphRecord


@dataclass
class Stage:
    before: list[Step]
    after: list[Step]


@dataclass
class History:
    """One of Dynamo's graphs: its plan, and its stages by the name of their pass."""

    record: GraphRecord
    stages: dict[str, Stage]


class Watcher(Pipeline):
    def __init__(self, options: Options, inputs: Sequence[Input]) -> None:
        super().__init__(options, inputs)
        self.history = History(self.record, {})
        self._camera = Snapshotter()
        self._pass = "linears"

    def autograd_settings(self) -> dict[str, Any]:
        """A hit in AOTAutograd's cache would skip the passes, and leave no diff. Generated code is still cached."""
        return super().autograd_settings() | {"enable_autograd_cache": False}

    def convert_linears(self, graph: fx.Graph) -> None:
        self._pass = "linears"
        super().convert_linears(graph)

    def convert_grouped(self, graph: fx.Graph) -> None:
        self._pass = "grouped"
        super().convert_grouped(graph)

    def convert_batched(self, graph: fx.Graph) -> None:
        self._pass = "batched"
        super().convert_batched(graph)

    def apply(self, graph: fx.Graph, decisions: list[Decision]) -> None:
        matmuls = [matmul.node for decision in decisions for matmul in decision.linear.matmuls]
        for node in matmuls:
            node.meta[MATMUL] = node.name
        with self.watching(self._pass, graph), _inherited_from(matmuls, graph):
            super().apply(graph, decisions)

    @contextlib.contextmanager
    def watching(self, name: str, graph: fx.Graph, phase: str | None = None) -> Iterator[None]:
        inputs = locate_inputs(graph, self.inputs)
        before = self._camera.take(graph, inputs, phase)
        wiring = {node: node.all_input_nodes for node in graph.nodes}
        yield
        hand_on_labels(graph, wiring)
        stage = self.history.stages.setdefault(name, Stage([], []))
        stage.before += before
        stage.after += self._camera.take(graph, inputs, phase)


@contextlib.contextmanager
def _inherited_from(matmuls: Sequence[fx.Node], graph: fx.Graph) -> Iterator[None]:
    """Marks each new node with the matmul that it was built for. New nodes inherit fx's annotations."""
    for node in matmuls:
        node.meta["custom"] = {**node.meta.get("custom", {}), MATMUL: node.name}
    try:
        yield
    finally:
        for node in graph.nodes:
            if MATMUL in node.meta.get("custom", {}):
                annotations = dict(node.meta.pop("custom"))
                node.meta[MATMUL] = annotations.pop(MATMUL)
                node.meta.update({"custom": annotations} if annotations else {})
