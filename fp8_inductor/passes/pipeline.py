"""The stages, as the three hooks that Inductor calls for one of Dynamo's graphs."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from fp8_inductor.kernels.cards.targets import card_of
from fp8_inductor.options import Options
from fp8_inductor.passes.driver import Driver, Observer
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.hooks import install
from fp8_inductor.passes.lower.chunks import chunk_heads
from fp8_inductor.passes.lower.layouts import part_cudnn_plans, pin_layouts
from fp8_inductor.passes.lower.portable import spell_out
from fp8_inductor.passes.lower.shared_keys import share_keys
from fp8_inductor.passes.rewrite.batched import BatchedMatmuls
from fp8_inductor.passes.rewrite.grouped import GroupedMatmuls
from fp8_inductor.passes.rewrite.head import Heads
from fp8_inductor.passes.rewrite.linear import Linears
from fp8_inductor.passes.rewrite.picked import PickedExperts

# In the order in which they run. A `late` one waits for Inductor's own joint passes.
CONVERSIONS = (Heads(), PickedExperts(), Linears(), GroupedMatmuls(), BatchedMatmuls())


class Pipeline:
    """Fills `record` as it goes. On a hit in Inductor's caches it does not run."""

    def __init__(self, options: Options, inputs: Sequence[Input], observers: Sequence[Observer] = ()) -> None:
        self.driver = Driver(options, inputs, observers)
        self.options, self.record = options, self.driver.record
        self.portable = False  # leave out all that needs Inductor's lowering interface
        self.fuses_routing = True

    def hooks(self, key: str, inductor: dict[str, Any]) -> dict[str, Any]:
        return install(key, inductor, self.before_joint_passes, self.after_joint_passes, self.after_partitioning)

    def before_joint_passes(self, graph: fx.Graph) -> None:
        self.driver.begin(graph)
        self.driver.convert(graph, [each for each in CONVERSIONS if not each.late])
        if self.fuses_routing:
            self.driver.fuse_routing(graph)

    def after_joint_passes(self, graph: fx.Graph) -> None:
        self.driver.convert(graph, [each for each in CONVERSIONS if each.late])
        self.driver.convert_attention(graph)
        share_keys(graph)
        chunk_heads(graph, self.driver.target_of)
        self.driver.choose_kernels(graph)
        self.driver.list_other_work(graph)

    def after_partitioning(self, graph: fx.Graph) -> None:
        pin_layouts(graph)
        part_cudnn_plans(graph)
        if self.portable:
            spell_out(graph)
            return
        # Imported here, so that a torch without the private names that it needs fails where there is a way out.
        from fp8_inductor.passes.lower.fuse import fuse

        fuse(graph, card_of, self.options.picker())
