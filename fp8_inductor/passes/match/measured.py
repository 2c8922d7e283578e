"""Finds a cast under its own rows' measured scales: `cast(x, scale_for(amax(abs(x))))`."""

from typing import NamedTuple

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.passes.graph.nodes import CONVERT, argument, aten, first_input, reduced_dims, shape, value


class Measured(NamedTuple):
    source: fx.Node
    peak: fx.Node
    scale: fx.Node


def measured_rows(cast: fx.Node) -> Measured | None:
    if cast.target is not ops.cast or len(shape(cast)) != 2 or (scale := argument(cast, 1)).target is not ops.scale_for:
        return None
    source, peak = first_input(cast), first_input(scale)
    if peak.target is not aten.amax.default or reduced_dims(peak) != (-1,):
        return None
    magnitude = first_input(peak)
    x = first_input(magnitude) if magnitude.target is aten.abs.default else None
    is_widened = x is not None and x.target is CONVERT and value(x).dtype == torch.float32 and first_input(x) is source
    return Measured(source, peak, scale) if x is source or is_widened else None
