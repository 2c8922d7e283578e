"""Runs attention's kernels beside its reference. Without a GPU, torch stands in for the forward kernel alone."""

import functools
import re

import pytest
import sympy
import torch
import triton

from fp8_inductor.kernels import reference as linear
from fp8_inductor.kernels.attention import launch, producers, reference
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.attention.ops import ATTENTION
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.program import Layout
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.passes.lower.attention import kernel_for
from tests.support.interpreter import InterpreterLauncher
from tests.support.running import Run, graphs_run_by

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
ON_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="the kernel is for Hopper")]


def unpacked(operands, sizes):
    """The casts' results as the reference has them, from the layout that `casts` describes."""
    (q, k, v, q_scales, k_scales, v_scales), (batch, heads, key_heads, queries, _, width) = operands, sizes
    k = k.view(batch, key_heads, -1, 16, 4, 2, width).transpose(3, 4).reshape(batch, key_heads, -1, 32, width)
    v = v.view(batch, key_heads, -1, width, 8, 4, 4).permute(0, 1, 2, 5, 4, 6, 3).flatten(3, 5)
    return (
        (q.view(batch, heads, queries, width).float(), q_scales.view(batch, heads, queries, 1)),
        (k.float(), k_scales.view(batch, key_heads, -1, 1, 1)),
        (v, v_scales.view(batch, key_heads, -1, 1, 1)),
    )


class Emulating(InterpreterLauncher):
    """The casts and the guard run in Triton's interpreter."""

    def launch_specialized(self, source, arguments):
        self.sources.append(source)
        held = {name: each if torch.is_tensor(each) else self.number(each) for name, each in arguments.items()}
        scope = held | {"gl": type("gl", (), {"to_tensor": int}), "scale_for": True}
        results, operands, sizes, width, causal, *_ = eval(re.search(r"attention_forward(\(.*)", source)[1], scope)
        result = reference.attend(*unpacked(operands, (*sizes, width)), sizes[-1], causal).to(results[0].dtype)
        if len(results) == 1:
            results[0].copy_(result)
            return
        kept, data, maxima, bounds = results
        largest, proven = result.float().abs().amax(-1, keepdim=True), bounds.view(-1, 1, 1, 1)
        is_tight = linear.scale_for(largest, E4M3, "bitcast" in source) * linear.SLACK_BUDGET >= proven
        kept.copy_(torch.where(is_tight, kept, result))
        data.copy_(linear.cast(result, proven, E4M3).view(data.shape))
        maxima.copy_(largest.view(-1, sizes[1]).T)


@functools.cache
def _jit(source, any_size):
    return triton.jit(functions.define(source, functions.NAMESPACE), do_not_specialize=any_size)


class OnGpu(EagerLauncher):
    def __init__(self, symbols):
        super().__init__(torch.device("cuda", 0), specializes=True)
        self.symbols = symbols

    def number(self, extent):
        return extent if torch.is_tensor(extent) else int(sympy.sympify(extent).subs(self.symbols))

    def empty(self, shape, dtype):
        # Poisoned, so that an element that no kernel writes shows.
        made = super().empty([*map(self.number, shape)], dtype)
        made.view(torch.uint8).fill_(0xFF)
        return made

    def launch(self, source, arguments, configs):
        sizes = {name: held for name, held in arguments.items() if isinstance(held, sympy.Expr)}
        kernel = _jit(source, tuple(name for name, size in sizes.items() if size.as_coeff_Mul()[0] % 16))
        held, grid = map(self.number, arguments.values()), tuple(map(self.number, configs[0].grid))
        self.launches.append(functools.partial(kernel[grid], *held, num_warps=configs[0].warps, num_stages=1))

    def launch_specialized(self, source, arguments):
        super().launch_specialized(source, {name: self.number(held) for name, held in arguments.items()})


def prepared(query, key, value, causal, scale, pow2=None):
    """A launcher and the results that it fills, for contiguous operands. Sizes are symbols, so kernels are shared."""
    width, symbols = query.size(-1), sympy.symbols("batch heads key_heads queries keys", integer=True, positive=True)
    numbers = dict(zip(symbols, (*query.shape[:2], key.size(1), query.size(2), key.size(2)), strict=True))
    launcher, sizes = OnGpu(numbers) if query.is_cuda else Emulating(numbers, []), Sizes(*symbols, width)
    shapes = [
        (sizes.batch, sizes.heads, sizes.queries, width),
        *[(sizes.batch, sizes.key_heads, sizes.keys, width)] * 2,
    ]

    def layout(tensor):
        _, heads, tokens, _ = shape = shapes[tensor is not query]
        return Layout(shape, (heads * tokens * width, tokens * width, width, 1), True)

    launcher.layout = layout
    call = launch.Call(sizes, Sizes(1, 4, 1, 32768, 32768, 128), query.dtype, causal, scale, pow2)
    sources = [producers.loaded(number, shape) for number, shape in enumerate(shapes)]
    return launcher, launch.run(call, sources, [query, key, value], launcher)


def by_kernels(*arguments):
    """Either op's results."""
    launcher, results = prepared(*arguments)
    if arguments[0].is_cuda:
        launcher()
    return results


def real_values(results):
    """Of either op's results."""
    results = [results] if torch.is_tensor(results) else results
    return results[0].float() * (results[1] if len(results) == 2 else 1)


class Beside(Run):
    """In `graphs`, `pairs` are each attention's two results, and `loaded` lists the nodes that its kernels read."""

    def __init__(self, module, graphs):
        super().__init__(module, graphs.ran)
        self.graphs, self.garbage_collect_values = graphs, False
        for name in ("sources", "pairs", "loaded"):
            vars(graphs).setdefault(name, [])

    def run_node(self, node):
        expected = super().run_node(node)
        if node.target in ATTENTION:
            known = [(each.meta.get("val"), held) for each, held in self.env.items() if each.op == "placeholder"]
            symbols = {size.node.expr: held for size, held in known if isinstance(size, torch.SymInt)}
            kernel, inputs, _ = kernel_for(node)
            launcher = Emulating({k: v for k, v in symbols.items() if isinstance(k, sympy.Symbol)}, self.graphs.sources)
            found = kernel([self.env[each] for each in inputs], launcher)
            self.graphs.pairs.append((real_values(found), real_values(expected)))
            self.graphs.loaded.append(inputs)
        return expected


def kernels_beside_reference():
    return graphs_run_by(lambda module, graphs: Beside(module, graphs).run)
