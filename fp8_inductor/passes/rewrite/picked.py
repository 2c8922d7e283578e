"""Converts stored experts that are picked for each token, as transformers' `batched_mm` does when it decodes.

before                                       after
w = dequantize(q, s)[experts]                xq = cast(x, sx)
y = bmm(w, repeat_interleave(x, top_k))      y  = picked_scaled_mm(xq, sx, q, s, experts, top_k)
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.matmul.picked import picked_mm
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import aten, first_input, is_reshape, same, shape, value
from fp8_inductor.passes.graph.transaction import detach
from fp8_inductor.passes.match.linears import Linear, Matmul, Matrix, match, stored_block, stored_weight
from fp8_inductor.passes.match.picked import Picked, as_picked, picks_from_a_stack
from fp8_inductor.passes.plan.cost import Work
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.describe import describe
from fp8_inductor.passes.rewrite.casts import Caster
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.reporting.records import MatmulRecord


def _as_rows(build: Builder, node: fx.Node, width: int) -> fx.Node:
    """A matrix that the graph has already is the easiest for the cast to be fused with."""
    source = node
    while len(shape(source)) != 2 or not same(shape(source)[1], width):
        if not is_reshape(source):
            return build(aten.reshape.default, node, [-1, width])
        source = first_input(source)
    return source


def _rewrite(decision: Decision, matmul: Matmul, caster: Caster) -> None:
    linear, node, stored = decision.linear, matmul.node, stored_weight(decision.linear)
    assert isinstance(linear, Picked) and stored is not None
    build = Builder(node, "cast input")
    rows = _as_rows(build, linear.tokens, int(linear.input.columns))
    x = caster.quantize(build, Matrix(rows), replace(decision.scales["input"], gather=None), rows)
    build, (data, scale) = Builder(node, "forward matmul"), stored.all_input_nodes
    data = data if value(data).dtype == E4M3 else build(aten.view.dtype, data, E4M3)
    form = linear.repeats, value(node).dtype, x.format.block, stored_block(linear)
    product = build(picked_mm, x.data, x.scale, data, scale, linear.experts, *form)
    product.meta[SERVES] = (node.name,)
    node.replace_all_uses_with(build(aten.unsqueeze.default, product, 2 if matmul.swapped else 1))
    detach(node)


class PickedExperts(Conversion):
    name, subject, targets = "picked", "picked experts", (aten.bmm.default,)

    def applies(self, waiting: Sequence[fx.Node]) -> bool:
        return any(map(picks_from_a_stack, waiting))

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        linears = [as_picked(linear) or linear for linear in match(graph, weights)]
        return [linear for linear in linears if isinstance(linear, Picked)], linears

    def answers_for(self, node: fx.Node) -> bool:
        return False

    def narrow(self, options: Options) -> Options:
        return replace(options, scaling="rowwise", fast_accum=False, cast_before_gather=False)

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str:
        return "" if matmul.role == "forward" else "experts that are picked for each token run only forward in FP8"

    def cost(self, work: Work) -> Work:
        return replace(work, looped=False, picked=True)

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        caster, order = Caster(), {node: position for position, node in enumerate(graph.nodes)}
        # From the last, since one's input may be the result of another, which is then replaced in the cast too.
        for decision in sorted(decisions, key=lambda each: -order[each.linear.node]):
            for matmul in decision.converted:
                _rewrite(decision, matmul, caster)

    def describe(self, decisions: Sequence[Decision]) -> list[MatmulRecord]:
        rows, blocks = describe(decisions), {each.linear.node.name: stored_block(each.linear) for each in decisions}
        for row in rows:
            if row.fp8 and blocks[row.node] == "block":
                row.operands[1] = replace(row.operands[1], scale_source="in its stored blocks", granularity="block")
        return rows
