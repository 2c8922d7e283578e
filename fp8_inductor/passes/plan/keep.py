"""What backward keeps of a linear's input: its FP8 bytes, or nothing where they can be made again for free."""

from collections.abc import Collection

from torch import fx

from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.mutation import mutated_inputs
from fp8_inductor.passes.graph.nodes import hint, is_backward, is_copy, is_pointwise, is_tensor, origin, shape, value

_MOST_STEPS = 32
_MOST_TENSORS_READ = 2  # a gated activation's two; more would cost more time than the memory is worth


def _is_from_an_input(node: fx.Node) -> bool:
    """An activation of one of the graph's inputs. That input takes no more memory, and need not be written."""
    if not is_pointwise(node) or len(node.all_input_nodes) != 1:
        return False
    source = origin(node.all_input_nodes[0])
    return source.op == "placeholder" and value(source).dtype.itemsize <= value(node).dtype.itemsize


class KeptValues:
    """Knows which forward values backward needs anyway, once the matmuls in `converted` no longer ask for theirs."""

    def __init__(self, graph: fx.Graph, converted: Collection[fx.Node], weights: dict[fx.Node, Input]) -> None:
        self._weights, self._mutated = weights, mutated_inputs(graph)
        self._needed = {
            origin(source)
            for node in graph.nodes
            if is_backward(node) and node.op == "call_function" and node not in converted and not is_copy(node)
            for source in node.all_input_nodes
            if is_tensor(node) or isinstance(value(node), tuple | list)
        }

    def lasts(self, node: fx.Node) -> bool:
        """Whether backward can count on finding a value as forward read it."""
        source = origin(node)
        is_state = source in self._weights and self._weights[source].buffer
        return source not in self._mutated and (not is_state or source in self._needed)

    def steps_to(self, target: fx.Node) -> list[fx.Node] | None:
        """The pointwise nodes that make `target` from what is kept anyway, or None if there is no such way."""
        size = hint(value(target).numel())
        steps: list[fx.Node] = []
        read = set()
        pending, seen = [target], {target}
        while pending:
            node = pending.pop()
            if not self.lasts(node):
                return None
            if not is_tensor(node) or (hint(value(node).numel()) or size) * 8 <= size or not shape(node):
                continue  # row statistics and affine terms: small enough to keep
            if not is_copy(node) and (node in self._needed or node in self._weights):
                read.add(node)
                steps += [node] if node not in self._weights and _is_from_an_input(node) else []
                continue
            if not (is_copy(node) or is_pointwise(node)) or len(steps) == _MOST_STEPS:
                return None
            steps.append(node)
            fresh = [source for source in node.all_input_nodes if source not in seen]
            seen.update(fresh)
            pending += fresh
        return steps if len(read) <= _MOST_TENSORS_READ else None
