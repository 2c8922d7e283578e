"""Names what produces a matmul's operand, with the matchers that the range rules use."""

from torch import fx

from fp8_inductor.passes.graph.nodes import (
    COPY_OPS,
    SELECTION_OPS,
    SPLIT_OPS,
    argument,
    is_backward,
    is_float,
    is_rounding,
    op,
    size_exprs,
    uncast,
)
from fp8_inductor.passes.match.activations import Activation, match_activation
from fp8_inductor.passes.match.dropout import mask_gain, undrop
from fp8_inductor.passes.match.norms import match_norm, match_norm_backward
from fp8_inductor.passes.match.softmax import FUSED_ATTENTION, match_attention, match_softmax, match_softmax_backward

_GATED = {"silu": "swiglu", "gelu": "geglu"}
_FARTHEST = 64  # nodes looked through, so that linears along one chain do not each walk all of it


def producer(node: fx.Node) -> str:
    """What makes `node`, looking through views, casts, dropout, and a bias or gain that is broadcast over it.

    One of softmax, layer_norm, rms_norm, gelu, silu, relu, sigmoid, tanh, swiglu, geglu, attention and matmul, any
    of these with the suffix "_backward", "input" for an input of the graph, or "other".
    """
    for _ in range(_FARTHEST):
        if node.op == "placeholder":
            return "input"
        if op(node) == "cat":  # The gradient of a chunked tensor.
            names = {_layer(uncast(part)) for part in argument(node, 0)}
            return (names.pop() if len(names) == 1 else None) or "other"
        if name := _layer(node):
            return name
        source = _behind(node)
        if source is None:
            return "other"
        node = source
    return "other"


def _behind(node: fx.Node) -> fx.Node | None:
    name = op(node)
    is_piece = name == "getitem" and op(node.args[0]) in SPLIT_OPS
    if name in COPY_OPS or name in SELECTION_OPS or is_rounding(node) or is_piece:
        return argument(node, 0)
    if dropped := undrop(node):
        return dropped[0]
    if name in ("add", "mul") and is_float(node):
        full = [arg for arg in node.all_input_nodes if is_float(arg) and size_exprs(arg) == size_exprs(node)]
        return full[0] if len(full) == 1 else None
    return None


def _layer(node: fx.Node) -> str | None:
    if not is_float(node) or uncast(node) is not node:
        return None
    if match_attention(node):
        return "attention"
    if op(node) in ("mm", "addmm", "bmm", "baddbmm"):
        return "matmul_backward" if is_backward(node) else "matmul"
    if op(node) == "getitem" and op(node.args[0]).removesuffix("_backward") in FUSED_ATTENTION:
        return "attention_backward" if op(node.args[0]).endswith("_backward") else None
    if match_softmax(node):
        return "softmax"
    if deviation := match_norm(node):
        return deviation.name
    if is_backward(node):
        if match_softmax_backward(node):
            return "softmax_backward"
        if backward := match_norm_backward(node):
            return f"{backward.deviation.name}_backward"
    activation = match_activation(node)
    return _activation_name(node, activation) if activation else None


def _activation_name(node: fx.Node, found: Activation) -> str:
    factors = [factor for factor in found.factors if _is_full(factor, node)]
    if not found.derivative:
        if not factors or found.name not in _GATED:
            return found.name
        return _GATED[found.name] + ("_backward" if is_backward(node) else "")
    # A gated unit's incoming gradient has been multiplied by the other branch.
    if len(factors) == 1 and op(factors[0]) == "mul":
        factors = [factor for factor in factors[0].all_input_nodes if _is_full(factor, node)]
    return f"{_GATED.get(found.name, found.name) if len(factors) > 1 else found.name}_backward"


def _is_full(factor: fx.Node, node: fx.Node) -> bool:
    """Whether a factor is a tensor of the node's shape, other than a dropout mask."""
    return is_float(factor) and size_exprs(factor) == size_exprs(node) and mask_gain(factor) is None
