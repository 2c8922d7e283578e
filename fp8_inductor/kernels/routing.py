"""The ops that move tokens to their experts and back, in plain torch. `ops` defines them."""

import torch
from torch import Tensor


def take_rows(x: Tensor, index: Tensor | None, order: Tensor | None = None) -> Tensor:
    """The rows `index` of a matrix, or all of them. Each index is in range. A kernel reads `x` from memory.

    `order` changes no value. It lists each of the result's rows once, with the copies of a row of `x` side by side:
    a kernel that works in that order finds all but the first in its cache.
    """
    return x.clone(memory_format=torch.contiguous_format) if index is None else x[index].contiguous()


def sum_rows(x: Tensor, index: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Row t is the sum of x[index[t, j]] * weights[t, j], taken in fp32. An index of -1 stands for a row of zeros."""
    terms = []
    for choice, rows in enumerate(index.unbind(1)):
        term = torch.where(rows[:, None] < 0, 0.0, x[rows.clamp_min(0)].float())
        terms.append(term if weights is None else term * weights[:, choice, None].float())
    return sum(terms[1:], terms[0]).to(dtype).contiguous()


def sum_runs(x: Tensor, ids: Tensor, count: int) -> Tensor:
    """Row e is the sum, taken in fp32, of the rows whose id is e or e - count. `ids` is sorted."""
    return x.new_zeros((count, x.size(1)), dtype=torch.float32).index_put((ids,), x.float(), True).to(x.dtype)


def join(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """Two matrices of one shape as one of twice the width: side by side, or with their columns in turn."""
    return torch.stack([first.float(), second.float()], -1 if interleaved else -2).flatten(-2).to(first.dtype)
