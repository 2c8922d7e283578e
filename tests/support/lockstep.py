"""Runs a graph's kernels one by one, each on its twins' inputs, and notes how far each result is from its twin's.

Compared only at the end, a last bit's difference would grow with every cast, until it is as large as FP8's own error.
"""

import copy

import sympy
import torch

from fp8_inductor.kernels import ops, probe, twins
from fp8_inductor.kernels.eager import EagerHost
from fp8_inductor.kernels.targets import TARGETS
from fp8_inductor.kernels.tuning import Picker
from fp8_inductor.passes.fuse import fuse
from tests.support.interpreter import InterpreterHost
from tests.support.running import Run, graphs_run_by
from tests.support.yardstick import error


class _GpuHost(EagerHost):
    def __init__(self, symbols, sources):
        where = torch.device("cuda", 0)
        super().__init__(where, probe.specializes(where))
        self.symbols, self.sources = symbols, sources

    def number(self, extent):
        return extent if torch.is_tensor(extent) else int(sympy.sympify(extent).subs(self.symbols))

    def empty(self, shape, dtype):
        return super().empty([*map(self.number, shape)], dtype)

    def _at_once(self, source):
        self.sources.append(source)
        self()
        self.launches.clear()

    def launch(self, source, arguments, choices):
        choice = copy.copy(choices[0])
        vars(choice)["grid"] = tuple(map(self.number, choice.grid))
        super().launch(source, {name: self.number(held) for name, held in arguments.items()}, [choice])
        self._at_once(source)

    def launch_specialized(self, source, arguments):
        super().launch_specialized(source, {name: self.number(held) for name, held in arguments.items()})
        self._at_once(source)


class _Lockstep(Run):
    def __init__(self, module, graphs, want, host):
        super().__init__(module, graphs.ran)
        self.want, self.errors, self.host = want, graphs.errors, host
        self.ours = {}  # the results of the latest launch

    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(node.meta.get("val"), torch.SymInt) and node.op == "placeholder":
            self.host.symbols[node.meta["val"].node.expr] = result
        if not any(hasattr(source.target, "kernel") for source in node.all_input_nodes):
            return result
        want = self.want[node.meta["twin"]]
        assert (result.shape, result.dtype) == (want.shape, want.dtype)
        self.ours[node.meta["twin"]], got = result, result.float()
        if (scale := node.meta.get("scale")) in self.ours:
            # A maximum's last bit can double a power-of-2 scale. The bytes then halve, and mean the same.
            got = got * (self.ours[scale] / self.want[scale])
        self.errors.append((error(got, want.float()) if want.float().any() else got.norm(), node))
        return want

    def call_function(self, target, args, kwargs):
        if hasattr(target, "kernel"):
            self.ours = {}
            return target.kernel([arg.contiguous() if arg.itemsize == 1 else arg for arg in args], self.host)
        return twins.scaled_mm(*args) if target.__name__ == "fp8_mm" else super().call_function(target, args, kwargs)


def through_kernels(device="cpu", picker=None, own_kernels=True):
    """As `through_twins`, after the fuse pass. The result has each launch's `sources`, and each result's `errors`."""

    def prepare(module, graphs):
        vars(graphs).setdefault("sources", [])
        vars(graphs).setdefault("errors", [])
        plain = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        for position, node in enumerate(module.graph.nodes):
            node.meta["twin"] = position
            node.meta["scale"] = node.args[1].meta["twin"] if node.target is ops.cast else None
        fuse(module.graph, lambda _: TARGETS["h200"], picker or Picker(), own_kernels)
        module.graph.lint()

        def run(*inputs):
            reference = Run(plain, [])
            reference.garbage_collect_values = False
            reference.run(*inputs)
            host = (InterpreterHost if device == "cpu" else _GpuHost)({}, graphs.sources)
            return _Lockstep(module, graphs, [reference.env[node] for node in plain.graph.nodes], host).run(*inputs)

        return run

    return graphs_run_by(prepare)
