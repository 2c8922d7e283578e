"""Spells our ops out in ATen, for Inductor to compile as it can. This needs nothing of its lowering interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fp8_inductor.internals import select_decomp_table
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import Block
from fp8_inductor.kernels.grouped.reference import group_of_rows
from fp8_inductor.kernels.matmul import torch_mm
from fp8_inductor.kernels.reference import widen
from fp8_inductor.passes.graph.builder import fake_mode
from fp8_inductor.passes.graph.nodes import value


def _widened_mm(*args: Any) -> Tensor:
    """bf16 holds every FP8 value exactly."""
    mm = ops.ScaledMatmul(*args)
    (a, a_scale), (b, b_scale) = widen(mm.a, mm.a_scale, mm.a_block), widen(mm.b, mm.b_scale, mm.b_block)
    product = (a.bfloat16() @ b.bfloat16().mT) * b_scale.mT * a_scale
    return (product if mm.bias is None else product + mm.bias).to(mm.dtype)


def _in_bf16(q: Tensor, scale: Tensor, rows: Tensor | None = None, block: Block = "row") -> Tensor:
    wide, scale = widen(q, scale, block)
    return ((wide if rows is None else wide[rows]) * scale).bfloat16()


def _widened_grouped_mm(*args: Any) -> Tensor:
    mm = ops.GroupedMatmul(*args)
    a, b = _in_bf16(mm.a, mm.a_scale, mm.a_rows), _in_bf16(mm.b, mm.b_scale, block=mm.b_block)
    product = torch._grouped_mm(a, b.mT, mm.ends)
    return (product if mm.bias is None else product + mm.bias[group_of_rows(mm.ends, a.size(0))]).to(mm.dtype)


def _widened_weight_grad(*args: Any) -> Tensor:
    mm = ops.GroupedWeightGrad(*args)
    a, b = _in_bf16(mm.a, mm.a_scale, mm.a_rows), _in_bf16(mm.b, mm.b_scale, mm.b_rows)
    return torch._grouped_mm(a.T, b, mm.ends).to(mm.dtype)


_WITHOUT_FP8_MATMULS = {
    ops.scaled_mm: _widened_mm,
    ops.grouped_scaled_mm: _widened_grouped_mm,
    ops.grouped_weight_grad: _widened_weight_grad,
}


def inline(node: fx.Node, function: Callable[..., Any]) -> None:
    """Replaces a node with the ATen ops that `function` runs on its arguments."""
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


def spell_out(graph: fx.Graph, fp8_matmuls: bool = True) -> None:
    """With FP8 matmuls, which only a GPU has, the CPU's ops stay calls of their references."""
    matmuls: dict[Any, Any] = {ops.scaled_mm: torch_mm.scaled_mm} if fp8_matmuls else _WITHOUT_FP8_MATMULS
    functions = ops.REFERENCES | matmuls
    for node in list(graph.nodes):
        if node.target in functions and (value(node.all_input_nodes[0]).is_cuda or not fp8_matmuls):
            inline(node, functions[node.target])
    graph.eliminate_dead_code()
