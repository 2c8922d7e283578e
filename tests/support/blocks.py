"""Stored weights under block scales, made without the package's own arithmetic."""

import torch
import torch.nn.functional as F

import fp8_inductor

BLOCK, E4M3 = 128, torch.float8_e4m3fn


def expanded(data, scale):
    """The real values in fp32, under scales for rows, blocks or the whole matrix."""
    scale, (rows, columns) = scale.float(), data.shape[-2:]
    if scale.numel() > 1 and scale.shape[-2:] != (rows, 1):
        down, across = (torch.arange(size, device=data.device) // BLOCK for size in (rows, columns))
        scale = scale[..., down, :][..., across]
    return data.float() * scale


def rounded_in_blocks(weight):
    """Bytes and scales. Each block's scale is off by a factor of its own, so that a misplaced one shows."""
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.float().abs(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    peak = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)).amax((-3, -1))
    spare = 1 + torch.arange(peak.numel(), device=peak.device).view_as(peak) * 0.7 % 3
    scale = peak.clamp_min(1e-30) * spare / 448
    return (weight.float() / expanded(torch.ones_like(weight), scale)).to(E4M3), scale


def store_in_blocks(model, **settings):
    plain = {key: held.detach().clone() for key, held in model.state_dict().items()}
    state = fp8_inductor.quantize_weights(model, **settings).state_dict()
    for key in [key.removesuffix("_fp8") for key in state if key.endswith("_fp8")]:
        state[key + "_fp8"], state[key + "_scale"] = rounded_in_blocks(plain[key])
    model.load_state_dict(state, assign=any(held.is_meta for held in plain.values()))
    return model
