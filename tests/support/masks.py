"""Runs only the rewrite of masks, so that what is left of Dynamo's graph can be compared with eager mode."""

import torch
import torch.nn.functional as F

from fp8_inductor.options import Options
from fp8_inductor.passes.prepare import prepare


class Dropping:
    """A backend. It keeps each graph's records, and the arguments of its attention."""

    def __init__(self):
        self.graphs, self.calls = [], []

    def __call__(self, module, _):
        self.graphs.append(prepare(module, Options(strict=True)).masks)
        nodes = [node for part in module.modules() if hasattr(part, "graph") for node in part.graph.nodes]
        self.calls = [node.kwargs for node in nodes if node.target is F.scaled_dot_product_attention]
        return module

    @property
    def masks(self):
        return self.graphs[-1]

    @property
    def outcomes(self):
        return [row.form or row.reason for row in self.masks]


def operands(length=24, keys=None, groups=4, width=16, dtype=torch.float32):
    keys = keys or length
    return torch.randn(2, 4, length, width, dtype=dtype), *torch.randn(2, 2, groups, keys, width, dtype=dtype).clone()


def with_dynamic_length(tensors, **limits):
    for tensor in tensors:
        torch._dynamo.mark_dynamic(tensor, 2, **limits)
    return tensors
