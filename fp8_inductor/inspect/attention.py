"""Attention on fake CPU tensors, traced as a GPU would run it."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

aten = torch.ops.aten


def _as_on_a_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Tensor:
    """The CPU spells attention out as matmuls with dropout, a learnt mask, or values narrower than keys."""
    plain = functools.partial(
        F.scaled_dot_product_attention, query, key, value, attn_mask, dropout_p, is_causal, **rest
    )
    if attn_mask is not None and attn_mask.stride(-1) != 1:  # No fused kernel of a GPU takes such a mask.
        with sdpa_kernel(SDPBackend.MATH):
            return plain()
    general = (attn_mask is not None and attn_mask.requires_grad) or value.size(-1) != key.size(-1)
    if not (dropout_p or general) or not query.is_cpu or query.dim() != 4 or (general and query.size(1) != key.size(1)):
        return plain()
    # Neither fused op could run here, but both can be traced.
    mask = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:-1], key.size(-2))
    if general:
        fused = functools.partial(aten._scaled_dot_product_efficient_attention, query, key, value, mask, True)
    else:
        fused = functools.partial(aten._scaled_dot_product_flash_attention_for_cpu, query, key, value, attn_mask=mask)
    return fused(dropout_p, is_causal, scale=rest.get("scale"))[0]  # type: ignore[no-any-return]


def fuse_as_on_a_gpu(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _as_on_a_gpu
    module.recompile()


def flex_on_any_device() -> contextlib.AbstractContextManager[Any]:
    """Flex attention refuses to train on a CPU, though it can be traced there."""
    return mock.patch.object(flex_attention, "_validate_device", lambda *_: None, create=True)
