"""Converts fused attention that needs no gradient, and describes it.

before                                     after
o = fused_attention(q, k, v)[0]            o = attention(q, k, v).transpose(1, 2)

x = o.transpose(1, 2).reshape(rows, -1)
s = scale_for(amax(abs(x)))                xq, s = attention_to_fp8(q, k, v)
xq = cast(x, s)
"""

import operator
from collections.abc import Sequence

import torch
from torch import fx

from fp8_inductor.kernels.attention import ops
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.nodes import aten, hint, same, shape, value
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.passes.graph.transaction import REPLACED
from fp8_inductor.passes.plan import attention_cost
from fp8_inductor.passes.plan.attention import OPTION, AttentionDecision, sizes_of
from fp8_inductor.passes.plan.other_work import NOTE, Note
from fp8_inductor.reporting.records import Estimate, MatmulRecord, OperandRecord, OpRecord

_BOUND = "max|V|"
_DERIVATION = [
    "P >= 0, and each row is divided by the sum of its P as that was rounded",
    "attention: |sum(P V)| / sum(P) <= max|V|, over the heads and keys of one batch entry",
    "max|V| <= 448 x the largest of the scales that V's own cast measured",
]
_PEAK = "P = exp(s - the row's largest s in a block of keys) <= 1"


def _with_strides_of(build: Builder, result: fx.Node, old: fx.Node) -> fx.Node:
    """`result` is [batch, tokens, heads, width]. A view further on may count on how `old` lies."""
    turned, strides = build(aten.permute.default, result, [0, 2, 1, 3]), value(old).stride()
    if all(same(size, 1) or same(a, b) for size, a, b in zip(shape(old), value(turned).stride(), strides, strict=True)):
        return turned
    order = sorted(range(4), key=lambda dim: -hint(strides[dim]))
    packed = build(
        aten.clone.default, build(aten.permute.default, turned, order), memory_format=torch.contiguous_format
    )
    return build(aten.permute.default, packed, [order.index(dim) for dim in range(4)])


def rewrite_attention(decision: AttentionDecision) -> None:
    found, cast, build = decision.found, decision.cast, Builder(decision.found.node, "attention")
    scale = int(shape(found.query)[-1]) ** -0.5 if found.scale is None else float(found.scale)
    arguments = found.query, found.key, found.value, found.causal, scale
    if cast:
        both = build(ops.attention_to_fp8, *arguments, cast.pow2)
        for number, old in enumerate((cast.data, cast.scale)):
            old.replace_all_uses_with(build(operator.getitem, both, number))
    else:
        result = build(ops.attention, *arguments)
        for old in found.results:
            old.replace_all_uses_with(_with_strides_of(build, result, old))
    found.node.meta[REPLACED] = True  # An op that could draw random numbers is kept otherwise.


def fed_by(decision: AttentionDecision) -> set[str]:
    """Before the rewrite: the report's names for the matmuls that take the kernel's FP8 result."""
    users = decision.cast.data.users if decision.cast else ()
    return {name for user in users for name in user.meta.get(SERVES, ())}


def describe_proofs(rows: Sequence[MatmulRecord], fed: set[str]) -> None:
    modules = {row.module for row in rows if row.node in fed}
    for row in (row for row in rows if row.node in fed or (row.role == "wgrad" and row.module in modules)):
        for operand in (operand for operand in row.operands if operand.name == "input"):
            operand.scale_source, operand.guarded, operand.producer = "proven", True, "attention"
            operand.bound, operand.derivation = _BOUND, list(_DERIVATION)


def describe_attention(decision: AttentionDecision) -> OpRecord:
    """One that converts."""
    found = decision.found
    operands = [
        OperandRecord("Q", "measured", "int8", "row", False, "its own cast"),
        OperandRecord("K", "measured", "int8", "32 keys, centred", False, "its own cast"),
        OperandRecord("P", "proven", "e4m3", "128 keys of a row", False, "softmax", "1", False, [_PEAK]),
        OperandRecord("V", "measured", "e4m3", "128 keys", True, "its own cast"),
    ]
    flops = attention_cost.flops(Sizes(*map(hint, sizes_of(found))), found.causal)
    estimate = Estimate(decision.seconds[0] + decision.saved, decision.seconds[1]) if decision.seconds else None
    reason = "fused attention: Q and K in INT8, P and V in e4m3"
    return OpRecord(module_name(found.node), str(found.node.target), reason, flops, estimate, True, operands)


def note_left(decision: AttentionDecision, is_asked_for: bool) -> None:
    """Leaves `other_work` what to say of one that stays as it is."""
    gains = {OPTION: decision.seconds[0] / decision.seconds[1]} if decision.seconds and not decision.reason else {}
    decision.found.node.meta[NOTE] = Note(decision.reason if is_asked_for else "", gains, decision.saved)
