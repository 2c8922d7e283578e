"""Inserts the scales and casts of a plan. Each tensor is quantised once, however many matmuls use it."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import Format
from fp8_inductor.passes.bound import ProofEmitter
from fp8_inductor.passes.graph.builder import Builder, as_fp32, sizes_of
from fp8_inductor.passes.graph.nodes import aten, same, shape, value
from fp8_inductor.passes.match.linears import Matrix
from fp8_inductor.passes.plan.scales import Scale


@dataclass(frozen=True)
class Operand:
    data: fx.Node
    scale: fx.Node
    format: Format


def swap(build: Builder, node: fx.Node) -> fx.Node:
    rank = len(shape(node))
    return build(aten.permute.default, node, [*range(rank - 2), rank - 1, rank - 2])


def as_in_memory(build: Builder, matrix: Matrix) -> Matrix:
    """The same matrix, over a node whose rows are the ones that are contiguous in memory."""
    *_, down, across = value(matrix.node).stride()
    if same(down, 1) and not same(across, 1) and not same(shape(matrix.node)[-2], 1):
        return Matrix(swap(build, matrix.node), not matrix.transposed)
    return matrix


class Caster:
    def __init__(self) -> None:
        self._operands: dict[Hashable, Operand] = {}
        self.proofs = ProofEmitter()

    def quantize(
        self, build: Builder, matrix: Matrix, scale: Scale, key: Hashable, partner: fx.Node | None = None
    ) -> Operand:
        """The matrix in FP8. Calls with the same `key`, kind of scale and `partner` share it.

        `partner` holds the row scales that a paired scale goes with.
        """
        # Nothing is shared across a checkpoint's edge, where it would have to be kept.
        key = (key, len(shape(matrix.node)), scale.kind, partner, build.anchor.meta.get("ac_graph_id"))
        if key not in self._operands:
            source = matrix if scale.proof else as_in_memory(build, matrix)
            factor = self._scale(
                build, source, scale, swap(build, partner) if partner and source.transposed else partner
            )
            data = self.cast(build, source, factor, scale)
            factor = swap(build, factor) if source.transposed else factor
            if len(shape(data)) == 3 and not same(shape(factor)[0], shape(data)[0]):  # one bound for a whole batch
                factor = build(aten.expand.default, factor, [sizes_of(build, data)[0], 1, 1])
            self._operands[key] = Operand(data, factor, scale.format)
        return self._operands[key]

    def under_power_of_2(self, build: Builder, matrix: Matrix, exact: Operand) -> Operand:
        """The matrix behind `exact` once more, with each row's scale rounded up to a power of 2."""
        if exact not in self._operands:
            dtype = exact.format.dtype
            factor = build(ops.scale_for, build(aten.mul.Tensor, exact.scale, torch.finfo(dtype).max), dtype, True)
            data = build(ops.cast, matrix.node, swap(build, factor) if matrix.transposed else factor, dtype)
            data = build(ops.transpose, data) if matrix.transposed else data
            self._operands[exact] = Operand(data, factor, exact.format)
        return self._operands[exact]

    def cast(self, build: Builder, source: Matrix, factor: fx.Node, scale: Scale) -> fx.Node:
        """`factor` is laid out like `source.node`."""
        data = build(ops.cast, source.node, factor, scale.format.dtype)
        if not scale.given:  # which may clip
            self.proofs.note_cast(source.node, data, factor)
        return build(ops.transpose, data) if source.transposed else data

    def _scale(self, build: Builder, matrix: Matrix, scale: Scale, partner: fx.Node | None) -> fx.Node:
        node = matrix.node
        dims = {"row": [-2 if matrix.transposed else -1], "tensor": [-2, -1]}[scale.format.block]

        def scale_for(bound: fx.Node) -> fx.Node:
            if partner:
                return build(ops.scale_for, bound, scale.format.dtype, True, partner)
            return build(ops.scale_for, bound, scale.format.dtype, scale.pow2)

        def measured() -> fx.Node:
            return scale_for(build(aten.amax.default, build(aten.abs.default, as_fp32(build, node)), dims, True))

        if scale.given:
            one = [1] * len(shape(node))
            return scale_for(build(aten.full.default, one, scale.given, dtype=torch.float32, device=value(node).device))
        return self.proofs.scale(build, scale.proof, scale_for, measured) if scale.proof else measured()
