"""Converts matmuls with a weight, however they are spelt. `roles` shows the graph before and after."""

from collections.abc import Collection, Sequence

from torch import fx

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import MATMUL
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import aten, hint
from fp8_inductor.passes.match.linears import MATMULS, Linear, Matmul, match
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.passes.rewrite.padding import Padding


class Linears(Conversion):
    name = subject = "linears"
    targets: Collection[object] = MATMULS

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        linears = match(graph, weights)
        undecided = [linear for linear in linears if MATMUL not in linear.node.meta]
        return [linear for linear in undecided if linear.parameter or not linear.is_batched], linears

    def answers_for(self, node: fx.Node) -> bool:
        return node.target in (aten.mm.default, aten.addmm.default)

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str:
        if matmul.role == "wgrad" and not linear.is_batched and hint(linear.batch) != 1:
            return "the weight is expanded, so each batch entry has a gradient of its own"
        return ""

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        padding = Padding(decisions)
        super().rewrite(graph, decisions)
        padding.run(graph)
