"""What the driver needs of a conversion. The defaults suit any matmul that has a linear's three roles."""

import abc
from collections.abc import Collection, Sequence

from torch import fx

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.match.linears import Linear, Matmul
from fp8_inductor.passes.plan.cost import Work
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.describe import describe
from fp8_inductor.passes.plan.lengths import Lengths
from fp8_inductor.passes.plan.planner import Planner
from fp8_inductor.passes.rewrite.stored import StoredRewriter, describe_stored
from fp8_inductor.reporting.records import MatmulRecord


class Conversion(abc.ABC):
    name: str  # of its pass, in the diff
    subject: str  # what it converts, in a warning
    targets: Collection[object]  # the ops that it looks for
    late = False  # it runs after Inductor's joint passes
    leaves_forward = False  # to a later conversion, which also lists any other matmul that this one leaves
    unmatched = "no forward matmul matches this backward one"  # the reason for a node that `match` does not cover

    def applies(self, waiting: Sequence[fx.Node]) -> bool:
        """Whether it is worth a pass over a graph with these nodes of its `targets`."""
        return True

    @abc.abstractmethod
    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        """The linears to decide on, and all those that the exclusions and the cost rule should see beside them."""

    def answers_for(self, node: fx.Node) -> bool:
        """Whether no later conversion will look at a node, so that this one must list it."""
        return node.target in self.targets

    def narrow(self, options: Options) -> Options:
        """The options, as far as this conversion can follow them."""
        return options

    def plan(
        self, graph: fx.Graph, linears: list[Linear], neighbours: list[Linear], weights: dict[fx.Node, Input],
        options: Options, lengths: Lengths,
    ) -> Sequence[Decision]:  # fmt: skip
        return Planner(graph, neighbours, weights, self.narrow(options), self).plan(linears, lengths)

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str:
        """Why one matmul cannot be converted, or an empty string."""
        return ""

    def cost(self, work: Work) -> Work:
        """What the cost rule is to price, given what it would for a dense linear."""
        return work

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        """It may fail half way, and must erase no node: the driver's transaction sees to both."""
        StoredRewriter(graph, decisions).run()

    def describe(self, decisions: Sequence[Decision]) -> list[MatmulRecord]:
        return describe_stored(decisions, describe(decisions))
