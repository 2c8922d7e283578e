"""Runs attention's kernels beside its reference. Without a GPU, torch stands in for the forward kernel alone."""

import re

import sympy
import torch

from fp8_inductor.kernels import reference as linear
from fp8_inductor.kernels.attention import reference
from fp8_inductor.kernels.attention.ops import ATTENTION
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.passes.lower.attention import kernel_for
from tests.support.interpreter import InterpreterLauncher
from tests.support.running import Run, graphs_run_by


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


def real_values(results):
    """Of either op's results."""
    results = [results] if torch.is_tensor(results) else results
    return results[0].float() * (results[1] if len(results) == 2 else 1)


class _Beside(Run):
    def __init__(self, module, graphs):
        super().__init__(module, graphs.ran)
        self.graphs, self.garbage_collect_values = graphs, False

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
    """Its `pairs` are each attention's two results, and `loaded` lists the nodes that its kernels read."""

    def prepare(module, graphs):
        for name in ("sources", "pairs", "loaded"):
            vars(graphs).setdefault(name, [])
        return _Beside(module, graphs).run

    return graphs_run_by(prepare)
