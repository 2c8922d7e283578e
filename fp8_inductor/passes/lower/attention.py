"""Makes a kernel of an attention op, with the nodes that compute its operands."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fp8_inductor.kernels.attention import launch
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.attention.ops import attention
from fp8_inductor.kernels.codegen.program import Launcher
from fp8_inductor.passes.graph.nodes import argument, extent, hint, shape, value
from fp8_inductor.passes.lower.attention_inputs import producer_of


def kernel_for(node: fx.Node) -> tuple[Callable[[Sequence[Any], Launcher], list[Any]], list[fx.Node], list[fx.Node]]:
    """The kernel, its inputs, and the nodes that its results stand for."""
    query, key, values, *options = (argument(node, index) for index in range(len(node.args)))
    sizes = (*shape(query)[:2], shape(key)[1], shape(query)[2], *shape(key)[2:])
    call = launch.Call(Sizes(*map(extent, sizes)), Sizes(*map(hint, sizes)), value(query).dtype, *options)  # type: ignore[arg-type]
    inputs: dict[fx.Node, int] = {}
    sources = [producer_of(operand, inputs) for operand in (query, key, values)]
    results = [node] if node.target is attention else sorted(node.users, key=lambda item: argument(item, 1))

    def kernel(tensors: Sequence[Any], launcher: Launcher) -> list[Any]:
        made = launch.run(call, sources, tensors, launcher)
        return [made[number] for number in numbers]

    numbers = [0] if node.target is attention else [argument(item, 1) for item in results]
    return kernel, list(inputs), results
