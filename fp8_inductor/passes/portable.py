"""Spells our ops out in ATen, for Inductor to compile as it can. This needs nothing of its lowering interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.internals import select_decomp_table
from fp8_inductor.kernels import library, ops
from fp8_inductor.passes.builder import fake_mode, value
from fp8_inductor.passes.nodes import first_input


def inline(node: fx.Node) -> None:
    """Replaces one of our ops with the ATen ops of its twin, or a matmul with the library's."""
    function: Callable[..., Any] = library.scaled_mm if node.target is ops.scaled_mm else ops.TWINS[node.target]
    sources = node.all_input_nodes

    def call(*tensors: torch.Tensor) -> Any:
        return function(*fx.map_arg(node.args, dict(zip(sources, tensors, strict=True)).__getitem__))

    with fake_mode(sources[0]):
        traced = make_fx(call, select_decomp_table(), tracing_mode="real")(*map(value, sources)).graph
    placeholders = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(traced, placeholders)
    for old in list(node.users) if isinstance(result, list | tuple) else [node]:
        old.replace_all_uses_with(result if old is node else result[old.args[1]])


def spell_out(graph: fx.Graph) -> None:
    """On the CPU the ops stay calls of their twins."""
    for node in [node for node in graph.nodes if node.target in ops.TWINS and value(first_input(node)).is_cuda]:
        inline(node)
    graph.eliminate_dead_code()
