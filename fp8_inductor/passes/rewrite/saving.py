"""Tells the partitioner what backward is to keep, and what to compute again."""

from collections.abc import Sequence

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.internals import functorch_config
from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.mutation import mutated_inputs, writes
from fp8_inductor.passes.graph.nodes import (
    aten,
    first_input,
    hint,
    is_backward,
    is_copy,
    is_pointwise,
    is_tensor,
    origin,
    value,
)
from fp8_inductor.passes.match.extremes import protect_matched_extremes
from fp8_inductor.passes.rewrite.casts import Operand


def keep_scale(operand: Operand) -> None:
    """Scales are small, and measuring one again would take a pass over its tensor."""
    scale = operand.scale
    while scale.target in (aten.permute.default, aten.expand.default):
        scale = first_input(scale)
    scale.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _bytes(node: fx.Node) -> int:
    return hint(value(node).numel()) * int(value(node).dtype.itemsize)


def _with_copies(node: fx.Node) -> list[fx.Node]:
    return [node, *(copy for user in node.users if is_copy(user) for copy in _with_copies(user))]


class Saving:
    """The first tag on a node stands, so the user's checkpoints come before all that is said here."""

    def __init__(self) -> None:
        self.recomputed: list[fx.Node] = []
        self._inputs: dict[fx.Node, bool] = {}  # each cast input, and whether its bytes are kept

    def need_input(self, x: Operand, steps: Sequence[fx.Node] | None) -> None:
        """For a weight gradient. `steps` make it again, and without them its bytes are kept."""
        keep_scale(x)
        self._inputs[x.data] = steps is None
        if steps is not None:
            self.recomputed += [x.data, *steps]
        elif functorch_config.activation_memory_budget == 1:  # Under a budget, they may go as any activation may.
            x.data.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    def tag(self, graph: fx.Graph) -> None:
        mutated = mutated_inputs(graph)
        for source, user in [(each, user) for each in mutated for user in each.users]:
            if user not in mutated and user.op == "call_function" and not (is_backward(user) or writes(user, source)):
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
                if user.target is aten.clone.default and not user.kwargs:
                    user.target = ops.snapshot
        protect_matched_extremes(graph)
        # A weight that is held in FP8 is never kept expanded, whatever reads it.
        for expanded in graph.find_nodes(op="call_function", target=ops.dequantize):
            self.recomputed += _with_copies(expanded) if mutated.isdisjoint(expanded.all_input_nodes) else []
        for node in self.recomputed:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            while is_copy(node) or node.target in (ops.cast, ops.transpose):  # with the views and casts that lead to it
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                node = first_input(node)
        self._credit_memory_budget(graph)

    def _credit_memory_budget(self, graph: fx.Graph) -> None:
        """Makes `activation_memory_budget` mean about the bytes that it means without FP8.

        The budget is a share of what backward keeps by default, and FP8 has cut that already. Taken of the smaller
        amount, a mild budget could be met only by running matmuls again.
        """
        budget = functorch_config.activation_memory_budget
        if not 0 < budget < 1 or any("memory_budget" in node.meta for node in graph.nodes):
            return
        forward = [n for n in graph.nodes if n.op == "call_function" and not is_backward(n) and is_tensor(n)]
        opaque = [node for node in forward if not (is_copy(node) or is_pointwise(node) or node.target is ops.cast)]
        in_fp8 = sum(_bytes(cast) for cast, is_kept in self._inputs.items() if is_kept)
        at_most = sum(map(_bytes, opaque)) + in_fp8
        sources = {origin(first_input(cast)) for cast in self._inputs}
        freed = sum(_bytes(source) for source in sources if is_pointwise(source)) - in_fp8
        if freed > 0:
            next(iter(graph.nodes)).meta["memory_budget"] = min(1.0, budget * (1 + freed / max(1, at_most)))
