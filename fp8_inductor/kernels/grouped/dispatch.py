"""The grouped ops on a GPU. Their `kernel` argument is "library" or a tile, and empty where nothing was chosen."""

import functools
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.grouped import launch, library, probe, reference
from fp8_inductor.kernels.matmul import outside_graphs


def kernel_name(tile: Tile | None) -> str:
    return ",".join(map(str, astuple(tile)[:6])) if tile else "library"


@functools.cache
def _parsed(name: str) -> Tile:
    m, n, k, stages, warps, swizzle = map(int, name.split(","))
    return Tile(m, n, k, stages, warps, swizzle)


@functools.cache
def _is_hopper(where: torch.device) -> bool:
    return torch.cuda.get_device_capability(where)[0] == 9


def _tile(mm: ops.GroupedMatmul | ops.GroupedWeightGrad) -> Tile | None:
    """None where our kernels are not to run, as on another card than the one that `fp8.target` planned for."""
    if mm.kernel == "library" or not _is_hopper(mm.a.device) or not ops.sorted_rows(mm):
        return None
    if mm.kernel:
        return _parsed(mm.kernel)
    return tiles_for(GroupedProblem.of(mm))[0] if probe.works(mm.a.device) else None


def _matmul(*args: Any) -> Tensor:
    mm = ops.GroupedMatmul(*args)
    if mm.b_block == "block" and _is_hopper(mm.a.device) and ops.sorted_rows(mm):
        return outside_graphs.in_blocks(mm)
    if mm.b_block != "block" and (tile := _tile(mm)):
        with torch.cuda.device(mm.a.device):
            return launch.matmul(mm, tile)
    takes = _is_hopper(mm.a.device) and ops.sorted_rows(mm) and library.takes(mm)
    return library.matmul(mm) if takes else reference.grouped_scaled_mm(*mm)


def _weight_grad(*args: Any) -> Tensor:
    mm = ops.GroupedWeightGrad(*args)
    if tile := _tile(mm):
        with torch.cuda.device(mm.a.device):
            return launch.weight_grad(mm, tile)
    return reference.grouped_weight_grad(*mm)


ops.library.impl("grouped_scaled_mm", _matmul, "CUDA")
ops.library.impl("grouped_weight_grad", _weight_grad, "CUDA")
