"""The passes, as the three hooks that Inductor calls for one of Dynamo's graphs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import CustomGraphPass, functorch_config, inductor_config
from fp8_inductor.kernels.cards.targets import Target, detect
from fp8_inductor.kernels.cards.tuning import Picker
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import value
from fp8_inductor.passes.graph.inputs import Input, find_weights, locate_inputs
from fp8_inductor.passes.graph.nodes import is_backward, is_tensor
from fp8_inductor.passes.lower.portable import spell_out
from fp8_inductor.passes.match.linears import GROUPED, MATMULS, Linear, match
from fp8_inductor.passes.plan.planner import Decision, Planner
from fp8_inductor.passes.rewrite import grouped
from fp8_inductor.passes.rewrite.linear import rewrite
from fp8_inductor.reporting import records

log = logging.getLogger("fp8_inductor")


class Hook(CustomGraphPass):
    """Runs the user's own passes for a hook, if any, and then ours."""

    def __init__(self, ours: Callable[[fx.Graph], None], key: str, theirs: Any) -> None:
        self._ours, self._key = ours, key
        self._theirs = [] if theirs is None else list(theirs) if isinstance(theirs, list | tuple) else [theirs]

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self._theirs, self._ours):
            run(graph)

    def uuid(self) -> Any:
        keys = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self._theirs]
        return None if None in keys else (self._key, *keys)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hook:
        return self  # Inductor copies its config, and there is one record to fill

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self._key,)  # where the config is pickled, as for a cache key, the key stands for the pass


def is_subgraph(graph: fx.Graph) -> bool:
    return not any("desc" in node.meta for node in graph.find_nodes(op="placeholder"))


def _tag_backward(graph: fx.Graph) -> None:
    """AOTAutograd leaves the backward of a user's own autograd function untagged."""
    for node in graph.nodes:
        untagged = node.op == "call_function" and "partitioner_tag" not in node.meta
        if untagged and any(is_backward(source) and is_tensor(source) for source in node.all_input_nodes):
            node.meta["partitioner_tag"] = "is_backward"


def _card(device: torch.device) -> Target | None:
    return detect(device) if device.type == "cuda" else None


class Pipeline:
    """Fills `record` as it goes. On a hit in Inductor's caches it does not run."""

    def __init__(self, options: Options, inputs: Sequence[Input]) -> None:
        self.options, self.inputs = options, inputs
        self.picker = Picker(options.gemm_backend, options.swizzle, options.tuning_table)
        self.record = records.GraphRecord(patterns={f"{key} {glob!r}": False for key, glob in options.patterns})
        self.ran = False
        self._knows_inputs = not inputs
        self.portable = False  # leave out all that needs Inductor's lowering interface

    def hooks(self, key: str, inductor: dict[str, Any]) -> dict[str, Hook]:
        stages = {
            "joint_custom_pre_pass": self.convert_linears,
            "joint_custom_post_pass": self.convert_batched,
            "post_grad_custom_pre_pass": self.lower,
        }
        return {
            name: Hook(run, key, inductor.get(name, getattr(inductor_config, name))) for name, run in stages.items()
        }

    def autograd_settings(self) -> dict[str, Any]:
        """The partitioner takes an op that it does not know for a free one, unless it is told otherwise."""
        return {"is_non_builtin_to_include": True} if hasattr(functorch_config, "is_non_builtin_to_include") else {}

    def finish(self) -> None:
        """A subgraph's inputs are never described. If no graph's were, torch has changed."""
        if self.record.matmuls and not self._knows_inputs:
            reason = f"torch {torch.__version__} does not say which of a graph's inputs are parameters"
            self.record.faults.append(f"Linears may run without FP8, because {reason}.")
            for row in self.record.matmuls:
                row.reason = row.reason and reason

    def convert_linears(self, graph: fx.Graph) -> None:
        self.ran = True
        self._knows_inputs |= bool(locate_inputs(graph, self.inputs))
        _tag_backward(graph)
        self._convert(graph, last=False)
        self.convert_grouped(graph)

    def convert_grouped(self, graph: fx.Graph) -> None:
        nodes = graph.find_nodes(op="call_function", target=GROUPED)
        if not nodes:
            return
        try:
            if is_subgraph(graph):
                self._leave(nodes, "it is inside a higher-order op, such as cond")
                return
            weights = find_weights(graph, locate_inputs(graph, self.inputs))
            decisions = grouped.plan(graph, weights, self.options, bool(inductor_config.triton.cudagraphs))
            rows = grouped.describe(graph, decisions)
            self._note_patterns([decision.linear for decision in decisions])
            self.apply(graph, decisions)
            self.record.matmuls += rows
        except Exception as error:
            if self.options.strict:
                raise
            log.debug("The pass for grouped matmuls failed", exc_info=True)
            self.record.faults.append(
                f"Grouped matmuls run without FP8, because their pass failed: {records.cause_of(error)}"
            )
            self._leave(nodes, f"the passes failed: {records.cause_of(error)}")

    def convert_batched(self, graph: fx.Graph) -> None:
        """By now Inductor has had its chance to turn batched matmuls into fused attention."""
        self._convert(graph, last=True)
        self.record.other += records.describe_other(graph)

    def lower(self, graph: fx.Graph) -> None:
        if self.portable:
            spell_out(graph)
            return
        # Imported here, so that a torch without the private names that it needs fails where there is a way out.
        from fp8_inductor.passes.lower.fuse import fuse

        fuse(graph, _card, self.picker, own_kernels=self.options.kernels == "auto")

    def apply(self, graph: fx.Graph, decisions: list[Decision]) -> None:
        """The one step that changes the joint graph. Tools that watch the passes override it."""
        is_grouped = any(isinstance(decision.linear, grouped.Experts) for decision in decisions)
        (grouped.rewrite if is_grouped else rewrite)(graph, decisions)

    def _convert(self, graph: fx.Graph, last: bool) -> None:
        matmuls = [node for node in graph.nodes if node.target in MATMULS]
        waiting = [node for node in matmuls if len(value(node).shape) == 3 and "fp8_decided" not in node.meta]
        if not (waiting if last else matmuls):
            return
        try:
            if is_subgraph(graph):
                self._leave(waiting if last else matmuls, "it is inside a higher-order op, such as cond")
            else:
                self._plan_and_apply(graph, last)
        except Exception as error:
            if self.options.strict:
                raise
            log.debug("The FP8 passes failed", exc_info=True)
            self.record.faults.append(
                f"A graph runs without FP8, because the passes failed on it: {records.cause_of(error)}"
            )
            self._leave(waiting if last else matmuls, f"the passes failed: {records.cause_of(error)}")

    def _leave(self, nodes: Sequence[fx.Node], reason: str) -> None:
        self.record.matmuls += [records.describe_left(node, reason) for node in nodes]
        for node in nodes:
            node.meta["fp8_decided"] = True

    def _plan_and_apply(self, graph: fx.Graph, last: bool) -> None:
        weights = find_weights(graph, locate_inputs(graph, self.inputs))
        everything, strays = match(graph, weights)
        if last:
            linears = [
                each for each in everything if len(value(each.node).shape) == 3 and "fp8_decided" not in each.node.meta
            ]
        else:
            linears = [each for each in everything if each.parameter or not each.is_batched]
        planner = Planner(graph, everything, weights, self.options, bool(inductor_config.triton.cudagraphs))
        decisions = planner.plan(linears)
        rows = records.describe(decisions, self.picker)
        self._note_patterns(linears)
        for decision in decisions:
            for matmul in decision.linear.matmuls:
                matmul.node.meta["fp8_decided"] = True
        self.apply(graph, decisions)
        self.record.matmuls += rows
        strays = [node for node in strays if (len(value(node).shape) == 3) == last and "fp8_decided" not in node.meta]
        self._leave(strays, "no forward matmul matches this backward one")

    def _note_patterns(self, linears: Sequence[Linear]) -> None:
        names = [name for linear in linears for name in linear.names]
        for key, glob in self.options.patterns:
            if any(matches(glob, name) for name in names):
                self.record.patterns[f"{key} {glob!r}"] = True
                continue
            parts = glob.split(".")
            numbered = [i for i, part in enumerate(parts) if part.isdigit()]
            is_block = not any(part.isdigit() for name in names for part in name.split("."))
            if numbered and is_block and any(matches(".".join(parts[numbered[-1] + 1 :]) or "*", n) for n in names):
                self.record.faults.append(
                    f"{glob!r} in {key} names one layer, but this graph is a block compiled on its own, whose names "
                    "start inside it and which all blocks share. Leave the layer's number out, or compile that block "
                    "with options of its own."
                )
