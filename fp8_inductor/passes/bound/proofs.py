"""All that the planner and the rewrite know of proofs: find one, describe it, and turn it into a scale."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.passes.bound.emit import Bound
from fp8_inductor.passes.bound.leaves import Leaf
from fp8_inductor.passes.bound.ranges import Ranges
from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.mutation import mutated_inputs
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    CONVERT,
    RESHAPES,
    aten,
    depends_on_data,
    identity,
    is_backward,
    is_pointwise,
    is_tensor,
    origin,
    same,
    shape,
    uncast,
    value,
)
from fp8_inductor.passes.match.linears import MATMULS, Linear, Matrix, operands

_LONGEST_EPILOGUE = 48
_NORM_DIMS = {"row_norm": -1, "max_row_norm": -1, "max_col_norm": -2}


@dataclass(frozen=True)
class Proof:
    bound: Bound
    guarded: bool  # a row on which the bound is loose gets its measured scale
    epilogues: tuple[fx.Node, ...]  # the matmuls whose results make the tensor elementwise

    @property
    def per_row(self) -> bool:
        return self.guarded or self.bound.per_row

    def describe(self) -> tuple[str, bool, list[str]]:
        """The formula, whether it is guarded, and its derivation."""
        return self.bound.formula, self.guarded, list(self.bound.steps)


def _epilogue_matmuls(node: fx.Node) -> list[fx.Node]:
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


class Prover:
    """`may_write_fp8` says whether a matmul is to cast in its epilogue, where a proof allows."""

    def __init__(
        self, graph: fx.Graph, weights: Mapping[fx.Node, Input], may_write_fp8: Callable[[fx.Node], bool]
    ) -> None:
        names = {node: held.name for node, held in weights.items() if node.op == "placeholder"}
        names |= {n: held.name.removesuffix("_fp8") for n, held in weights.items() if n.target is ops.dequantize}
        self._ranges, self._mutated, self._may_write_fp8 = Ranges(graph, names), mutated_inputs(graph), may_write_fp8
        self.non_negative = self._ranges.non_negative

    def prove(self, linear: Linear, matrix: Matrix, guarded: bool) -> Proof | None:
        """Any proof, or with `guarded`, only one that saves a pass over memory."""
        node = matrix.node
        if depends_on_data(matrix.rows) or matrix.transposed or (len(shape(node)) == 3 and not linear.is_batched):
            return None  # its rows get padded, turned or folded, and a bound's would not
        epilogues = _epilogue_matmuls(node)
        # Where no matmul produces it, the producer holds whole rows, and measuring them costs no pass over memory.
        if (guarded and len(epilogues) != 1) or not (bound := self._ranges.bound(node)):
            return None
        read = [each for leaf in bound.leaves for each in (leaf.node, leaf.gain) if each]
        if any(origin(each) in self._mutated for each in read):
            return None  # backward might measure the new values
        # The guard would refuse a product of two bounds on every row, and a row's maximum takes a pass of its own.
        tight = bound.cauchy_schwarz <= 1 and all(leaf.kind != "row_max" for leaf in bound.leaves)
        usable = not guarded or (tight and self._may_write_fp8(epilogues[0]))
        return Proof(bound, guarded, tuple(epilogues)) if usable else None


class ProofEmitter:
    """Adds the nodes that compute proven scales. Each measurement that they rest on is taken once."""

    def __init__(self) -> None:
        self._leaves: dict[Hashable, fx.Node] = {}
        self._casts: dict[Hashable, list[tuple[fx.Node, fx.Node]]] = {}

    def note_cast(self, real: fx.Node, data: fx.Node, scale: fx.Node) -> None:
        """Offers a tensor's FP8 bytes, laid out as it is and never clipped, to take its norms from."""
        self._casts.setdefault(identity(uncast(real)), []).append((data, scale))

    def scale(
        self, build: Builder, proof: Proof, scale_for: Callable[[fx.Node], fx.Node], measured: Callable[[], fx.Node]
    ) -> fx.Node:
        bound = proof.bound.emit(build, lambda leaf: self._leaf(build, leaf))
        proven = scale_for(bound if shape(bound) else build(aten.view.default, bound, [1] * len(proof.bound.shape)))
        return build(ops.guard, proven, measured()) if proof.guarded else proven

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
        if (dim := _NORM_DIMS.get(leaf.kind)) is None:
            return None
        # A scale can be taken out of a norm only if it is the same all along it.
        usable = [cast for cast in self._casts.get(identity(uncast(leaf.node)), []) if same(shape(cast[1])[dim], 1)]
        if not usable:
            return None
        data, scale = usable[-1]
        wide = build(CONVERT, data, torch.float32)
        squares = build(aten.sum.dim_IntList, build(aten.mul.Tensor, wide, wide), [dim], True)
        norms = build(aten.mul.Tensor, build(aten.sqrt.default, squares), scale)
        return norms if leaf.kind == "row_norm" else build(aten.amax.default, norms, list(range(len(shape(norms)))))
