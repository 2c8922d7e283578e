"""Carries out a plan on the joint graph, for each of a linear's three matmuls.

before                  after
y  = mm(x, w.T)         xq = cast(x, sx), wq = cast(w, sw)            y  = scaled_mm(xq, sx, wq, sw)
dx = mm(g, w)           gq = cast(g, sg), wt = transpose(cast(w))     dx = scaled_mm(gq, sg, wt, max(sw))
dw = mm(g.T, x)         fx, fg, top = align(sx, sg)                   dw = scaled_mm(gt, top, xt, 1)
                        xt, gt = transpose(rescale(xq, fx)), transpose(rescale(gq, fg))

sx is exact. sg is chosen so that sx * sg is a power of 2, and so fx and fg are.
"""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import E4M3, Format
from fp8_inductor.passes.graph.builder import SERVES, Builder, sizes_of
from fp8_inductor.passes.graph.nodes import Size, aten, hint, is_backward, is_checkpointed, same, shape, value
from fp8_inductor.passes.graph.transaction import detach
from fp8_inductor.passes.match.linears import Linear, Matmul, Matrix, bias, stored_weight
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite import joining
from fp8_inductor.passes.rewrite.casts import Caster, Operand, as_in_memory, swap
from fp8_inductor.passes.rewrite.gathers import Gatherer
from fp8_inductor.passes.rewrite.saving import Saving, keep_scale
from fp8_inductor.passes.rewrite.shapes import ResultShape, token_matrix, weight_matrix, widening

Planned = tuple[Decision, Matmul]


def _builder(matmul: Matmul, rule: str) -> Builder:
    # A selective checkpoint's wish to keep a matmul's result is no wish to keep its operands.
    checkpointed = is_checkpointed(matmul.node) and not is_backward(matmul.node)
    return Builder(matmul.node, rule, CheckpointPolicy.PREFER_RECOMPUTE if checkpointed else None)


def _as_e4m3(build: Builder, data: fx.Node) -> fx.Node:
    return data if value(data).dtype == E4M3 else build(aten.view.dtype, data, E4M3)


def _without_padding(build: Builder, operand: Operand, width: Size) -> Operand:
    """A matrix that lay by columns was padded as it was transposed, and a weight gradient would keep that padding."""
    if hint(width) == hint(shape(operand.data)[-1]):
        return operand
    return Operand(build(aten.slice.Tensor, operand.data, -1, 0, int(width)), operand.scale, operand.format)


def _scaled_mm(
    build: Builder,
    a: Operand,
    b: Operand,
    bias: fx.Node | None,
    fast: bool,
    olds: Sequence[fx.Node],
    wide: bool = False,
) -> fx.Node:
    dtype = torch.float32 if wide else value(olds[0]).dtype
    product = build(ops.scaled_mm, a.data, a.scale, b.data, b.scale, bias, dtype, fast, a.format.block, b.format.block)
    product.meta[SERVES] = tuple(old.name for old in olds)
    return product


class Rewriter:
    def __init__(self, graph: fx.Graph, decisions: Sequence[Decision]) -> None:
        self.graph, self.decisions = graph, decisions
        self.converted = {matmul.node: (decision, matmul) for decision in decisions for matmul in decision.converted}
        self.caster, self.saving = Caster(), Saving()
        self.gatherer = Gatherer(self.caster)
        self.joined_weights: dict[fx.Node, Operand] = {}  # by forward matmul
        self.results: dict[fx.Node, fx.Node] = {}  # by the node that each replaces

    def run(self) -> None:
        order = {node: position for position, node in enumerate(self.graph.nodes)}
        for decision, matmul in (self.converted[node] for node in sorted(self.converted, key=order.__getitem__)):
            {"forward": self.forward, "dgrad": self.dgrad, "wgrad": self.grad}[matmul.role](decision, matmul)
        # Only neighbours share a transposed input: a far-off user would keep every gradient between them alive.
        wgrads = [pair for pair in self.converted.values() if pair[1].role == "wgrad"]
        for _, run in itertools.groupby(wgrads, key=lambda pair: self.wgrad_input(*pair)):
            self.wgrads(sorted(run, key=lambda pair: order[pair[1].node]))
        self.gatherer.finish()
        self.saving.tag(self.graph)
        for old, new in self.results.items():
            if old in self.joined_weights:
                joining.update_strides(old, new)
            old.replace_all_uses_with(new)
            detach(old)
        for decision in self.decisions:
            if (group := decision.together.get("dgrad")) and decision.linear is group[0]:
                joining.add_up([self.results[m.node] for linear in group for m in linear.matmuls if m.role == "dgrad"])

    def input(self, decision: Decision, matmul: Matmul) -> Operand:
        """Cast in forward if that is converted, and otherwise where `matmul` is."""
        build, linear = _builder(decision.converts("forward") or matmul, "cast input"), decision.linear
        if decision.scales["input"].gather:
            return self.gatherer.quantize(linear.input, decision.scales["input"])
        tokens = token_matrix(build, linear, linear.input)
        return self.caster.quantize(build, tokens, decision.scales["input"], linear.input.identity)

    def wgrad_input(self, decision: Decision, matmul: Matmul) -> Operand:
        """Forward's bytes, or where the gradient's scale cannot make up for theirs, a cast under a power of 2."""
        x = self.input(decision, matmul)
        if not decision.scales["grad_output"].casts_input_again:
            return x
        build = _builder(decision.converts("forward") or matmul, "cast input")
        return self.caster.under_power_of_2(build, token_matrix(build, decision.linear, decision.linear.input), x)

    def grad(self, decision: Decision, matmul: Matmul) -> Operand:
        assert matmul.grad is not None
        build, scale = _builder(matmul, "cast gradient"), decision.scales["grad_output"]
        if scale.gather:
            return self.gatherer.quantize(matmul.grad, scale)
        partner = self.input(decision, matmul).scale if scale.paired else None
        tokens = token_matrix(build, decision.linear, matmul.grad)
        return self.caster.quantize(build, tokens, scale, matmul.grad.identity, partner)

    def weight(self, decision: Decision, matmul: Matmul) -> Operand:
        build, linear = _builder(decision.converts("forward") or matmul, "cast weight"), decision.linear
        if stored := stored_weight(linear):
            data, scale = stored.all_input_nodes
            operand = Operand(_as_e4m3(build, data), scale, Format(E4M3, "row"))
            self.caster.proofs.note_cast(stored, operand.data, scale)
            return operand
        operand = self.joined_weights.get(linear.node) or self.caster.quantize(
            build, weight_matrix(build, linear), decision.scales["weight"], linear.weight.identity
        )
        keep_scale(operand)
        return operand

    def forward(self, decision: Decision, matmul: Matmul) -> None:
        group = decision.together.get("forward")
        if not group:
            self.multiply(decision, matmul, self.input(decision, matmul), self.weight(decision, matmul))
        elif decision.linear is group[0]:
            self.joined_forward(decision, matmul, group)

    def joined_forward(self, decision: Decision, matmul: Matmul, group: Sequence[Linear]) -> None:
        """Each weight has a scale per row, so its bytes are the same in one buffer with the others'."""
        x, build = self.input(decision, matmul), _builder(matmul, "cast weights together")
        olds, lengths = [linear.node for linear in group], [linear.sizes[1] for linear in group]
        weights = joining.stacked(build, [linear.weight.node for linear in group])
        w = self.caster.quantize(build, Matrix(weights), decision.scales["weight"], weights)
        keep_scale(w)
        parts = (joining.split(build, node, 0, lengths) for node in (w.data, w.scale))
        for linear, data, scale in zip(group, *parts, strict=True):
            self.joined_weights[linear.node] = Operand(data, scale, w.format)
            self.caster.proofs.note_cast(linear.weight.node, data, scale)
        biases = [*filter(None, map(bias, olds))]
        joined_bias = joining.stacked(build, biases) if biases else None
        build = Builder(matmul.node, "join forward matmuls")
        product = _scaled_mm(build, x, w, joined_bias, decision.fast["forward"], olds)
        news = joining.results(build, olds, joining.split(build, product, 1, lengths), self.converted)
        self.results.update(zip(olds, news, strict=True))

    def dgrad(self, decision: Decision, matmul: Matmul) -> None:
        build, linear = Builder(matmul.node, "cast weight again", CheckpointPolicy.MUST_RECOMPUTE), decision.linear
        if stored := stored_weight(linear):
            self.stored_dgrad(decision, matmul, build, *stored.all_input_nodes)
            return
        weight = self.weight(decision, matmul)
        scale = factor = weight.scale
        if weight.format.block == "row":
            # The sum now runs over the rows, so they need one scale. It is repeated for each new row, since
            # `torch._scaled_mm` takes row scales on one side only if it has them on both.
            scale = build(ops.common_scale, scale, int(linear.sizes[2]))
            factor = build(aten.slice.Tensor, scale, -2, 0, 1)
        turned = as_in_memory(build, weight_matrix(build, linear).T)
        data = self.caster.cast(build, turned, factor, decision.scales["weight"])
        self.saving.recomputed += [data] if decision.weight_lasts else []
        self.multiply(decision, matmul, self.grad(decision, matmul), Operand(data, scale, weight.format))

    def stored_dgrad(self, decision: Decision, matmul: Matmul, build: Builder, data: fx.Node, scale: fx.Node) -> None:
        """The channels' scales move onto the gradient, so that the stored bytes are not rounded a second time."""
        assert matmul.grad is not None
        transposed = build(ops.transpose, _as_e4m3(build, data))
        one = build(aten.full.default, [1, 1], 1.0, dtype=torch.float32, device=value(data).device)
        grad, build = token_matrix(build, decision.linear, matmul.grad), _builder(matmul, "cast gradient")
        scaled = build(aten.mul.Tensor, swap(build, grad.node) if grad.transposed else grad.node, swap(build, scale))
        first = self.caster.quantize(build, Matrix(scaled), decision.scales["grad_output"].measured(), scaled)
        self.multiply(decision, matmul, first, Operand(transposed, one, Format(E4M3, "tensor")))

    def wgrads(self, group: Sequence[Planned]) -> None:
        """The weight gradients of linears that share an input, and so one transposed copy of it."""
        x = self.wgrad_input(*group[0])
        operands = [x, *(self.grad(*pair) for pair in group)]
        build = _builder(group[-1][1], "transpose bytes")
        widths = [group[0][0].linear.sizes[2], *(decision.linear.sizes[1] for decision, _ in group)]
        operands = [_without_padding(build, *pair) for pair in zip(operands, widths, strict=True)]
        # A single token's scale is its tensor's already.
        if any(operand.format.block != "tensor" for operand in operands) and not same(shape(x.data)[-2], 1):
            rows = [*sizes_of(build, x.data)[:-1], 1]
            scales = [build(aten.expand.default, operand.scale, rows) for operand in operands]
            aligned = build(ops.align, scales[0], scales[1:])
            parts = [build(operator.getitem, aligned, i) for i in range(2 * len(operands))]
            operands = [
                Operand(build(ops.rescale, operand.data, factor), common, operand.format)
                for operand, factor, common in zip(operands, parts[0::2], parts[1::2], strict=True)
            ]
        turned = [(build(ops.transpose, each.data), each) for each in operands]
        xt, *grads = (Operand(data, each.scale, Format(each.format.dtype, "tensor")) for data, each in turned)
        for (decision, matmul), gt in zip(group, grads, strict=True):
            self.multiply(decision, matmul, gt, xt)
        self.saving.need_input(x, group[0][0].recomputed)

    def multiply(self, decision: Decision, matmul: Matmul, a: Operand, b: Operand) -> None:
        build, result = Builder(matmul.node, f"{matmul.role} matmul"), ResultShape(decision.linear, matmul)
        a, b = (b, a) if result.swaps_operands else (a, b)
        steps = widening(matmul.node) if matmul.role == "wgrad" and not decision.linear.is_padded else []
        product = _scaled_mm(build, a, b, result.fused_bias, decision.fast[matmul.role], [matmul.node], bool(steps))
        self.results[matmul.node] = product = result.restore(build, product)
        for step in steps:  # The matmul has written fp32 itself.
            product = product if step is steps[-1] else build(aten.permute.default, product, step.args[1])
            self.results[step] = product
