"""Range analysis: proves bounds on a graph's tensors before their values exist. See docs/proofs.md."""

from fp8_inductor.passes.bound.proofs import Proof, ProofEmitter, Prover

__all__ = ["Proof", "ProofEmitter", "Prover"]
