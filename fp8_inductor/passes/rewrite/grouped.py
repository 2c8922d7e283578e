"""Converts the grouped matmuls of a mixture of experts.

before                            after
y  = grouped_mm(x, w.T, ends)     y  = grouped_scaled_mm(cast(x), sx, cast(w), sw, ends)
dx = grouped_mm(g, w, ends)       dx = grouped_scaled_mm(cast(g), sg, transpose(cast(w)), max(sw), ends)
dw = grouped_mm(g.T, x, ends)     as it was
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.kernels.matmul import table
from fp8_inductor.kernels.matmul.grouped import MOST_GROUPS
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import argument, depends_on_data, value
from fp8_inductor.passes.match.experts import match_experts
from fp8_inductor.passes.match.linears import GROUPED, Linear, Matmul
from fp8_inductor.passes.plan.cost import Work
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite.casts import Operand
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.passes.rewrite.stored import StoredRewriter


class _GroupedRewriter(StoredRewriter):
    def multiply(self, decision: Decision, matmul: Matmul, a: Operand, b: Operand) -> None:
        node, build = matmul.node, Builder(matmul.node, f"{matmul.role} matmul")
        ends, fast, blocks = argument(node, 2, "offs"), decision.fast[matmul.role], (a.format.block, b.format.block)
        product = build(ops.grouped_scaled_mm, a.data, a.scale, b.data, b.scale, ends, fast, *blocks)
        product.meta[SERVES] = (node.name,)
        self.results[node] = product


class GroupedMatmuls(Conversion):
    name, subject, targets = "grouped", "grouped matmuls", (GROUPED,)
    unmatched = "this grouped matmul is not one of sorted tokens with a stack of weights"

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        experts = match_experts(graph, weights)
        return experts, experts

    def narrow(self, options: Options) -> Options:
        """Rows after the last group may hold anything, so no scale may span rows. No bytes serve a weight gradient."""
        return replace(options, scaling="rowwise", pow2_scales=options.pow2_scales is True)

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str:
        if target and table.GROUPED.refusal(table.Problem((0, 0, 0)), target, options.picker()):
            return f"the library has no grouped FP8 matmul for the {target.name}"
        if value(matmul.node).dtype != torch.bfloat16:
            return "the library's grouped FP8 matmul writes only bf16"
        if not isinstance(linear.batch, int) or linear.batch > MOST_GROUPS:
            return f"the library's grouped FP8 matmul takes a fixed number of experts, at most {MOST_GROUPS}"
        if depends_on_data(linear.input.rows):
            return "the number of tokens in this grouped matmul depends on data, and may be zero"
        if matmul.role == "wgrad":
            return f"a grouped FP8 weight gradient needs a multiple of {ALIGNMENT} tokens for every expert"
        if matmul.role == "dgrad" and (options.grad_dtype != "e4m3" or matmul.swapped):
            return "the library's grouped FP8 matmul takes only e4m3 gradients, one token to a row"
        return ""

    def cost(self, work: Work) -> Work:
        return replace(work, grouped=True, looped=False)

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        _GroupedRewriter(graph, decisions).run()
