"""A plan as plain data, free of the graph: what the report prints, and what is stored beside the compile cache."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels.cards.tuning import Picker
from fp8_inductor.kernels.matmul import summed
from fp8_inductor.kernels.reference import E4M3
from fp8_inductor.passes.graph.builder import value
from fp8_inductor.passes.graph.nodes import Size, hint, is_backward, is_checkpointed
from fp8_inductor.passes.match.linears import Matmul, module_name, operands, stored_weight
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.plan.planner import Decision

_OPERANDS = {"forward": ("input", "weight"), "dgrad": ("grad_output", "weight"), "wgrad": ("grad_output", "input")}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_NOT_THE_USERS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    *(str(Path(__file__).parents[1] / part) for part in ("stored.py", "kernels", "tools")),
    "<eval_with_key",
    "<frozen",
)
_OPAQUE = {
    "scaled_dot_product": "fused attention",
    "flex_attention": "fused attention",
    "grouped_mm_": "grouped matmul: only torch's own, on bf16 weights, is converted",
    "convolution": "convolution",
}


@dataclass
class OperandRecord:
    name: str
    scale_source: str
    format: str
    granularity: str
    pow2: bool
    producer: str
    bound: str | None = None
    guarded: bool = False
    derivation: list[str] = field(default_factory=list)


@dataclass
class MatmulRecord:
    module: str
    role: str
    shape: list[int | str]
    fp8: bool
    reason: str
    operands: list[OperandRecord] = field(default_factory=list)
    batch: int | str = 1
    flops: int = 0  # at the example's sizes
    kernel: str | None = None
    swizzle: int | None = None
    kernel_shape: list[int] | None = None  # M, N and K at the example's sizes, the way round that the kernel has them
    joined_with: list[str] = field(default_factory=list)  # the linears whose matmuls run as one with this
    fast_accum: bool | None = None
    kept_bytes: int | None = None  # of the input, for the weight gradient
    estimated_gain: float | None = None
    source: str = ""
    node: str = ""


@dataclass
class OpRecord:
    """Work that is no matmul of the graph's own, and stays in high precision."""

    module: str
    op: str
    reason: str


@dataclass
class GraphRecord:
    matmuls: list[MatmulRecord] = field(default_factory=list)
    other: list[OpRecord] = field(default_factory=list)
    patterns: dict[str, bool] = field(default_factory=dict)  # each glob, and whether it matched
    notices: list[str] = field(default_factory=list)  # said once per process
    faults: list[str] = field(default_factory=list)  # fallbacks, which fp8.strict turns into errors

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> GraphRecord:
        matmuls = [
            MatmulRecord(**{**row, "operands": [OperandRecord(**operand) for operand in row["operands"]]})
            for row in data["matmuls"]
        ]
        return cls(**{**data, "matmuls": matmuls, "other": [OpRecord(**row) for row in data["other"]]})


def cause_of(error: BaseException) -> str:
    """One line that is never empty, for a warning."""
    error = getattr(error, "inner_exception", error)
    first = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first}".removesuffix(": ")


def _size(size: Size) -> int | str:
    return size if isinstance(size, int) else int(size) if size.node.expr.is_number else str(size)


def is_users(filename: str) -> bool:
    """Whether a frame's file is outside torch, generated code and what this package puts into a model."""
    return not filename.startswith(_NOT_THE_USERS)


def source_line(node: fx.Node) -> str:
    """The innermost frame of the user's."""
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users(frame[0])]
    return ":".join(frames[-1]) if frames else ""


def _operand(decision: Decision, matmul: Matmul, name: str, made_by: Callable[[fx.Node], str]) -> OperandRecord:
    scale = decision.scales[name]
    matrix = {"input": decision.linear.input, "grad_output": matmul.grad}.get(name)
    stored = stored_weight(decision.linear) is not None
    if stored and name != "input":
        scale = scale.measured()
    return OperandRecord(
        name,
        scale.source,
        "e4m3" if scale.dtype == E4M3 else "e5m2",
        "row" if scale.per_row and (name, matmul.role, stored) != ("weight", "dgrad", False) else "tensor",
        scale.pow2,
        made_by(matrix.node) if matrix else "stored" if stored else "parameter",
        scale.proof.formula if scale.proof else f"{scale.given:g}" if scale.given else None,
        scale.guarded,
        list(scale.proof.steps) if scale.proof else [],
    )


def _kept_bytes(decision: Decision) -> int:
    tokens, _, inputs = (hint(size) for size in decision.linear.sizes)
    tokens *= hint(decision.linear.batch) if decision.linear.is_batched else 1
    if is_checkpointed(decision.linear.node):
        return 0
    if not decision.converts("wgrad"):
        return tokens * inputs * int(value(decision.linear.input.node).dtype.itemsize)
    scales = 4 * (tokens if decision.scales["input"].per_row else 1)
    return scales + (tokens * inputs if decision.recipe is None else 0)


def _describe(
    decision: Decision, matmul: Matmul, picker: Picker, writes_fp8: bool, made_by: Callable[[fx.Node], str]
) -> MatmulRecord:
    linear, reason = decision.linear, decision.reasons[matmul.role]
    m, n, k = linear.sizes
    sizes = {"forward": (m, n, k), "dgrad": (m, k, n), "wgrad": (n, k, m)}[matmul.role]
    batch = linear.batch if linear.is_batched else 1
    record = MatmulRecord(linear.module, matmul.role, [_size(size) for size in sizes], not reason, reason)
    record.batch, record.flops = _size(batch), hint(2 * batch * m * n * k)
    record.source, record.node = source_line(linear.node), matmul.node.name
    record.estimated_gain = decision.gain and round(decision.gain, 2)
    record.kept_bytes = _kept_bytes(decision) if matmul.role == "wgrad" else None
    if reason:
        return record
    record.operands = [_operand(decision, matmul, name, made_by) for name in _OPERANDS[matmul.role]]
    record.fast_accum = decision.fast[matmul.role]
    rows, columns, inner = (hint(size) for size in sizes)
    if group := decision.together.get(matmul.role):
        record.joined_with = [other.module for other in group if other is not linear]
        outputs = sum(hint(other.sizes[1]) for other in group)
        columns, inner = (outputs, inner) if matmul.role == "forward" else (columns, outputs)
    example = (columns, rows, inner) if matmul.swapped else (rows, columns, inner)
    record.kernel_shape = list(example)
    if decision.target is None:
        record.kernel = "emulated"
    elif writes_fp8:
        record.kernel = "triton, writes FP8"
    else:
        tile = picker.pick(example, decision.target, fast=record.fast_accum, batched=linear.is_batched)
        tile = summed.TILE if group and matmul.role == "dgrad" else tile
        record.kernel, record.swizzle = (str(tile), tile.swizzle) if tile else ("library", None)
    return record


def describe(decisions: list[Decision], picker: Picker) -> list[MatmulRecord]:
    writers = {node for decision in decisions for node, scale in decision.writers() if scale.guarded}
    made_by = functools.cache(producer)
    return [_describe(d, each, picker, each.node in writers, made_by) for d in decisions for each in d.linear.matmuls]


def describe_left(node: fx.Node, reason: str) -> MatmulRecord:
    """A matmul that no plan covers. Its role is a guess: a weight gradient's left operand is transposed."""
    left, right = operands(node)
    sizes = (left.rows, right.rows, left.columns)
    role = "forward" if not is_backward(node) else "wgrad" if left.transposed else "dgrad"
    flops = hint(2 * value(node).numel() * left.columns)
    name = module_name(node) or node.name
    return MatmulRecord(
        name, role, [*map(_size, sizes)], False, reason, flops=flops, source=source_line(node), node=node.name
    )


def describe_other(graph: fx.Graph) -> list[OpRecord]:
    return [
        OpRecord(module_name(node), str(node.target), reason)
        for node in graph.nodes
        if node.op == "call_function" and not is_backward(node)
        for word, reason in _OPAQUE.items()
        if word in str(node.target)
    ]
