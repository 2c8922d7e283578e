"""Runs conversions on a graph. It alone rolls a failed one back, records faults, and calls the observers."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.cards.targets import Target, card_of
from fp8_inductor.kernels.matmul.table import KernelChoice
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.checks import check_formats
from fp8_inductor.passes.graph.builder import MATMUL, SERVES
from fp8_inductor.passes.graph.inputs import Input, find_weights, is_subgraph, locate_inputs
from fp8_inductor.passes.graph.nodes import is_backward, is_tensor, value
from fp8_inductor.passes.graph.transaction import transaction
from fp8_inductor.passes.lower.choose import KERNEL, choose_kernels
from fp8_inductor.passes.lower.normed_heads import seconds_saved
from fp8_inductor.passes.lower.updates import add_updates_in_matmuls
from fp8_inductor.passes.plan.attention import AttentionDecision, plan_attention
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.describe import describe_left
from fp8_inductor.passes.plan.devices import target_for
from fp8_inductor.passes.plan.lengths import Lengths
from fp8_inductor.passes.plan.other_work import describe_other
from fp8_inductor.passes.rewrite import attention
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.passes.rewrite.routing import fuse_routing, has_experts
from fp8_inductor.reporting.records import Estimate, GraphRecord, MatmulRecord, cause_of

log = logging.getLogger("fp8_inductor")


class Observer(Protocol):
    def converting(
        self, name: str, graph: fx.Graph, decisions: Sequence[Decision]
    ) -> contextlib.AbstractContextManager[None]:
        """A context around the one step that changes the joint graph."""


class Driver:
    def __init__(self, options: Options, inputs: Sequence[Input], observers: Sequence[Observer]) -> None:
        self.options, self.inputs, self.observers = options, inputs, observers
        self.record = GraphRecord(patterns={f"{key} {glob!r}": False for key, glob in options.patterns})
        self.ran = self.only_plans = False
        self._knows_inputs, self._lengths = not inputs, Lengths()
        self._behind: dict[str, list[MatmulRecord]] = {}  # rows that wait for their forward's, by its node

    def begin(self, graph: fx.Graph) -> None:
        self.ran = True
        self._knows_inputs |= bool(locate_inputs(graph, self.inputs))
        for node in graph.nodes:  # AOTAutograd leaves the backward of a user's own autograd function untagged.
            untagged = node.op == "call_function" and "partitioner_tag" not in node.meta
            if untagged and any(is_backward(source) and is_tensor(source) for source in node.all_input_nodes):
                node.meta["partitioner_tag"] = "is_backward"

    def convert(self, graph: fx.Graph, conversions: Iterable[Conversion]) -> None:
        for conversion in conversions:
            waiting = [n for n in graph.nodes if n.target in conversion.targets and MATMUL not in n.meta]
            if waiting and conversion.applies(waiting):
                self._convert(graph, conversion, waiting)

    def _convert(self, graph: fx.Graph, conversion: Conversion, waiting: list[fx.Node]) -> None:
        rows, reason = [], "it is inside a higher-order op, such as cond"
        try:
            if not is_subgraph(graph):
                rows, reason = self._plan_and_rewrite(graph, conversion), conversion.unmatched
        except Exception as error:
            reason = self._reason(conversion.name, error)
            self.record.faults.append(f"A graph's {conversion.subject} run without FP8, because {reason}")
        listed = {row.node for row in rows}
        for node in waiting:
            is_used = bool(node.all_input_nodes)  # any other has been erased by now
            if is_used and node.name not in listed and (conversion.answers_for(node) or MATMUL in node.meta):
                node.meta[MATMUL] = node.name
                rows.append(describe_left(node, reason, target_for(value(node).device, self.options)))
        self.record.matmuls += [each for row in rows for each in (row, *self._behind.pop(row.node, ()))]

    def _plan_and_rewrite(self, graph: fx.Graph, conversion: Conversion) -> list[MatmulRecord]:
        weights = find_weights(graph, locate_inputs(graph, self.inputs))
        linears, neighbours = conversion.match(graph, weights)
        decisions = conversion.plan(graph, linears, neighbours, weights, self.options, self._lengths)
        if conversion.leaves_forward:
            behind = {each.linear.node.name: conversion.describe([each]) for each in decisions}
            if decisions:
                self._rewrite(graph, conversion, decisions)
            self._behind |= behind
            return []
        rows = conversion.describe(decisions)
        self._note_patterns([name for linear in linears for name in linear.names])
        for matmul in (matmul for linear in linears for matmul in linear.matmuls):
            matmul.node.meta[MATMUL] = matmul.node.name
        self._rewrite(graph, conversion, decisions)
        return rows

    def _rewrite(self, graph: fx.Graph, conversion: Conversion, decisions: Sequence[Decision]) -> None:
        with self._changing(graph, conversion.name, decisions):
            conversion.rewrite(graph, decisions)

    @contextlib.contextmanager
    def _changing(self, graph: fx.Graph, name: str, decisions: Sequence[Decision] = ()) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.converting(name, graph, decisions))
            with transaction(graph):
                yield
                check_formats(graph)

    def _reason(self, name: str, error: Exception) -> str:
        if self.options.strict:
            raise error
        log.debug("The %s pass failed", name, exc_info=error)
        return f"the passes failed: {cause_of(error)}"

    def fuse_routing(self, graph: fx.Graph) -> None:
        """A failure here leaves the grouped matmuls converted."""
        if not has_experts(graph):
            return
        try:
            with self._changing(graph, "routing"):
                fuse_routing(graph)
        except Exception as error:
            self.record.faults.append(f"A graph's routing is not fused, because {self._reason('routing', error)}")

    def _count_normed_heads(self, decisions: Sequence[AttentionDecision]) -> None:
        """Only a graph with something in FP8 gets our kernels."""
        if self.options.picker().own_kernels and any(row.fp8 for row in self.record.matmuls):
            for decision in decisions:
                if target := target_for(value(decision.found.query).device, self.options):
                    decision.saved = seconds_saved(decision.found, target)

    def convert_attention(self, graph: fx.Graph) -> None:
        try:
            decisions = plan_attention(graph, self.options)
            self._count_normed_heads(decisions)
            taken = [each for each in decisions if each.converts]
            rows = [*map(attention.describe_attention, taken)]
            fed = {name for each in taken for name in attention.fed_by(each)}
            if taken:
                with self._changing(graph, "attention"):
                    for decision in taken:
                        attention.rewrite_attention(decision)
        except Exception as error:
            fault = f"A graph's attention runs without FP8, because {self._reason('attention', error)}"
            self.record.faults += [fault] * self.options.attention
            return
        self.record.other += rows
        attention.describe_proofs(self.record.matmuls, fed)
        for decision in decisions:
            self.record.patterns |= {f"fp8.skip {glob!r}": True for glob in decision.skipped_by}
            self._lengths.note = self._lengths.note or decision.scope
            attention.note_left(decision, self.options.attention)

    def target_of(self, device: torch.device) -> Target | None:
        """Kernels are for the real card, whatever `fp8.target` says, unless they are never to run."""
        return (None if self.only_plans else card_of(device)) or target_for(device, self.options)

    def choose_kernels(self, graph: fx.Graph) -> None:
        picker = self.options.picker()
        added = add_updates_in_matmuls(graph, self.target_of, picker, self.options.force)
        choose_kernels(graph, self.target_of, picker, joint=True)
        chosen: dict[str, KernelChoice] = {
            name: node.meta[KERNEL] for node in graph.nodes if KERNEL in node.meta for name in node.meta[SERVES]
        }
        for row in self.record.matmuls:
            if row.fp8 and (choice := chosen.get(row.node)):
                row.kernel, row.swizzle = str(choice), choice.swizzle
            if row.node in added and row.estimate:
                row.estimate = Estimate(row.estimate.before, 0.0)

    def list_other_work(self, graph: fx.Graph) -> None:
        self.record.other += describe_other(graph, lambda device: target_for(device, self.options))
        self.record.scope, self.record.replayed = self._lengths.note, bool(inductor_config.triton.cudagraphs)

    def finish(self) -> None:
        """A subgraph's inputs are never described. If no graph's were, torch has changed."""
        if self.record.matmuls and not self._knows_inputs:
            reason = f"torch {torch.__version__} does not say which of a graph's inputs are parameters"
            self.record.faults.append(f"Linears may run without FP8, because {reason}.")
            for row in self.record.matmuls:
                row.reason = row.reason and reason

    def _note_patterns(self, names: Sequence[str]) -> None:
        is_block = not any(part.isdigit() for name in names for part in name.split("."))
        for key, glob in self.options.patterns:
            if any(matches(glob, name) for name in names):
                self.record.patterns[f"{key} {glob!r}"] = True
                continue
            parts = glob.split(".")
            numbered = [i for i, part in enumerate(parts) if part.isdigit()]
            if numbered and is_block and any(matches(".".join(parts[numbered[-1] + 1 :]) or "*", n) for n in names):
                self.record.faults.append(
                    f"{glob!r} in {key} names one layer, but this graph is a block compiled on its own, whose names "
                    "start inside it and which all blocks share. Leave the layer's number out, or compile that block "
                    "with options of its own."
                )
