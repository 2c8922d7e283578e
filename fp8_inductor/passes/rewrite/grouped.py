"""Converts grouped matmuls, in which each expert's weight meets its own run of the sorted tokens.

    before                            after
    y  = grouped_mm(x, w.T, ends)     y  = grouped_scaled_mm(cast(x), sx, cast(w), sw, ends)
    dx = grouped_mm(g, w, ends)       dx = grouped_scaled_mm(cast(g), sg, transpose(cast(w)), max(sw), ends)
    dw = grouped_mm(g.T, x, ends)     as it was

Scales are per row and measured, or given. Rows after the last group may hold anything, so no scale may span rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels.cards.tuning import Picker
from fp8_inductor.kernels.matmul.grouped import MOST_GROUPS, grouped_scaled_mm
from fp8_inductor.kernels.reference import ALIGNMENT, E4M3
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import Builder, value
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.mutation import forbid_recomputing_from_mutated_inputs
from fp8_inductor.passes.graph.nodes import Size, aten, identity, is_backward, is_checkpointed, same, shape
from fp8_inductor.passes.graph.transaction import transaction
from fp8_inductor.passes.match.linears import GROUPED, Linear, Matmul, match
from fp8_inductor.passes.plan.planner import Decision, Planner
from fp8_inductor.passes.rewrite.casts import Caster, Operand, as_stored
from fp8_inductor.reporting import records

_KERNEL = "library, grouped"


class Experts(Linear):
    """To the planner and the report, a batch of linears that each get an even share of the tokens."""

    @property
    def batch(self) -> Size:
        return shape(self.weight.node)[0]

    @property
    def is_batched(self) -> bool:
        return True

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return (self.input.rows + self.batch - 1) // self.batch, self.weight.rows, self.input.columns


def _is_experts(linear: Linear) -> bool:
    ranks = len(shape(linear.input.node)), len(shape(linear.weight.node))
    return ranks == (2, 3) and not linear.matmuls[0].swapped


def _library_refuses(decision: Decision, matmul: Matmul, options: Options) -> str:
    experts = decision.linear
    if decision.target and not decision.target.is_hopper:
        return f"the library has no grouped FP8 matmul for the {decision.target.name}"
    if value(matmul.node).dtype != torch.bfloat16:
        return "the library's grouped FP8 matmul writes only bf16"
    if not isinstance(experts.batch, int) or experts.batch > MOST_GROUPS:
        return f"the library's grouped FP8 matmul takes a fixed number of experts, at most {MOST_GROUPS}"
    if not isinstance(experts.input.rows, int) and experts.input.rows.node.hint is None:
        return "the number of tokens in this grouped matmul depends on data, and may be zero"
    if matmul.role == "wgrad":
        return f"a grouped FP8 weight gradient needs a multiple of {ALIGNMENT} tokens for every expert"
    if matmul.role == "dgrad" and (options.grad_dtype != "e4m3" or matmul.swapped):
        return "the library's grouped FP8 matmul takes only e4m3 gradients, one token to a row"
    return ""


def plan(graph: fx.Graph, weights: dict[fx.Node, Input], options: Options, cudagraphs: bool) -> list[Decision]:
    linears = [Experts(**vars(linear)) for linear in match(graph, weights, [GROUPED])[0] if _is_experts(linear)]
    # The bytes serve no weight gradient, so by default no scale is a power of 2.
    simpler = replace(options, scaling="rowwise", pow2_scales=options.pow2_scales is True, recompute=False)
    decisions = Planner(graph, [*linears], weights, simpler, cudagraphs).plan(linears)
    for decision in decisions:
        for matmul in decision.converted:
            decision.reasons[matmul.role] = _library_refuses(decision, matmul, options)
    return decisions


def describe(graph: fx.Graph, decisions: list[Decision]) -> list[records.MatmulRecord]:
    """One row for each grouped matmul of the graph."""
    rows = records.describe(decisions, Picker())
    for row in rows:
        if row.kernel not in (None, "emulated"):
            row.kernel, row.swizzle = _KERNEL, None
    planned = {matmul.node for decision in decisions for matmul in decision.linear.matmuls}
    for node in graph.find_nodes(op="call_function", target=GROUPED):
        if node not in planned:
            reason = "this grouped matmul is not one of sorted tokens with a stack of weights"
            rows.append(records.describe_left(node, reason))
    return rows


def _builder(matmul: Matmul, rule: str) -> Builder:
    checkpointed = is_checkpointed(matmul.node) and not is_backward(matmul.node)
    return Builder(matmul.node, rule, CheckpointPolicy.PREFER_RECOMPUTE if checkpointed else None)


def _operands(caster: Caster, decision: Decision, matmul: Matmul) -> tuple[Operand, Operand]:
    experts, scales = decision.linear, decision.scales
    tokens, name = (matmul.grad, "grad_output") if matmul.grad else (experts.input, "input")
    key = identity(tokens.node), tokens.transposed
    first = caster.rows(_builder(matmul, "cast gradient" if matmul.grad else "cast input"), tokens, scales[name], key)
    forward = experts.matmuls[0] if decision.converts("forward") else matmul
    key = identity(experts.weight.node), experts.weight.transposed
    weight = caster.rows(_builder(forward, "cast weight"), experts.weight, scales["weight"], key)
    if matmul.role == "forward":
        return first, weight
    # As for a plain linear, backward keeps the scales and casts again from the parameter.
    weight.scale.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    again, scale = Builder(matmul.node, "cast weight again", CheckpointPolicy.MUST_RECOMPUTE), weight.scale
    if not same(shape(scale)[-2], 1):
        scale = again(aten.amax.default, scale, [-2], True)
    return first, Operand(caster.cast(again, as_stored(again, experts.weight.T), scale, E4M3), scale)


def rewrite(graph: fx.Graph, decisions: Sequence[Decision]) -> None:
    """If anything fails, the graph is left as it was."""
    caster, results = Caster(), {}
    pairs = {matmul.node: (decision, matmul) for decision in decisions for matmul in decision.converted}
    with transaction(graph):
        for node in [node for node in graph.nodes if node in pairs]:
            decision, matmul = pairs[node]
            a, b = _operands(caster, decision, matmul)
            ends = node.args[2] if len(node.args) > 2 else node.kwargs["offs"]
            arguments = (a.data, a.scale, b.data, b.scale, ends)
            build = Builder(node, f"{matmul.role} matmul")
            results[node] = build(grouped_scaled_mm, *arguments, decision.fast[matmul.role])
        for old, new in results.items():
            old.replace_all_uses_with(new)
        forbid_recomputing_from_mutated_inputs(graph)
