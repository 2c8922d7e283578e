"""Matches the loss behind an output head, by what it takes from each token's logits and not by its spelling.

The logits y may be scaled or capped to z, regrouped and sliced, and have a number for each token subtracted. Whatever
the graph then takes of them, as a maximum, a sum, a sum of exponentials or the target's entry, follows from one
kernel's `Statistics`. The rest of a loss, such as its mask, mean and z-loss, is on those numbers and stays as it is.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.passes.graph.nodes import (
    HALVES,
    argument,
    constant,
    first_input,
    is_backward,
    is_float,
    is_rounding,
    is_tensor,
    op,
    reduced_dims,
    same,
    shape,
    value,
)
from fp8_inductor.passes.match import tokens
from fp8_inductor.passes.match.linears import Linear
from fp8_inductor.passes.match.tokens import Cuts, Factor, Formula, exp, minus, plus, statistic, times


class Transform(NamedTuple):
    """z = gain * y, or where `inner` is not 0, gain * tanh(inner * y)."""

    gain: float = 1.0
    inner: float = 0.0


@dataclass(frozen=True)
class Wide:
    """z - offsets, or its exponential. Or the square of a cap's tanh, or 1 minus that, which is its slope."""

    kind: Literal["logits", "exp", "square", "slope"] = "logits"
    transform: Transform = field(default_factory=Transform)
    dim: int = -1
    cuts: Cuts = ()
    offsets: tuple[Factor, ...] = ()

    @property
    def peak(self) -> Formula:
        """The largest of z - offsets."""
        return minus(statistic("top", self.cuts), *self.offsets)


@dataclass
class CrossEntropy:
    logits: fx.Node  # y, with the matmul's tokens in order and the vocabulary last
    transform: Transform
    target: fx.Node  # one word for each token of `cuts`
    cuts: Cuts
    wraps: bool  # a negative target counts from the end
    wides: dict[fx.Node, Wide]
    results: dict[fx.Node, Factor]  # each reduction, and the formula to take its place


def _with_bias(node: fx.Node) -> fx.Node:
    """A linear adds its bias apart where its input is not contiguous, and so does an einsum."""
    end, dim = node, -1
    while len(end.users) == 1:
        (user,) = end.users
        if op(user) == "add" and user.args[0] is end and not user.kwargs and is_float(user.args[1]):
            return user if dim == -1 and tokens.has_sizes(argument(user, 1), shape(end)[-1:]) else node
        if (moved := tokens.moved_dim(user, dim)) is None:
            break
        end, dim = user, moved
    return node


def _scaled(node: fx.Node, source: fx.Node, wide: Wide) -> Wide | None:
    name, (gain, inner) = op(node), wide.transform
    if name == "tanh":
        return None if inner else replace(wide, transform=Transform(1.0, gain))
    number = constant(node.args[node.args[0] is source])
    if not number or not 0 < number < float("inf") or (name == "div" and node.args[0] is not source):
        return None
    return replace(wide, transform=Transform(gain * number if name == "mul" else gain / number, inner))


def _is_rounded(node: fx.Node, source: fx.Node) -> bool:
    """Inductor too leaves out a rounding between two steps of a kernel, unless it is told to keep it."""
    changes = op(node) in ("mul", "div", "tanh") or (is_rounding(node) and value(source).dtype != value(node).dtype)
    return bool(inductor_config.emulate_precision_casts) and changes and value(node).dtype in HALVES


def _step(node: fx.Node, source: fx.Node, wides: dict[fx.Node, Wide]) -> Wide | None:
    """What a user of the wide `source` holds."""
    wide, name = wides[source], op(node)
    is_bare = wide.kind == "logits" and not wide.offsets
    if not is_float(node) or value(node).dtype.itemsize > 4 or (is_bare and _is_rounded(node, source)):
        return None
    if (dim := tokens.moved_dim(node, wide.dim)) is not None:
        return replace(wide, dim=dim)
    if name == "slice":
        if tokens.has_sizes(node, shape(source)) and argument(node, 4, "step", 1) == 1:
            return wide
        cut = tokens.cut_of(node, wide.dim)
        offsets = tuple(Formula("cut", (each, cut)) if isinstance(each, Formula) else each for each in wide.offsets)
        return replace(wide, cuts=(*wide.cuts, cut), offsets=offsets) if cut else None
    if node.kwargs or len(node.args) > 2 or not tokens.has_sizes(node, shape(source)):
        return None
    left, right = node.args[0], node.args[-1]
    if wide.kind == "square":
        return replace(wide, kind="slope") if name == "sub" and constant(left) == 1 else None
    if wide.kind != "logits":
        return None
    if name == "exp":
        return replace(wide, kind="exp")
    if name == "sub" and left is source and tokens.is_narrow(right, wide.dim):
        return replace(wide, offsets=(*wide.offsets, tokens.narrow(right, tokens.token_sizes(node, wide.dim))))
    is_tanh = is_bare and wide.transform.inner and wide.transform.gain == 1
    if is_tanh and name == "mul" and all(isinstance(each, fx.Node) and wides.get(each) == wide for each in node.args):
        return replace(wide, kind="square")
    return _scaled(node, source, wide) if is_bare and name in ("mul", "div", "tanh") else None


def _follow(logits: fx.Node) -> dict[fx.Node, Wide]:
    wides, pending = {logits: Wide()}, [logits]
    while pending:
        source = pending.pop()
        for user in source.users:
            if user not in wides and (wide := _step(user, source, wides)):
                wides[user] = wide
                pending.append(user)
    return wides


def _counts_rows(node: Any, rows: Any) -> bool:
    is_iota = op(node) == "iota" and (node.kwargs.get("start"), node.kwargs.get("step")) == (0, 1)
    return is_iota and same(shape(node)[0], rows)


def target_of(node: fx.Node, dim: int) -> fx.Node | None:
    """The index with which a node reads or writes one word of each token, as `gather` and `[arange(n), y]` do."""
    wide, name = first_input(node), op(node)
    index: Any
    if name in ("index", "index_put"):
        rows, index = pair if len(pair := argument(node, 1)) == len(shape(wide)) == 2 else (None, None)
        is_each = dim == -1 and _counts_rows(rows, shape(wide)[0]) and is_tensor(index)
        return index if is_each and tokens.has_sizes(index, shape(wide)[:1]) and value(index).itemsize > 1 else None
    if name not in ("gather", "scatter", "scatter_add") or (argument(node, 1) - dim) % len(shape(wide)):
        return None
    index = argument(node, 2)
    return index if tokens.has_sizes(index, tokens.token_sizes(wide, dim)) else None


def _reduction(node: fx.Node, wide: Wide, width: int) -> Factor | None:
    name = op(node)
    if name not in ("amax", "sum", "mean") or reduced_dims(node) != (wide.dim,) or not is_float(node):
        return None
    if name == "amax":
        return wide.peak if wide.kind == "logits" else None
    if wide.kind == "exp":
        total = times(exp(wide.peak), statistic("total", wide.cuts))
    elif wide.kind == "logits":
        total = plus(statistic("summed", wide.cuts), times(wide.peak, float(width)))
    else:
        return None
    return total if name == "sum" else times(total, 1 / width)


def _depends_on(node: fx.Node, others: dict[fx.Node, Factor], since: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        sources = [each for each in pending.pop().all_input_nodes if each not in seen and each > since]
        seen.update(sources)
        pending += sources
    return not seen.isdisjoint(others)


def match_cross_entropy(linear: Linear) -> CrossEntropy | None:
    """`linear` has a fixed number of outputs, and gives a row of them for each token."""
    logits, width = _with_bias(linear.node), int(linear.sizes[1])
    wides = _follow(logits)
    readers = sorted((user, node) for node in wides for user in node.users if user.args[:1] == (node,))
    readers = [(user, node) for user, node in readers if user not in wides and not is_backward(user)]
    picks = [
        (user, wides[node], index)
        for user, node in readers
        if op(user) in ("gather", "index") and wides[node].kind == "logits"
        if (index := target_of(user, wides[node].dim))
    ]
    for pick, chosen, target in picks:
        alike = [(user, wides[node]) for user, node in readers if wides[node].transform == chosen.transform]
        results = {user: found for user, wide in alike if (found := _reduction(user, wide, width))}
        if not any(wides[first_input(user)].kind == "exp" for user in results):
            continue
        wanted = op(pick), chosen.transform, chosen.cuts, tokens.flat_identity(target)
        for user, wide, index in picks:
            if (op(user), wide.transform, wide.cuts, tokens.flat_identity(index)) == wanted:
                results[user] = minus(statistic("picked", wide.cuts), *wide.offsets)
        # A word that is sampled from this very softmax is not known when the kernel starts.
        if not _depends_on(target, results, logits):
            return CrossEntropy(logits, chosen.transform, target, chosen.cuts, op(pick) == "index", wides, results)
    return None
