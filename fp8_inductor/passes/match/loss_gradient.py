"""Reads the gradient that a cross-entropy sends to its logits, from the backward graph itself.

    gradient = powers * a + one_hot(target) * b + c + gain * own

a, b and c are numbers for each token, `powers` are the forward kernel's, and `own` is a gradient that the graph is
handed for logits that it returns. Under a cap, the first two terms each hold its slope. Nothing is assumed of
autograd's formulas: a gradient of any other form is not matched.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fp8_inductor.passes.graph.nodes import (
    argument,
    aten,
    constant,
    first_input,
    is_backward,
    is_float,
    is_pointwise,
    is_view,
    op,
    reduced_dims,
    same,
    same_rows,
    shape,
    value,
)
from fp8_inductor.passes.match import tokens
from fp8_inductor.passes.match.cross_entropy import CrossEntropy, target_of
from fp8_inductor.passes.match.linears import Matrix
from fp8_inductor.passes.match.tokens import Cuts, Factor, Formula, exp, plus, statistic, times

# By what each factor multiplies, and by how many slopes: "exp", "target", "even" or a graph's input.
Terms = dict[tuple[str | fx.Node, int], Factor]
_DEEPEST = 100


@dataclass
class LossGradient:
    powers: Factor  # a
    target: Factor  # b
    even: Factor | None  # c, as from label smoothing
    own: fx.Node | None
    gain: float
    sums: dict[fx.Node, Factor] = field(default_factory=dict)  # over the vocabulary, on the way to it
    bias_grads: list[fx.Node] = field(default_factory=list)  # its sums over tokens


def _added(left: Terms, right: Terms) -> Terms:
    return left | {key: plus(left.get(key, 0.0), factor) for key, factor in right.items()}


def _multiplied(left: Terms, right: Terms) -> Terms | None:
    for whole, even in ((left, right), (right, left)):
        if len(even) == 1 and (key := next(iter(even)))[0] == "even":
            return {(kind, slopes + key[1]): times(factor, even[key]) for (kind, slopes), factor in whole.items()}
    return None


def _reached_from(start: fx.Node) -> set[fx.Node]:
    """Short of any sum or matmul."""
    found, pending = {start}, [start]
    while pending:
        users = [user for user in pending.pop().users if user not in found and (is_pointwise(user) or is_view(user))]
        found.update(users)
        pending += users
    return found


class _Reader:
    def __init__(self, loss: CrossEntropy) -> None:
        self._loss, self._target = loss, tokens.flat_identity(loss.target)
        self._known: dict[tuple[fx.Node, int, Cuts], Terms | None] = {}
        self._depth = 0

    def read(self, node: fx.Node, dim: int, cuts: Cuts) -> Terms | None:
        """A wide node, which is taken to hold the tokens of `cuts`."""
        if (node, dim, cuts) not in self._known:
            self._depth += 1
            is_fit = self._depth < _DEEPEST and is_float(node) and value(node).dtype.itemsize <= 4
            self._known[node, dim, cuts] = self._read(node, dim, cuts) if is_fit else None
            self._depth -= 1
        return self._known[node, dim, cuts]

    def _operand(self, arg: Any, user: fx.Node, dim: int, cuts: Cuts) -> Terms | None:
        if tokens.is_narrow(arg, dim):
            return {("even", 0): tokens.narrow(arg, tokens.token_sizes(user, dim))}
        return self.read(arg, dim, cuts) if is_float(arg) and tokens.has_sizes(arg, shape(user)) else None

    def _read(self, node: fx.Node, dim: int, cuts: Cuts) -> Terms | None:
        name, transform = op(node), self._loss.transform
        if wide := self._loss.wides.get(node):
            if (wide.dim, wide.cuts) != (dim, cuts):
                return None
            if wide.kind == "slope" and wide.transform.inner == transform.inner:
                return {("even", 1): 1.0}
            return {("exp", 0): exp(wide.peak)} if wide.kind == "exp" and wide.transform == transform else None
        if node.op == "placeholder":
            return {(node, 0): 1.0} if node.name.startswith("tangents") and dim == -1 and not cuts else None
        if name == "full":
            return {} if constant(node) == 0 else None
        if (above := tokens.moved_dim(node, dim, upward=True)) is not None:
            return self.read(first_input(node), above, cuts)
        if name == "expand":
            return self._operand(node.args[0], node, dim, cuts)
        if name in ("slice_scatter", "scatter", "scatter_add", "index_put"):
            return self._scattered(node, dim, cuts) if self.read(first_input(node), dim, cuts) == {} else None
        return self._arithmetic(node, dim, cuts)

    def _scattered(self, node: fx.Node, dim: int, cuts: Cuts) -> Terms | None:
        """Into zeros."""
        if op(node) == "slice_scatter":
            if tokens.has_sizes(part := argument(node, 1), shape(node)):
                return self.read(part, dim, cuts)
            cut = tokens.cut_of(node, dim)
            terms = self.read(part, dim, (*cuts, cut)) if cut else None
            return terms and {key: Formula("uncut", (factor, cut)) for key, factor in terms.items()}
        index, is_put = target_of(node, dim), op(node) == "index_put"
        if not index or node.kwargs or is_put != self._loss.wraps or cuts != self._loss.cuts:
            return None
        written = node.args[2 if is_put else 3]
        is_whole = not isinstance(written, fx.Node) or (is_float(written) and tokens.has_sizes(written, shape(index)))
        is_same = tokens.flat_identity(index) == self._target
        return {("target", 0): tokens.narrow(written, shape(index))} if is_whole and is_same else None

    def _arithmetic(self, node: fx.Node, dim: int, cuts: Cuts) -> Terms | None:
        name = op(node)
        if name not in ("neg", "add", "sub", "mul", "div") or node.kwargs or len(node.args) > 2:
            return None
        left, right = (self._operand(arg, node, dim, cuts) for arg in (node.args[0], node.args[-1]))
        if left is None or right is None:
            return None
        if name in ("neg", "sub"):
            right = {key: times(factor, -1.0) for key, factor in right.items()}
        if name == "div":
            if list(right) != [("even", 0)] or (divisor := right["even", 0]) == 0:
                return None
            inverse = Formula(aten.reciprocal.default, (divisor,)) if isinstance(divisor, Formula) else 1 / divisor
            right = {("even", 0): inverse}
        return right if name == "neg" else _added(left, right) if name in ("add", "sub") else _multiplied(left, right)

    def row_sum(self, node: fx.Node, width: int) -> Factor | None:
        """As a log-softmax's derivative takes of its incoming gradient."""
        dims, source = reduced_dims(node), first_input(node)
        if len(dims) != 1 or not same(shape(source)[dims[0]], width):
            return None
        for cuts in dict.fromkeys(wide.cuts for wide in self._loss.wides.values()):
            terms = self.read(source, dims[0], cuts) or {}
            sums: Terms = {("exp", 0): statistic("total", cuts), ("target", 0): 1.0, ("even", 0): float(width)}
            if terms.keys() <= sums.keys() and terms.keys() - {("even", 0)}:
                total: Factor = 0.0
                for key, factor in terms.items():
                    total = plus(total, times(factor, sums[key]))
                return total
        return None


def match_loss_gradient(loss: CrossEntropy, grad: Matrix) -> LossGradient | None:
    """`grad` is what both backward matmuls take, as [tokens, vocabulary]."""
    reader, slopes, width = _Reader(loss), int(bool(loss.transform.inner)), int(grad.columns)
    terms = dict(reader.read(grad.node, -2 if grad.transposed else -1, ()) or {})
    powers, target, even = (terms.pop(key, None) for key in (("exp", slopes), ("target", slopes), ("even", 0)))
    if powers is None or len(terms) > 1:
        return None
    found = LossGradient(powers, 0.0 if target is None else target, even, None, 1.0)
    for (own, own_slopes), gain in terms.items():
        if not isinstance(own, fx.Node) or own_slopes or isinstance(gain, Formula):
            return None
        found.own, found.gain = own, gain
    for node in grad.node.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if not (is_backward(node) and is_float(node) and is_float(source := first_input(node)) and shape(source)):
            continue
        is_whole = not grad.transposed and same_rows(source) is same_rows(grad.node) and same(shape(source)[-1], width)
        if is_whole and reduced_dims(node) == tuple(range(-len(shape(source)), -1)):
            found.bias_grads.append(node)
        elif (total := reader.row_sum(node, width)) is not None:
            found.sums[node] = total
        elif found.own and source in _reached_from(found.own):
            return None  # It is of returned log-probabilities, and may cancel the powers, which are rounded by then.
    return found
