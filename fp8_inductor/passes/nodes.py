"""Questions about single nodes and their shapes. None of them adds a guard."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.passes.builder import value

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = frozenset({aten.view.default, aten.reshape.default, aten._unsafe_view.default})
ALIASES = frozenset({aten.alias.default, aten.detach.default})
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SPLITS = frozenset({aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int})
_ASSUMED_SIZE = 1024

Size = Any  # an int or a SymInt


def shape(node: fx.Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value(node), torch.Tensor)


def first_input(node: fx.Node) -> fx.Node:
    source = node.args[0]
    assert isinstance(source, fx.Node), f"{node} does not start with a tensor"
    return source


def same(a: Size, b: Size) -> bool:
    return bool(statically_known_true(a == b))


def depends_on_data(size: Size) -> bool:
    return not isinstance(size, int) and size.node.hint is None


def hint(size: Size) -> int:
    """The size in the example inputs. One that depends on data is taken to be large, as far as its range allows."""
    if not depends_on_data(size):
        return size if isinstance(size, int) else int(size.node.hint)
    known, expression = size.node.shape_env.backed_var_to_val, size.node.expr
    ranges = size.node.shape_env.var_to_range
    guesses = {s: known[s] if s in known else min(ranges[s].upper, _ASSUMED_SIZE) for s in expression.free_symbols}
    return int(expression.subs(guesses))


def permutation(node: fx.Node) -> list[int]:
    """A permute's dims, counted from the front."""
    dims: Any = node.args[1]
    return [dim % len(dims) for dim in dims]


def is_rounding(node: fx.Node) -> bool:
    """A conversion between floats of 16 bits or more. One through integers, booleans or FP8 changes the values."""
    return node.target is CONVERT and all(value(each).dtype in FLOATS for each in (node, first_input(node)))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return first_input(node).target in _SPLITS
    return node.target in RESHAPES or bool(getattr(node.target, "is_view", False))


def is_pointwise(node: fx.Node) -> bool:
    return node.target is CONVERT or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_copy(node: fx.Node) -> bool:
    """Whether the node holds its input's values, perhaps rearranged or in another dtype."""
    return is_view(node) or node.target in (CONVERT, aten.clone.default)


def origin(node: fx.Node) -> fx.Node:
    """The node that these values come from, through views, clones and changes of dtype.

    Elements may have moved or changed on the way, so the result must never stand in for `node`.
    """
    while is_copy(node):
        node = first_input(node)
    return node


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_checkpointed(node: fx.Node) -> bool:
    return "recompute" in node.meta and "ac_graph_id" in node.meta


def identity(node: fx.Node) -> Hashable:
    """Equal for nodes that are the same views and conversions of one tensor, as each of q, k and v makes for itself."""
    if node.target in ALIASES:
        return identity(first_input(node))
    if not is_copy(node):
        return node
    return node.target, identity(first_input(node)), str(node.args[1:]), str(node.kwargs)
