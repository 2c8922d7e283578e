"""The grouped ops in plain torch. Group i ends before row `ends[i]`, and rows after the last may hold anything."""

import torch
from torch import Tensor

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import Block


def gathered(q: Tensor, rows: Tensor | None) -> Tensor:
    return q if rows is None else q.view(torch.uint8)[rows].view(q.dtype)


def group_of_rows(ends: Tensor, length: int) -> Tensor:
    """Rows after the last group count as its own."""
    rows = torch.arange(length, dtype=ends.dtype, device=ends.device)
    return torch.bucketize(rows, ends.contiguous(), right=True).clamp_max(ends.size(0) - 1)


def _groups(ends: Tensor) -> list[slice]:
    edges = [0, *ends.tolist()]
    return [*map(slice, edges, edges[1:])]


def _rows_of(q: Tensor, rows: Tensor | None, group: slice) -> Tensor:
    return q[group] if rows is None else gathered(q, rows[group])


def grouped_scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool, a_block: Block, b_block: Block,
    bias: Tensor | None = None, a_rows: Tensor | None = None, dtype: torch.dtype = torch.bfloat16, kernel: str = "",
) -> Tensor:  # fmt: skip
    """`scaled_mm` of each group of rows with its own matrix of `b` and its own row of `bias`.

    With `a_rows`, row i is `a[a_rows[i]]`, still under `a_scale[i]`. The result's rows after the last group are
    undefined, as in torch's own grouped matmul. `kernel` is for a GPU.
    """
    out = a.new_zeros(((a if a_rows is None else a_rows).size(0), b.size(1)), dtype=dtype)
    a_scale = a_scale.expand(out.size(0), 1)
    for number, group in enumerate(_groups(ends)):
        operands = _rows_of(a, a_rows, group), a_scale[group], b[number], b_scale[number]
        out[group] = reference.scaled_mm(*operands, None if bias is None else bias[number], dtype, fast, "row", b_block)
    return out


def grouped_weight_grad(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool,
    a_rows: Tensor | None = None, b_rows: Tensor | None = None, dtype: torch.dtype = torch.bfloat16, kernel: str = "",
) -> Tensor:  # fmt: skip
    """(a x a_scale).T @ (b x b_scale) for each group of rows, and zeros for an empty one.

    Each group's bytes first move to a common scale of its own, so no expert's gradient depends on another's tokens.
    """
    out = a.new_zeros((ends.size(0), a.size(1), b.size(1)), dtype=dtype)
    length = (a if a_rows is None else a_rows).size(0)
    a_scale, b_scale = a_scale.expand(length, 1), b_scale.expand(length, 1)
    for number, group in enumerate(_groups(ends)):
        if group.start < min(group.stop, length):
            b_factor, one, a_factor, top = reference.align(b_scale[group], [a_scale[group]])
            left = reference.transpose(reference.rescale(_rows_of(a, a_rows, group), a_factor))
            right = reference.transpose(reference.rescale(_rows_of(b, b_rows, group), b_factor))
            out[number] = reference.scaled_mm(left, top, right, one, None, dtype, fast, "tensor", "tensor")
    return out
