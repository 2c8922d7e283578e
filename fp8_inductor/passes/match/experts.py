"""Finds grouped matmuls in which each expert's weight meets its own run of the sorted tokens."""

from torch import fx

from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import Size, shape
from fp8_inductor.passes.match.linears import GROUPED, Linear, match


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


def match_experts(graph: fx.Graph, weights: dict[fx.Node, Input]) -> list[Linear]:
    return [Experts(**vars(linear)) for linear in match(graph, weights, [GROUPED]) if _is_experts(linear)]
