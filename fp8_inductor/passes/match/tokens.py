"""Follows the tokens of a tensor of logits through views and slices, and writes formulas with one value for each.

A *wide* tensor has a dim for the vocabulary, and its other dims count tokens. A *narrow* one is constant along it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from fp8_inductor.passes.graph.nodes import (
    Size,
    argument,
    constant,
    first_input,
    is_pointwise,
    is_reshape,
    is_rounding,
    is_tensor,
    op,
    permutation,
    same,
    shape,
    size_expr,
    size_exprs,
    value,
)


def _product(sizes: tuple[sympy.Expr, ...]) -> sympy.Expr:
    return sympy.expand(sympy.prod(sizes))


def token_sizes(wide: fx.Node, dim: int) -> tuple[Size, ...]:
    """Its shape with 1 for the vocabulary. Dims are counted from the end throughout."""
    sizes = list(shape(wide))
    sizes[dim] = 1
    return tuple(sizes)


def has_sizes(node: fx.Node, sizes: tuple[Size, ...]) -> bool:
    return len(shape(node)) == len(sizes) and all(map(same, shape(node), sizes))


@dataclass(frozen=True)
class Cut:
    """A slice of the tokens, as in `logits[:, :-1]`. Two are equal if they take the same ones from the same list."""

    key: Hashable
    sizes: tuple[Size, ...] = field(compare=False)  # before it
    sizes_after: tuple[Size, ...] = field(compare=False)
    arguments: tuple[Any, ...] = field(compare=False)  # dim, start and end


Cuts = tuple[Cut, ...]  # which tokens a tensor holds, in the order of the matmul's rows


def cut_of(node: fx.Node, dim: int) -> Cut | None:
    """For a `slice` of a wide tensor, or the `slice_scatter` that is its derivative."""
    first = 1 if op(node) == "slice" else 2
    whole, part = first_input(node), node if first == 1 else argument(node, 1)
    named = {"dim": 0, "start": None, "end": None, "step": 1}.items()
    along, start, end, step = (argument(node, first + i, *pair) for i, pair in enumerate(named))
    rank, sizes = len(shape(whole)), token_sizes(whole, dim)
    if step != 1 or along % rank == dim % rank:
        return None
    length, *inner = map(size_expr, sizes[along % rank :])
    edges = [size_expr(value(edge)) if isinstance(edge, fx.Node) else edge for edge in (start or 0, end)]
    return Cut((length, _product(tuple(inner)), *edges), sizes, token_sizes(part, dim), (along, start, end))


def moved_dim(node: fx.Node, dim: int, upward: bool = False) -> int | None:
    """Where the vocabulary's dim goes, if a node only copies or regroups a wide tensor, and keeps its tokens' order.

    `dim` is the input's and the answer the result's, or with `upward` the other way round.
    """
    if is_rounding(node):
        return None if torch.float64 in (value(node).dtype, value(first_input(node)).dtype) else dim
    if op(node) == "permute":
        order, sizes = permutation(node), size_exprs(first_input(node))
        before = order[dim] if upward else dim % len(order)
        others = [each for each in order if each != before and sizes[each] != 1]
        return (before if upward else order.index(before)) - len(order) if others == sorted(others) else None
    if not is_reshape(node):
        return None
    known, sought = map(size_exprs, (node, first_input(node)) if upward else (first_input(node), node))
    places = (each for each in range(-len(sought), 0) if sought[each] == known[dim])
    return next((each for each in places if _product(sought[each:]) == _product(known[dim:])), None)


def is_narrow(node: Any, dim: int) -> bool:
    """Whether an operand of a pointwise op on a wide tensor is the same for all words."""
    if not is_tensor(node):
        return isinstance(node, int | float) or isinstance(value(node), torch.SymInt)
    return len(shape(node)) < -dim or same(shape(node)[dim], 1)


def flat_identity(node: Any) -> Hashable:
    """Equal for tensors that hold the same elements in the same order. Backward works out its own targets."""
    while is_tensor(node) and is_reshape(node):
        node = first_input(node)
    if not isinstance(node, fx.Node):
        return node  # type: ignore[no-any-return]
    if op(node) == "scalar_tensor" and not isinstance(node.args[0], fx.Node):
        return argument(node, 0), value(node).dtype
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_pointwise(node) and not is_random and not node.kwargs:
        tensors = [each for each in node.all_input_nodes if is_tensor(each) and shape(each)]
        if all(has_sizes(each, shape(node)) for each in tensors):
            return node.target, *map(flat_identity, node.args)
    return node


@dataclass(frozen=True, eq=False)
class Formula:
    """One fp32 value for each token, not yet in the graph. `rewrite/formulas.py` puts it there.

    `op` is an ATen op on `args`, which are formulas and numbers, or one of these:
        "node", node, sizes       a narrow node, broadcast to those sizes
        "statistic", name, cuts   one of `Statistics`
        "cut", formula, cut       for the tokens that a cut keeps
        "uncut", formula, cut     for those before it, with zero for any that it dropped
    """

    op: Any
    args: tuple[Any, ...]


Factor = Formula | float


def narrow(arg: Any, sizes: tuple[Size, ...]) -> Factor:
    number = constant(arg)
    return Formula("node", (arg, sizes)) if number is None else number


def statistic(name: str, cuts: Cuts) -> Formula:
    return Formula("statistic", (name, cuts))


def times(a: Factor, b: Factor) -> Factor:
    if not isinstance(a, Formula):
        return times(b, a) if isinstance(b, Formula) else a * b
    return a if b == 1 else Formula(torch.ops.aten.mul.Tensor, (a, b))


def plus(a: Factor, b: Factor) -> Factor:
    if not isinstance(a, Formula):
        return plus(b, a) if isinstance(b, Formula) else a + b
    return a if b == 0 else Formula(torch.ops.aten.add.Tensor, (a, b))


def minus(a: Formula, *others: Factor) -> Formula:
    """One at a time, as the graph has it, since the first difference is often exactly zero."""
    for other in others:
        a = Formula(torch.ops.aten.sub.Tensor, (a, other))
    return a


def exp(a: Formula) -> Formula:
    return Formula(torch.ops.aten.exp.default, (a,))
