"""Finds the ops that multiply matrices out of the passes' sight, and counts their arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.passes.graph.nodes import argument, hint, is_backward, is_tensor, op, shape, value
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.passes.match.attention import named
from fp8_inductor.passes.plan import estimate
from fp8_inductor.reporting.records import OpRecord

_NO_BLOCK_MASK = 1 << 30  # the size that flex attention gives its blocks when it has no mask
NOTE = "fp8_note"  # in a node's meta


@dataclass(frozen=True)
class Note:
    """What a pass that left an op alone has to say of it."""

    reason: str
    gains: dict[str, float] = field(default_factory=dict)  # of the op alone, by what the user could change
    saved: float = 0.0  # seconds, by our kernels for its operands


def _sizes(node: Any) -> list[int]:
    return [hint(size) for size in shape(node)]


def _named(node: fx.Node, name: str) -> Any:
    found = named(node, name)
    return value(found) if isinstance(found, fx.Node) else found


def _attention(node: fx.Node) -> int:
    if len(node.args) < 3 or not all(map(is_tensor, node.args[:3])):
        return _registered(node)
    query, key, values = map(_sizes, node.args[:3])
    longest = _named(node, "max_k")  # of packed sequences, each of which is taken to be that long
    keys = key[-2] if longest is None else hint(longest)
    mask = argument(node, 4) if "flex" in str(node.target) else ()
    # A block mask's density is in its data. Most are causal.
    is_half = _named(node, "is_causal") or (mask and _NO_BLOCK_MASK not in mask)
    return math.prod(query[:-1]) * keys * (query[-1] + values[-1]) * (1 if is_half else 2)


def _convolution(node: fx.Node) -> int:
    positions = _sizes(node.args[0] if _named(node, "transposed") else node)
    return 2 * math.prod(positions) * math.prod(_sizes(node.args[1])[1:])


def _bilinear(node: fx.Node) -> int:
    return 2 * _sizes(node.args[0])[0] * math.prod(_sizes(node.args[1]))


def _registered(node: fx.Node) -> int:
    """By the formula that torch's flop counter has for the op, if any."""
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    return hint(formula(*args, **kwargs, out_val=value(node))) if formula else 0


@dataclass(frozen=True)
class _Kind:
    words: tuple[str, ...]  # one of which is in the op's name
    reason: str
    flops: Callable[[fx.Node], int] = _registered
    backward: float = 2  # its arithmetic over forward's
    rates: tuple[float, float] = (1, 1)  # of forward and backward, over a matmul's in bf16


_KINDS = (
    _Kind(("scaled_dot_product", "flex_attention", "varlen_attn"), "fused attention", _attention, 2.5, (0.82, 0.6)),
    _Kind(("flash_attn", "flash_attention"), "fused attention"),
    _Kind(("grouped_mm",), "grouped matmul: only torch's own, on bf16 weights, is converted"),
    _Kind(("convolution",), "convolution", _convolution),
    _Kind(("_trilinear",), "bilinear layer", _bilinear),
    _Kind(("_rnn", "lstm", "gru_cell"), "recurrent layer, as one op"),
    _Kind(("_scaled_mm", "_int_mm", "pack_mm"), "it is quantised already"),
    _Kind(("addbmm", "cdist", "linalg_", "transformer_encoder", "multi_head"), "its matmuls are inside one op"),
)
_CUSTOM = _Kind((), "custom op: any matmuls inside it cannot be seen")
_TORCHS_OWN = ("aten", "prims", "inductor", "_c10d_functional", "_dtensor", "fsdp", "rngprims", "streams")


def _kind(node: fx.Node) -> _Kind | None:
    namespace = getattr(node.target, "namespace", None)
    if node.op != "call_function" or namespace in (None, ops.library.ns) or op(node) == "_grouped_mm":
        return None
    known = next((kind for kind in _KINDS if any(word in str(node.target) for word in kind.words)), None)
    is_custom = isinstance(node.target, torch._ops.OpOverload) and namespace not in _TORCHS_OWN
    matrices = sum(is_tensor(source) and len(shape(source)) >= 2 for source in node.all_input_nodes)
    return known or (_CUSTOM if is_custom and matrices >= 2 else None)


def describe_other(graph: fx.Graph, target_of: Callable[[torch.device], Target | None]) -> list[OpRecord]:
    """One record for each forward op, with its backward's arithmetic if the graph has that too."""
    found = [(node, kind) for node in graph.nodes if (kind := _kind(node))]
    trained = {(kind, node.meta.get("seq_nr")) for node, kind in found if is_backward(node)}
    records = []
    for node, kind in found:
        if not is_backward(node):
            forward = kind.flops(node)
            backward = kind.backward * forward * ((kind, node.meta.get("seq_nr")) in trained)
            target = next((target_of(value(each).device) for each in node.all_input_nodes if is_tensor(each)), None)
            note = node.meta.get(NOTE, Note(""))
            as_matmul = forward / kind.rates[0] + backward / kind.rates[1]
            seconds = estimate.of_other(as_matmul, target, note.gains, note.saved)
            reason = ": ".join(filter(None, (kind.reason, note.reason)))
            records.append(OpRecord(module_name(node), str(node.target), reason, int(forward + backward), seconds))
    return records
