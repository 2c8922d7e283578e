"""Launches our grouped matmuls. On meta tensors it only builds them."""

import torch
from torch import Tensor

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.grouped import staging
from fp8_inductor.kernels.launch import gluon
from fp8_inductor.kernels.ops import GroupedMatmul, GroupedWeightGrad, sorted_rows


def _constants(tile: Tile, fast: bool) -> tuple[int, ...]:
    return tile.m, tile.n, tile.stages, not fast


def dense(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _per_row(scale: Tensor, length: int) -> Tensor:
    return (scale if scale.size(0) == length else scale.expand(length, 1)).contiguous()


def matmul(mm: GroupedMatmul, tile: Tile) -> Tensor:
    from fp8_inductor.kernels.grouped.producers import fp8_grouped_mm  # which needs Gluon

    (groups, width, depth), length = mm.b.shape, sorted_rows(mm)
    out = mm.a.new_empty((length, width), dtype=mm.dtype)
    aligned = dense(mm.a), dense(mm.b), out
    small = _per_row(mm.a_scale, length), *map(_dense_or_none, (mm.b_scale, mm.ends, mm.bias, mm.a_rows))
    counts, constants = (groups, length, mm.a.size(0), tile.swizzle), (mm.b_block == "row", *_constants(tile, mm.fast))
    gluon.launch(fp8_grouped_mm, gluon.Arguments(aligned, small, counts, (width, depth), constants))
    return out


def stage(mm: GroupedWeightGrad) -> staging.Staged:
    a = mm.a.contiguous(), _per_row(mm.a_scale, sorted_rows(mm)), _dense_or_none(mm.a_rows)
    b = mm.b.contiguous(), _per_row(mm.b_scale, sorted_rows(mm)), _dense_or_none(mm.b_rows)
    return staging.stage(*a, *b, mm.ends.contiguous())


def staged_product(staged: staging.Staged, dtype: torch.dtype, fast: bool, tile: Tile) -> Tensor:
    """It uses up the schedule's counter."""
    from fp8_inductor.kernels.grouped.producers import fp8_grouped_wgrad

    groups, (blocks, height, _), width = staged.scale.size(0), staged.a.shape, staged.b.size(1)
    out = staged.a.new_empty((groups, height, width), dtype=dtype)
    aligned, small, counts = (staged.a, staged.b, out), staged[2:], (groups, blocks, tile.swizzle)
    gluon.launch(fp8_grouped_wgrad, gluon.Arguments(aligned, small, counts, (height, width), _constants(tile, fast)))
    return out


def weight_grad(mm: GroupedWeightGrad, tile: Tile) -> Tensor:
    return staged_product(stage(mm), mm.dtype, mm.fast, tile)
