"""Keys and values that were repeated for each query head, which a fused kernel without a mask takes as they were."""

from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.passes.graph.nodes import HALVES, argument, same
from fp8_inductor.passes.masks.replay import example, is_plain

_RESHAPES = ("reshape", "view", "flatten", "contiguous")
_ONLY_READ = (*_RESHAPES, "expand", "getitem", "unsqueeze", "transpose", "permute", "repeat_interleave", "size", "to")


def called(node: Any) -> str:
    """The name of a method, or of one of torch's or Python's own functions."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    is_own = getattr(node.target, "__module__", None) in ("torch", "_operator")
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "") * is_own


def _has_shape(node: Any, sizes: tuple[Any, ...]) -> bool:
    tensor = example(node)
    return is_plain(tensor) and tensor.dim() == len(sizes) and all(map(same, tensor.shape, sizes))


def _is_unchanged(source: fx.Node, repeated: fx.Node, attention: fx.Node) -> bool:
    """Whether reading the source at the attention, and again in backward, is the same as reading the copy."""
    tensors = example(source), example(repeated)
    if any(tensor.is_inference() or tensor._version for tensor in tensors):
        return False
    storages, node = {tensor.untyped_storage() for tensor in tensors}, source.next
    while node is not attention:  # Not every write counts towards a version.
        read = {example(each).untyped_storage() for each in node.all_input_nodes if is_plain(example(each))}
        if read & storages and called(node) not in _ONLY_READ and not _is_sizes_or_attention(node, attention):
            return False
        node = node.next
    return True


def _is_sizes_or_attention(node: fx.Node, attention: fx.Node) -> bool:
    return node.target is attention.target or isinstance(example(node), torch.SymInt | torch.Size)


def before_repeat(attention: fx.Node, repeated: fx.Node) -> fx.Node | None:
    """The tensor of [batch, heads, keys, width] or [batch, heads, 1, keys, width] that each head is a copy from."""
    if not is_plain(example(repeated)) or example(repeated).dim() != 4:
        return None
    (batch, heads, *rest), node = example(repeated).shape, repeated
    while called(node) in _RESHAPES and node.args:
        node = node.args[0]  # type: ignore[assignment]
    source: Any = node.args[0] if called(node) in ("expand", "repeat_interleave") and node.args else None
    if not is_plain(example(source)) or example(source).dim() < 4 or example(source).dtype != example(repeated).dtype:
        return None
    groups = example(source).size(1)
    if called(node) == "expand":
        fits = _has_shape(source, (batch, groups, 1, *rest)) and _has_shape(
            node, (batch, groups, heads // groups, *rest)
        )
    else:
        is_even = isinstance(argument(node, 1, "repeats"), int) and argument(node, 2, "dim") in (1, -3)
        fits = is_even and _has_shape(source, (batch, groups, *rest)) and _has_shape(node, (batch, heads, *rest))
    fits = fits and same(example(source).stride(-1), 1)
    return source if fits and _is_unchanged(source, repeated, attention) else None


def has_grouped_kernel(attention: fx.Node, query: Any, key: Any, value: Any) -> bool:
    """Whether flash attention takes it. Otherwise torch would spell grouped attention out, which is far slower."""
    width, has_dropout = query.size(-1), argument(attention, 4, "dropout_p", 0.0) != 0.0
    if query.is_cuda and not (torch.backends.cuda.flash_sdp_enabled() and _has_flash(query.device)):
        return False
    sizes = [(each.size(0), query.size(0)) for each in (key, value)] + [(value.size(-1), width)]
    sizes += [(each.size(1), query.size(1)) for each in (key, value)] + [(query.stride(-1), 1), (width % 8, 0)]
    # On some cards, backward takes no other width above 192.
    is_narrow = statically_known_true(width <= 192) or (same(width, 256) and not has_dropout)
    return example(attention).dtype in HALVES and is_narrow and all(same(*pair) for pair in sizes)


def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)
