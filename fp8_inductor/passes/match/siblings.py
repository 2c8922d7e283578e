"""Finds the matmuls of linears that share an input, as q, k and v do, that can run as one. `joining` joins them.

    forward   y1 = x @ w1.T; y2 = x @ w2.T          y1, y2 = split(x @ cat(w1, w2).T)
    dgrad     dx = g1 @ w1 + ... + g2 @ w2          one accumulator for both

Only neighbours are joined: a far-off sibling would keep its result, or the others' gradients, alive all the way.
Nothing here changes the graph.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from torch import fx

from fp8_inductor.passes.graph.nodes import (
    CONVERT,
    RESHAPES,
    aten,
    depends_on_data,
    is_backward,
    is_tensor,
    is_view,
    origin,
    shape,
    size_exprs,
    value,
)
from fp8_inductor.passes.match.linears import MATMULS, Linear, Matmul, bias

MOST_SIBLINGS = 3


def groups(linears: Sequence[Linear], key: Callable[[Linear], Hashable | None]) -> Iterator[list[Linear]]:
    """Runs of two or more linears with the same key, other than None."""
    for shared, run in itertools.groupby(linears, key):
        members = list(run) if shared is not None else []
        for first in range(0, len(members) - 1, MOST_SIBLINGS):
            yield members[first : first + MOST_SIBLINGS]


def views_and_readers(node: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views of a tensor, each after its source, and the other nodes that use it or them."""
    views, readers = [], []
    for user in node.users:
        if user.op == "call_function" and is_view(user) and "as_strided" not in str(user.target):
            more_views, more_readers = views_and_readers(user)
            views += [user, *more_views]
            readers += more_readers
        else:
            readers.append(user)
    return views, readers


def takes_any_strides(reader: fx.Node) -> bool:
    """A graph's output, a custom op or a user's kernel may count on a matmul's result being contiguous."""
    return getattr(reader.target, "namespace", None) in ("aten", "prims") and "as_strided" not in str(reader.target)


def _is_plain(linear: Linear, matmul: Matmul) -> bool:
    node = matmul.node
    is_dense = node.target in MATMULS and len(shape(node)) == 2
    return is_dense and not (matmul.swapped or node.kwargs or depends_on_data(linear.sizes[0]))


def forward_kind(linear: Linear, weights: Collection[fx.Node]) -> Hashable | None:
    """What must be equal for forward matmuls of one input to be joined, or None if this one cannot be."""
    weight, vector = linear.weight.node, bias(linear.node)
    if not _is_plain(linear, linear.matmuls[0]) or weight not in weights or origin(weight).op != "placeholder":
        return None
    if linear.weight.transposed or not value(weight).is_contiguous() or not all(type(n) is int for n in shape(weight)):
        return None
    if vector is not None and (vector not in weights or shape(vector) != shape(weight)[:1]):
        return None
    if not all(is_backward(each) or takes_any_strides(each) for each in views_and_readers(linear.node)[1]):
        return None
    checkpoint = (linear.node.meta.get(key) for key in ("ac_graph_id", "recompute"))
    return value(linear.node).dtype, value(origin(weight)).dtype, vector is None, *checkpoint


def is_sum(node: fx.Node) -> bool:
    """Of two tensors like itself."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    like = value(node).dtype, size_exprs(node), True
    terms = node.all_input_nodes
    return all(is_tensor(t) and (value(t).dtype, size_exprs(t), value(t).is_contiguous()) == like for t in terms)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def as_term(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If a result is only ever added to something: the result as it is added, reshaped or widened, and that sum."""
    while user := _only_user(node):
        if is_sum(user):
            return node, user
        widens = user.target is CONVERT and value(user).dtype.itemsize > value(node).dtype.itemsize
        if not (widens and value(user).dtype.is_floating_point) and user.target not in RESHAPES:
            return None
        node = user
    return None


def dgrad_kind(linear: Linear, matmul: Matmul) -> Hashable | None:
    """What must be equal for input gradients to be summed in one matmul, or None if this one cannot be."""
    term = as_term(matmul.node) if _is_plain(linear, matmul) and bias(matmul.node) is None else None
    if term is None:
        return None
    whole = term[1]
    while (user := _only_user(whole)) and is_sum(user):
        whole = user
    return whole, value(matmul.node).dtype
