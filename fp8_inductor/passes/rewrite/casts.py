"""Inserts the scales and casts of a plan. Each tensor is quantised once, however many matmuls use it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.passes.bound import Leaf
from fp8_inductor.passes.graph.builder import Builder, value
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    CONVERT,
    aten,
    first_input,
    identity,
    is_backward,
    is_rounding,
    same,
    shape,
)
from fp8_inductor.passes.match.linears import Matrix
from fp8_inductor.passes.plan.scales import Scale


@dataclass(frozen=True)
class Operand:
    data: fx.Node  # FP8 [rows, inner], contiguous
    scale: fx.Node  # [rows, 1] or [1, 1]


def swap(build: Builder, node: fx.Node) -> fx.Node:
    rank = len(shape(node))
    return build(aten.permute.default, node, [*range(rank - 2), rank - 1, rank - 2])


def as_stored(build: Builder, matrix: Matrix) -> Matrix:
    """The same matrix, over a node whose rows are the ones that are contiguous in memory."""
    *_, down, across = value(matrix.node).stride()
    if same(down, 1) and not same(across, 1) and not same(shape(matrix.node)[-2], 1):
        return Matrix(swap(build, matrix.node), not matrix.transposed)
    return matrix


def _unconverted(node: fx.Node) -> Hashable:
    while is_rounding(node) or node.target in ALIASES:
        node = first_input(node)
    return identity(node)


def _magnitude(build: Builder, node: fx.Node, dims: list[int]) -> fx.Node:
    wide = node if value(node).dtype == torch.float32 else build(CONVERT, node, torch.float32)
    return build(aten.amax.default, build(aten.abs.default, wide), dims, True)


class Caster:
    def __init__(self) -> None:
        self._operands: dict[Hashable, Operand] = {}
        self._leaves: dict[Hashable, fx.Node] = {}
        # By source: its casts in its own orientation, for proofs that need its norms.
        self._bytes: dict[Hashable, list[Operand]] = {}

    def rows(self, build: Builder, matrix: Matrix, scale: Scale, key: Hashable) -> Operand:
        """The matrix in FP8, scaled along its rows. Calls with the same `key` and the same kind of scale share it."""
        # Nothing is shared across a checkpoint's edge, where it would have to be kept.
        key = (key, len(shape(matrix.node)), scale.kind, build.anchor.meta.get("ac_graph_id"))
        if key not in self._operands:
            stored = matrix if scale.proof else as_stored(build, matrix)
            factor = self._scale(build, stored, scale)
            data = self.cast(build, stored, factor, scale.dtype, clips=bool(scale.given))
            self._operands[key] = Operand(data, swap(build, factor) if stored.transposed else factor)
        return self._operands[key]

    def cast(self, build: Builder, stored: Matrix, factor: fx.Node, dtype: torch.dtype, clips: bool = False) -> fx.Node:
        """`factor` is laid out like `stored.node`. No proof takes its norms from bytes that may be clipped."""
        data = build(ops.cast, stored.node, factor, dtype)
        if not clips:
            self._bytes.setdefault(_unconverted(stored.node), []).append(Operand(data, factor))
        return build(ops.transpose, data) if stored.transposed else data

    def stored(self, real: fx.Node, operand: Operand) -> Operand:
        """Notes a tensor that is in FP8 already."""
        self._bytes.setdefault(_unconverted(real), []).append(operand)
        return operand

    def _scale(self, build: Builder, matrix: Matrix, scale: Scale) -> fx.Node:
        node = matrix.node
        one = [1] * len(shape(node))

        def scale_for(bound: fx.Node) -> fx.Node:
            return build(ops.scale_for, bound, scale.dtype, scale.pow2)

        def measured() -> fx.Node:
            return scale_for(_magnitude(build, node, [-2 if matrix.transposed else -1] if scale.per_row else [-2, -1]))

        if scale.given:
            return scale_for(build(aten.full.default, one, scale.given, dtype=torch.float32, device=value(node).device))
        if not scale.proof:
            return measured()
        bound = scale.proof.emit(build, lambda leaf: self._leaf(build, leaf))
        proven = scale_for(bound if shape(bound) else build(aten.view.default, bound, one))
        return build(ops.guard, proven, measured()) if scale.guarded else proven

    def _leaf(self, build: Builder, leaf: Leaf) -> fx.Node:
        key = (leaf, build.anchor.meta.get("ac_graph_id"))
        if key not in self._leaves:
            self._leaves[key] = self._norm_from_bytes(build, leaf) or leaf.emit(build)
            if not is_backward(build.anchor) and leaf.kind != "value":
                self._leaves[key].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        return self._leaves[key]

    def _norm_from_bytes(self, build: Builder, leaf: Leaf) -> fx.Node | None:
        """A norm of the values that the matmul really sees. Their squares cannot overflow, and the cast's kernel
        has them in registers."""
        dim = {"row_norm": -1, "max_row_norm": -1, "max_col_norm": -2}.get(leaf.kind)
        casts = self._bytes.get(_unconverted(leaf.node), []) if dim else []
        usable = [cast for cast in casts if dim and same(shape(cast.scale)[dim], 1)]
        if not usable:
            return None
        wide = build(CONVERT, usable[-1].data, torch.float32)
        squares = build(aten.sum.dim_IntList, build(aten.mul.Tensor, wide, wide), [dim], True)
        norms = build(aten.mul.Tensor, build(aten.sqrt.default, squares), usable[-1].scale)
        return norms if leaf.kind == "row_norm" else build(aten.amax.default, norms, list(range(len(shape(norms)))))
