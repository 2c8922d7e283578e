"""Decides which fused attention runs in 8 bits: what the kernel cannot take, and what it would not speed up."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.attention import probe, reference
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.attention.producers import DTYPES
from fp8_inductor.kernels.cards.targets import Target, card_of
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import is_subgraph
from fp8_inductor.passes.graph.nodes import Size, depends_on_data, extent, hint, is_tensor, op, same, shape, value
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.passes.match.attention import FusedAttention, RowCast, match_fused_attention, match_row_cast
from fp8_inductor.passes.plan import attention_cost
from fp8_inductor.passes.plan.devices import device_obstacle, target_for
from fp8_inductor.passes.plan.lengths import has_promised_range

OPTION = "fp8.attention"
_LENGTHS = [2**power * step for power in range(6, 16) for step in (2, 3)]  # at which dynamic graphs may be split


@dataclass
class AttentionDecision:
    found: FusedAttention
    reason: str  # why it would stay as it is even under the option, or ""
    skipped_by: list[str]  # patterns of fp8.skip
    converts: bool = False
    seconds: tuple[float, float] | None = None  # as it is and in 8 bits, at the example's sizes
    cast: RowCast | None = None  # that the kernel does itself
    scope: str = ""  # a note on which lengths the graph serves
    saved: float = 0.0  # seconds, by our kernels for Q and K


def sizes_of(found: FusedAttention) -> Sizes:
    batch, heads, queries, width = shape(found.query)
    return Sizes(batch, heads, shape(found.key)[1], queries, shape(found.key)[2], width)


def _unsupported(found: FusedAttention) -> str:
    operands = found.query, found.key, found.value
    if found.has_other_uses:
        return "a gradient goes through it, or its sums are used"
    if found.mask is not None:
        return "it has a mask or a bias"
    if found.dropout:
        return "it has dropout"
    if any(len(shape(each)) != 4 or value(each).dtype not in DTYPES for each in operands):
        return "its operands are not 4-d, in bf16, fp16 or fp32"
    if any(depends_on_data(size) or hint(size) == 0 for each in operands for size in shape(each)):
        return "its operands are empty, or their sizes depend on data"
    sizes, widths = sizes_of(found), [extent(shape(each)[-1]) for each in operands]
    if not all(isinstance(width, int) for width in widths):
        return "its heads' width is dynamic"
    if len(set(widths)) > 1 or widths[0] not in reference.WIDTHS:
        return f"its heads are {' and '.join(map(str, dict.fromkeys(widths)))} wide, and the kernel takes 64 or 128"
    are_paired = all(map(same, shape(found.key), shape(found.value))) and same(sizes.batch, shape(found.key)[0])
    if not are_paired or hint(sizes.heads) % hint(sizes.key_heads):
        return "its keys and values are broadcast"
    if found.scale is not None and not (isinstance(found.scale, int | float) and 0 < found.scale < math.inf):
        return "its scale is not a positive constant"
    if found.causal and op(found.node) == "_scaled_dot_product_flash_attention" and not same(sizes.queries, sizes.keys):
        return "its causal mask ends at the last key"
    return ""


def _skipping(found: FusedAttention, options: Options) -> list[str]:
    return [pattern for pattern in options.skip if matches(pattern, module_name(found.node))]


def _unavailable(found: FusedAttention, target: Target | None, options: Options) -> str:
    graph, device = found.node.graph, value(found.query).device
    if is_subgraph(graph):
        return "it is inside a higher-order op, such as cond"
    if patterns := _skipping(found, options):
        return f"matches {patterns[0]!r} in fp8.skip"
    if "forward" not in options.roles:
        return "fp8.roles leaves out forward"
    has_gpu = any(is_tensor(node) and value(node).is_cuda for node in graph.find_nodes(op="placeholder"))
    if obstacle := device_obstacle(device, target, has_gpu):
        return obstacle
    if others := [card.name for card in (card_of(device), target) if card and not card.is_hopper]:
        return f"the kernel is for Hopper, not the {others[0]}"
    if options.kernels != "auto":
        return "our own kernels are not in use"
    return "cpp_wrapper cannot launch the kernel" if target and inductor_config.cpp_wrapper else ""


def _is_dynamic(size: Size) -> bool:
    return not isinstance(extent(size), int)


def _pays(found: FusedAttention, target: Target, may_guard: bool) -> tuple[bool, str]:
    """A graph with dynamic lengths is split in two at the length from which it pays, as `lengths` does for linears."""
    sizes, itemsize = sizes_of(found), value(found.query).dtype.itemsize
    example, replayed = Sizes(*map(hint, sizes)), bool(inductor_config.triton.cudagraphs)
    dynamic = {name: size for name in ("queries", "keys") if _is_dynamic(size := getattr(sizes, name))}

    def pays_at(held: Sizes) -> bool:
        return attention_cost.pays(held, found.causal, itemsize, target, replayed)

    if not dynamic or not may_guard:
        return pays_at(example), ""
    # No example's batch enters here, so that every compile of a function splits at the same length.
    least = example._replace(batch=1) if _is_dynamic(sizes.batch) else example
    split = next((n for n in _LENGTHS if pays_at(least._replace(**dict.fromkeys(dynamic, n)))), None)
    if split is None or any(has_promised_range(size.node.shape_env) for size in dynamic.values()):
        return split is not None, ""
    if all(bool(size >= split) for size in dynamic.values()):
        return True, ""
    return False, f"A graph's attention serves only fewer than {split} tokens. Longer ones get a graph of their own."


def _decide(found: FusedAttention, options: Options) -> AttentionDecision:
    device = value(found.query).device
    target = target_for(device, options)
    reason = _unsupported(found) or _unavailable(found, target, options)
    decision = AttentionDecision(found, reason, _skipping(found, options) if options.attention else [])
    if decision.reason:
        return decision
    if target:
        example, itemsize = Sizes(*map(hint, sizes_of(found))), value(found.query).dtype.itemsize
        decision.seconds = attention_cost.seconds(example, found.causal, itemsize, target)
        pays, decision.scope = (True, "") if options.force else _pays(found, target, may_guard=options.attention)
        decision.reason = "" if pays else "8 bits would be no faster"
    if options.attention and not decision.reason and device.type == "cuda" and not probe.works(device):
        decision.reason = "the kernel does not work with this Triton"
    decision.converts = options.attention and not decision.reason
    if decision.converts and options.scaling == "auto":
        decision.cast = match_row_cast(found)
    return decision


def plan_attention(graph: fx.Graph, options: Options) -> list[AttentionDecision]:
    return [_decide(found, options) for found in match_fused_attention(graph)]
