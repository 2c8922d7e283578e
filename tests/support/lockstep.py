"""Runs a graph's kernels one by one, each on the reference's inputs, and notes how far each result is from its own.

Compared only at the end, a last bit's difference would grow with every cast, until it is as large as FP8's own error.
"""

import copy
import operator
from unittest import mock

import sympy
import torch

from fp8_inductor.inspect.diff.snapshot import op_name
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.cards.targets import TARGETS
from fp8_inductor.kernels.formats import FP8
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.matmul import probe, template
from fp8_inductor.kernels.matmul.table import Picker
from fp8_inductor.passes.lower import streamed_experts
from fp8_inductor.passes.lower.choose import KERNEL
from fp8_inductor.passes.lower.fuse import fuse
from fp8_inductor.passes.lower.portable import inline
from tests.support.attention import Emulating
from tests.support.running import Run, graphs_run_by
from tests.support.yardstick import error

aten = torch.ops.aten
# A last-bit difference flips the odd FP8 rounding, each worth 6% of one element. FP8's own error is 4% and up.
TOLERANCE = 0.01
_TARGET = TARGETS["h200"]
_WIDE = (torch.float32, torch.float16, torch.bfloat16)
_INEXACT = {"add", "sub", "mul", "div", "sum", "mean", "exp", "tanh", "sigmoid", "erf", "rsqrt", "scaled_mm"}


class _GpuLauncher(EagerLauncher):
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

    def launch(self, source, arguments, configs):
        config = copy.copy(configs[0])
        vars(config)["grid"] = tuple(map(self.number, config.grid))
        super().launch(source, {name: self.number(held) for name, held in arguments.items()}, [config])
        self._at_once(source)

    def launch_specialized(self, source, arguments):
        super().launch_specialized(source, {name: self.number(held) for name, held in arguments.items()})
        self._at_once(source)


class _Reference(Run):
    """Keeps every value, and changes no input."""

    def __init__(self, module):
        super().__init__(module, [])
        self.garbage_collect_values = False
        self.nodes = list(module.graph.nodes)

    def call_function(self, target, args, kwargs):
        return args[0] if target is aten.copy_.default else super().call_function(target, args, kwargs)

    def __getitem__(self, position):
        return self.env[self.nodes[position]]

    def jittered(self, position, given, generator):
        """A value computed again from those at the positions `given`, with each sum and product a last bit off."""
        values = {self.nodes[each]: self[each] for each in given}

        def off(x):
            if not torch.is_tensor(x) or x.dtype not in _WIDE:
                return x
            noise = torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
            return (x * (1 + torch.finfo(x.dtype).eps * noise)).to(x.dtype)

        def compute(node):
            if node not in values and node.op == "call_function":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), compute)
                if op_name(node) in ("sum", "mean"):
                    args = (off(args[0]), *args[1:])  # as its terms would be, added in another order
                result = self.call_function(node.target, args, kwargs)
                values[node] = off(result) if op_name(node) in _INEXACT else result
            return values.get(node, self.env[node])

        return compute(self.nodes[position])


def _distance(got, want):
    """Masks hold infinities, which must be in the same places."""
    same = (got == want) | (got.isnan() & want.isnan())
    got, want = (torch.where(same & ~want.isfinite(), 0, each) for each in (got, want))
    return error(got, want) if want.any() else float(got.norm())


class _Kernels(Run):
    def __init__(self, module, graphs, launcher):
        super().__init__(module, graphs.ran)
        self.graphs, self.launcher = graphs, launcher

    def run_node(self, node):
        self.choice = node.meta.get(KERNEL)
        result = super().run_node(node)
        if isinstance(node.meta.get("val"), torch.SymInt) and node.op == "placeholder":
            self.launcher.symbols[node.meta["val"].node.expr] = result
        return result

    def call_function(self, target, args, kwargs):
        if hasattr(target, "kernel"):
            return target.kernel([arg.contiguous() if arg.dtype in FP8 else arg for arg in args], self.launcher)
        if target.__name__ != "fp8_mm":
            return super().call_function(target, args, kwargs)
        if not self.choice.tile:
            return reference.scaled_mm(*args)
        aligned = [each.contiguous().clone() if torch.is_tensor(each) else each for each in args]
        return template.run(ops.ScaledMatmul(*aligned), self.launcher, self.choice.tile)


class _Lockstep(_Kernels):
    def __init__(self, module, graphs, launcher, want):
        super().__init__(module, graphs, launcher)
        self.want = want
        self.ours = {}  # the results of the latest launch

    def run_node(self, node):
        result = super().run_node(node)
        launch = next((source for source in node.all_input_nodes if hasattr(source.target, "kernel")), None)
        if hasattr(node.target, "kernel"):
            self.ours = {}
        if launch is None and getattr(node.target, "__name__", "") != "fp8_mm":
            return result
        if "position" not in node.meta:  # partial sums, which are checked as their total
            return result
        want = self.want[node.meta["position"]]
        assert (result.shape, result.dtype) == (want.shape, want.dtype)
        self.ours[node.meta["position"]], got = result, result.float()
        if (scale := node.meta.get("scale")) in self.ours:
            # A maximum's last bit can double a power-of-2 scale. The bytes then halve, and mean the same.
            got = got * (self.ours[scale] / self.want[scale])
        distance = _distance(got, want.float())
        self.graphs.errors.append((distance, node))
        if not distance < TOLERANCE and not distance < TOLERANCE + 3 * self._sensitivity(node, launch or node):
            self.graphs.faults.append(f"{self.want.nodes[node.meta['position']].format_node()} is {distance:.1%} off")
        return want

    def _sensitivity(self, node, launch):
        """How far the last bits of the steps inside a kernel move its result: far, if a sum cancels."""
        partials = [source for source in launch.all_input_nodes if source.target is operator.getitem]
        earlier = [each.args[0] for each in partials if "position" not in each.meta]
        sources = [source for each in (launch, *earlier) for source in each.all_input_nodes]
        given = [source.meta["position"] for source in sources if "position" in source.meta]
        position, generator = node.meta["position"], torch.Generator().manual_seed(0)
        draws = (self.want.jittered(position, given, generator) for _ in range(8))
        return max(_distance(draw.float(), self.want[position].float()) for draw in draws)


def _inline_all_but_matmuls(node, function):
    """The library's matmul for block scales then runs as its reference and in step, as its others do."""
    if node.target is not ops.scaled_mm:
        inline(node, function)


def through_kernels(device="cpu", picker=None, in_step=True):
    """As `through_reference`, after the fuse pass. Without `in_step`, the kernels go on with each other's results.

    The result has each launch's `sources`, each result's `errors`, the `faults` among those that last bits do not
    explain, and the number of FP8 `matmuls` that ran.
    """
    picker = picker or Picker()

    def prepare(module, graphs):
        for name, empty in {"sources": [], "errors": [], "faults": [], "matmuls": 0}.items():
            vars(graphs).setdefault(name, empty)
        matmuls = sum(node.target in (ops.scaled_mm, *streamed_experts.MATMULS) for node in module.graph.nodes)
        plain = torch.fx.GraphModule(module, copy.deepcopy(module.graph)) if in_step else None
        for position, node in enumerate(module.graph.nodes):
            node.meta["position"] = position
            node.meta["scale"] = node.args[1].meta["position"] if node.target is ops.cast else None
        with mock.patch(f"{fuse.__module__}.inline", _inline_all_but_matmuls):
            fuse(module.graph, lambda _: _TARGET, picker)
        module.graph.lint()

        def run(*inputs):
            graphs.matmuls += matmuls
            launcher = (Emulating if device == "cpu" else _GpuLauncher)({}, graphs.sources)
            if not in_step:
                return _Kernels(module, graphs, launcher).run(*inputs)
            want = _Reference(plain)
            want.run(*inputs)
            return _Lockstep(module, graphs, launcher, want).run(*inputs)

        return run

    return graphs_run_by(prepare)
