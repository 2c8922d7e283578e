"""What the forward graph does with each value. The default exclusions are decided from this."""

import enum
import operator

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.loss.ops import softmax_rows
from fp8_inductor.names import MOST_EXPERTS
from fp8_inductor.passes.graph.nodes import (
    aten,
    first_input,
    hint,
    is_backward,
    is_tensor,
    is_view,
    reduced_dims,
    shape,
    value,
)
from fp8_inductor.passes.match.linears import GROUPED, MATMULS

_MATMULS = frozenset({*MATMULS, GROUPED, ops.scaled_mm})
_TOP_K = frozenset({aten.topk, aten.argmax, aten.sort, aten.kthvalue, aten.max})
_CHOOSERS = _TOP_K | {aten.argmin, aten.min, aten.median, aten.nanmedian, aten.mode}
_GATHERS = frozenset({aten.index, aten.index_select})
_PARTIAL_WRITES = ("scatter", "index_put", "index_copy")


class Use(enum.Flag):
    """What a value reaches before it passes through a matmul."""

    MATMUL = enum.auto()
    MULTIPLIED = enum.auto()  # the same, other than as indices or a mask
    LOG = enum.auto()
    LOG_OF_SUM = enum.auto()  # over the last dim
    LOGSUMEXP = enum.auto()
    LOG_SOFTMAX = enum.auto()
    TOP_K = enum.auto()  # even one whose indices are dropped
    INDICES = enum.auto()  # an argmin, top-k or the like, whose indices are used
    RANKED = enum.auto()  # the same, among few enough to be experts, and with nothing reduced on the way
    PART_RANKED = enum.auto()  # the same, for a slice of its features
    RETURNED = enum.auto()  # an output of the graph, other than through a choice or as one number
    ROWS_RETURNED = enum.auto()  # the same, with nothing reduced and its width unchanged


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _count(node: fx.Node) -> int:
    return hint(value(node).numel())


def _width(node: fx.Node) -> int:
    return hint(shape(node)[-1]) if shape(node) else 1


def _through_choice(node: fx.Node, chooser: fx.Node, uses: Use) -> Use:
    uses &= ~(Use.RETURNED | Use.ROWS_RETURNED | Use.RANKED | Use.PART_RANKED)
    if _packet(chooser) in _TOP_K:
        uses |= Use.TOP_K
    indices = [chooser] if is_tensor(chooser) else [item for item in chooser.users if item.args[1:] == (1,)]
    if any(not is_backward(user) for item in indices for user in item.users):
        uses |= Use.INDICES | (Use.RANKED if _width(node) <= MOST_EXPERTS else Use(0))
    return uses


def _through(node: fx.Node, user: fx.Node, uses: Use) -> Use:
    """The uses that `node` has by way of `user`, whose own are `uses`."""
    packet = _packet(user)
    if user.target in _MATMULS:
        return Use.MATMUL | Use.MULTIPLIED
    if user.target is softmax_rows:
        return Use.LOG_SOFTMAX if node is user.args[0] else Use(0)
    if user.op == "output":
        return Use.RETURNED | Use.ROWS_RETURNED if is_tensor(node) and _count(node) > 1 else Use(0)
    # A plain maximum or minimum, as against one that also gives its place, chooses nothing.
    if packet in (aten.argmax, aten.argmin) or (packet in _CHOOSERS and not is_tensor(user)):
        return _through_choice(node, user, uses)
    if "log_softmax" in str(user.meta.get("original_aten", "")):
        uses |= Use.LOG_SOFTMAX
    elif packet is aten.log:
        uses |= Use.LOG
    elif packet is aten.sum and Use.LOG in uses and _width(node) > 1 and reduced_dims(user) == (-1,):
        uses |= Use.LOG_OF_SUM
    elif packet is aten.exp and Use.LOG_OF_SUM in uses:
        uses |= Use.LOGSUMEXP
    source = first_input(node) if user.target is operator.getitem and is_view(user) else node  # what was split
    if not (is_tensor(source) and is_tensor(user)):
        return uses
    if _width(source) != _width(user) or _count(source) != _count(user):
        uses &= ~Use.ROWS_RETURNED
    if _count(source) == _count(user):
        return uses
    if not (is_view(user) or packet in _GATHERS):
        return uses & ~(Use.RANKED | Use.PART_RANKED)
    is_part = Use.RANKED in uses and _width(user) <= MOST_EXPERTS and _width(user) < _width(source)
    return uses | Use.PART_RANKED if is_part else uses


def find_uses(graph: fx.Graph) -> dict[fx.Node, Use]:
    found: dict[fx.Node, Use] = {}
    for node in reversed(graph.nodes):
        uses = Use(0)
        for user in node.users:
            uses |= Use(0) if is_backward(user) else _through(node, user, found[user])
        # A matmul on the codes that indices pick is no use of the values that chose them.
        found[node] = uses & ~Use.MULTIPLIED if is_tensor(node) and not value(node).is_floating_point() else uses
    return found


def _terms(root: fx.Node) -> set[fx.Node]:
    """The graph's inputs of which `root` is an elementwise function."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if node.target in _MATMULS or any(word in str(node.target) for word in _PARTIAL_WRITES):
            continue
        for source in node.all_input_nodes[node.target is aten.copy.default :]:
            if source not in seen and (not is_tensor(source) or _count(source) == _count(root)):
                seen.add(source)
                pending.append(source)
    return {node for node in seen if node.op == "placeholder" and is_tensor(node)}


def find_updates(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The inputs that are stepped, as by `p -= step` or `return p - step`, and all that the steps are made from."""
    end = graph.output_node()
    results = end.args[0] if isinstance(end.args[0], list | tuple) else ()
    steps: dict[fx.Node, set[fx.Node]] = {}
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        new = write.all_input_nodes[-1]
        steps[new] = _terms(new) & {first_input(write)}
    for new, description in zip(results, end.meta.get("desc") or [None] * len(results), strict=False):
        if isinstance(new, fx.Node) and is_tensor(new) and not is_backward(new):
            if "InputMutation" in type(description).__name__:
                steps[new] = _terms(new)
            elif _packet(new) is aten.sub and is_tensor(new.args[0]) and _count(first_input(new)) == _count(new):
                steps[new] = _terms(first_input(new))
    sources = {new for new, stepped in steps.items() if stepped}
    for node in reversed(graph.nodes):
        if node in sources:
            sources.update(node.all_input_nodes)
    return set().union(*steps.values()), sources
