"""The edits that make one matmul of siblings'. `siblings` finds them, and the plan says which pay."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import enable_python_dispatcher
from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder, fake_mode
from fp8_inductor.passes.graph.nodes import CONVERT, aten, first_input, is_backward, is_rounding, value
from fp8_inductor.passes.graph.transaction import leave_out
from fp8_inductor.passes.match.siblings import as_term, takes_any_strides, views_and_readers


def stacked(build: Builder, parts: Sequence[fx.Node]) -> fx.Node:
    """Tensors one under another. Autocast's conversions come last, so that a kernel reads the parameters themselves."""
    if all(map(is_rounding, parts)) and len({value(first_input(part)).dtype for part in parts}) == 1:
        return build(CONVERT, stacked(build, [first_input(part) for part in parts]), value(parts[0]).dtype)
    return build(aten.cat.default, list(parts), 0)


def split(build: Builder, node: fx.Node, dim: int, lengths: Sequence[int]) -> list[fx.Node]:
    starts = [sum(lengths[:i]) for i in range(len(lengths))]
    return [build(aten.slice.Tensor, node, dim, start, start + n) for start, n in zip(starts, lengths, strict=True)]


def _restrided_views(old: fx.Node, new: fx.Node) -> dict[fx.Node, Any] | None:
    """The value of each view of `old` once `new` stands for it, or None if its strides rule one of them out."""
    values: dict[fx.Node, Any] = {old: value(new)}
    for view in views_and_readers(old)[0]:
        args, kwargs = fx.map_arg((view.args, view.kwargs), lambda node: values.get(node, value(node)))
        try:
            with fake_mode(new), enable_python_dispatcher():
                values[view] = view.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, ValueError):
            return None
    return values


def update_strides(old: fx.Node, new: fx.Node) -> None:
    """Columns of a joined result have a longer stride than the result that they replace, and so will its views."""
    for view, restrided in (_restrided_views(old, new) or {}).items():
        view.meta["val"] = restrided


def results(
    build: Builder, olds: Sequence[fx.Node], parts: Sequence[fx.Node], gone: Collection[fx.Node]
) -> list[fx.Node]:
    """What stands for each sibling's result: its columns of the joined one, or a copy of them.

    Backward would hold the whole buffer for the sake of one part, as it would for v beside a rotated q and k.
    A copy that backward does not keep costs nothing, since it is fused into what reads it.
    `gone` are the matmuls that no longer read their operands in high precision.
    """
    readers = [[each for each in views_and_readers(old)[1] if each.target is not aten.sym_size.int] for old in olds]
    kept = [any(is_backward(each) and each not in gone for each in users) for users in readers]
    chosen = []
    for old, part, users in zip(olds, parts, readers, strict=True):
        fits = any(kept) == all(kept) and all(map(takes_any_strides, users)) and _restrided_views(old, part)
        chosen.append(part if fits else build(aten.clone.default, part, memory_format=torch.contiguous_format))
    return chosen


def add_up(matmuls: Sequence[fx.Node]) -> None:
    """Adds results that are terms of one sum to each other first, in an op that one kernel can stand for."""
    *others, last = matmuls
    for matmul in others:
        found = as_term(matmul)
        assert found is not None
        leave_out(found[0])
    users = list(last.users)
    joined = Builder(last, "sum input gradients")(ops.add_products, list(matmuls))
    for user in users:
        user.replace_input_with(last, joined)
