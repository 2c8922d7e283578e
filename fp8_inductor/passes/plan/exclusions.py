"""Why a linear cannot run in FP8, or by default should not. Each check gives a reason, or an empty string."""

from collections.abc import Sequence

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT, NARROWEST_PADDED
from fp8_inductor.names import MOST_EXPERTS, is_adapter_name, is_adapter_size, is_head_name, is_head_size
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import (
    HALVES,
    aten,
    depends_on_data,
    extent,
    first_input,
    hint,
    is_float,
    origin,
    same,
    shape,
    value,
)
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.passes.match.linears import MATMULS, Linear
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.match.uses import Use, find_updates, find_uses

HEAD = "output head over a vocabulary"
ADAPTER = "low-rank adapter"
WHY_NOT_BACKWARD = "fp8_why_not_backward"  # in a head's meta: what kept its loss and backward as they were
_GRAD_CALL = "_autograd_grad"  # as torch.func.grad is traced
_LAYER_CALLS = ("linear", "Linear", _GRAD_CALL)
_SUMS = (aten.add.Tensor, aten.baddbmm.default)
_MOST_EXPERTS_UNSEEN = 512  # for a router that nothing but its size gives away


def _why_not_padded(linear: Linear, width: int) -> str:
    if width < NARROWEST_PADDED:
        return "is too narrow to pad"
    if linear.is_batched or linear.node.target not in MATMULS or not _has_weight(linear):
        return "only a single weight is padded"
    return ""


def obstacle(linear: Linear) -> str:
    """What no option can overrule."""
    tokens, outputs, inputs = linear.sizes
    dtype = value(linear.node).dtype
    if dtype not in (*HALVES, torch.float32):
        return f"its dtype is {dtype}"
    if depends_on_data(linear.batch) or (
        linear.is_batched and len(shape(linear.node)) == 3 and depends_on_data(tokens)
    ):
        return "the size of its batch depends on data, and may be zero"
    if hint(tokens * outputs * inputs * linear.batch) == 0:
        return "it is empty"
    for name, size in (("input", inputs), ("output", outputs)):
        if not isinstance(extent(size), int):
            return f"its {name} width is dynamic, and FP8 needs a multiple of {ALIGNMENT}"
        if int(size) % ALIGNMENT and (why := _why_not_padded(linear, int(size))):
            return f"its {name} width {size} is not a multiple of {ALIGNMENT}, and {why}"
    if linear.input.node is linear.weight.node:
        return "both operands are the same tensor"
    return ""


def _has_weight(linear: Linear) -> bool:
    return linear.parameter is not None or origin(linear.weight.node).op == "placeholder"


def _is_added_to_stored(weight: fx.Node) -> bool:
    """Stored values lie on FP8's grid, so a cast would round a small addend away."""
    source, is_sum = origin(weight), False
    while source.target in (*_SUMS, aten.index.Tensor):
        source, is_sum = origin(first_input(source)), is_sum or source.target in _SUMS
    return is_sum and source.target is ops.dequantize


def _called(node: fx.Node) -> str:
    """The name of the function that the user's code called."""
    stack = node.meta.get("source_fn_stack")
    return getattr(stack[-1][1], "__name__", "") if stack else ""


class Exclusions:
    """The default exclusions of one graph. They are known by what a linear's output reaches, more than by name."""

    def __init__(self, graph: fx.Graph, linears: Sequence[Linear], weights: dict[fx.Node, Input]) -> None:
        self._weights = weights
        lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
        self._embeddings = {origin(first_input(node)): shape(first_input(node)) for node in lookups}
        typed = [*(linear.node for linear in linears), *(node for node in weights if node.op == "placeholder")]
        self._half_model = any(value(node).dtype in HALVES for node in typed)
        self._uses = find_uses(graph)
        self._updated, self._in_update = find_updates(graph)
        self._differentiates = any(_called(linear.node) == _GRAD_CALL for linear in linears)
        streams = [node for node in graph.find_nodes(op="placeholder") if is_float(node) and node not in weights]
        self._input_widths = {hint(linear.sizes[2]) for linear in linears}
        self._input_widths |= {hint(shape(n)[-1]) for n in streams if shape(n) and not n.name.startswith("tangents")}
        self._adapters = self._find_adapters(linears)

    @staticmethod
    def _find_adapters(linears: Sequence[Linear]) -> set[fx.Node]:
        """Pairs of linears with nothing between them, through a width far below the outer two."""
        by_node = {linear.node: linear for linear in linears if _has_weight(linear) and not obstacle(linear)}
        found = set()
        for second in by_node.values():
            first = by_node.get(origin(second.input.node))
            is_pair = first is not None and same(first.sizes[1], second.sizes[2])
            if first and is_pair and is_adapter_size(int(first.sizes[2]), int(first.sizes[1]), int(second.sizes[1])):
                found |= {first.node, second.node}
        return found

    def _is_head(self, linear: Linear) -> bool:
        _, outputs, inputs = linear.sizes
        uses = self._uses[linear.node]
        if is_head_name(linear.module):
            return True
        if Use.MATMUL in uses:
            return False
        # The shape must be a table's whole shape: a model may be as wide as its table of positions is long.
        like_a_table = any(same(outputs, rows) and same(inputs, width) for rows, width in self._embeddings.values())
        return (
            Use.LOG_SOFTMAX in uses
            or (Use.LOGSUMEXP in uses and not self._is_router(linear))  # A router's z-loss has one too.
            or origin(linear.weight.node) in self._embeddings
            or (like_a_table and not same(outputs, inputs))
            or is_head_size(int(outputs), int(inputs))
        )

    def _is_router(self, linear: Linear) -> bool:
        uses, is_narrow = self._uses[linear.node], int(linear.sizes[1]) <= MOST_EXPERTS
        ranked = Use.PART_RANKED in uses or (is_narrow and Use.RANKED in uses)
        return (is_narrow and Use.TOP_K in uses) or (ranked and not self._is_search(linear))

    def _may_be_router(self, linear: Linear) -> bool:
        """Whether a graph break hides the use of a narrow output, of a width that nothing here takes in."""
        outputs, inputs = int(linear.sizes[1]), int(linear.sizes[2])
        is_narrow = outputs < inputs and outputs <= _MOST_EXPERTS_UNSEEN and outputs not in self._input_widths
        is_hidden = linear.parameter is not None and linear.parameter.before_break
        return is_narrow and is_hidden and Use.ROWS_RETURNED in self._uses[linear.node]

    def _is_search(self, linear: Linear) -> bool:
        uses = self._uses[linear.node]
        return Use.INDICES in uses and not uses & (Use.MULTIPLIED | Use.RETURNED)

    def _is_optimizer_step(self, linear: Linear) -> bool:
        """Whether a product goes into the update of an input, and nothing shows it to be a model's layer."""
        source = origin(linear.weight.node)
        is_layer = _called(linear.node) in _LAYER_CALLS or module_name(linear.node) or len(linear.matmuls) > 1
        # A weight that is updated here is a model's only if its gradient is taken here too, as by torch.func.grad.
        is_trainable = linear.parameter and linear.parameter.trainable
        is_trained = self._differentiates if source in self._updated else is_trainable
        return linear.node in self._in_update and _has_weight(linear) and not (is_layer or is_trained)

    def is_kept_wide(self, linear: Linear) -> bool:
        return self._half_model and value(linear.node).dtype == torch.float32

    def reason(self, linear: Linear) -> str:
        if linear.input.node in self._weights and linear.weight.node in self._weights:
            return "both operands are parameters"
        if not _has_weight(linear) and producer(linear.input.node) != "softmax":
            return "neither operand is a weight"
        if self._is_head(linear):
            why_not = linear.node.meta.get(WHY_NOT_BACKWARD) if len(linear.matmuls) > 1 else ""
            return f"{HEAD}, and {why_not}" if why_not else HEAD
        if self._is_router(linear):
            return "expert router: its output reaches a top-k"
        if is_adapter_name(linear.module) or linear.node in self._adapters:
            return ADAPTER
        if _is_added_to_stored(linear.weight.node):
            return "an adapter is added to its stored weight, and a cast would round that away"
        if self.is_kept_wide(linear):
            return "fp32 layer inside a half-precision model"
        if self._is_search(linear):
            return "its output only decides a choice, such as an argmin"
        if self._may_be_router(linear):
            return "perhaps an expert router: a graph break hides what its narrow output decides"
        if self._is_optimizer_step(linear):
            return "optimizer step: it is no layer, and its result updates an input"
        return ""
