"""Carries out a plan on the joint graph.

    before                  after
    y  = mm(x, w.T)         xq = cast(x, sx), wq = cast(w, sw)            y  = scaled_mm(xq, sx, wq, sw)
    dx = mm(g, w)           gq = cast(g, sg), wt = transpose(cast(w))     dx = scaled_mm(gq, sg, wt, max(sw))
    dw = mm(g.T, x)         fx, fg, top = align(sx, sg)                   dw = scaled_mm(gt, top, xt, 1)
                            xt, gt = transpose(rescale(xq, fx)), transpose(rescale(gq, fg))

If anything fails, the graph is left as it was.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.internals import functorch_config
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.reference import ALIGNMENT, E4M3
from fp8_inductor.passes.graph.builder import Builder, value
from fp8_inductor.passes.graph.mutation import forbid_recomputing_from_mutated_inputs
from fp8_inductor.passes.graph.nodes import (
    aten,
    depends_on_data,
    first_input,
    identity,
    is_backward,
    is_checkpointed,
    is_copy,
    same,
    shape,
)
from fp8_inductor.passes.graph.transaction import detach, transaction
from fp8_inductor.passes.match import siblings
from fp8_inductor.passes.match.extremes import protect_matched_extremes
from fp8_inductor.passes.match.linears import Linear, Matmul, Matrix, stored_weight
from fp8_inductor.passes.plan.keep import credit_memory_budget
from fp8_inductor.passes.plan.planner import Decision
from fp8_inductor.passes.rewrite import joining
from fp8_inductor.passes.rewrite.casts import Caster, Operand, as_stored, swap


def _builder(matmul: Matmul, rule: str) -> Builder:
    # A selective checkpoint's wish to keep a matmul's result is no wish to keep its operands.
    checkpointed = is_checkpointed(matmul.node) and not is_backward(matmul.node)
    return Builder(matmul.node, rule, CheckpointPolicy.PREFER_RECOMPUTE if checkpointed else None)


def _sizes(build: Builder, node: fx.Node) -> list[int | fx.Node]:
    return [n if isinstance(n, int) else build(aten.sym_size.int, node, d) for d, n in enumerate(shape(node))]


def _view(build: Builder, node: fx.Node, sizes: Sequence[int | fx.Node]) -> fx.Node:
    strides = value(node).stride()
    if not (same(shape(node)[0], 1) or same(strides[0], strides[1] * shape(node)[1])):
        node = build(aten.clone.default, node, memory_format=torch.contiguous_format)
    return build(aten.view.default, node, list(sizes))


def _tokens(build: Builder, linear: Linear, matrix: Matrix) -> Matrix:
    """An input or a gradient. A batch that shares one weight is folded into the rows."""
    padded = depends_on_data(linear.sizes[0])
    if linear.is_batched or (len(shape(matrix.node)) == 2 and not padded):
        return matrix
    node = swap(build, matrix.node) if matrix.transposed else matrix.node
    if len(shape(node)) == 3:
        node = _view(build, node, [-1, int(matrix.columns)])
    # A count that depends on data may be 0 or 1 at run time. With rows of zeros added, no kernel ever sees those.
    return Matrix(build(aten.constant_pad_nd.default, node, [0, 0, 0, ALIGNMENT]) if padded else node)


def _weight(build: Builder, linear: Linear) -> Matrix:
    if len(shape(linear.weight.node)) == 2 or linear.is_batched:
        return linear.weight
    return Matrix(build(aten.select.int, linear.weight.node, 0, 0), linear.weight.transposed)


def _key(matrix: Matrix) -> Hashable:
    return identity(matrix.node), matrix.transposed


def _recompute(node: fx.Node) -> None:
    """Has backward make a node again, with the views, conversions and cast of ours that lead to it."""
    while is_copy(node) or node.target in (ops.cast, ops.transpose):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node = first_input(node)


class _Rewrite:
    def __init__(self, decisions: Sequence[Decision]) -> None:
        self.converted = {matmul.node: (decision, matmul) for decision in decisions for matmul in decision.converted}
        self.caster = Caster()
        self.joined_weights: dict[fx.Node, Operand] = {}  # by forward matmul
        self.results: dict[fx.Node, fx.Node] = {}
        self.recipes: list[fx.Node] = []
        self.kept: dict[fx.Node, bool] = {}

    def input(self, decision: Decision, matmul: Matmul) -> Operand:
        build, linear = _builder(matmul, "cast input"), decision.linear
        return self.caster.rows(
            build, _tokens(build, linear, linear.input), decision.scales["input"], _key(linear.input)
        )

    def grad(self, decision: Decision, matmul: Matmul) -> Operand:
        assert matmul.grad is not None
        build, scale = _builder(matmul, "cast gradient"), decision.scales["grad_output"]
        return self.caster.rows(build, _tokens(build, decision.linear, matmul.grad), scale, _key(matmul.grad))

    def weight(self, decision: Decision, matmul: Matmul) -> Operand:
        build, linear = _builder(matmul, "cast weight"), decision.linear
        if stored := stored_weight(linear):
            data, scale = stored.all_input_nodes
            return self.caster.stored(stored, Operand(build(aten.view.dtype, data, E4M3), scale))
        operand = self.joined_weights.get(linear.node) or self.caster.rows(
            build, _weight(build, linear), decision.scales["weight"], _key(linear.weight)
        )
        _keep_scale(operand)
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
        w = self.caster.rows(build, Matrix(weights), decision.scales["weight"], weights)
        _keep_scale(w)
        parts = (joining.split(build, node, 0, lengths) for node in (w.data, w.scale))
        for linear, data, scale in zip(group, *parts, strict=True):
            self.joined_weights[linear.node] = self.caster.stored(linear.weight.node, Operand(data, scale))
        biases = [*filter(None, map(siblings.bias, olds))]
        bias = joining.stacked(build, biases) if biases else None
        build, dtype = Builder(matmul.node, "join forward matmuls"), value(matmul.node).dtype
        result = build(ops.scaled_mm, x.data, x.scale, w.data, w.scale, bias, dtype, decision.fast["forward"])
        news = joining.results(build, olds, joining.split(build, result, 1, lengths), self.converted)
        self.results.update(zip(olds, news, strict=True))

    def dgrad(self, decision: Decision, matmul: Matmul) -> None:
        assert matmul.grad is not None
        build, linear = Builder(matmul.node, "cast weight again", CheckpointPolicy.MUST_RECOMPUTE), decision.linear
        if stored := stored_weight(linear):
            # The channels' scales move onto the gradient, so that the stored bytes are not rounded a second time.
            data, scale = stored.all_input_nodes
            transposed = build(ops.transpose, build(aten.view.dtype, data, E4M3))
            one = build(aten.full.default, [1, 1], 1.0, dtype=torch.float32, device=value(data).device)
            build, grad = _builder(matmul, "cast gradient"), _tokens(build, linear, matmul.grad)
            scaled = build(
                aten.mul.Tensor, swap(build, grad.node) if grad.transposed else grad.node, swap(build, scale)
            )
            first = self.caster.rows(build, Matrix(scaled), decision.scales["grad_output"].measured(), scaled)
            self.multiply(decision, matmul, first, Operand(transposed, one))
            return
        forward = linear.matmuls[0] if decision.converts("forward") else matmul
        scale = factor = self.weight(decision, forward).scale
        if not same(shape(scale)[-2], 1):
            # The library takes a scale for each of this operand's rows, since the gradient has one for each of its own.
            scale = build(ops.common_scale, scale, int(linear.sizes[2]))
            factor = build(aten.slice.Tensor, scale, -2, 0, 1)
        turned = as_stored(build, _weight(build, linear).T)
        data = self.caster.cast(build, turned, factor, E4M3, clips=bool(decision.scales["weight"].given))
        self.recipes += [data] if decision.weight_lasts else []
        self.multiply(decision, matmul, self.grad(decision, matmul), Operand(data, scale))

    def wgrads(self, group: Sequence[tuple[Decision, Matmul]]) -> None:
        """The weight gradients of linears that share an input, and so one transposed copy of it."""
        x = _shared_input(self, *group[0])
        operands = [x, *(self.grad(*pair) for pair in group)]
        build = _builder(group[-1][1], "transpose bytes")
        if not all(same(shape(operand.scale)[-2], 1) for operand in operands):
            rows = [*_sizes(build, x.data)[:-1], 1]
            scales = [build(aten.expand.default, operand.scale, rows) for operand in operands]
            aligned = build(ops.align, scales[0], scales[1:])
            parts = [build(operator.getitem, aligned, i) for i in range(2 * len(operands))]
            operands = [
                Operand(build(ops.rescale, operand.data, factor), common)
                for operand, factor, common in zip(operands, parts[0::2], parts[1::2], strict=True)
            ]
        xt, *grads = (Operand(build(ops.transpose, operand.data), operand.scale) for operand in operands)
        for (decision, matmul), gt in zip(group, grads, strict=True):
            self.multiply(decision, matmul, gt, xt)
        _keep_scale(x)
        self.kept[x.data] = group[0][0].recipe is None
        if group[0][0].recipe is None:
            # Under a memory budget, the partitioner may give the bytes up as it would any other activation.
            if functorch_config.activation_memory_budget == 1:
                x.data.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        else:
            self.recipes += [x.data, *group[0][0].recipe]

    def multiply(self, decision: Decision, matmul: Matmul, first: Operand, second: Operand) -> None:
        node, build = matmul.node, Builder(matmul.node, f"{matmul.role} matmul")
        folded = len(shape(node)) == 3 and not decision.linear.is_batched
        # Folded rows must stay rows. Otherwise the result comes out the way round that the graph expects.
        padded = depends_on_data(decision.linear.sizes[0]) and matmul.role != "wgrad"
        unswap = matmul.swapped and (padded or (folded and not same(shape(node)[0], 1)))
        if matmul.swapped and not unswap:
            first, second = second, first
        bias = siblings.bias(node)
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        inside = bias is not None and alpha == beta == 1 and not unswap and len(shape(bias)) == 1
        inside = inside and bias is not None and same(shape(bias)[0], shape(node)[-1])
        args = (first.data, first.scale, second.data, second.scale, bias if inside else None)
        result = build(ops.scaled_mm, *args, value(node).dtype, decision.fast[matmul.role])
        if padded:
            result = build(aten.slice.Tensor, result, 0, 0, -ALIGNMENT)
        if folded:
            batch = _sizes(build, decision.linear.input.node)[0]
            result = build(aten.view.default, result, [batch, -1, _sizes(build, result)[-1]])
        if unswap:
            result = build(aten.clone.default, swap(build, result), memory_format=torch.contiguous_format)
        if alpha != 1:
            result = build(aten.mul.Tensor, result, alpha)
        if bias is not None and not inside and beta != 0:
            result = build(aten.add.Tensor, result, bias if beta == 1 else build(aten.mul.Tensor, bias, beta))
        self.results[node] = result


def _keep_scale(operand: Operand) -> None:
    """Scales are small, and measuring one again would take a pass over its tensor."""
    scale = first_input(operand.scale) if operand.scale.target is aten.permute.default else operand.scale
    scale.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _insert(graph: fx.Graph, decisions: Sequence[Decision]) -> _Rewrite:
    work = _Rewrite(decisions)
    order = {node: position for position, node in enumerate(graph.nodes)}
    for decision, matmul in (work.converted[node] for node in sorted(work.converted, key=order.__getitem__)):
        {"forward": work.forward, "dgrad": work.dgrad, "wgrad": work.grad}[matmul.role](decision, matmul)
    # Only neighbours share a transposed input: a far-off user would keep every gradient between them alive.
    wgrads = [(decision, matmul) for decision in decisions for matmul in decision.converted if matmul.role == "wgrad"]
    for _, group in itertools.groupby(wgrads, key=lambda pair: _shared_input(work, *pair)):
        work.wgrads(sorted(group, key=lambda pair: order[pair[1].node]))
    return work


def _shared_input(work: _Rewrite, decision: Decision, matmul: Matmul) -> Operand:
    return work.input(decision, decision.linear.matmuls[0] if decision.converts("forward") else matmul)


def rewrite(graph: fx.Graph, decisions: Sequence[Decision]) -> None:
    with transaction(graph):
        work = _insert(graph, decisions)
        forbid_recomputing_from_mutated_inputs(graph)
        protect_matched_extremes(graph)
        credit_memory_budget(graph, work.kept)
        for node in work.recipes:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            _recompute(node)
        for old, new in work.results.items():
            if old in work.joined_weights:
                for view, restrided in (joining.restrided_views(old, new) or {}).items():
                    view.meta["val"] = restrided
            old.replace_all_uses_with(new)
            detach(old)
        for decision in decisions:
            if (group := decision.together.get("dgrad")) and decision.linear is group[0]:
                joining.add_up([work.results[m.node] for linear in group for m in linear.matmuls if m.role == "dgrad"])
