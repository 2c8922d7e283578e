"""Range analysis: proves bounds on a graph's tensors before their values exist. See docs/proofs.md."""

from fp8_inductor.passes.bound.emit import Bound
from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.bound.ranges import Ranges

__all__ = ["Bound", "Leaf", "Ranges"]
