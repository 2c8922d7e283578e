"""Converts batched matmuls without a weight, such as a softmax times values.

It waits until Inductor has had its chance to turn them into fused attention.
"""

from torch import fx

from fp8_inductor.passes.graph.builder import MATMUL
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import aten
from fp8_inductor.passes.match.linears import Linear, match
from fp8_inductor.passes.rewrite.linear import Linears


class BatchedMatmuls(Linears):
    name, subject, late = "batched", "batched matmuls", True
    targets = (aten.bmm.default, aten.baddbmm.default)

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        linears = match(graph, weights)
        return [each for each in linears if self.answers_for(each.node) and MATMUL not in each.node.meta], linears

    def answers_for(self, node: fx.Node) -> bool:
        return node.target in self.targets
