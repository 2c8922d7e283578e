"""Questions about single nodes and their shapes. None of them adds a guard."""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from fp8_inductor.internals import statically_known_true

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = frozenset({aten.view.default, aten.reshape.default, aten._unsafe_view.default})
ALIASES = frozenset({aten.alias.default, aten.detach.default})
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float64, torch.float32, *HALVES)
_ASSUMED_SIZE = 1024
# By name, without the overload.
COPY_OPS = frozenset({"alias", "clone", "detach", "lift_fresh_copy", "wait_tensor"})
RESHAPE_OPS = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"})
SPLIT_OPS = frozenset({"split", "split_with_sizes", "unbind"})
_GATHER_OPS = {"index", "_unsafe_index", "index_select", "gather", "flip", "rev"}
# Every element of the result is an element of the first argument.
SELECTION_OPS = RESHAPE_OPS | SPLIT_OPS | _GATHER_OPS | {"permute", "expand", "slice", "select", "repeat"}
_NAMESPACES = ("aten", "prims", "_c10d_functional")

Shape = tuple[sympy.Expr, ...]
Size = Any  # an int or a SymInt


def value(node: fx.Node) -> Any:
    """The fake tensor, or other example value, that a node yields."""
    return node.meta.get("val")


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


def is_rounding(node: Any) -> bool:
    """A conversion between floats of 16 bits or more. One through integers, booleans or FP8 changes the values."""
    return op(node) in ("convert_element_type", "_to_copy") and is_float(node) and is_float(node.args[0])


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return op(first_input(node)) in SPLIT_OPS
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


def is_float(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in FLOATS


def size_expr(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def extent(size: Size) -> int | sympy.Expr:
    """A plain int, if the size is the same in every call."""
    return int(size) if size_expr(size).is_number else size_expr(size)


def size_exprs(node: fx.Node) -> Shape:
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


def uncast(node: Any) -> Any:
    """What lies behind copies and casts."""
    while op(node) in COPY_OPS or is_rounding(node):
        node = node.args[0]
    return node


def is_reshape(node: fx.Node) -> bool:
    """Whether a node holds its first argument's elements, in the same order."""
    name = op(node)
    if name == "permute":
        moved = [dim for dim in permutation(node) if size_exprs(first_input(node))[dim] != 1]
        return moved == sorted(moved)
    if name == "expand":
        return sympy.prod(size_exprs(node)) == sympy.prod(size_exprs(argument(node, 0)))
    return name in RESHAPE_OPS or name in COPY_OPS


def same_rows(node: fx.Node) -> fx.Node:
    """The earliest tensor of which `node` is a reshape with the same last dim."""
    found, width = node, size_exprs(node)[-1:]
    while is_reshape(node):
        node = argument(node, 0)
        if size_exprs(node)[-1:] == width:
            found = node
    return found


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
