"""An observer of the pipeline that puts a probe on each FP8 matmul's result and a mark on each cast.

    before                  after
    y = mm(x, w.T)          y = probe(scaled_mm(cast(x), ..., cast(w), ...), [x, w.T], site)

The probe's operands keep the high-precision values alive, in backward too, so that both products can be compared.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fp8_inductor.internals import stable_topological_sort
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.loss.ops import head_weight_gradient
from fp8_inductor.kernels.matmul.picked import picked_mm
from fp8_inductor.passes.graph.builder import RULE, Builder
from fp8_inductor.passes.graph.nodes import first_input
from fp8_inductor.passes.match.linears import GROUPED
from fp8_inductor.passes.plan.decision import Decision

FP8_MATMULS = (ops.scaled_mm, ops.grouped_scaled_mm, ops.grouped_weight_grad, picked_mm, head_weight_gradient)
CASTS = "fp8_cast_sites"  # in a cast's meta
_OPERANDS = {"input": "input", "weight": "weight", "gradient": "grad_output"}  # by a word in the cast's rule

_library = torch.library.Library("fp8_inductor_audit", "DEF")
_library.define("probe(Tensor result, Tensor[] operands, int site) -> Tensor")
_library.impl("probe", lambda result, operands, site: result.clone(), "CompositeExplicitAutograd")
PROBE = torch.ops.fp8_inductor_audit.probe.default


@dataclass(frozen=True, eq=False)
class MatmulSite:
    node: str  # as its MatmulRecord has it
    op: Any
    arguments: tuple[Any, Any]  # its args and kwargs as they were
    operands: list[fx.Node]  # the nodes among them

    @classmethod
    def of(cls, node: fx.Node) -> MatmulSite:
        return cls(node.name, node.target, (node.args, node.kwargs), node.all_input_nodes)

    def reference(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The matmul as the model has it, in fp32."""
        wide = [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
        args, kwargs = fx.map_arg(self.arguments, dict(zip(self.operands, wide, strict=True)).__getitem__)  # type: ignore[type-var]
        product: torch.Tensor = self.op(*args, **kwargs)
        if self.op is not GROUPED:
            return product
        if product.ndim == 2:
            return product[: self.used_rows(tensors)]
        # Not every kernel writes the weight gradient of an expert that has no tokens.
        return product.where(F.pad(self._ends(tensors), (1, 0)).diff()[:, None, None] > 0, 0)

    def _ends(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        args, kwargs = self.arguments
        return tensors[self.operands.index(kwargs["offs"] if "offs" in kwargs else args[2])]

    def used_rows(self, tensors: Sequence[torch.Tensor]) -> int:
        """Of a grouped matmul. It neither reads nor writes those after its last group, which are another rank's."""
        return int(self._ends(tensors)[-1])


@dataclass(frozen=True)
class CastSite:
    matmul: MatmulSite  # the first of its linear's to use it
    operand: str
    turned: bool  # the operand's rows are the cast's columns

    @property
    def has_sorted_rows(self) -> bool:
        return self.matmul.op is GROUPED and self.operand != "weight"


@fx.node.has_side_effect
def _hold(*nodes: Any) -> None:
    """Keeps a matmul's operands through the rewrite, and is handed the node that replaces the matmul."""


def _casts(result: fx.Node, role: str) -> list[tuple[fx.Node, bool]]:
    """The casts behind a matmul, and whether each is turned. A stored weight has none."""
    while result.target not in FP8_MATMULS:
        result = first_input(result)
    found = []
    for node in (result.args[0], result.args[2]):
        assert isinstance(node, fx.Node)
        # A dense weight gradient's operands are the transposes of what was scaled by rows.
        turned = role == "wgrad" and result.target is ops.scaled_mm
        while node.target in (ops.transpose, ops.rescale, ops.pad, torch.ops.aten.slice.Tensor):
            turned ^= node.target is ops.transpose
            node = first_input(node)
        found += [(node, turned)] if node.target is ops.cast else []
    return found


class Prober:
    def __init__(self) -> None:
        self.sites: list[MatmulSite] = []

    @contextlib.contextmanager
    def converting(self, name: str, graph: fx.Graph, decisions: Sequence[Decision]) -> Iterator[None]:
        holders = []
        for decision in decisions:
            decision.together.clear()  # Each matmul is compared on its own. Joined, its operands are the same bytes.
            for matmul in sorted(decision.converted, key=lambda matmul: matmul.role == "wgrad"):
                node = matmul.node
                with graph.inserting_after(node):
                    holder = graph.call_function(_hold, (node, *node.all_input_nodes))
                holder.meta = dict(node.meta)
                holders.append((holder, decision, matmul.role, MatmulSite.of(node)))
        try:
            yield
        except Exception:
            for holder, *_ in holders:
                graph.erase_node(holder)
            raise
        seen = set()
        for holder, decision, role, site in holders:
            for cast, turned in _casts(first_input(holder), role):
                if (cast, id(decision)) not in seen:
                    seen.add((cast, id(decision)))
                    operand = next(_OPERANDS[word] for word in cast.meta[RULE].split() if word in _OPERANDS)
                    cast.meta.setdefault(CASTS, []).append(CastSite(site, operand, turned))
            self._probe(holder, site)
            graph.erase_node(holder)
        stable_topological_sort(graph)

    def _probe(self, holder: fx.Node, site: MatmulSite) -> None:
        result = first_input(holder)
        probe = Builder(holder, "probe")(PROBE, result, list(holder.args[1:]), len(self.sites))
        result.replace_all_uses_with(probe, lambda user: user is not probe)
        self.sites.append(site)
