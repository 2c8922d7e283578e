"""Chooses each operand's format and scale: measured, proven or given; per row or per tensor; exact or a power of 2."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import fx

from fp8_inductor.kernels.formats import E4M3, E5M2, Format
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.bound import Proof, Prover
from fp8_inductor.passes.match.gathers import Gather
from fp8_inductor.passes.match.linears import Linear, Matrix, stored_weight


@dataclass(frozen=True)
class Scale:
    format: Format
    pow2: bool
    proof: Proof | None = None
    given: float | None = None
    gather: Gather | None = None  # the all-gather before which the rows are cast

    @property
    def source(self) -> str:
        return "given" if self.given else "proven" if self.proof else "measured"

    @property
    def kind(self) -> Hashable:
        """Equal for scales under which one tensor has the same bytes."""
        return self.format, self.pow2, self.source, self.given

    @property
    def epilogues(self) -> Sequence[fx.Node]:
        """The matmuls that can do this cast in their epilogues."""
        return self.proof.epilogues if self.proof else ()

    def measured(self) -> Scale:
        """For a tensor that the bound does not describe."""
        return Scale(self.format if self.source == "measured" else replace(self.format, block="row"), self.pow2)


def _given(linear: Linear, operand: str, options: Options) -> float | None:
    stated = [(pattern, bound) for pattern, name, bound in options.bounds if name == operand]
    bounds = [bound for pattern, bound in stated if any(matches(pattern, each) for each in linear.names)]
    return bounds[-1] if bounds else None


def choose_scale(
    linear: Linear, operand: str, matrix: Matrix | None, reused: bool, options: Options, prover: Prover
) -> Scale:
    """A bound is sought for `matrix`, if there is one.

    `reused` says that the bytes may serve a weight gradient too, which shifts them by a ratio of row scales.
    """
    dtype = E5M2 if operand == "grad_output" and options.grad_dtype == "e5m2" else E4M3
    given, proof = _given(linear, operand, options), None
    if operand == "grad_output" and reused and stored_weight(linear):
        matrix = None  # Its input gradient measures the gradient's rows, so no epilogue could do both casts.
    if matrix and not given and options.scaling in ("auto", "proven"):
        proof = prover.prove(linear, matrix, guarded=options.scaling == "auto")
    per_row = not given and options.scaling != "tensorwise" and (proof is None or proof.per_row)
    pow2 = per_row and reused if options.pow2_scales == "auto" else bool(options.pow2_scales)
    return Scale(Format(dtype, "row" if per_row else "tensor"), pow2, proof, given)
