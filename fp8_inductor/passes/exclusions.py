"""Why a linear cannot run in FP8, or by default should not. Each check gives a reason, or an empty string."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from fp8_inductor.kernels.twins import ALIGNMENT
from fp8_inductor.names import is_adapter_name, is_head_name
from fp8_inductor.passes.builder import value
from fp8_inductor.passes.inputs import Input
from fp8_inductor.passes.match import GROUPED, MATMULS, Linear
from fp8_inductor.passes.nodes import aten, depends_on_data, first_input, hint, is_backward, origin, same, shape
from fp8_inductor.passes.producers import producer

_HALF = (torch.bfloat16, torch.float16)
_CHOOSERS = frozenset({aten.topk, aten.argmax, aten.sort, aten.kthvalue, aten.max})
_MOST_EXPERTS = 1024
_HIGHEST_ADAPTER_RANK = 256
_SMALLEST_VOCABULARY = 30000  # for a head that nothing but its size gives away


def obstacle(linear: Linear) -> str:
    """What no option can overrule."""
    tokens, outputs, inputs = linear.sizes
    dtype = value(linear.node).dtype
    if dtype not in (*_HALF, torch.float32):
        return f"its dtype is {dtype}"
    if depends_on_data(linear.batch) or (linear.is_batched and depends_on_data(tokens)):
        return "the size of its batch depends on data, and may be zero"
    if hint(tokens * outputs * inputs * linear.batch) == 0:
        return "it is empty"
    for name, size in (("input", inputs), ("output", outputs)):
        if not isinstance(size, int) and not size.node.expr.is_number:
            return f"its {name} width is dynamic, and FP8 needs a multiple of {ALIGNMENT}"
        if int(size) % ALIGNMENT:
            return f"its {name} width {size} is not a multiple of {ALIGNMENT}"
    if linear.input.node is linear.weight.node:
        return "both operands are the same tensor"
    return ""


def _has_weight(linear: Linear) -> bool:
    return linear.parameter is not None or origin(linear.weight.node).op == "placeholder"


def _is_chooser(node: fx.Node) -> bool:
    # A plain maximum, as against one that also gives its place, chooses nothing.
    return getattr(node.target, "overloadpacket", None) in _CHOOSERS and node.target is not aten.max.default


def _is_loss(node: fx.Node) -> bool:
    return "log_softmax" in str(node.meta.get("original_aten", ""))


class Exclusions:
    """The default exclusions of one graph. They are known by what a linear's output reaches, more than by name."""

    def __init__(self, graph: fx.Graph, linears: Sequence[Linear], weights: dict[fx.Node, Input]) -> None:
        self._weights = weights
        lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
        self._embeddings = {origin(first_input(node)): shape(first_input(node)) for node in lookups}
        self._half_model = any(value(linear.node).dtype in _HALF for linear in linears) or any(
            value(node).dtype in _HALF for node in weights if node.op == "placeholder"
        )
        # For each node, what its value reaches before it passes through a matmul.
        self._reaches: dict[fx.Node, frozenset[str]] = {}
        for node in reversed(graph.nodes):
            reached: frozenset[str] = frozenset()
            for user in node.users:
                if (user.target in MATMULS or user.target is GROUPED) and not is_backward(user):
                    reached |= {"matmul"}
                elif not is_backward(user):
                    kinds = {"choice"} if _is_chooser(user) else {"loss"} if _is_loss(user) else set()
                    reached |= self._reaches[user] | kinds
            self._reaches[node] = reached
        self._adapters = self._find_adapters(linears)

    @staticmethod
    def _find_adapters(linears: Sequence[Linear]) -> set[fx.Node]:
        """Pairs of linears with nothing between them, through a width far below the outer two."""
        by_node = {linear.node: linear for linear in linears if _has_weight(linear) and not obstacle(linear)}
        found = set()
        for second in by_node.values():
            first = by_node.get(origin(second.input.node))
            if first is not None and same(first.sizes[1], second.sizes[2]):
                rank, outer = int(first.sizes[1]), min(int(first.sizes[2]), int(second.sizes[1]))
                if rank <= _HIGHEST_ADAPTER_RANK and 4 * rank <= outer:
                    found |= {first.node, second.node}
        return found

    def _is_head(self, linear: Linear) -> bool:
        _, outputs, inputs = linear.sizes
        reached = self._reaches[linear.node]
        if is_head_name(linear.module):
            return True
        if "matmul" in reached:
            return False
        # The shape must be a table's whole shape: a model may be as wide as its table of positions is long.
        like_a_table = any(same(outputs, rows) and same(inputs, width) for rows, width in self._embeddings.values())
        return (
            "loss" in reached
            or origin(linear.weight.node) in self._embeddings
            or (like_a_table and not same(outputs, inputs))
            or int(outputs) >= max(_SMALLEST_VOCABULARY, 4 * int(inputs) + 1)
        )

    def reason(self, linear: Linear) -> str:
        if linear.input.node in self._weights and linear.weight.node in self._weights:
            return "both operands are parameters"
        if not _has_weight(linear) and producer(linear.input.node) != "softmax":
            return "neither operand is a weight"
        if self._is_head(linear):
            return "output head over a vocabulary"
        if "choice" in self._reaches[linear.node] and int(linear.sizes[1]) <= _MOST_EXPERTS:
            return "expert router: its output reaches a top-k"
        if is_adapter_name(linear.module) or linear.node in self._adapters:
            return "low-rank adapter"
        if self._half_model and value(linear.node).dtype == torch.float32:
            return "fp32 layer inside a half-precision model"
        return ""
