"""Chooses each operand's format and scale: measured, proven or given; per row or per tensor; exact or a power of 2.

Nothing about an input's or a weight's scale may depend on whether gradients are wanted: a policy and its frozen copy
must give the same bits.
"""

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
    paired: bool = False  # a gradient's: its product with the input's row scale is a power of 2
    gather: Gather | None = None  # the all-gather before which the rows are cast
    casts_input_again: bool = False  # a gradient's that could not be paired: the input's gets to be a power of 2

    @property
    def source(self) -> str:
        return "given" if self.given else "proven" if self.proof else "measured"

    @property
    def kind(self) -> Hashable:
        """Equal for scales under which one tensor has the same bytes."""
        return self.format, self.pow2, self.source, self.given, self.paired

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
    linear: Linear, operand: str, matrix: Matrix | None, options: Options, prover: Prover, partner: Scale | None = None
) -> Scale:
    """A bound is sought for `matrix`, if there is one.

    `partner` is the input's scale, for a gradient whose bytes serve a weight gradient too. That shifts each token's
    bytes by the product of its two scales, which rounds them a second time unless it is a power of 2.
    """
    dtype = E5M2 if operand == "grad_output" and options.grad_dtype == "e5m2" else E4M3
    given, proof = _given(linear, operand, options), None
    if partner and stored_weight(linear):
        matrix = None  # Its input gradient measures the gradient's rows, so no epilogue could do both casts.
    if matrix and not given and options.scaling in ("auto", "proven"):
        proof = prover.prove(linear, matrix, guarded=options.scaling == "auto")
    per_row = not given and options.scaling != "tensorwise" and (proof is None or proof.per_row)
    form = Format(dtype, "row" if per_row else "tensor")
    if options.pow2_scales != "auto":
        return Scale(form, bool(options.pow2_scales), proof, given)
    if partner is None:
        # A given bound fixes the gradient's scale, which then cannot make up for the input's.
        is_fixed = operand == "input" and _given(linear, "grad_output", options) is not None
        # A bound's last bits follow the order of its sums, and so its kernels. A power of 2 does not pass them on.
        return Scale(form, (per_row and is_fixed) or proof is not None, proof, given)
    if partner.format.block == "row" and not partner.pow2:
        return Scale(Format(dtype, "row"), False, proof, paired=True)
    return Scale(form, per_row, proof, given)
