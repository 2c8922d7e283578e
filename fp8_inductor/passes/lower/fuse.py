"""Replaces our ops, and the regions around them, with kernels. It runs on the forward and backward graphs apart.

    before                                                after
    y = layer_norm(x + r)                                 s, q, x + r, mean, rstd = fp8_rows(x, r, gamma, beta)
    s = scale_for(amax(abs(y))); q = cast(y, s)
    z = scaled_mm(q, s, ...)                              z = the template or the library

What no kernel of ours takes is spelt out as its twin, for Inductor to fuse as it can.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import fx

from fp8_inductor.internals import stable_topological_sort
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS, Picker, Shape
from fp8_inductor.kernels.cast import align, largest_scale, rowwise, tiled
from fp8_inductor.kernels.codegen.program import Launcher
from fp8_inductor.kernels.launch.inductor import InductorLauncher, as_lowering, dense, in_memory
from fp8_inductor.kernels.matmul import epilogue, lowering, probe, streaming, summed, warp_specialized
from fp8_inductor.passes.graph.builder import RULE, fake_mode, value
from fp8_inductor.passes.graph.nodes import first_input, hint, shape
from fp8_inductor.passes.lower.portable import inline
from fp8_inductor.passes.lower.regions import SEEDS, Region, RegionFinder, result_of
from fp8_inductor.passes.lower.translate import extent, translate
from fp8_inductor.passes.rewrite.joining import SUM_RULE

Kernel = Callable[[Sequence[Any], Launcher], list[Any]]
_WEIGHT_STEPS = 8
_GAP = 1 << 20  # between ranks, so that a new node seldom has to push its users along


def _kernel_target(kernel: Kernel, example: Sequence[Any], target: Target, packed: Iterable[int] = ()) -> Any:
    """A node's target that launches `kernel`. `packed` lists the inputs that it needs contiguous."""
    packed = frozenset(packed)

    def fp8_kernel(*inputs: Any) -> list[Any]:
        tensors = [dense(tensor) if i in packed else in_memory(tensor) for i, tensor in enumerate(inputs)]
        return kernel(tensors, InductorLauncher(example[0].device, target))

    fp8_kernel.kernel = kernel  # type: ignore[attr-defined]
    return as_lowering(fp8_kernel, example)


def _kernel_for(region: Region) -> tuple[Kernel, list[fx.Node], list[int]]:
    program, inputs = translate(region)
    packed = [index for dot in program.values("dot") for index in dot.detail]
    stacks = [load.detail for load in program.values("load") if load.detail[-1].top]
    packed += [source.index for sources in stacks for source in sources]
    if region.kind == "tiles":
        turned = [first_input(node) for node in region.stored if node.target is ops.transpose]
        height = extent(shape(turned[0])[-2]) if turned else program.rows
        return functools.partial(tiled.run, program, height=height), inputs, packed
    return functools.partial(rowwise.run if region.kind == "rows" else epilogue.run, program), inputs, packed


def _example(matmul: fx.Node) -> Shape:
    return hint(shape(matmul)[-2]), hint(shape(matmul)[-1]), hint(shape(first_input(matmul))[-1])


def _terms(node: fx.Node) -> list[fx.Node]:
    return (
        [term for each in node.all_input_nodes for term in _terms(each)] if node.meta.get(RULE) == SUM_RULE else [node]
    )


def _is_from_inputs(nodes: Iterable[fx.Node]) -> bool:
    """Whether nodes are a few steps from the graph's inputs, none of them a matmul."""
    for _ in range(_WEIGHT_STEPS):
        if any(node.target is ops.scaled_mm for node in nodes):
            return False
        nodes = {source for node in nodes for source in node.all_input_nodes}
    return not nodes


class _Fusion:
    def __init__(self, graph: fx.Graph, target: Target, picker: Picker) -> None:
        self.graph, self.target, self.picker = graph, target, picker
        self.rank = {node: position * _GAP for position, node in enumerate(graph.nodes)}

    def is_fusable(self, node: fx.Node) -> bool:
        usable = self.target.is_hopper and self.picker.backend != "library" and len(shape(node)) == 2
        return usable and bool(node.args[-1]) and (hint(shape(node)[0])) > FEW_TOKENS

    def _place(self, node: fx.Node) -> None:
        """Gives a node a rank after its inputs', and keeps its users after it."""
        pending = [node]
        while pending:
            current = pending.pop()
            least = max((self.rank[source] for source in current.all_input_nodes), default=0) + 1
            if self.rank.get(current, -1) < least:
                self.rank[current] = least
                pending += current.users

    def _launch(self, kernel: Kernel, inputs: list[fx.Node], packed: Iterable[int], results: list[fx.Node]) -> None:
        with fake_mode(results[0]):
            example = [value(node).new_empty(shape(node)) for node in results]
        with self.graph.inserting_before(results[0]):
            launch = self.graph.call_function(_kernel_target(kernel, example, self.target, packed), tuple(inputs))
            launch.meta["val"] = example
            self._place(launch)
            for position, old in enumerate(results):
                new = self.graph.call_function(operator.getitem, (launch, position))
                new.meta = {**old.meta, "val": example[position]}
                new.meta.pop("eager_input_vals", None)
                old.replace_all_uses_with(new)
                self._place(new)

    def replace(self, region: Region) -> None:
        results = [result_of(node, region.domain) for node in region.stored]
        self._launch(*_kernel_for(region), results)
        for node in reversed(region.members | dict.fromkeys(results)):
            sources = node.all_input_nodes
            if not node.users:
                self.graph.erase_node(node)
            for source in sources:
                if source.target is torch.ops.aten.var_mean.correction and not source.users:
                    self.graph.erase_node(source)

    def stream(self, matmuls: Iterable[fx.Node]) -> None:
        """Gives each input's few-token matmuls one launch, where that kernel is the pick for them."""
        groups: dict[Hashable, list[fx.Node]] = {}
        for node in matmuls:
            a, a_scale, b, _, bias, *rest = cast(Any, node.args)
            # A sibling whose weight waits for another's result would close a loop.
            waits = node if not _is_from_inputs(node.all_input_nodes[2:]) else None
            if len(shape(node)) == 2 and isinstance(extent(shape(first_input(node))[-1]), int):
                kinds = [isinstance(each, fx.Node) and value(each).dtype for each in (b, bias)]
                groups.setdefault((a, a_scale, waits, *kinds, *rest), []).append(node)
        for group in groups.values():
            tokens, _, depth = _example(group[0])
            a, a_scale, _, _, bias, dtype, fast = cast(Any, group[0].args)
            together = (tokens, sum(_example(node)[1] for node in group), depth)
            tile = self.picker.pick(together, self.target, fast=fast, batched=False)
            if tile and not tile.tma and all(isinstance(extent(shape(node)[-1]), int) for node in group):
                inputs = [a, a_scale, *(arg for node in group for arg in node.args[2:5] if isinstance(arg, fx.Node))]
                kernel = functools.partial(streaming.run, tile=tile, dtype=dtype, has_bias=bias is not None)
                self._launch(kernel, inputs, range(len(inputs)), group)

    def sums(self, additions: Iterable[fx.Node]) -> None:
        for node in additions:
            if any(user.meta.get(RULE) == SUM_RULE for user in node.users):
                continue
            terms = _terms(node)
            if self.target.is_hopper and all(term.target is ops.scaled_mm and len(term.users) == 1 for term in terms):
                inputs = [cast(fx.Node, arg) for term in terms for arg in term.args[:4]]
                kernel = functools.partial(summed.run, dtype=value(node).dtype)
                self._launch(kernel, inputs, range(len(inputs)), [node])
                self._erase_unused(node)

    def _erase_unused(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        if not node.users:
            self.graph.erase_node(node)
            for source in sources:
                self._erase_unused(source)

    def common_scales(self, nodes: Iterable[fx.Node]) -> None:
        ready = [n for n in nodes if len(shape(n)) == 2 and _is_from_inputs(n.all_input_nodes)]
        for first in range(0, len(ready), largest_scale.MOST_WEIGHTS):
            group = ready[first : first + largest_scale.MOST_WEIGHTS]
            kernel = functools.partial(largest_scale.run, lengths=[shape(node)[0] for node in group])
            self._launch(kernel, [first_input(node) for node in group], range(len(group)), group)

    def epilogues(self, matmuls: Iterable[fx.Node]) -> None:
        finder = RegionFinder(self.rank, self.is_fusable)
        for node in matmuls:
            depth = _example(node)[2]
            if self.picker.chooses_freely and node.users and self.is_fusable(node) and depth <= DEEPEST_EPILOGUE:
                region = finder.grow_from_matmul(node)
                if region and warp_specialized.takes(translate(region)[0]) and probe.specializes(value(node).device):
                    self.replace(region)

    def regions(self, seeds: Sequence[fx.Node]) -> None:
        finder = RegionFinder(self.rank, self.is_fusable)
        # A cast that may ride in a later one's kernel waits for that, and so does what follows from its bytes.
        waiting = set()
        for seed in seeds:
            if first_input(seed) in waiting or (
                any(user.target in SEEDS for user in seed.users) and finder.may_ride(seed)
            ):
                waiting.add(seed)
        for seed in sorted(seeds, key=waiting.__contains__):
            region = finder.grow(seed) if seed.users else None
            if region is not None:
                self.replace(region)


def _lower_matmul(node: fx.Node, target: Target, picker: Picker) -> None:
    example = _example(node)

    def fp8_mm(*args: Any) -> Any:
        return lowering.lower(list(args[:5]), args[5], args[6], example, target, picker)

    node.target = as_lowering(fp8_mm, value(node))


def fuse(
    graph: fx.Graph, target_of: Callable[[torch.device], Target | None], picker: Picker, own_kernels: bool
) -> None:
    """`target_of` gives the card behind a device, or None where the ops are to stay calls of their twins."""
    ours = [node for node in graph.nodes if node.target in ops.REFERENCES]
    for device in {value(first_input(node)).device for node in ours}:
        target = target_of(device)
        if target is None:
            continue

        def present(*targets: Any, device: torch.device = device) -> list[fx.Node]:
            return [
                n for n in graph.nodes if n.target in targets and n.users and value(first_input(n)).device == device
            ]

        if own_kernels:
            fusion = _Fusion(graph, target, picker)
            fusion.sums([n for n in graph.nodes if n.meta.get(RULE) == SUM_RULE and value(n).device == device])
            fusion.regions(present(*SEEDS))
            fusion.common_scales(present(ops.common_scale))
            fusion.epilogues(present(ops.scaled_mm))
            fusion.stream(present(ops.scaled_mm))
            stable_topological_sort(graph)
            for node in present(ops.align):
                node.target = _kernel_target(align.run, value(node), target)
                node.args = (node.args[0], *node.args[1])  # type: ignore[misc]
        for node in present(ops.scaled_mm):
            _lower_matmul(node, target, picker)
        for node in present(*ops.REFERENCES):
            inline(node, ops.REFERENCES[node.target])
        graph.eliminate_dead_code()
