"""Finds torch's fused attention ops, and the cast of a result that is only a linear's input."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.passes.graph.nodes import (
    ALIASES,
    CONVERT,
    argument,
    aten,
    first_input,
    is_reshape,
    op,
    permutation,
    reduced_dims,
    same,
    shape,
    size_exprs,
    value,
)
from fp8_inductor.passes.match.softmax import FUSED_ATTENTION


@dataclass(frozen=True)
class FusedAttention:
    """Operands are [batch, heads, tokens, width], with K and V as they were before any heads were repeated."""

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: Any
    dropout: Any
    causal: bool
    scale: Any  # None for the default

    @property
    def results(self) -> list[fx.Node]:
        return [user for user in self.node.users if user.target is operator.getitem and user.args[1] == 0]

    @property
    def has_other_uses(self) -> bool:
        """Backward takes the log of each row's sum, and so does whatever merges attention over parts of the keys."""
        return any(user.users for user in self.node.users if user not in self.results)


@dataclass(frozen=True)
class RowCast:
    """Attention's result as [batch x tokens, heads x width] in e4m3, under measured scales."""

    data: fx.Node
    scale: fx.Node
    pow2: bool


def named(node: fx.Node, name: str) -> Any:
    """An argument by its name in the op's schema, or None."""
    names = [each.name for each in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    return argument(node, names.index(name), name) if name in names else None


def before_repeats(node: fx.Node) -> fx.Node:
    """The x of `x[:, :, None].expand(batch, heads, n, tokens, width).reshape(batch, heads * n, tokens, width)`."""
    spread = node
    while is_reshape(spread):
        spread = first_input(spread)
    if op(spread) != "expand" or op(single := first_input(spread)) != "unsqueeze" or len(shape(spread)) != 5:
        return node
    source, (batch, heads, _, *rest) = first_input(single), size_exprs(spread)
    is_repeat = size_exprs(single) == (batch, heads, 1, *rest) and size_exprs(source) == (batch, heads, *rest)
    return source if is_repeat and size_exprs(node)[:1] + size_exprs(node)[2:] == (batch, *rest) else node


def _match(node: fx.Node) -> FusedAttention:
    query, key, values = (argument(node, index) for index in range(3))
    if size_exprs(fewer_keys := before_repeats(key))[:2] == size_exprs(fewer := before_repeats(values))[:2]:
        key, values = fewer_keys, fewer
    mask, dropout = named(node, "attn_mask") or named(node, "attn_bias"), named(node, "dropout_p")
    return FusedAttention(node, query, key, values, mask, dropout, bool(named(node, "is_causal")), named(node, "scale"))


def match_fused_attention(graph: fx.Graph) -> list[FusedAttention]:
    return [_match(node) for node in graph.nodes if op(node) in FUSED_ATTENTION]


def _only_user(node: fx.Node) -> fx.Node | None:
    """Questions about its sizes do not count."""
    users = [user for user in node.users if op(user) != "sym_size"]
    return users[0] if len(users) == 1 else None


def _measured_rows(scale: fx.Node) -> list[fx.Node]:
    """The nodes of `scale_for(amax(abs(x), -1))`, from x on, or none if it is any other scale."""
    if scale.target is not ops.scale_for or len(scale.args) != 3 or scale.args[1] != E4M3:
        return []
    if op(largest := first_input(scale)) != "amax" or reduced_dims(largest) != (-1,):
        return []
    if op(sizes := first_input(largest)) != "abs":
        return []
    wide = first_input(sizes)
    is_widened = wide.target is CONVERT and value(wide).dtype.itemsize == 4
    return [*([first_input(wide)] if is_widened else []), wide, sizes, largest]


def match_row_cast(found: FusedAttention) -> RowCast | None:
    """If nothing else reads attention's result."""
    if len(found.results) != 1:
        return None
    node, (_, heads, _, width) = found.results[0], shape(found.query)
    while (user := _only_user(node)) and user.target in ALIASES | {aten.clone.default}:
        node = user
    if not user or op(user) != "permute" or permutation(user) != [0, 2, 1, 3]:
        return None
    node = user
    while (user := _only_user(node)) and is_reshape(user):
        node = user
    if len(shape(node)) != 2 or not same(shape(node)[1], heads * width):
        return None
    for cast in (user for user in node.users if user.target is ops.cast and user.args[0] is node):
        steps = _measured_rows(scale := argument(cast, 1))
        is_alone = all(len(step.users) == 1 for step in steps[1:]) and len(node.users) == 2
        if steps[:1] == [node] and is_alone and cast.args[2] == E4M3:
            return RowCast(cast, scale, bool(scale.args[2]))
    return None
