"""Operands for the grouped ops. As a command, it builds their kernels for sm_90, which needs no GPU."""

import torch

from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.formats import E4M3, E5M2
from fp8_inductor.kernels.grouped import launch, staging

COUNTS = (0, 1, 127, 128, 129, 0, 64, 65, 700, 0)
SPARE = 37  # rows after the last group


def ends_of(counts):
    return torch.tensor(counts).cumsum(0).int()


def groups_of(counts):
    edges = [0, *ends_of(counts).tolist()]
    return [*map(slice, edges, edges[1:])]


def tokens(counts, width, dtype=E4M3, gathered=False):
    """Bytes, scales that are powers of 2 and far apart, and perhaps rows to gather. Spare rows are NaN."""
    used, length = sum(counts), sum(counts) + SPARE
    data, scale = reference.quantize_rows(torch.randn(length, width) * torch.rand(length, 1).mul(6).exp2(), dtype, True)
    data.view(torch.uint8)[used:], scale[used:] = 0x7F, float("nan")
    rows = torch.cat([torch.randint(used, (used,)), torch.arange(used, length)]) if gathered else None
    return data, scale, rows


def matmul(counts, width, depth, *, fast=True, operand=E4M3, gathered=False, bias=False, by_row=True):
    a, a_scale, rows = tokens(counts, depth, operand, gathered)
    b, b_scale = reference.quantize_rows(torch.randn(len(counts), width, depth))
    b_scale, b_block = (b_scale, "row") if by_row else (b_scale[:, :1], "tensor")
    added = 100 * torch.randn(len(counts), width).bfloat16() if bias else None
    return ops.GroupedMatmul(a, a_scale, b, b_scale, ends_of(counts), fast, "row", b_block, added, rows)


def weight_grad(counts, height, width, *, fast=False, operand=E4M3, gathered=False, dtype=torch.bfloat16):
    (a, a_scale, _), (b, b_scale, rows) = tokens(counts, height, operand), tokens(counts, width, gathered=gathered)
    return ops.GroupedWeightGrad(a, a_scale, b, b_scale, ends_of(counts), fast, None, rows, dtype)


def main():
    """The kernel with every feature, and the promoted one. A build that does not fit the card raises."""
    mm = matmul(COUNTS, 32, 32, operand=E5M2, gathered=True, bias=True)
    meta = ops.GroupedMatmul(*(each.to("meta") if torch.is_tensor(each) else each for each in mm))
    launch.matmul(meta, tiles_for(GroupedProblem.of(mm))[0])
    tile = tiles_for(GroupedProblem(8, (4096, 4096, 4096), True, False))[0]
    launch.staged_product(staging.Staged(meta.b, meta.b, meta.a_scale, meta.ends), torch.float32, False, tile)


if __name__ == "__main__":
    main()
