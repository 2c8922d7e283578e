"""Turns what computes Q, K or V into a program for its cast: norms, rotary embeddings, and joins of sequences.

It walks up from the operand, and follows where each tensor holds the kernel's batch entry, head, tokens and columns. A
node that it does not know is loaded from memory, which is always right. Values stay in fp32, as in `translate`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.attention.producers import DTYPES, Index, Place, Producer, Step, halves
from fp8_inductor.kernels.codegen.pointwise import ARITHMETIC
from fp8_inductor.kernels.codegen.program import Extent
from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    COPY_OPS,
    HALVES,
    RESHAPE_OPS,
    argument,
    aten,
    extent,
    first_input,
    is_pointwise,
    is_tensor,
    keeps_dims,
    op,
    permutation,
    reduced_dims,
    shape,
    value,
)

_DEEPEST = 40  # nodes between an operand and a load
_MOST_STEPS = 256
_MOST_TENSORS = 2  # as large as the operand, that its program may read for one token
_COPIES = COPY_OPS - {"wait_tensor"} | {"expand", "convert_element_type"}


def _sizes(node: fx.Node) -> tuple[Extent, ...]:
    return tuple(map(extent, shape(node)))


def _is_loadable(node: Any, like: fx.Node) -> bool:
    return is_tensor(node) and value(node).dtype in DTYPES and value(node).device == value(like).device


def _regrouped(place: Place, sizes: Sequence[Extent]) -> Place | None:
    """The same elements in a tensor of another shape, unless that cuts through an index."""
    pending, dims = [index for dim in place for index in dim], []
    for size in sizes:
        taken: list[Index] = []
        while sympy.expand(math.prod(index.size for index in taken) - size) != 0:
            if not pending:
                return None
            taken.append(pending.pop(0))
        dims.append(tuple(taken))
    return None if pending else tuple(dims)


def _broadcast(place: Place, source: fx.Node) -> Place:
    sizes = _sizes(source)
    return tuple(() if size == 1 else dim for size, dim in zip(sizes, place[len(place) - len(sizes) :], strict=True))


def _sole(place: Place, dim: int, axis: str) -> Index | None:
    """The index along a dim, if it is of this axis alone."""
    return place[dim][0] if place and len(place[dim]) == 1 and place[dim][0].axis == axis else None


def _with(place: Place, dim: int, index: Index) -> Place:
    dim %= len(place)
    return (*place[:dim], (index,) if index.size != 1 else (), *place[dim + 1 :])


def _scaled(columns: Index, factor: float) -> Index:
    return Index("column", *(int(int(each) * factor) for each in columns[1:]))


def _can_halve(columns: Index) -> bool:
    return columns.taken >= 4 and all(each % 2 == 0 for each in columns[1:])


def _parity(node: fx.Node, first: int) -> int | None:
    """0 or 1, for a slice or a scatter whose arguments from `first` on mean `[..., 0::2]` or `[..., 1::2]`."""
    dim, start, end, step = (argument(node, first + i, name) for i, name in enumerate(("dim", "start", "end", "step")))
    sizes = _sizes(first_input(node))
    if step != 2 or dim not in (-1, len(sizes) - 1) or not isinstance(sizes[-1], int) or sizes[-1] % 2:
        return None
    is_to_end = end is None or (isinstance(end, int) and end >= sizes[-1])
    return (start or 0) if is_to_end and start in (None, 0, 1) else None


def _constant(number: float) -> Step:
    return Step("constant", (), number)


class _Walk:
    def __init__(self, width: int) -> None:
        self.width, self.depth = width, 0
        self.steps: dict[tuple[fx.Node, Place], Step] = {}
        self.once = functools.cache(Step)  # equal steps are computed once

    def at(self, node: fx.Node, place: Place) -> Step:
        """A node's values. Loads name their nodes, until `_numbered`."""
        if (node, place) not in self.steps:
            self.depth += 1
            has_room = self.depth < _DEEPEST and len(self.steps) < _MOST_STEPS
            step = self._computed(node, place) if has_room else None
            self.depth -= 1
            if step and inductor_config.emulate_precision_casts and value(node).dtype in HALVES:
                step = self.once("round", (step,), value(node).dtype)
            self.steps[node, place] = step or Step("load", (), (node, place))
        return self.steps[node, place]

    def _computed(self, node: fx.Node, place: Place) -> Step | None:
        name = op(node)
        if name == "getitem":
            return self._item(node, place)
        if name == "cat":
            return self._joined(node, place)
        if not name or not node.args or not _is_loadable(node.args[0], node):
            return self._arithmetic(node, place) if name else None
        source = first_input(node)
        if name in _COPIES:
            step = self.at(source, _broadcast(place, source))
            narrows = node.target is CONVERT and value(node).dtype.itemsize < value(source).dtype.itemsize
            # What Inductor must compute and write anyway, it should write in the narrower dtype.
            return None if narrows and step.op == "load" and is_pointwise(source) else step
        if name in RESHAPE_OPS:
            regrouped = _regrouped(place, _sizes(source))
            return self.at(source, regrouped) if regrouped is not None else self._stacked(source, place)
        if name == "permute":
            return self.at(source, tuple(place[permutation(node).index(dim)] for dim in range(len(place))))
        if node.target is aten.copy.default and _is_loadable(copied := argument(node, 1), node):
            return self.at(copied, _broadcast(place, copied))
        if node.target is aten.slice.Tensor:
            return self._slice(node, place)
        if node.target is aten.select.int:
            return self._of_pairs(source, argument(node, 1), argument(node, 2), place)
        if name == "slice_scatter":
            return self._scattered(node, place)
        if node.target in (aten.mean.dim, aten.sum.dim_IntList) and (parts := self._whole_row(node, place)):
            return self._total(parts, 1 / self.width if name == "mean" else 1)
        return self._arithmetic(node, place)

    def _arithmetic(self, node: fx.Node, place: Place) -> Step | None:
        name, args = op(node), node.args
        if node.target is aten.pow.Tensor_Scalar and args[1] == 2:
            name, args = "mul", (args[0], args[0])
        is_known = name in ARITHMETIC and len(args) == sum(f"{{{i}}}" in ARITHMETIC[name] for i in range(3))
        if not is_known or node.kwargs or not all(isinstance(a, int | float) or _is_loadable(a, node) for a in args):
            return None
        operands: list[Any] = list(args)
        return Step(name, tuple(self.at(a, _broadcast(place, a)) if is_tensor(a) else _constant(a) for a in operands))

    def _item(self, node: fx.Node, place: Place) -> Step | None:
        whole, number = first_input(node), argument(node, 1)
        if not op(whole) or not whole.args or not _is_loadable(whole.args[0], node):
            return None
        if op(whole) == "unbind":
            return self._of_pairs(first_input(whole), argument(whole, 1, "dim", 0), number, place)
        if op(whole) in ("split", "split_with_sizes"):
            dim = argument(whole, 2, "dim", 0)
            start = sum(extent(piece.size(dim)) for piece in value(whole)[:number])
            return self._shifted(first_input(whole), dim, start, place)
        if whole.target is not aten.var_mean.correction or not (parts := self._whole_row(whole, place)):
            return None
        mean, correction = self._total(parts, 1 / self.width), argument(whole, 2, "correction")
        if number == 1:
            return mean
        squares = [Step("mul", (Step("sub", (part, mean)),) * 2) for part in parts]
        return self._total(squares, 1 / (self.width - (1 if correction is None else correction)))

    def _whole_row(self, reduction: fx.Node, place: Place) -> list[Step]:
        """The halves of what a reduction over one head's columns reads, or none if it is any other."""
        source, half = first_input(reduction), self.width // 2
        if reduced_dims(reduction) != (-1,) or not keeps_dims(reduction) or _sizes(source)[-1] != self.width:
            return []
        if any(index.axis == "column" for dim in place for index in dim):
            return []
        return [self.at(source, _with(place, -1, Index("column", self.width, start, half))) for start in (0, half)]

    def _total(self, parts: Sequence[Step], factor: float) -> Step:
        total = self.once("row_sum", (self.once("add", tuple(parts)),), self.width // 2)
        return Step("mul", (total, _constant(factor)))

    def _shifted(self, source: fx.Node, dim: int, start: Any, place: Place) -> Step | None:
        columns, size = _sole(place, dim, "column"), _sizes(source)[dim]
        if not columns or not isinstance(start, int) or not isinstance(size, int):
            return None
        start = max(0, start + size) if start < 0 else start
        return self.at(source, _with(place, dim, columns._replace(size=size, start=columns.start + start)))

    def _every_other(self, source: fx.Node, place: Place, first: int) -> Step | None:
        """Of a tensor that is a reshape of one with twice the columns."""
        if not (columns := _sole(place, -1, "column")) or columns.taken * 2 > self.width:
            return None
        wider = _regrouped(_with(place, -1, _scaled(columns, 2)), _sizes(source))
        return self.once("every_other", (self.at(source, wider),), (columns.taken, first)) if wider else None

    def _slice(self, node: fx.Node, place: Place) -> Step | None:
        source = first_input(node)
        if argument(node, 4, "step", 1) != 1:
            return None if (first := _parity(node, 1)) is None else self._every_other(source, place, first)
        if _sizes(node) == _sizes(source):
            return self.at(source, place)
        return self._shifted(source, argument(node, 1, "dim", 0), argument(node, 2, "start") or 0, place)

    def _of_pairs(self, pairs: fx.Node, dim: int, number: Any, place: Place) -> Step | None:
        """`x.view(..., -1, 2)[..., number]`"""
        is_last = dim in (-1, len(shape(pairs)) - 1) and _sizes(pairs)[-1] == 2 and isinstance(number, int)
        return (
            self._every_other(first_input(pairs), place, number % 2) if is_last and op(pairs) in RESHAPE_OPS else None
        )

    def _interleaved(self, even: fx.Node, odd: fx.Node, place: Place) -> Step | None:
        columns = _sole(place, -1, "column")
        if not columns or not _can_halve(columns) or _sizes(even) != _sizes(odd):
            return None
        if (narrower := _regrouped(_with(place, -1, _scaled(columns, 0.5)), _sizes(even))) is None:
            return None
        return Step("interleave", (self.at(even, narrower), self.at(odd, narrower)), columns.taken // 2)

    def _stacked(self, pairs: fx.Node, place: Place) -> Step | None:
        """`torch.stack([even, odd], -1).flatten(-2)`"""
        pieces: Any = argument(pairs, 0) if op(pairs) == "cat" else ()
        if len(pieces) != 2 or _sizes(pairs)[-1] != 2 or not all(_is_loadable(p, pairs) for p in pieces):
            return None
        return self._interleaved(pieces[0], pieces[1], place) if _sizes(pieces[0])[-1] == 1 else None

    def _scattered(self, node: fx.Node, place: Place) -> Step | None:
        """`x[..., 0::2] = even; x[..., 1::2] = odd`, in either order."""
        if op(earlier := first_input(node)) != "slice_scatter":
            return None
        pieces = {_parity(each, 2): argument(each, 1) for each in (earlier, node)}
        is_whole = pieces.keys() == {0, 1} and all(_is_loadable(piece, node) for piece in pieces.values())
        return self._interleaved(pieces[0], pieces[1], place) if is_whole else None

    def _joined(self, node: fx.Node, place: Place) -> Step | None:
        pieces, dim = argument(node, 0), argument(node, 1, "dim", 0)
        index = _sole(place, dim, "column") or _sole(place, dim, "token")
        if not index or not all(_is_loadable(piece, node) and len(shape(piece)) == len(place) for piece in pieces):
            return None
        result, start = None, index.start
        for piece in (piece for piece in pieces if _sizes(piece)[dim] != 0):
            size = _sizes(piece)[dim]
            within = _with(place, dim, index._replace(size=size, start=start))
            if index.axis == "token":
                step = self.at(piece, within)
                result = Step("seam", (result, step), -start) if result else step
            elif not isinstance(size, int):
                return None
            elif 0 <= start <= size - index.taken:
                return self.at(piece, within)
            start -= size
        return result


def _tensors_read(step: Step, known: dict[Step, frozenset[fx.Node]]) -> frozenset[fx.Node]:
    """The tensors that have each head of each token. Across a seam only one side's are read."""
    if step not in known:
        below = [_tensors_read(arg, known) for arg in step.args]
        if step.op == "load":
            axes = {index.axis for dim in step.detail[1] for index in dim}
            below.append(frozenset([step.detail[0]] if axes >= {"head", "token", "column"} else []))
        known[step] = max(below, key=len) if step.op == "seam" else frozenset().union(*below)
    return known[step]


def _numbered(step: Step, inputs: dict[fx.Node, int], known: dict[Step, Step]) -> Step:
    if step not in known:
        detail = (inputs.setdefault(step.detail[0], len(inputs)), step.detail[1]) if step.op == "load" else step.detail
        known[step] = Step(step.op, tuple(_numbered(arg, inputs, known) for arg in step.args), detail)
    return known[step]


def producer_of(operand: fx.Node, inputs: dict[fx.Node, int]) -> Producer:
    """It adds the nodes that the program loads to `inputs`, with their numbers."""
    places, walk = halves(_sizes(operand)), _Walk(int(shape(operand)[-1]))
    steps, known = [walk.at(operand, place) for place in places], dict[Step, Step]()
    if any(len(_tensors_read(step, {})) > _MOST_TENSORS for step in steps):
        steps = [Step("load", (), (operand, place)) for place in places]
    low, high = (_numbered(step, inputs, known) for step in steps)
    return low, high
