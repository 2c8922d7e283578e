"""Runs the backend's graphs as they leave the partitioner, in place of Inductor's generated code."""

import contextlib
from unittest import mock

import torch
from torch._functorch import config as functorch_config
from torch._inductor.compile_fx import compile_fx

from fp8_inductor import fallback
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.loss.ops import head_weight_gradient, linear_softmax_rows
from fp8_inductor.kernels.matmul.picked import picked_mm


class Run(torch.fx.Interpreter):
    """Notes each node that really runs, so that a test can assert that FP8 did."""

    def __init__(self, module, log):
        super().__init__(module)
        self.log = log

    def run_node(self, node):
        self.log.append(node)
        return super().run_node(node)

    def call_function(self, target, args, kwargs):
        # Inductor does the same: a pass may change strides under a view.
        return super().call_function(
            torch.ops.aten.reshape if target is torch.ops.aten.view.default else target, args, kwargs
        )


class Graphs:
    """What was compiled, and what ran."""

    def __init__(self):
        self.forward, self.backward, self.ran = [], [], []

    def count(self, target):
        return sum(node.target is target for node in self.ran)

    @property
    def fp8_matmuls(self):
        in_chunks = sum(node.target is linear_softmax_rows and node.args[1] is not None for node in self.ran)
        return sum(map(self.count, (ops.scaled_mm, head_weight_gradient, picked_mm))) + in_chunks


def planned_matmuls(rows):
    """How many `Graphs.fp8_matmuls` a report's rows stand for. Siblings' forward matmuls are one op."""
    return round(sum(1 / (1 + len(row["joined_with"]) * (row["role"] == "forward")) for row in rows if row["fp8"]))


@contextlib.contextmanager
def graphs_run_by(prepare, check_aliasing=False):
    """`prepare(module, graphs)` returns what runs a forward or backward graph.

    With `check_aliasing`, torch watches each op of a graph's first run. That slows Triton's interpreter a good deal.
    """
    graphs = Graphs()

    def inner_compile(module, example_inputs, is_backward=False, **_):
        (graphs.backward if is_backward else graphs.forward).append(module)
        runner = prepare(module, graphs)

        def boxed(args):
            held = list(args)
            args.clear()
            return runner(*held)

        boxed._boxed_call = True
        return boxed

    def compile_plainly(module, example_inputs, patches):
        return compile_fx(module, example_inputs, inner_compile, patches)

    with (
        mock.patch.multiple(fallback, compile_fx_inner=inner_compile, compile_plainly=compile_plainly),
        functorch_config.patch(enable_autograd_cache=False, check_custom_op_aliasing=check_aliasing),
    ):
        yield graphs


def through_reference():
    return graphs_run_by(lambda module, graphs: Run(module, graphs.ran).run, check_aliasing=True)
