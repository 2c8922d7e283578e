"""Matmuls on stored weights whose scales vary along the sum: blocks of 128 x 128, and experts' rows in backward.

before                          with the library's kernel               without
w  = dequantize(q, s)                                                   top = max(s), for each band of rows
y  = mm(x, w.T)                 y  = scaled_mm(xq, sx, q, s)            y  = scaled_mm(xq, sx, q * (s / top), top)
dx = mm(g, w)                   dx = scaled_mm(gq, sg, q.T, s.T)        the same, under the largest scale of all
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import E4M3, Block, Format
from fp8_inductor.kernels.matmul import block_scaled
from fp8_inductor.kernels.matmul.expert_streaming import can_stream, is_few
from fp8_inductor.kernels.reference import SMALLEST_SCALE
from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import aten, shape, value
from fp8_inductor.passes.match.linears import GROUPED, Matmul, stored_block, stored_weight
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite.casts import Operand, swap
from fp8_inductor.passes.rewrite.roles import Rewriter
from fp8_inductor.reporting.records import MatmulRecord


def _block_in(decision: Decision, matmul: Matmul) -> Block | None:
    """What one scale of the weight covers in this matmul. None unless it is one of this module's."""
    linear, stored = decision.linear, stored_block(decision.linear)
    if matmul.role == "wgrad" or stored is None:
        return None
    if stored == "row":
        return "tensor" if linear.is_batched and matmul.role == "dgrad" else None
    if not (linear.is_batched or linear.is_padded):
        first = decision.scales["input" if matmul.role == "forward" else "grad_output"].format.dtype
        result, (_, n, k) = value(matmul.node), linear.sizes_in(matmul.role)
        if block_scaled.is_available(result.device, decision.target, first, result.dtype, int(n), int(k)):
            return "block"
    elif matmul.role == "forward" and matmul.node.target is GROUPED and is_few(linear.input.rows, linear.batch):
        return "block" if can_stream(decision.target, decision.picker) else "row"
    return "row" if matmul.role == "forward" else "tensor"


def describe_stored(decisions: Sequence[Decision], rows: list[MatmulRecord]) -> list[MatmulRecord]:
    """Corrects the rows of these matmuls, and says where a weight is rounded a second time."""
    by_node = {row.node: row for row in rows}
    for decision, matmul in ((each, matmul) for each in decisions for matmul in each.converted):
        if block := _block_in(decision, matmul):
            row = by_node[matmul.node.name]
            again = f"cast again, from {stored_block(decision.linear)} to {block} scales"
            source = "in its stored blocks" if block == "block" else again
            row.operands[1] = replace(row.operands[1], scale_source=source, granularity=block)
            row.fast_accum = row.fast_accum and block != "block"
    return rows


class StoredRewriter(Rewriter):
    def forward(self, decision: Decision, matmul: Matmul) -> None:
        if block := _block_in(decision, matmul):
            x = self.input(decision, matmul)
            self._multiply(decision, matmul, x, self._operand(decision, matmul, block))
        else:
            super().forward(decision, matmul)

    def dgrad(self, decision: Decision, matmul: Matmul) -> None:
        if stored := stored_weight(decision.linear):
            # FSDP2's mixed precision hands over the bytes in a wider dtype. Narrowed, they must not outlive forward.
            narrowed = [node for node in stored.all_input_nodes if node.op == "call_function"]
            self.saving.recomputed += narrowed
        if block := _block_in(decision, matmul):
            self._multiply(decision, matmul, self.grad(decision, matmul), self._operand(decision, matmul, block))
        else:
            super().dgrad(decision, matmul)

    def _multiply(self, decision: Decision, matmul: Matmul, a: Operand, weight: Operand) -> None:
        fast = decision.fast[matmul.role] and weight.format.block != "block"
        self.multiply(replace(decision, fast={matmul.role: fast}), matmul, a, weight)

    def _operand(self, decision: Decision, matmul: Matmul, block: Block) -> Operand:
        build = Builder(matmul.node, "move stored weight's scales", CheckpointPolicy.MUST_RECOMPUTE)
        stored = stored_weight(decision.linear)
        assert stored is not None
        data, scale = stored.all_input_nodes
        if block != "block":
            largest = build(aten.amax.default, scale, [-1] if block == "row" else [-2, -1], True)
            top = build(aten.clamp_min.default, largest, SMALLEST_SCALE)
            rescale = ops.rescale_blocks if stored_block(decision.linear) == "block" else ops.rescale
            data = build(rescale, data, build(aten.div.Tensor, scale, top))
            scale = build(ops.spread_rows, top, int(shape(data)[-2])) if block == "row" else top
        if matmul.role == "dgrad":
            data = build(ops.transpose, data)
            if block == "block":
                scale = build(aten.clone.default, swap(build, scale), memory_format=torch.contiguous_format)
        return Operand(data, scale, Format(E4M3, block))
