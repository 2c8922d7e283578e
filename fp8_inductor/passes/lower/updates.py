"""Has an FP8 matmul add adapters' low-rank updates itself, which would otherwise be written whole and read again.

before                                                after
y  = scaled_mm(x, w) + mm(a, b) * 0.5                 y  = add_updates(scaled_mm(x, w), [a], [b], [0.5])
dx = scaled_mm(g1, w1) + mm(a1, b1) + scaled_mm(...   dx = add_updates(add_products([...]), [a1, a2], [b1, b2], [1, 1])

It runs on the joint graph, so that what backward keeps has no say in a forward's bits.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul import summed, table
from fp8_inductor.passes.graph.builder import MATMUL, Builder
from fp8_inductor.passes.graph.nodes import (
    RESHAPES,
    argument,
    aten,
    depends_on_data,
    extent,
    first_input,
    is_backward,
    is_rounding,
    shape,
    size_exprs,
    value,
)
from fp8_inductor.passes.graph.transaction import leave_out, transaction
from fp8_inductor.passes.lower.choose import KERNEL, arguments, problem_of
from fp8_inductor.passes.match.siblings import MOST_SIBLINGS, is_sum
from fp8_inductor.passes.plan import cost

_DTYPE = torch.bfloat16  # a factor cannot make its thin operand overflow, as it could in fp16
_HIGHEST_RANK = 128


class _Term(NamedTuple):
    added: fx.Node
    source: fx.Node  # before reshapes, widening and `factor`
    factor: float


def _is_only_for(node: fx.Node, user: fx.Node) -> bool:
    place = ((is_backward(each), each.meta.get("ac_graph_id")) for each in (node, user))
    return list(node.users) == [user] and next(place) == next(place)


def _term(added: fx.Node, total: fx.Node) -> _Term:
    node, user, factor = added, total, 1.0
    while _is_only_for(node, user):
        scales = node.target is aten.mul.Tensor and isinstance(node.args[1], int | float)
        converts = is_rounding(node) and value(node).dtype in (_DTYPE, torch.float32)
        if not (scales or converts or node.target in RESHAPES):
            return _Term(added, node, factor)
        factor *= argument(node, 1) if scales else 1
        node, user = first_input(node), node
    return _Term(added, total, factor)  # Something else needs it, so it must not pass for a matmul.


def _terms(total: fx.Node, sums: set[fx.Node]) -> Iterator[_Term]:
    """Of a sum and of those inside it, which join `sums`."""
    sums.add(total)
    for added in total.all_input_nodes:
        if is_sum(added) and _is_only_for(added, total):
            yield from _terms(added, sums)
        else:
            yield _term(added, total)


def _is_update(term: _Term) -> bool:
    node = term.source
    if node.target is not aten.mm.default or value(node).dtype != _DTYPE or not math.isfinite(term.factor):
        return False
    rank = extent(shape(first_input(node))[1])
    return isinstance(rank, int) and 0 < rank <= _HIGHEST_RANK


def _is_product(term: _Term, target: Target, picker: table.Picker) -> bool:
    node = term.source
    if node.target is not ops.scaled_mm or term.factor != 1 or value(node).dtype != _DTYPE:
        return False
    return not (depends_on_data(shape(node)[0]) or table.SUMMED.refusal(problem_of(node), target, picker))


def _can_follow(first: fx.Node, second: fx.Node) -> bool:
    """In one accumulator. A far-off matmul stays apart, since its operands would be held all the way."""
    for mm in map(arguments, (first, second)):
        if mm.bias or not (mm.b_block == "tensor" or mm.b_scale.target is ops.common_scale):
            return False
    while (first := first.next) is not second:
        if first.target is ops.scaled_mm:
            return False
    return True


def _pays(products: list[_Term], updates: list[_Term], target: Target) -> bool:
    shapes = [problem_of(term.source).shape for term in products]
    rows, columns, _ = shapes[0]
    depth, count = sum(k for *_, k in shapes), len(products) + len(updates)
    return cost.summing_pays((rows, columns, depth), count, _DTYPE.itemsize, target)


def _join(products: list[_Term], updates: list[_Term]) -> None:
    matmuls, last = [term.source for term in products], products[-1].source
    for term in (*products[:-1], *updates):
        leave_out(term.added)
    (user,), build = last.users, Builder(last, "add low-rank updates")
    product = build(ops.add_products, matmuls) if len(matmuls) > 1 else last
    lefts, rights = ([term.source.args[side] for term in updates] for side in (0, 1))
    user.replace_input_with(last, build(ops.add_updates, product, lefts, rights, [term.factor for term in updates]))
    for node in matmuls:
        node.meta[KERNEL] = table.KernelChoice(table.SUMMED, summed.TILE)
        if node.meta.get("recompute") in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE  # The sum has its tag, and is kept in its place.


def add_updates_in_matmuls(
    graph: fx.Graph, target_of: Callable[[torch.device], Target | None], picker: table.Picker, force: bool
) -> set[str]:
    """Returns the `node` of the report's row for each update that no longer has a matmul of its own."""
    seen: set[fx.Node] = set()
    found = []
    for total in reversed(graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        if total in seen or not is_sum(total) or not (target := target_of(value(total).device)):
            continue
        terms = sorted(_terms(total, seen), key=lambda term: term.source)
        products = [term for term in terms if _is_product(term, target, picker)][-MOST_SIBLINGS:]
        if not products:
            continue
        like = size_exprs(products[-1].source)
        while len(products) > 1 and not (
            all(size_exprs(term.source) == like for term in products)
            and all(_can_follow(first.source, second.source) for first, second in itertools.pairwise(products))
        ):
            del products[0]
        updates = [term for term in terms if _is_update(term) and size_exprs(term.source) == like]
        if updates and (force or _pays(products, updates, target)):
            found.append((products, updates))
    if found:
        with transaction(graph):
            for products, updates in found:
                _join(products, updates)
    return {term.source.meta.get(MATMUL, "") for _, updates in found for term in updates}
