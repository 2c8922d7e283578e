"""Turns decisions into the report's records. The kernels are filled in when they have been chosen."""

import functools
from collections.abc import Callable, Sequence

from torch import fx

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.reference import padded
from fp8_inductor.passes.graph.nodes import Size, hint, is_backward, is_checkpointed, size_expr, value
from fp8_inductor.passes.graph.source import module_name, source_line
from fp8_inductor.passes.match.linears import Matmul, operands, stored_weight
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.plan import estimate
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.exclusions import ADAPTER
from fp8_inductor.reporting.records import MatmulRecord, OperandRecord

_OPERANDS = {"forward": ("input", "weight"), "dgrad": ("grad_output", "weight"), "wgrad": ("grad_output", "input")}


def _size(size: Size) -> int | str:
    return int(size) if size_expr(size).is_number else str(size)


def _is_gathered(decision: Decision) -> bool:
    return decision.linear.parameter is not None and decision.linear.parameter.gathered


def _operand(decision: Decision, matmul: Matmul, name: str, made_by: Callable[[fx.Node], str]) -> OperandRecord:
    scale = decision.scales[name]
    matrix = {"input": decision.linear.input, "grad_output": matmul.grad}.get(name)
    stored = stored_weight(decision.linear) is not None
    held = "gathered" if _is_gathered(decision) else "stored" if stored else "parameter"
    if stored and name != "input":
        scale = scale.measured()
    is_cast_again = name == "weight" and matmul.role == "dgrad" and not stored  # under the largest of its scales
    return OperandRecord(
        name,
        scale.source,
        "e4m3" if scale.format.dtype == E4M3 else "e5m2",
        "tensor" if is_cast_again else scale.format.block,
        scale.pow2,
        "gathered" if scale.gather else made_by(matrix.node) if matrix else held,
        *(scale.proof.describe() if scale.proof else (f"{scale.given:g}" if scale.given else None, False, [])),
    )


def _kept_bytes(decision: Decision) -> int:
    tokens, _, inputs = (hint(size) for size in decision.linear.sizes)
    tokens *= hint(decision.linear.batch) if decision.linear.is_batched else 1
    if is_checkpointed(decision.linear.node):
        return 0
    if not decision.converts("wgrad"):
        return tokens * inputs * int(value(decision.linear.input.node).dtype.itemsize)
    scales = 4 * (tokens if decision.scales["input"].format.block == "row" else 1)
    return scales + (tokens * inputs if decision.recomputed is None else 0)


def _describe(decision: Decision, matmul: Matmul, made_by: Callable[[fx.Node], str]) -> MatmulRecord:
    linear, reason = decision.linear, decision.reasons[matmul.role]
    if reason and matmul.role == "forward" and _is_gathered(decision):
        reason += ". Its weight is rounded to FP8 all the same, unless enable_fp8_all_gather skips it too"
    sizes = linear.sizes_in(matmul.role)
    batch = linear.batch if linear.is_batched else 1
    record = MatmulRecord(linear.module, matmul.role, [_size(size) for size in sizes], not reason, reason)
    record.batch, record.flops = _size(batch), hint(2 * batch * sizes[0] * sizes[1] * sizes[2])
    record.source, record.node = source_line(linear.node), matmul.node.name
    record.estimated_gain = decision.gain and round(decision.gain, 2)
    record.kept_bytes = _kept_bytes(decision) if matmul.role == "wgrad" else None
    if decision.target and decision.work and reason == ADAPTER:
        record.estimate = estimate.of_adapter(decision.work, decision.target, matmul.role)
    elif decision.target and decision.work:
        remedy = decision.remedies.get(matmul.role, "")
        storable = decision.storable and all(each.role != "wgrad" for each in linear.matmuls)
        record.estimate = estimate.of_matmul(decision.work, decision.target, matmul.role, not reason, remedy, storable)
    if reason:
        return record
    record.operands = [_operand(decision, matmul, name, made_by) for name in _OPERANDS[matmul.role]]
    record.fast_accum, record.kernel = decision.fast[matmul.role], "emulated"
    rows, columns, inner = (hint(size) for size in sizes)
    if group := decision.together.get(matmul.role):
        record.joined_with = [other.module for other in group if other is not linear]
        outputs = sum(hint(other.sizes[1]) for other in group)
        columns, inner = (outputs, inner) if matmul.role == "forward" else (columns, outputs)
    if linear.is_padded:
        columns, inner = padded(columns), padded(inner)
    record.kernel_shape = [columns, rows, inner] if matmul.swapped else [rows, columns, inner]
    return record


def describe(decisions: Sequence[Decision]) -> list[MatmulRecord]:
    made_by = functools.cache(producer)
    return [_describe(decision, matmul, made_by) for decision in decisions for matmul in decision.linear.matmuls]


def describe_left(node: fx.Node, reason: str, target: Target | None) -> MatmulRecord:
    """A matmul that no plan covers. Its role is a guess: a weight gradient's left operand is transposed."""
    left, right = operands(node)
    sizes = (left.rows, right.rows, left.columns)
    role = "forward" if not is_backward(node) else "wgrad" if left.transposed else "dgrad"
    flops = hint(2 * value(node).numel() * left.columns)
    record = MatmulRecord(module_name(node) or node.name, role, [*map(_size, sizes)], False, reason, flops=flops)
    record.source, record.node, record.estimate = source_line(node), node.name, estimate.of_other(flops, target)
    return record
