"""Spells out transformers' own grouped matmul, a loop on the host that it calls for weights that are not bf16."""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_inductor.kernels.formats import ALIGNMENT

_FALLBACK = "transformers.grouped_mm_fallback"


def _has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9))


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Under bf16 autocast, it runs in bf16 as any other matmul does. Rows after the last group stay zeros."""
    where = input.device
    narrows = torch.is_autocast_enabled(where.type) and torch.get_autocast_dtype(where.type) == torch.bfloat16
    fits = offs.dtype == torch.int32 and not any(size % ALIGNMENT for size in weight.shape[1:])
    if not (narrows and fits and weight.dtype == torch.float32 and _has_grouped_mm(where)):
        return torch.ops.transformers.grouped_mm_fallback(input, weight, offs)  # type: ignore[no-any-return]
    unused = (torch.arange(input.size(0), device=where) >= offs[-1])[:, None]
    product = F.grouped_mm(input.bfloat16().masked_fill(unused, 0).contiguous(), weight.bfloat16(), offs=offs)
    return product.masked_fill(unused, 0).to(input.dtype)


def open_fallback_experts(module: fx.GraphModule) -> None:
    """In Dynamo's graph, so that autograd's tracing sees grouped matmuls."""
    for node in module.graph.nodes:
        if node.op == "call_function" and str(node.target).removesuffix(".default") == _FALLBACK:
            node.target = _grouped_mm
            module.recompile()
