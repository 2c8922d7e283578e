"""Has an adapter's thin matmuls apply its scaling, which backward would otherwise do in a pass over the gradient.

before                                  after
h = g * 0.5                             db = addmm(0, g.T, a, beta=0, alpha=0.5)
db = mm(h.T, a);  da = mm(h, b)         da = addmm(0, g, b, beta=0, alpha=0.5)
"""

import math

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder
from fp8_inductor.passes.graph.nodes import RESHAPES, aten, first_input, hint, is_float, shape, size_expr, value

_THIN = 8  # how many times smaller than the scaled tensor each result must be


def _elements(node: fx.Node) -> int:
    return math.prod(map(hint, shape(node)))


def _readers(node: fx.Node) -> list[fx.Node]:
    """Through views, and once for each time that they read it."""
    uses = [user for user in node.users for arg in user.args if arg is node]
    uses += [user for user in node.users if user not in uses]
    is_view = [user.target in RESHAPES or user.target is aten.permute.default for user in uses]
    return [each for user, view in zip(uses, is_view, strict=True) for each in (_readers(user) if view else [user])]


def _is_plain_scaling(node: fx.Node) -> bool:
    if not (is_float(node) and is_float(node.args[0]) and isinstance(node.args[1], int | float) and node.args[1]):
        return False
    source = value(first_input(node))
    strides = ([*map(size_expr, each.stride())] for each in (source, value(node)))
    return next(strides) == next(strides) and math.isfinite(node.args[1])


def scale_in_thin_matmuls(graph: fx.Graph, device: torch.device) -> None:
    zeros: dict[torch.dtype, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if not _is_plain_scaling(node) or value(node).device != device:
            continue
        matmuls, dtype = _readers(node), value(node).dtype
        if len(set(matmuls)) < len(matmuls) or not all(
            each.target is aten.mm.default and _elements(each) * _THIN <= _elements(node) for each in matmuls
        ):
            continue
        for matmul in matmuls:
            if dtype not in zeros:
                zeros[dtype] = Builder(matmul, "scale in the matmul")(
                    aten.full.default, [1], 0, dtype=dtype, device=device
                )
            if zeros[dtype] > matmul:
                matmul.prepend(zeros[dtype])
            matmul.target, matmul.args = aten.addmm.default, (zeros[dtype], *matmul.args)
            matmul.kwargs = {"beta": 0, "alpha": node.args[1]}
            matmul.meta.pop("eager_input_vals", None)
        node.replace_all_uses_with(first_input(node))
        graph.erase_node(node)
