"""Takes low-rank adapters out of a stored stack of experts, in Dynamo's graph, so that autograd sees them apart.

    before                                       after
    w = baddbmm(dequantize(q, s), b, a)          y = grouped_mm(x, dequantize(q, s).mT, ends)
    y = grouped_mm(x, w.mT, ends)                  + grouped_mm(grouped_mm(x, a.mT, ends), b.mT, ends)

The sum is a whole stack in high precision, and so is its gradient. Cast to FP8, it would round back to the stored
values wherever the adapter is small.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import ALIGNMENT


def _is_transpose(node: Any) -> bool:
    return (node.op, node.target) == ("call_method", "transpose") and node.args[1:] == (-2, -1)


def _terms(weight: Any) -> tuple[fx.Node, list[fx.Node]] | None:
    """The stored stack, and each `baddbmm` that adds to it."""
    sums = []
    while weight.target is torch.baddbmm and len(weight.args) == 3 and weight.kwargs.keys() <= {"alpha"}:
        sums.append(weight)
        weight = weight.args[0]
    source = weight.args[0] if _is_transpose(weight) else weight
    return (weight, sums) if sums and source.target is ops.dequantize else None


def _split(node: Any, stack: fx.Node, sums: list[Any]) -> None:
    graph, turned = node.graph, _is_transpose(node.args[1])

    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        made: fx.Node = (graph.call_method if isinstance(target, str) else graph.call_function)(target, args, kwargs)
        # With no module of its own, a matmul is named after its parameter, which shows it to be an adapter's.
        made.meta = {key: held for key, held in node.meta.items() if key not in ("example_value", "nn_module_stack")}
        return made

    def swap(matrices: fx.Node) -> fx.Node:
        return call("transpose", matrices, -2, -1)

    def multiply(x: fx.Node, weight: fx.Node, padding: tuple[int, ...]) -> fx.Node:
        weight = call("contiguous", call(F.pad, weight, padding))
        # Inductor would lay it out as its source is, which a grouped matmul cannot read.
        weight = call("as_strided", weight, call("size", weight), call("stride", weight))
        return call(node.target, x, swap(weight), *node.args[2:], **node.kwargs)

    with graph.inserting_before(node):
        total = call(node.target, node.args[0], swap(stack) if turned else stack, *node.args[2:], **node.kwargs)
        total.meta = dict(node.meta)
        for each in sums:
            left, right = each.args[1:]
            down, up = (right, left) if turned else (swap(left), swap(right))
            extra = -left.meta["example_value"].size(-1) % ALIGNMENT  # a grouped matmul takes only aligned rows
            low = multiply(node.args[0], down, (0, 0, 0, extra))
            total = call(torch.add, total, multiply(low, call(torch.mul, up, each.kwargs.get("alpha", 1)), (0, extra)))
    node.replace_all_uses_with(total)
    for unused in dict.fromkeys([node, node.args[1], *sums]):
        if not unused.users:
            graph.erase_node(unused)


def split_adapters(module: fx.GraphModule) -> None:
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):  # checkpointed regions too
        for node in part.graph.find_nodes(op="call_function", target=torch._grouped_mm):
            weight: Any = node.args[1] if len(node.args) > 1 else None
            terms = weight and _terms(weight.args[0] if _is_transpose(weight) else weight)
            if terms and node.args[0].meta["example_value"].dim() == 2:
                _split(node, *terms)
                part.recompile()
