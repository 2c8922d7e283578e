"""Chooses each operand's scale: measured, proven or given; per row or per tensor; exact or a power of 2."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

import torch
from torch import fx

from fp8_inductor.kernels.reference import E4M3, E5M2
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.bound import Bound, Ranges
from fp8_inductor.passes.graph.builder import value
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    RESHAPES,
    depends_on_data,
    identity,
    is_backward,
    is_pointwise,
    is_tensor,
    origin,
    same,
    shape,
)
from fp8_inductor.passes.match.linears import MATMULS, Linear, Matrix, operands

_LONGEST_EPILOGUE = 48


@dataclass(frozen=True)
class Scale:
    dtype: torch.dtype
    per_row: bool
    pow2: bool
    proof: Bound | None = None
    guarded: bool = False  # a row whose proof is loose gets its measured scale
    given: float | None = None

    @property
    def source(self) -> str:
        return "given" if self.given else "proven" if self.proof else "measured"

    @property
    def kind(self) -> Hashable:
        """Equal for scales under which one tensor has the same bytes."""
        return self.dtype, self.per_row, self.pow2, self.source, self.given

    def measured(self) -> Scale:
        """For a tensor that the bound does not describe."""
        return Scale(self.dtype, self.per_row or self.source != "measured", self.pow2)


def epilogue_matmuls(node: fx.Node) -> list[fx.Node]:
    """The matmuls of one input whose results make `node` elementwise, or none if anything else is needed.

    Vectors may take part, and in backward so may what the forward kept.
    """
    found, pending, seen = [], [node], {node}
    while pending and len(seen) <= _LONGEST_EPILOGUE:
        current = pending.pop()
        if not is_tensor(current) or is_backward(current) != is_backward(node):
            continue
        if len(shape(current)) < 2 or same(value(current).numel(), shape(current)[-1]):
            continue
        if not same(shape(current)[-1], shape(node)[-1]):
            return []
        if current.target in MATMULS:
            found.append(current)
        elif is_pointwise(current) or current.target in RESHAPES | ALIASES:
            pending += [source for source in current.all_input_nodes if source not in seen]
            seen.update(current.all_input_nodes)
        else:
            return []
    inputs = {identity(operands(matmul)[0].node) for matmul in found}
    return found if not pending and len(found) <= 2 and len(inputs) == 1 else []


class Scales:
    """`is_fusable` says whether a matmul is to write FP8 from its epilogue, where a proof allows."""

    def __init__(
        self, options: Options, ranges: Ranges, is_fusable: Callable[[fx.Node], bool], mutated: Collection[fx.Node]
    ) -> None:
        self._options, self._ranges, self._is_fusable, self._mutated = options, ranges, is_fusable, mutated

    def _given(self, linear: Linear, operand: str) -> float | None:
        bounds = [
            bound
            for pattern, name, bound in self._options.bounds
            if name == operand and any(matches(pattern, each) for each in linear.names)
        ]
        return bounds[-1] if bounds else None

    def _proof(self, linear: Linear, matrix: Matrix) -> Bound | None:
        if depends_on_data(matrix.rows):
            return None  # its rows get padded, and a bound's would not
        if matrix.transposed or (len(shape(matrix.node)) == 3 and not linear.is_batched):
            return None
        if self._options.scaling == "proven":
            return self._ranges.bound(matrix.node)
        # Where no matmul produces it, the producer holds whole rows, and measuring them costs no pass over memory.
        matmuls = epilogue_matmuls(matrix.node) if self._options.scaling == "auto" else []
        proof = self._ranges.bound(matrix.node) if len(matmuls) == 1 else None
        # The guard would refuse a product of two bounds on every row, and a row's maximum takes a pass of its own.
        tight = proof and proof.cauchy_schwarz <= 1 and all(leaf.kind != "row_max" for leaf in proof.leaves)
        return proof if tight and self._is_fusable(matmuls[0]) else None

    def choose(self, linear: Linear, operand: str, matrix: Matrix | None, reused: bool) -> Scale:
        """`reused`: the bytes may serve a weight gradient too, which shifts them by a ratio of row scales."""
        options = self._options
        dtype = E5M2 if operand == "grad_output" and options.grad_dtype == "e5m2" else E4M3
        given = self._given(linear, operand)
        proof = None if given or operand == "weight" or matrix is None else self._proof(linear, matrix)
        read = [node for leaf in proof.leaves for node in (leaf.node, leaf.gain) if node] if proof else []
        if operand == "grad_output" and any(origin(node) in self._mutated for node in read):
            proof = None  # backward would measure the new values
        guarded = proof is not None and options.scaling == "auto"
        per_row = not given and options.scaling != "tensorwise" and (guarded or proof is None or proof.per_row)
        pow2 = per_row and reused if options.pow2_scales == "auto" else bool(options.pow2_scales)
        return Scale(dtype, per_row, pow2, proof, guarded, given)
