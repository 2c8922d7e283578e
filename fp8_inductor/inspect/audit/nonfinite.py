"""Finds the first non-finite value that does harm.

Masks hold infinities on purpose, and a safe softmax makes NaNs only to drop them. So each non-finite tensor carries the
place where its values began, and that place counts once they reach a matmul's result or the model's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from fp8_inductor.inspect.audit.probes import FP8_MATMULS
from fp8_inductor.internals import tree_leaves
from fp8_inductor.passes.match.linears import MATMULS


@dataclass(frozen=True)
class Origin:
    value: str  # "NaN" or "inf"
    module: str
    where: str  # the op that made it, or the input that brought it
    phase: str
    source: str
    made_by_fp8: bool


@dataclass(frozen=True)
class _Taint:
    origin: Origin
    has_nan: bool
    age: int


def non_finite(held: Any) -> str:
    """Says "NaN" or "inf" if a tensor in `held` has one, and otherwise nothing."""
    tensors = [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    tensors = [tensor.float() if tensor.itemsize == 1 else tensor for tensor in tensors if not tensor.is_sparse]
    tensors = [tensor for tensor in tensors if not tensor.isfinite().all()]
    return "NaN" if any(tensor.isnan().any() for tensor in tensors) else "inf" if tensors else ""


def _likeliest(taints: Iterable[_Taint]) -> _Taint | None:
    """The oldest NaN, or else the newest infinity, since an old one is most likely a mask."""
    return max(taints, key=lambda taint: (taint.has_nan, -taint.age if taint.has_nan else taint.age), default=None)


class Tracker:
    def __init__(self) -> None:
        self.first: Origin | None = None
        self._taints: dict[fx.Node, _Taint] = {}
        self._escaped: list[_Taint] = []  # from graphs that have ended
        self._age = 0

    def see(self, node: fx.Node, result: Any, is_weight: bool, describe: Callable[[str], Origin]) -> None:
        if self.first:
            return
        sources = [self._taints[source] for source in node.all_input_nodes if source in self._taints]
        if node.op == "output":
            self._escaped, self._taints = self._escaped + sources, {}
            return
        if "empty" in str(node.target) or not (kind := non_finite(result)):
            return
        if node.op == "placeholder" and not is_weight:
            sources = [taint for taint in self._escaped if taint.has_nan or kind == "inf"]
        self._age += 1
        source = _likeliest(sources) or _Taint(describe(kind), kind == "NaN", self._age)
        self._taints[node] = _Taint(source.origin, kind == "NaN", source.age)
        adds_mask = MATMULS.get(node.target) and kind == "inf" and node.args[0] in self._taints
        if (node.target in MATMULS or node.target in FP8_MATMULS) and not adds_mask:
            self.first = source.origin

    def finish(self, results: Any, phase: str) -> None:
        """`results` is what the user gets: outputs, a loss or gradients."""
        if not self.first and (kind := non_finite(results)):
            source = _likeliest(taint for taint in self._escaped if taint.has_nan or kind == "inf")
            self.first = source.origin if source else Origin(kind, "", "code that is not compiled", phase, "", False)
