"""A stored weight in a `state_dict`.

Format 1 had the bytes as uint8, row scales only, and no key under the weight's own name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3, Block, scale_shape

FORMAT = 2
PARTS = ("_fp8", "_scale", "_format")  # what follows the weight's name in each key
DTYPE_MARKER = "stored_dtype"  # an empty parameter that some models get, and that no checkpoint needs
_BYTES = {1: torch.uint8, 2: E4M3}  # by format
BLOCKS: tuple[Block, ...] = ("row", "block")


def block_of(scale: Sequence[int], data: Sequence[int]) -> Block | None:
    """From the two shapes, which is all that a checkpoint has to tell it by."""
    return next((block for block in BLOCKS if tuple(scale) == scale_shape(data, block)), None)


def are_valid(scales: Tensor) -> bool:
    return scales.is_meta or bool((scales.isfinite() & (scales >= 0)).all())


def has_plain_weight(state_dict: Mapping[str, Any], key: str) -> bool:
    return key in state_dict and torch.as_tensor(state_dict[key]).numel() > 0


def own_keys(state_dict: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The parts of the weight called `key`. `save_pretrained` writes the bytes under that very key."""
    parts = {key + part: state_dict[key + part] for part in ("", *PARTS) if key + part in state_dict}
    if key + "_fp8" in parts:
        parts.pop(key, None)
    elif key + "_scale" in parts and getattr(parts.get(key), "dtype", None) == E4M3:
        parts |= {key + "_fp8": parts.pop(key), key + "_scale": parts[key + "_scale"].float()}
        parts[key + "_format"] = torch.tensor(FORMAT)
    return parts


def checkpoint_problem(state_dict: Mapping[str, Any], key: str, shape: Sequence[int]) -> str:
    """Why the weight called `key` must load nothing. Bytes under another checkpoint's scales are silently wrong."""
    state_dict = own_keys(state_dict, key)
    if has_plain_weight(state_dict, key):
        if state_dict[key].dtype == E4M3:
            return f"{key} is in FP8 and has no {key}_scale. fp8_inductor.from_pretrained reads published models."
        return (
            f"{key} is a plain weight, but that layer is stored in FP8: "
            "load a plain checkpoint before calling quantize_weights."
        )
    keys = [key + part for part in PARTS]
    absent = [each for each in keys if each not in state_dict]
    if absent == keys:
        return ""
    version = FORMAT if keys[-1] in absent else torch.as_tensor(state_dict[keys[-1]], device="cpu").tolist()
    if version not in list(_BYTES):
        return f"{keys[-1]} is {version}, but this version of fp8_inductor reads only formats 1 to {FORMAT}."
    if absent:
        return f"{', '.join(keys)} must be loaded together, but the checkpoint has no {absent[0]}."
    data, scale = (torch.as_tensor(state_dict[each]) for each in keys[:2])
    if (data.dtype, data.shape) != (_BYTES[version], tuple(shape)):
        return f"{keys[0]} must be {_BYTES[version]} {list(shape)}, but is {data.dtype} {list(data.shape)}."
    if scale.dtype != torch.float32 or block_of(scale.shape, shape) is None:
        wanted = " or ".join(str(list(scale_shape(shape, block))) for block in BLOCKS)
        return f"{keys[1]} must be torch.float32 {wanted}, but is {scale.dtype} {list(scale.shape)}."
    return "" if are_valid(scale) else f"{keys[1]} holds NaN, infinity or a negative number."
