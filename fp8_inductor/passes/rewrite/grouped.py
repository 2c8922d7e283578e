"""Converts the grouped matmuls of a mixture of experts.

before                            after
y  = grouped_mm(x, w.T, ends)     y  = grouped_scaled_mm(cast(x), sx, cast(w), sw, ends)
dx = grouped_mm(g, w, ends)       dx = grouped_scaled_mm(cast(g), sg, transpose(cast(w)), max(sw), ends)
dw = grouped_mm(g.T, x, ends)     dw = grouped_weight_grad(cast(g), sg, cast(x), sx, ends)

Each cast of x or g serves two matmuls. An expert's bias, added after the forward one, moves into it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.formats import ALIGNMENT, E4M3, E5M2
from fp8_inductor.kernels.grouped import library, probe
from fp8_inductor.kernels.matmul import table
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import argument, aten, depends_on_data, value
from fp8_inductor.passes.match.expert_bias import expert_bias
from fp8_inductor.passes.match.experts import match_experts
from fp8_inductor.passes.match.linears import GROUPED, Linear, Matmul
from fp8_inductor.passes.plan.cost import Work
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite.casts import Operand, swap
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.passes.rewrite.roles import Planned
from fp8_inductor.passes.rewrite.shapes import widening
from fp8_inductor.passes.rewrite.stored import StoredRewriter


class _GroupedRewriter(StoredRewriter):
    def multiply(self, decision: Decision, matmul: Matmul, a: Operand, b: Operand) -> None:
        node, build = matmul.node, Builder(matmul.node, f"{matmul.role} matmul")
        ends, fast, blocks = argument(node, 2, "offs"), decision.fast[matmul.role], (a.format.block, b.format.block)
        added = expert_bias(node, decision.linear.batch) if matmul.role == "forward" else None
        mm = ops.GroupedMatmul(a.data, a.scale, b.data, b.scale, ends, fast, *blocks, added and added.bias)
        product = build(ops.grouped_scaled_mm, *mm._replace(dtype=value(node).dtype))
        product.meta[SERVES] = (node.name,)
        if depends_on_data(decision.linear.sizes[0]):  # `token_matrix` has added rows, which lie after the last group
            product = build(aten.slice.Tensor, product, 0, 0, -ALIGNMENT)
        if matmul.swapped:  # as the gradient of an input that lies by columns is
            product = build(aten.clone.default, swap(build, product), memory_format=torch.contiguous_format)
        self.results.update(dict.fromkeys([node, added.total] if added else [node], product))

    def wgrads(self, group: Sequence[Planned]) -> None:
        for decision, matmul in group:
            node, x, g = matmul.node, self.wgrad_input(decision, matmul), self.grad(decision, matmul)
            build, steps, (a, b) = Builder(node, "wgrad matmul"), widening(node), (x, g) if matmul.swapped else (g, x)
            mm = ops.GroupedWeightGrad(
                a.data, a.scale, b.data, b.scale, argument(node, 2, "offs"), decision.fast["wgrad"]
            )
            product = build(ops.grouped_weight_grad, *mm._replace(dtype=value([node, *steps][-1]).dtype))
            product.meta[SERVES], self.results[node] = (node.name,), product
            for step in steps:  # The matmul has written fp32 itself.
                product = product if step is steps[-1] else build(aten.permute.default, product, step.args[1])
                self.results[step] = product
            self.saving.need_input(x, decision.recomputed)


def _why_not_ours(linear: Linear, target: Target | None, options: Options) -> str:
    if refusal := table.OWN_GROUPED.refusal(table.Problem((0, 0, 0)), target, options.picker()):
        return refusal
    return "" if target is None or probe.works(value(linear.node).device) else "it does not work with this Triton"


class GroupedMatmuls(Conversion):
    name, subject, targets = "grouped", "grouped matmuls", (GROUPED,)
    unmatched = "this grouped matmul is not one of sorted tokens with a stack of weights"

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        experts = match_experts(graph, weights)
        return experts, experts

    def narrow(self, options: Options) -> Options:
        """Rows after the last group may hold anything, so no scale may span rows.

        Backward keeps an input's bytes: the weight gradient reads them from memory, so making them again is a pass.
        """
        return replace(options, scaling="rowwise", recompute=False)

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str:
        if target and table.GROUPED.refusal(table.Problem((0, 0, 0)), target, options.picker()):
            return f"there is no grouped FP8 matmul for the {target.name}"
        if not isinstance(linear.batch, int):
            return "the number of experts is dynamic"
        if not (why := _why_not_ours(linear, target, options)):
            return ""
        if matmul.role == "wgrad":
            return f"only our grouped matmul is fast for a weight gradient, and {why}"
        operand = E5M2 if matmul.role == "dgrad" and options.grad_dtype == "e5m2" else E4M3
        return library.refusal(linear.batch, operand, value(matmul.node).dtype)

    def cost(self, work: Work) -> Work:
        """A token is cast once for all its experts, and an activation where it is computed."""
        return replace(work, grouped=True, looped=False, fused_input=True)

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        _GroupedRewriter(graph, decisions).run()
