"""Finds the column sums that a graph only returns, such as the gradients of biases. Their last steps share a launch.

Under autocast such a sum is narrowed and then widened again. That launch writes the final dtype at once.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.codegen.program import Output, Program
from fp8_inductor.passes.graph.nodes import CONVERT, RESHAPES, aten, extent, first_input, is_float, shape, value

MOST_SUMS = 8  # Their partial sums are held until the last of them exists.


class WaitingSum(NamedTuple):
    partials: fx.Node
    total: fx.Node
    output: Output


def _as_returned(node: fx.Node) -> fx.Node | None:
    """The graph's output that a sum becomes, if nothing else needs it."""
    while len(node.users) == 1:
        (user,) = node.users
        if user.op == "output":
            return node if value(node).is_contiguous() else None
        converts = user.target is CONVERT and is_float(user) and not inductor_config.emulate_precision_casts
        if not (converts or user.target in RESHAPES):
            break
        node = user
    return None


def waiting_sums(program: Program, results: list[fx.Node]) -> Program:
    pairs = zip(program.outputs, results, strict=True)
    outputs = (replace(out, waits=out.kind == "column_sum" and bool(_as_returned(node))) for out, node in pairs)
    return replace(program, outputs=tuple(outputs))


def set_aside(launch: fx.Node, program: Program) -> list[WaitingSum]:
    """The launch now yields partial sums. Each total gets a node of its own, for the later launch to replace."""
    found = []
    for partials in list(launch.users):
        position: int = partials.args[1]  # type: ignore[assignment]
        if program.outputs[position].waits:
            returned = _as_returned(partials)
            assert returned is not None
            (graph_output,) = returned.users
            with launch.graph.inserting_after(partials):
                total = launch.graph.call_function(aten.clone.default, (partials,))
            total.meta = dict(returned.meta)
            graph_output.replace_input_with(returned, total)
            while returned is not partials:
                returned, unused = first_input(returned), returned
                launch.graph.erase_node(unused)
            with value(total).fake_mode:  # Only the kernel knows how many rows it leaves.
                value(launch)[position] = value(total).new_empty((1, program.width), dtype=torch.float32)
            partials.meta = {"val": value(launch)[position]}
            like = {"shape": tuple(map(extent, shape(total))), "dtype": value(total).dtype}
            found.append(WaitingSum(partials, total, replace(program.outputs[position], **like)))
    return found
