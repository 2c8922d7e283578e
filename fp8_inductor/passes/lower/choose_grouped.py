"""Gives each grouped FP8 matmul its kernel. The op stays one call, and is told its kernel as an argument."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, best_entry
from fp8_inductor.kernels.cards.targets import Target, card_of
from fp8_inductor.kernels.grouped import dispatch, library, probe, sweep
from fp8_inductor.kernels.matmul import table
from fp8_inductor.kernels.matmul.table import KernelChoice, Picker
from fp8_inductor.passes.graph.nodes import hint, shape, value

_ARGUMENTS = {ops.grouped_scaled_mm: ops.GroupedMatmul, ops.grouped_weight_grad: ops.GroupedWeightGrad}


def _example(node: fx.Node) -> Any:
    """A node's arguments as meta tensors, at the example's sizes."""

    def meta(source: fx.Node) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            return torch.empty([hint(size) for size in shape(source)], dtype=value(source).dtype, device="meta")

    return _ARGUMENTS[node.target](*fx.map_arg(node.args, meta))


def _choice(node: fx.Node, target: Target, picker: Picker, timed: bool) -> KernelChoice:
    mm, where = _example(node), value(node).device
    problem = GroupedProblem.of(mm)
    if table.OWN_GROUPED.refusal(table.Problem(problem.shape), target, picker) or not probe.works(where):
        return KernelChoice(table.GROUPED)
    if picker.autotunes and not timed:
        return KernelChoice(table.AUTOTUNED)
    entry = sweep.best(problem, where, picker.swizzles) if picker.autotunes else best_entry(problem, picker.table)
    is_free = picker.backend == "auto" and not picker.swizzles
    if entry.library and is_free and not problem.wgrad and mm.bias is None and library.takes(mm):
        return KernelChoice(table.GROUPED)
    swizzle = picker.swizzles[0] if picker.swizzles and not picker.autotunes else entry.tile.swizzle
    return KernelChoice(table.OWN_GROUPED, replace(entry.tile, swizzle=swizzle))


def choose_grouped(
    graph: fx.Graph, key: str, target_of: Callable[[torch.device], Target | None], picker: Picker, joint: bool
) -> None:
    """The choice goes under `key` in a node's meta. Kernels are timed only once they are sure to run."""
    for node in [node for op in _ARGUMENTS for node in graph.find_nodes(op="call_function", target=op)]:
        where, known = value(node).device, node.meta.get(key)
        if (target := target_of(where)) and (known is None or known.kernel == table.AUTOTUNED):
            timed = not joint and torch.cuda.is_available() and card_of(where) is not None
            node.meta[key] = choice = _choice(node, target, picker, timed)
            if choice.kernel != table.AUTOTUNED:
                mm = _ARGUMENTS[node.target](*node.args)
                node.args = tuple(mm._replace(kernel=dispatch.kernel_name(choice.tile)))
