"""Gives each FP8 matmul its kernel, once. The report prints that choice, and `fuse` carries it out."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul import probe, summed, table, warp_specialized
from fp8_inductor.kernels.matmul.table import Kernel, KernelChoice, Picker, Problem
from fp8_inductor.passes.graph.nodes import extent, hint, shape, value
from fp8_inductor.passes.lower import streamed_experts
from fp8_inductor.passes.lower.choose_grouped import choose_grouped
from fp8_inductor.passes.lower.padded_weights import pads_stored_bytes
from fp8_inductor.passes.lower.regions import RegionFinder
from fp8_inductor.passes.lower.translate import translate

KERNEL = "fp8_kernel"  # in a matmul's meta, which follows it through the partitioner
_WEIGHT_STEPS = 8


def arguments(matmul: fx.Node) -> ops.ScaledMatmul:
    args: Any = matmul.args
    return ops.ScaledMatmul(*args)


def problem_of(*matmuls: fx.Node) -> Problem:
    """Several matmuls of one input count as one, with their columns side by side."""
    first, columns = arguments(matmuls[0]), sum(hint(shape(node)[-1]) for node in matmuls)
    *batch, rows, depth = shape(first.a)
    static = all(isinstance(extent(size), int) for size in (depth, *(shape(node)[-1] for node in matmuls)))
    blocks = "block" in (first.a_block, first.b_block)
    return Problem((hint(rows), columns, hint(depth)), first.fast, bool(batch), static, blocks)


def is_from_inputs(nodes: Iterable[fx.Node]) -> bool:
    """Whether nodes are a few steps from the graph's inputs, none of them a matmul."""
    for _ in range(_WEIGHT_STEPS):
        if any(node.target is ops.scaled_mm for node in nodes):
            return False
        nodes = {source for node in nodes for source in node.all_input_nodes}
    return not nodes


def by_input(matmuls: Iterable[fx.Node]) -> Iterable[list[fx.Node]]:
    """In groups that can share a launch of the kernel for few tokens."""
    groups: dict[Hashable, list[fx.Node]] = {}
    for node in matmuls:
        mm = arguments(node)
        # A sibling whose weight waits for another's result would close a loop.
        apart = None if is_from_inputs(node.all_input_nodes[2:]) else node
        dtypes = value(mm.b).dtype, mm.bias and value(mm.bias).dtype
        # One launch takes weights of one length, and only those that are stored may lack their padding.
        length = extent(shape(mm.b.args[0] if pads_stored_bytes(mm.b) else mm.b)[-1])
        groups.setdefault((mm.a, mm.a_scale, apart, dtypes, length, mm[5:], node.meta.get(KERNEL)), []).append(node)
    return groups.values()


def _choices(
    graph: fx.Graph, matmuls: Sequence[fx.Node], target: Target, picker: Picker, joint: bool
) -> Iterator[tuple[Iterable[fx.Node], KernelChoice]]:
    """In order of preference. Each choice is noted before the next is sought."""
    ours, rank = set(matmuls), {node: position for position, node in enumerate(graph.nodes)}

    def can_run(kernel: Kernel, node: fx.Node) -> bool:
        return node in ours and KERNEL not in node.meta and not kernel.refusal(problem_of(node), target, picker)

    for node in graph.find_nodes(op="call_function", target=ops.add_products):
        if all(can_run(table.SUMMED, term) for term in node.all_input_nodes):
            yield node.all_input_nodes, KernelChoice(table.SUMMED, summed.TILE)
    finder = RegionFinder(rank, lambda node: can_run(table.WRITES_FP8, node), joint)
    for cast in graph.find_nodes(op="call_function", target=ops.cast):
        if region := finder.matmuls_before(cast):
            yield [node for node in region.members if node.target is ops.scaled_mm], KernelChoice(table.WRITES_FP8)
    for node in matmuls:
        region = finder.epilogue_of(node) if can_run(table.EPILOGUE, node) else None
        if region and warp_specialized.takes(translate(region)[0]) and probe.specializes(value(node).device):
            yield [each for each in region.members if each.target is ops.scaled_mm], KernelChoice(table.EPILOGUE)
    for group in by_input(node for node in matmuls if KERNEL not in node.meta):
        if choice := picker.streaming(problem_of(*group), target):
            yield group, choice
        else:
            yield from (([node], picker.alone(problem_of(node), target)) for node in group)


def choose_kernels(
    graph: fx.Graph, target_of: Callable[[torch.device], Target | None], picker: Picker, joint: bool
) -> None:
    """`target_of` gives the card behind a device, or None where FP8 is emulated. A choice that is made stands."""
    pending = [node for node in graph.nodes if node.target is ops.scaled_mm and KERNEL not in node.meta]
    for device in {value(node).device for node in pending}:
        if target := target_of(device):
            matmuls = [node for node in pending if value(node).device == device]
            for nodes, choice in _choices(graph, matmuls, target, picker, joint):
                for node in nodes:
                    node.meta[KERNEL] = choice
    for node, choice in streamed_experts.choices(graph, target_of, picker):
        node.meta.setdefault(KERNEL, choice)
    choose_grouped(graph, KERNEL, target_of, picker, joint)
