"""A stored layer in a `state_dict`."""

from typing import Any

import torch
from torch import nn

FORMAT = 1
BUFFERS = {"weight_fp8": torch.uint8, "weight_scale": torch.float32}


def checkpoint_problem(layer: nn.Module, state_dict: dict[str, Any], prefix: str) -> str:
    """Why this layer must load nothing. Bytes under another checkpoint's scales would be silently wrong."""
    if prefix + "weight" in state_dict:
        return (
            f"{prefix}weight is a plain weight, but that layer is stored in FP8: "
            "load a plain checkpoint before calling quantize_weights."
        )
    keys = [prefix + name for name in (*BUFFERS, "weight_format")]
    absent = [key for key in keys if key not in state_dict]
    if absent == keys:
        return ""
    if keys[-1] not in absent and (found := torch.as_tensor(state_dict[keys[-1]]).tolist()) != FORMAT:
        return f"{keys[-1]} is {found}, but this version of fp8_inductor reads only format {FORMAT}."
    if absent:
        return f"{', '.join(keys)} must be loaded together, but the checkpoint has no {absent[0]}."
    for name, dtype in BUFFERS.items():
        given, shape = torch.as_tensor(state_dict[prefix + name]), getattr(layer, name).shape
        if (given.dtype, given.shape) != (dtype, shape):
            return f"{prefix}{name} must be {dtype} {list(shape)}, but is {given.dtype} {list(given.shape)}."
    return ""
