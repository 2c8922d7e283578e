"""The run-time quantities that bounds are made of."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from fp8_inductor.passes.graph.builder import Builder, as_fp32
from fp8_inductor.passes.graph.nodes import aten, value

Kind = Literal[
    "max", "row_max", "row_norm", "max_row_norm", "max_col_norm", "max_scaled_row_norm", "max_scaled_col_norm", "value"
]


@dataclass(frozen=True)
class Leaf:
    """A measurement of `node`.

    - `max`: the largest magnitude. `row_max`: that of each row.
    - `row_norm`: each row's 2-norm.
    - `max_row_norm`, `max_col_norm`: the largest 2-norm over the last dim, or over the one before it.
    - `max_scaled_row_norm`, `max_scaled_col_norm`: the same, after multiplying by the vector `gain` along that dim.
    - `value`: the node itself, which is positive and has one element per row.
    """

    node: fx.Node
    kind: Kind
    gain: fx.Node | None = None

    @property
    def per_row(self) -> bool:
        return self.kind in ("row_max", "row_norm", "value")

    def emit(self, build: Builder) -> fx.Node:
        """The measurement in fp32, of shape `[*node.shape[:-1], 1]` if it is per row, else `[]`."""
        values = as_fp32(build, self.node)
        if self.kind == "value":
            return values
        dim = -2 if "col" in self.kind else -1
        if self.gain is not None:
            gain = as_fp32(build, self.gain)
            values = build(aten.mul.Tensor, values, gain if dim == -1 else build(aten.unsqueeze.default, gain, 1))
        result = build(aten.abs.default, values)
        if self.kind == "row_max":
            return build(aten.amax.default, result, [-1], True)
        if self.kind != "max":
            result = _norm(build, result, dim)
        rank = value(result).ndim
        return result if self.per_row or not rank else build(aten.amax.default, result, list(range(rank)))


def _norm(build: Builder, magnitudes: fx.Node, dim: int) -> fx.Node:
    """Squares overflow and underflow fp32, so they are taken relative to the largest element."""
    largest = build(aten.amax.default, magnitudes, [dim], True)
    unit = build(aten.clamp_min.default, largest, torch.finfo(torch.float32).smallest_normal)
    ratios = build(aten.div.Tensor, magnitudes, unit)
    total = build(aten.sum.dim_IntList, build(aten.mul.Tensor, ratios, ratios), [dim], True)
    return build(aten.mul.Tensor, build(aten.sqrt.default, total), unit)
