"""Makes a gated activation, and its derivative, elementwise in the two halves of the matmul's result.

before                          after
where(m, 0, y)[:, :n]           where(m, 0, y[:, :n])
v = where(m, 0, cat(a, b))      a, b = where(m, 0, a), where(m, 0, b)
s = scale_for(amax(abs(v)))     s = scale_for(amax(abs(maximum(abs(a), abs(b)))))
q = cast(v, s)                  q = join(cast(a, s), cast(b, s))

The halves may also be the even and the odd columns. One kernel then reads each input once, for both.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.builder import Builder, as_fp32
from fp8_inductor.passes.graph.nodes import (
    SPLIT_OPS,
    argument,
    aten,
    extent,
    first_input,
    is_pointwise,
    is_tensor,
    op,
    shape,
    value,
)
from fp8_inductor.passes.match.measured import measured_rows
from fp8_inductor.passes.match.routes import is_zeros, reshaped_from, same_shape
from fp8_inductor.passes.rewrite.routes import is_narrow


class _Halves(NamedTuple):
    first: fx.Node
    second: fx.Node
    interleaved: bool


def only_matrix(node: fx.Node) -> fx.Node | None:
    """The operand of an elementwise op that treats all its columns alike, such as a mask of rows."""
    if source := reshaped_from(node):
        return source if same_shape(shape(source), shape(node)) else None
    wide = [each for each in node.all_input_nodes if is_tensor(each) and not is_narrow(each)]
    return wide[0] if is_pointwise(node) and len(wide) == 1 and same_shape(shape(wide[0]), shape(node)) else None


def _steps_to(node: fx.Node, is_start: Callable[[fx.Node], Any]) -> list[fx.Node] | None:
    """Such ops, from a node for which `is_start` holds, which comes first, to `node`."""
    steps = [node]
    while not is_start(steps[0]):
        if (source := only_matrix(steps[0])) is None:
            return None
        steps.insert(0, source)
    return steps


def _replayed(build: Builder, steps: list[fx.Node], start: fx.Node) -> fx.Node:
    for before, step in itertools.pairwise(steps):
        if not reshaped_from(step):
            args: Any = [start if arg is before else arg for arg in step.args]
            start = build(step.target, *args, **step.kwargs)  # type: ignore[arg-type]
    return start


def _columns(node: fx.Node, first: int, width: Any) -> range | None:
    """Those that a slice or a scatter names by its arguments from `first` on."""
    dim, start, stop, step = (argument(node, first + i) for i in range(4))
    is_known = isinstance(extent(width), int) and all(isinstance(n, int | None) for n in (start, stop, step))
    return range(int(width))[start:stop:step] if is_known and dim in (1, -1) else None


def _slice_of(node: fx.Node) -> tuple[fx.Node, range] | None:
    """A matrix, and those of its columns that `node` is."""
    if not is_tensor(node) or len(shape(node)) != 2:
        return None
    if node.target is aten.slice.Tensor:
        source = first_input(node)
        columns = _columns(node, 1, shape(source)[1])
        return (source, columns) if columns else None
    if op(node) != "getitem" or op(split := first_input(node)) not in SPLIT_OPS - {"unbind"}:
        return None
    widths = [extent(piece.size(1)) for piece in value(split)[: argument(node, 1) + 1]]
    is_known = argument(split, 2, "dim", 0) in (1, -1) and all(isinstance(width, int) for width in widths)
    return (first_input(split), range(sum(widths[:-1]), sum(widths))) if is_known else None


def slice_first(graph: fx.Graph, products: Collection[fx.Node]) -> None:
    """Slices each product itself, which lies in memory, and not what is computed from it."""
    for node in list(graph.nodes):
        if (found := _slice_of(node)) and (steps := _steps_to(found[0], products.__contains__)):
            columns, build = found[1], Builder(node, "slice first")
            view = build(aten.slice.Tensor, steps[0], 1, columns.start, columns.stop, columns.step)
            view.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)  # backward is to keep the whole
            node.replace_all_uses_with(_replayed(build, steps, view))


def _placed(node: Any) -> tuple[range | None, Any]:
    """The columns of a matrix that is zero elsewhere, and their values: the gradient of a slice."""
    while op(node) and reshaped_from(node) and only_matrix(node):
        node = only_matrix(node)
    if op(node) != "slice_scatter" or not is_zeros(node.args[0]):
        return None, None
    return _columns(node, 2, shape(node)[1]), node.args[1]


def _halves(node: fx.Node) -> _Halves | None:
    width, found = int(shape(node)[1]), None
    if node.target is aten.cat.default and argument(node, 1, "dim", 0) in (1, -1) and len(argument(node, 0)) == 2:
        found = _Halves(*argument(node, 0), False)  # type: ignore[call-arg]
    elif node.target is aten.add.Tensor and not node.kwargs:
        pieces = dict(map(_placed, node.args))
        if pieces.keys() == {even := range(0, width, 2), odd := range(1, width, 2)}:
            found = _Halves(pieces[even], pieces[odd], True)
        elif pieces.keys() == {left := range(width // 2), right := range(width // 2, width)}:
            found = _Halves(pieces[left], pieces[right], False)
    if found is None or width % 2:
        return None
    half = shape(node)[0], width // 2
    is_alike = all(same_shape(shape(n), half) and value(n).dtype == value(node).dtype for n in found[:2])
    return found if is_alike and width > 2 else None


def cast_halves(cast: fx.Node) -> None:
    if not (found := measured_rows(cast)) or not (steps := _steps_to(found.source, _halves)):
        return
    halves = _halves(steps[0])
    assert halves is not None
    build = Builder(found.source, "cast in halves")
    first, second = (_replayed(build, steps, piece) for piece in halves[:2])
    found.source.replace_all_uses_with(build(ops.join, first, second, halves.interleaved))
    build = Builder(found.peak, "cast in halves")
    magnitudes = [build(aten.abs.default, as_fp32(build, piece)) for piece in (first, second)]
    larger = build(aten.abs.default, build(aten.maximum.default, *magnitudes))
    found.peak.replace_input_with(first_input(found.peak), larger)
    casts = [build(ops.cast, piece, *cast.args[1:]) for piece in (first, second)]
    cast.replace_all_uses_with(Builder(cast, "cast in halves")(ops.join, *casts, halves.interleaved))
