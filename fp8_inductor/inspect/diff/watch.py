"""An observer of the pipeline that takes a snapshot before and after each pass."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import fx

from fp8_inductor.inspect.diff.snapshot import Snapshotter, Step, hand_on_labels
from fp8_inductor.passes.graph.inputs import Input, locate_inputs
from fp8_inductor.passes.plan.decision import Decision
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


class Watcher:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.stages: dict[str, Stage] = {}
        self._inputs, self._snapshotter = inputs, Snapshotter()

    def converting(self, name: str, graph: fx.Graph, decisions: Sequence[Decision]) -> AbstractContextManager[None]:
        return self.watching(name, graph)

    @contextlib.contextmanager
    def watching(self, name: str, graph: fx.Graph, phase: str | None = None) -> Iterator[None]:
        inputs = locate_inputs(graph, self._inputs)
        before = self._snapshotter.take(graph, inputs, phase)
        wiring = {node: node.all_input_nodes for node in graph.nodes}
        yield
        hand_on_labels(graph, wiring)
        stage = self.stages.setdefault(name, Stage([], []))
        stage.before += before
        stage.after += self._snapshotter.take(graph, inputs, phase)
