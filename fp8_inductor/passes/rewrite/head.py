"""Converts an output head's loss and its two backward matmuls. See docs/head.md.

before                                  after
y    = mm(x, w.T)                       as it was. `lower/chunks.py` takes it into the next op, where it can
loss = f(max, sum and gather of y)      statistics, q = softmax_rows(y, target);  loss = f(statistics)
g    = a * exp(y - max) + b * one_hot   the same is a * q + own * one_hot, with a and own for each token
dx   = mm(g, w)                         scaled_mm(q, a, cast(w.T)) + own * w[target]
dw   = mm(g.T, x)                       head_weight_gradient(q, shift, cast((x * a / shift).T), x, target, own)
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.loss import ops as loss_ops
from fp8_inductor.kernels.loss.reference import Statistics
from fp8_inductor.kernels.reference import EXPONENT_MASK, SMALLEST_SCALE
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.builder import MATMUL, SERVES, Builder, as_fp32
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import CONVERT, aten, op, shape, value
from fp8_inductor.passes.graph.transaction import detach
from fp8_inductor.passes.match.cross_entropy import CrossEntropy
from fp8_inductor.passes.match.linears import MATMULS, Linear, Matmul, Matrix, match
from fp8_inductor.passes.match.loss_gradient import LossGradient
from fp8_inductor.passes.match.tokens import Factor, exp, minus, plus, statistic, times
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.exclusions import WHY_NOT_BACKWARD
from fp8_inductor.passes.plan.head import HeadDecision, describe_head, plan_heads
from fp8_inductor.passes.plan.lengths import Lengths
from fp8_inductor.passes.rewrite.casts import Caster, swap
from fp8_inductor.passes.rewrite.conversion import Conversion
from fp8_inductor.passes.rewrite.formulas import FormulaWriter, flat
from fp8_inductor.passes.rewrite.shapes import ResultShape, token_matrix, weight_matrix
from fp8_inductor.reporting.records import MatmulRecord


class _Gradient(NamedTuple):
    """data * factor + one_hot(target) * own + even. All but the first have one value for each token."""

    data: fx.Node
    factor: fx.Node
    own: fx.Node
    even: fx.Node | None


def _column(build: Builder, vector: fx.Node) -> fx.Node:
    return build(aten.unsqueeze.default, vector, 1)


def _node_of(build: Builder, matrix: Matrix) -> fx.Node:
    return swap(build, matrix.node) if matrix.transposed else matrix.node


def _parts(build: Builder, node: fx.Node) -> list[fx.Node]:
    return [build(operator.getitem, node, i) for i in range(len(value(node)))]


class _HeadRewriter:
    def __init__(self, decision: HeadDecision, loss: CrossEntropy) -> None:
        self.decision, self.loss, self.linear = decision, loss, decision.linear
        self.words, self.writer = int(self.linear.sizes[1]), FormulaWriter(loss.logits, loss.wides)
        self.results: dict[fx.Node, fx.Node] = {}  # by the node that each replaces
        build = Builder(min(loss.results), "softmax of the head")
        self.target = self._target(build)
        settings = self.words, *loss.transform, decision.measured, decision.gradient is not None
        found = build(loss_ops.softmax_rows, flat(build, loss.logits, self.words), self.target, *settings)
        *statistics, self.powers = _parts(build, found)
        self.writer.statistics = Statistics(*statistics)
        self._replace(loss.results, "loss from the softmax")

    def _target(self, build: Builder) -> fx.Node:
        """Tokens that were cut off name word 0, which is as good as any."""
        target = flat(build, self.loss.target)
        target = target if value(target).dtype == torch.int64 else build(CONVERT, target, torch.int64)
        if self.loss.wraps:
            from_end = build(aten.add.Tensor, target, self.words)
            target = build(aten.where.self, build(aten.lt.Scalar, target, 0), from_end, target)
        for cut in reversed(self.loss.cuts):
            target = self.writer.uncut(build, target, cut)
        return target

    def _replace(self, formulas: dict[fx.Node, Factor], rule: str) -> None:
        self.results |= {old: self.writer.like(Builder(old, rule), new, old) for old, new in formulas.items()}

    def backward(self) -> None:
        matmuls, gradient = self.decision.converted, self.decision.gradient
        for matmul in matmuls:
            matmul.node.meta[MATMUL] = matmul.node.name
        build = Builder(first := min(matmul.node for matmul in matmuls), "cast gradient")
        if gradient:
            grad = self._proven(build, gradient)
            self._replace(gradient.sums, "sum of the loss's gradient")
            for old in gradient.bias_grads:
                build = Builder(old, "bias gradient")
                self.results[old] = self.writer.like(build, self._column_sums(build, grad, gradient), old)
            if gradient.own is not None:
                build = Builder(first, "cast gradient")
                grad = self._with_whole(build, flat(build, gradient.own, self.words), gradient.gain, grad)
        else:
            assert matmuls[0].grad is not None
            grad = self._with_whole(build, _node_of(build, token_matrix(build, self.linear, matmuls[0].grad)), 1.0)
        for matmul in matmuls:
            self._finish(matmul, (self._dgrad if matmul.role == "dgrad" else self._wgrad)(matmul, grad))

    def _proven(self, build: Builder, gradient: LossGradient) -> _Gradient:
        picked, (gain, inner) = statistic("picked", ()), self.loss.transform
        own = plus(times(gradient.powers, exp(minus(picked, statistic("top", ())))), gradient.target)
        own = times(own, plus(times(times(picked, picked), -1 / gain**2), 1.0)) if inner else own
        factor, own_node, even = (
            None if each is None else self.writer.shaped(build, each, shape(self.target))
            for each in (times(gradient.powers, statistic("scale", ())), own, gradient.even)
        )
        assert factor is not None and own_node is not None
        return _Gradient(self.powers, factor, own_node, even)

    def _with_whole(self, build: Builder, whole: fx.Node, gain: float, rest: _Gradient | None = None) -> _Gradient:
        """Casts a gradient that lies in memory, and adds it to `rest`."""
        found = build(loss_ops.cast_gradient, whole, gain, self.target, *(rest[:2] if rest else (None, None)))
        own = as_fp32(build, build(aten.gather.default, whole, 1, _column(build, self.target)))
        own = build(aten.mul.Tensor, build(aten.squeeze.dim, own, 1), gain)
        own = build(aten.add.Tensor, own, rest.own) if rest else own
        data, factor = _parts(build, found)
        return _Gradient(data, factor, own, rest.even if rest else None)

    def _column_sums(self, build: Builder, grad: _Gradient, gradient: LossGradient) -> fx.Node:
        """Returned logits' own gradient is summed as it is: its terms cancel, and their rounding would not."""
        real = build(aten.mul.Tensor, as_fp32(build, grad.data), _column(build, grad.factor))
        sums = build(aten.slice.Tensor, build(aten.sum.dim_IntList, real, [0]), 0, 0, self.words)
        sums = build(aten.index_put.default, sums, [self.target], grad.own, True)
        if gradient.own is not None:
            own = build(aten.sum.dim_IntList, as_fp32(build, flat(build, gradient.own, self.words)), [0])
            sums = build(aten.add.Tensor, sums, build(aten.mul.Tensor, own, gradient.gain))
        return build(aten.add.Tensor, sums, build(aten.sum.default, grad.even)) if grad.even else sums

    def _dgrad(self, matmul: Matmul, grad: _Gradient) -> fx.Node:
        build = Builder(matmul.node, "cast weight again", CheckpointPolicy.MUST_RECOMPUTE)
        weight, dtype = weight_matrix(build, self.linear), value(matmul.node).dtype
        turned = Caster().quantize(build, weight.T, self.decision.scales["weight"], None)
        data = turned.data
        if data.target is not ops.transpose and self.linear.is_padded:  # A transpose pads by itself.
            data = build(ops.pad, data, False)
        build = Builder(matmul.node, "dgrad matmul")
        operands = grad.data, _column(build, grad.factor), data, turned.scale
        product = build(ops.scaled_mm, *operands, None, dtype, self.decision.fast["dgrad"], "row", "row")
        product.meta[SERVES] = (matmul.node.name,)
        build = Builder(matmul.node, "add the targets' entries")
        w, total = _node_of(build, weight), as_fp32(build, product)
        terms = [(as_fp32(build, build(aten.index.Tensor, w, [self.target])), grad.own)]
        terms += [(build(aten.sum.dim_IntList, as_fp32(build, w), [0]), grad.even)] if grad.even else []
        for rows, factor in terms:
            total = build(aten.add.Tensor, total, build(aten.mul.Tensor, rows, _column(build, factor)))
        return total if dtype == torch.float32 else build(CONVERT, total, dtype)

    def _wgrad(self, matmul: Matmul, grad: _Gradient) -> fx.Node:
        """The exponent of each token's factor shifts the gradient's bytes, and its mantissa goes on the input."""
        build = Builder(matmul.node, "cast input")
        x = _node_of(build, token_matrix(build, self.linear, self.linear.input))
        bits = build(aten.bitwise_and.Scalar, build(aten.view.dtype, grad.factor, torch.int32), EXPONENT_MASK)
        power = build(aten.clamp_min.default, build(aten.view.dtype, bits, torch.float32), SMALLEST_SCALE)
        top, wide = build(aten.amax.default, power, [0], True), as_fp32(build, x)
        weighted = build(aten.mul.Tensor, wide, _column(build, build(aten.div.Tensor, grad.factor, power)))
        xt = Caster().quantize(build, Matrix(weighted).T, self.decision.scales["input"], None)
        data = xt.data if xt.data.target is ops.transpose else build(ops.pad, xt.data, False)
        build, even = Builder(matmul.node, "wgrad matmul"), None
        if grad.even:
            even = build(aten.sum.dim_IntList, build(aten.mul.Tensor, wide, _column(build, grad.even)), [0])
            even = build(CONVERT, even, value(x).dtype)
        operands = grad.data, build(aten.div.Tensor, power, top), data, build(aten.mul.Tensor, xt.scale, top)
        exact = x, self.target, grad.own, self.words
        return build(loss_ops.head_weight_gradient, *operands, even, self.decision.fast["wgrad"], *exact)

    def _finish(self, matmul: Matmul, product: fx.Node) -> None:
        build, result = Builder(matmul.node, f"{matmul.role} matmul"), ResultShape(self.linear, matmul)
        if result.swaps_operands:
            product = build(aten.clone.default, swap(build, product), memory_format=torch.contiguous_format)
        self.results[matmul.node] = result.restore(build, product)


class Heads(Conversion):
    name, subject, targets, leaves_forward = "head", "output heads", MATMULS, True

    def applies(self, waiting: Sequence[fx.Node]) -> bool:
        names = {op(node) for node in waiting[0].graph.nodes}
        return "exp" in names and not names.isdisjoint(("gather", "index"))

    def match(self, graph: fx.Graph, weights: dict[fx.Node, Input]) -> tuple[list[Linear], list[Linear]]:
        linears = match(graph, weights)
        return linears, linears

    def answers_for(self, node: fx.Node) -> bool:
        return False

    def plan(
        self, graph: fx.Graph, linears: list[Linear], neighbours: list[Linear], weights: dict[fx.Node, Input],
        options: Options, lengths: Lengths,
    ) -> Sequence[Decision]:  # fmt: skip
        return plan_heads(graph, linears, weights, options)

    def rewrite(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        results: dict[fx.Node, fx.Node] = {}
        for decision in cast(Sequence[HeadDecision], decisions):
            if decision.loss is None:
                decision.linear.node.meta[WHY_NOT_BACKWARD] = decision.why_not
                continue
            rewriter = _HeadRewriter(decision, decision.loss)
            if decision.converted:
                rewriter.backward()
            results |= rewriter.results
        for old, new in results.items():
            old.replace_all_uses_with(new)
            detach(old)

    def describe(self, decisions: Sequence[Decision]) -> list[MatmulRecord]:
        return [row for each in cast(Sequence[HeadDecision], decisions) if each.loss for row in describe_head(each)]
