"""Puts the formulas of `match/tokens.py` into the graph, as flat fp32 vectors."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import fx

from fp8_inductor.kernels.loss.reference import Statistics
from fp8_inductor.passes.graph.builder import Builder, as_fp32
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    Size,
    aten,
    extent,
    is_backward,
    is_tensor,
    same,
    shape,
    size_expr,
    value,
)
from fp8_inductor.passes.match.tokens import Cut, Factor, Formula


def _size_sources(
    graph: fx.Graph, logits: fx.Node, wides: Collection[fx.Node]
) -> dict[Any, tuple[fx.Node, int | None]]:
    """Where each dynamic size can be read. The logits come last, since that would keep them whole."""
    after = {logits}
    for node in graph.nodes:
        if not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    before = [node for node in graph.nodes if node not in after and not is_backward(node)]
    sources: dict[Any, tuple[fx.Node, int | None]] = {}
    for node in (node for node in before if isinstance(value(node), torch.SymInt)):
        sources.setdefault(size_expr(value(node)), (node, None))
    for node in filter(is_tensor, (*before, *wides, *graph.nodes)):
        for dim, size in enumerate(shape(node)):
            sources.setdefault(size_expr(size), (node, dim))
    return sources


class FormulaWriter:
    def __init__(self, logits: fx.Node, wides: Collection[fx.Node]) -> None:
        self._sources, self._device = _size_sources(logits.graph, logits, wides), value(logits).device
        self._written: dict[tuple[Formula, bool], fx.Node] = {}
        self.statistics: Statistics

    def sizes(self, build: Builder, sizes: Sequence[Size]) -> list[int | fx.Node]:
        def find(size: Size) -> int | fx.Node:
            if isinstance(number := extent(size), int):
                return number
            node, dim = self._sources[number]
            return node if dim is None else build(aten.sym_size.int, node, dim)

        return [find(size) for size in sizes]

    def zeros(self, build: Builder, sizes: Sequence[Size], dtype: torch.dtype = torch.float32) -> fx.Node:
        return build(aten.full.default, self.sizes(build, sizes), 0, dtype=dtype, device=self._device)

    def shaped(self, build: Builder, factor: Factor | fx.Node, sizes: Sequence[Size]) -> fx.Node:
        """In these sizes, even if it is one number for all tokens."""
        held = factor if isinstance(factor, fx.Node) else self._write(build, factor)
        if isinstance(held, fx.Node) and shape(held):
            return build(aten.view.default, held, self.sizes(build, sizes))
        return build(aten.add.Tensor, self.zeros(build, sizes), held)

    def like(self, build: Builder, factor: Factor | fx.Node, node: fx.Node) -> fx.Node:
        result = self.shaped(build, factor, shape(node))
        return result if value(node).dtype == torch.float32 else build(CONVERT, result, value(node).dtype)

    def cut(self, build: Builder, factor: Factor | fx.Node, cut: Cut) -> fx.Node:
        part = build(aten.slice.Tensor, self.shaped(build, factor, cut.sizes), *cut.arguments)
        return flat(build, part)

    def uncut(self, build: Builder, factor: Factor | fx.Node, cut: Cut) -> fx.Node:
        part = self.shaped(build, factor, cut.sizes_after)
        zeros = self.zeros(build, cut.sizes, value(part).dtype)
        return flat(build, build(aten.slice_scatter.default, zeros, part, *cut.arguments))

    def _write(self, build: Builder, factor: Factor) -> fx.Node | float:
        if not isinstance(factor, Formula):
            return factor
        key = factor, is_backward(build.anchor)
        if key not in self._written:
            self._written[key] = self._write_new(build, factor.op, *factor.args)
        return self._written[key]

    def _write_new(self, build: Builder, op: Any, *args: Any) -> fx.Node:
        if op == "node":
            node, sizes = args
            if not is_tensor(node):
                return build(aten.full.default, [], node, dtype=torch.float32, device=self._device)
            node = as_fp32(build, node)
            return flat(build, build(aten.expand.default, node, self.sizes(build, sizes))) if shape(node) else node
        if op == "statistic":
            node = cast(fx.Node, getattr(self.statistics, args[0]))
            for cut in args[1]:
                node = self.cut(build, node, cut)
            return node
        if op in ("cut", "uncut"):
            return (self.cut if op == "cut" else self.uncut)(build, *args)
        return build(op, *(self._write(build, arg) for arg in args))


def flat(build: Builder, node: fx.Node, *last: int) -> fx.Node:
    """With all its tokens in one dim, before any `last`."""
    if len(shape(node)) == 1 + len(last):
        return node
    sizes, strides = shape(node), value(node).stride()
    if not all(same(strides[dim - 1], strides[dim] * sizes[dim]) for dim in range(1, len(sizes) - len(last))):
        node = build(aten.clone.default, node, memory_format=torch.contiguous_format)
    return build(aten.view.default, node, [-1, *last])
