"""Casts each token once, however many experts it goes to. The grouped matmuls then gather its bytes.

before                                      after
v = x[i]                                    s = scale_for(amax(abs(x)))
s = scale_for(amax(abs(v)))                 q = cast(x, s)
y = grouped_scaled_mm(cast(v, s), s, ...)   y = grouped_scaled_mm(q, s[i], ..., a_rows=i)

The bytes and scales are the same, and backward keeps one copy of each token. `x` is read from memory, as the gather
read it: were its norm computed in our kernel, the router would see other last bits, and might choose other experts.
"""

from typing import Any

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder, as_fp32, sizes_of
from fp8_inductor.passes.graph.nodes import aten, depends_on_data, first_input, hint, is_rounding, shape
from fp8_inductor.passes.match.expert_ids import hides_only_unused_rows
from fp8_inductor.passes.match.measured import measured_rows
from fp8_inductor.passes.match.routes import count, gather_of, reshaped_from
from fp8_inductor.passes.rewrite.halves import only_matrix
from fp8_inductor.passes.rewrite.routes import iota, reshaped

GROUPED: dict[Any, Any] = {ops.grouped_scaled_mm: ops.GroupedMatmul, ops.grouped_weight_grad: ops.GroupedWeightGrad}
_RULE = "cast each token once"


def _keeps_used_rows(node: fx.Node, ends: set[fx.Node]) -> bool:
    if node.target is not aten.where.self or only_matrix(node) is not node.args[2]:
        return bool(reshaped_from(node) and only_matrix(node))
    mask = first_input(node)
    return bool(hint(count(mask)) == hint(shape(node)[0])) and all(hides_only_unused_rows(mask, each) for each in ends)


def _checked(build: Builder, gather: fx.Node, tokens: fx.Node, index: fx.Node) -> fx.Node:
    """Any index but a proven one may count from the end or be out of range, and ATen's own gather sees to both."""
    if gather.target is ops.take_rows:
        return index
    return build(aten.index.Tensor, iota(build, sizes_of(build, tokens)[0], tokens), [reshaped(build, index, [-1])])


def cast_once(cast: fx.Node) -> None:
    found, users = measured_rows(cast), list(cast.users)
    if (
        not found
        or not users
        or len(found.scale.all_input_nodes) > 1
        or not all(user.target in GROUPED for user in users)
    ):
        return
    calls = {user: GROUPED[user.target](*user.args) for user in users}
    node, ends, roundings = found.source, {call.ends for call in calls.values()}, []
    while is_rounding(node) or _keeps_used_rows(node, ends):
        roundings += [node] * is_rounding(node)
        node = only_matrix(node) or first_input(node)
    gather = gather_of(node)
    if not gather or len(shape(gather.source)) != 2 or depends_on_data(rows := shape(gather.source)[0]):
        return
    if not 0 < hint(rows) < hint(shape(cast)[0]):
        return
    build = Builder(found.peak, _RULE)
    tokens = build(ops.take_rows, gather.source, None)
    for step in reversed(roundings):
        tokens = build(step.target, tokens, *step.args[1:], **step.kwargs)  # type: ignore[arg-type]
    peak = build(aten.amax.default, build(aten.abs.default, as_fp32(build, tokens)), [-1], True)
    scale = Builder(found.scale, _RULE)(ops.scale_for, peak, *found.scale.args[1:])
    data = Builder(cast, _RULE)(ops.cast, tokens, scale, cast.args[2])
    index = _checked(build, node, *gather)
    for user, call in calls.items():
        for operand in ("a", "b"):
            call = (
                call._replace(**{operand: data, f"{operand}_rows": index}) if getattr(call, operand) is cast else call
            )
        user.args = tuple(call)
    found.scale.replace_all_uses_with(Builder(found.scale, _RULE)(aten.index.Tensor, scale, [index]))
