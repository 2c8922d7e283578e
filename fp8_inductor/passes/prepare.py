"""The rewrites of Dynamo's own graph, which must come before autograd traces it."""

from torch import fx

from fp8_inductor.options import Options
from fp8_inductor.passes.graph.adapters import split_adapters
from fp8_inductor.passes.graph.fused_layers import open_fused_layers
from fp8_inductor.passes.graph.inputs import describe_inputs
from fp8_inductor.passes.masks.dropping import drop_masks
from fp8_inductor.reporting.records import GraphRecord


def prepare(module: fx.GraphModule, options: Options) -> GraphRecord:
    """Returns what the report is to say of them."""
    record = GraphRecord()
    drop_masks(module, describe_inputs(module), options, record)  # first, while every node has its example value
    open_fused_layers(module)
    split_adapters(module)
    return record
