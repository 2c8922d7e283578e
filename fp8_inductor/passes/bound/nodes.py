"""Reads ATen nodes: their op, sizes and constants, and what lies behind a view, a cast or a dropout.

Sizes are compared as sympy expressions, never as SymInts, so that nothing here adds a guard.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from fp8_inductor.passes.builder import value

Shape = tuple[sympy.Expr, ...]

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
COPIES = frozenset({"alias", "clone", "detach", "lift_fresh_copy", "wait_tensor"})
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"})
SPLITS = frozenset({"split", "split_with_sizes", "unbind"})
# Every element of the result is an element of the first argument.
SELECTIONS = (
    RESHAPES
    | SPLITS
    | {"permute", "expand", "slice", "select", "repeat", "flip", "rev"}
    | {"index", "_unsafe_index", "index_select", "gather"}
)
_NAMESPACES = ("aten", "prims", "_c10d_functional")


def op(node: Any) -> str:
    """The op's name without its overload, or "" for anything but a call of one of torch's own ops."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    if node.target is operator.getitem:
        return "getitem"
    if getattr(node.target, "namespace", None) not in _NAMESPACES:
        return ""
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    # These overloads are other functions: one reinterprets the bits, the others round the quotient.
    return "" if (name, overload) == ("view", "dtype") or overload.endswith("_mode") else name


def argument(node: fx.Node, index: int, name: str = "", default: Any = None) -> Any:
    """An argument that may be given by position, by name or not at all."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(value(node), torch.Tensor)


def is_float(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in FLOATS


def size_expr(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def shape(node: fx.Node) -> Shape:
    return tuple(size_expr(size) for size in value(node).shape)


def constant(arg: Any) -> float | None:
    """The number that an argument stands for, if it is known while compiling."""
    if isinstance(arg, (bool, int, float)):
        return float(arg)
    if not isinstance(arg, fx.Node):
        return None
    if isinstance(value(arg), torch.SymInt):
        size = size_expr(value(arg))
        return float(size) if size.is_number else None
    if is_float(arg) and op(arg) in ("scalar_tensor", "full"):
        return constant(arg.args[0 if op(arg) == "scalar_tensor" else 1])
    return None


def reduced_dims(node: fx.Node) -> tuple[int, ...]:
    """The dims that a reduction runs over, sorted and counted from the end."""
    rank = value(argument(node, 0)).ndim
    dims = argument(node, 1, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank - rank for dim in dims)) if rank else ()


def keeps_dims(node: fx.Node) -> bool:
    result = value(node)
    return (result[0] if isinstance(result, (tuple, list)) else result).ndim == value(argument(node, 0)).ndim


def is_cast(node: Any) -> bool:
    """Whether a node only rounds: a cast between floating types of 16 bits or more."""
    return op(node) in ("convert_element_type", "_to_copy") and is_float(node) and is_float(node.args[0])


def uncast(node: Any) -> Any:
    """What lies behind copies and casts."""
    while op(node) in COPIES or is_cast(node):
        node = node.args[0]
    return node


def is_reshape(node: fx.Node) -> bool:
    """Whether a node holds its first argument's elements, in the same order."""
    name = op(node)
    if name == "permute":
        sizes = shape(argument(node, 0))
        moved = [dim % len(sizes) for dim in argument(node, 1) if sizes[dim] != 1]
        return moved == sorted(moved)
    if name == "expand":
        return sympy.prod(shape(node)) == sympy.prod(shape(argument(node, 0)))
    return name in RESHAPES or name in COPIES


def same_rows(node: fx.Node) -> fx.Node:
    """The earliest tensor of which `node` is a reshape with the same last dim."""
    found, width = node, shape(node)[-1:]
    while is_reshape(node):
        node = argument(node, 0)
        if shape(node)[-1:] == width:
            found = node
    return found


def is_mask(node: Any) -> bool:
    """Whether a node is a boolean tensor, or one cast to numbers."""
    while op(node) in COPIES or op(node) == "convert_element_type":
        node = node.args[0]
    return is_tensor(node) and value(node).dtype == torch.bool


def mask_gain(node: Any) -> float | None:
    """The largest value of a constant, a mask, or a mask times a constant."""
    node = uncast(node)
    if op(node) == "mul" and is_mask(node.args[0]):
        return constant(node.args[1])
    return 1.0 if is_mask(node) else constant(node)


def undrop(node: fx.Node) -> tuple[fx.Node, float] | None:
    """For a step of a dropout or a masking, which zeroes or rescales a tensor: that tensor, and the gain."""
    if op(node) == "mul":
        for kept, other in (node.args, node.args[::-1]):
            gain = mask_gain(other)
            if gain is not None and is_float(kept) and shape(kept) == shape(node):  # type: ignore[arg-type]
                return kept, gain  # type: ignore[return-value]
    if op(node) == "where":
        for kept, other in (node.args[1:], node.args[:0:-1]):
            if constant(other) == 0 and is_float(kept) and shape(kept) == shape(node):  # type: ignore[arg-type]
                return kept, 1.0  # type: ignore[return-value]
    return None


def upstream(root: fx.Node, enter: Callable[[fx.Node], bool], limit: int) -> Iterator[fx.Node]:
    """Up to `limit` nodes from `root` backwards, nearest first, skipping casts and entering only where allowed."""
    queue = deque([uncast(root)])
    seen = set(queue)
    for _ in range(limit):
        if not queue:
            return
        node = queue.popleft()
        yield node
        if enter(node):
            for source in map(uncast, node.all_input_nodes):
                if source not in seen and is_float(source):
                    seen.add(source)
                    queue.append(source)
