"""Replaces our ops, and the regions around them, with kernels. It runs on the forward and backward graphs apart.

    before                                                after
    y = layer_norm(x + r)                                 s, q, x + r, mean, rstd = fp8_rows(x, r, gamma, beta)
    s = scale_for(amax(abs(y))); q = cast(y, s)
    z = scaled_mm(q, s, ...)                              z = the template or the library

What no kernel of ours takes is spelt out as its reference, for Inductor to fuse as it can.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_inductor.internals import inductor_config, stable_topological_sort
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.attention.ops import ATTENTION
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cast import align, largest_scale, rowwise, run_sums, side_by_side, tiled
from fp8_inductor.kernels.codegen import column_sums
from fp8_inductor.kernels.codegen.program import Launcher, Program
from fp8_inductor.kernels.launch.inductor import InductorLauncher, as_lowering, dense, in_memory, tunes_casts
from fp8_inductor.kernels.matmul import epilogue, expert_streaming, lowering, streaming, summed, table, torch_mm
from fp8_inductor.passes.graph.builder import fake_mode
from fp8_inductor.passes.graph.nodes import extent, first_input, is_view, shape, value
from fp8_inductor.passes.lower import attention, normed_heads, streamed_experts
from fp8_inductor.passes.lower.adapters import scale_in_thin_matmuls
from fp8_inductor.passes.lower.choose import KERNEL, arguments, by_input, choose_kernels, is_from_inputs, problem_of
from fp8_inductor.passes.lower.merging import merged_launches
from fp8_inductor.passes.lower.outputs import result_of
from fp8_inductor.passes.lower.padded_weights import pads_stored_bytes, streamed_operands
from fp8_inductor.passes.lower.portable import inline
from fp8_inductor.passes.lower.regions import ROOTS, Region, RegionFinder
from fp8_inductor.passes.lower.stacks import concatenate_stacks
from fp8_inductor.passes.lower.translate import translate
from fp8_inductor.passes.lower.waiting import MOST_SUMS, WaitingSum, set_aside, waiting_sums

Kernel = Callable[[Sequence[Any], Launcher], list[Any]]
_GAP = 1 << 20  # between ranks, so that a new node seldom has to push its users along


def _kernel_target(kernel: Kernel, example: Sequence[Any], target: Target, packed: Iterable[int] = ()) -> Any:
    """A node's target that launches `kernel`. `packed` lists the inputs that it needs contiguous."""
    packed = frozenset(packed)

    def fp8_kernel(*inputs: Any) -> list[Any]:
        tensors = [dense(tensor) if i in packed else in_memory(tensor) for i, tensor in enumerate(inputs)]
        return kernel(tensors, InductorLauncher(example[0].device, target))

    fp8_kernel.kernel = kernel  # type: ignore[attr-defined]
    return as_lowering(fp8_kernel, example)


class _Written(NamedTuple):
    """A region as a kernel."""

    kernel: Kernel
    inputs: list[fx.Node]
    packed: list[int]
    kind: Hashable | None  # equal for those that can share a launch


def _kernel_for(region: Region, program: Program, inputs: list[fx.Node], target: Target) -> _Written:
    packed = [index for dot in program.values("dot") for index in dot.detail]
    stacks = [load.detail for load in program.values("load") if load.detail[-1].top or load.detail[0].paired]
    packed += [source.index for sources in stacks for source in sources]
    if region.kind == "tiles":
        turned = [first_input(node) for node in region.outputs if node.target is ops.transpose]
        height = extent(shape(turned[0])[-2]) if turned else program.rows
        return _Written(functools.partial(tiled.run, program, height=height), inputs, packed, tiled.kind(program))
    if region.kind == "rows":
        return _Written(functools.partial(rowwise.run, program), inputs, packed, rowwise.kind(program, target))
    return _Written(functools.partial(epilogue.run, program), inputs, packed, None)


class _Fusion:
    """The kernels of one device."""

    def __init__(self, graph: fx.Graph, device: torch.device, target: Target) -> None:
        self.graph, self.device, self.target = graph, device, target
        self.rank = {node: position * _GAP for position, node in enumerate(graph.nodes)}
        self.written: dict[fx.Node, _Written] = {}  # by launch
        self.waiting: list[WaitingSum] = []

    def present(self, *targets: Any) -> list[fx.Node]:
        nodes = (node for node in self.graph.nodes if node.target in targets and node.users)
        return [node for node in nodes if value(node.all_input_nodes[0]).device == self.device]

    def matmuls(self, *kernels: table.Kernel) -> list[fx.Node]:
        return [node for node in self.present(ops.scaled_mm) if node.meta[KERNEL].kernel in kernels]

    def _place(self, node: fx.Node) -> None:
        """Gives a node a rank after its inputs', and keeps its users after it."""
        pending = [node]
        while pending:
            current = pending.pop()
            least = max((self.rank[source] for source in current.all_input_nodes), default=0) + 1
            if self.rank.get(current, -1) < least:
                self.rank[current] = least
                pending += current.users

    def _launch(self, kernel: Kernel, inputs: list[fx.Node], packed: Iterable[int], results: list[fx.Node]) -> fx.Node:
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
        return launch

    def replace(self, region: Region) -> None:
        region.check()
        results = [result_of(node, region.domain) for node in region.outputs]
        program, inputs = translate(region)
        program = waiting_sums(program, results)
        written = _kernel_for(region, program, inputs, self.target)
        launch = self._launch(written.kernel, written.inputs, written.packed, results)
        self.written[launch] = written
        for waiting in set_aside(launch, program):
            self.waiting.append(waiting)
            self.rank[waiting.total] = self.rank[waiting.partials] + 1
        in_pieces = [node for piece in region.pieces.values() for node in piece.members]
        for node in reversed(dict.fromkeys([*sorted(in_pieces, key=self.rank.__getitem__), *region.members, *results])):
            sources = node.all_input_nodes
            if not node.users:
                self.graph.erase_node(node)
            for source in sources:
                if source.target is torch.ops.aten.var_mean.correction and not source.users:
                    self.graph.erase_node(source)

    def attention(self) -> None:
        for node in self.present(*ATTENTION):
            kernel, inputs, results = attention.kernel_for(node)
            self._launch(kernel, inputs, (), results)
            self.graph.eliminate_dead_code()  # so that no region writes a value for the nodes that it took in

    def normed_heads(self) -> None:
        for operand in normed_heads.queries_and_keys(self.graph):
            if operand.users and (taken := normed_heads.kernel_for(operand, self.device)):
                kernel, inputs, results = taken
                self._launch(kernel, inputs, (), results)
                self.graph.eliminate_dead_code()

    def sums(self) -> None:
        """A sum that partitioning has parted from a matmul is left to its reference."""
        for node in self.present(ops.add_updates):
            args: Any = node.args
            product, lefts, rights, factors = args
            inner = product.all_input_nodes if product.target is ops.add_products else []
            updates = [matrix for pair in zip(lefts, rights, strict=True) for matrix in pair]
            self._sum([node, product, *inner], inner or [product], updates, factors)
        for node in self.present(ops.add_products):
            self._sum([node, *node.all_input_nodes], node.all_input_nodes, [], [])

    def _sum(self, olds: list[fx.Node], terms: list[fx.Node], updates: list[fx.Node], factors: list[float]) -> None:
        are_ours = all(term.target is ops.scaled_mm and term.meta[KERNEL].kernel == table.SUMMED for term in terms)
        if are_ours and all(len(old.users) == 1 for old in olds[1:]):
            likes = [arguments(term) for term in terms]
            inputs = [operand for like in likes for operand in like[:5] if operand]
            kernel = functools.partial(summed.run, likes=likes, factors=factors)
            self._launch(kernel, inputs + updates, range(len(inputs)), olds[:1])
            for old in olds:
                self.graph.erase_node(old)

    def casts(self) -> None:
        finder = RegionFinder(self.rank, set(self.matmuls(table.WRITES_FP8)).__contains__)
        roots, deferred = self.present(*ROOTS), set()
        # A cast that a later kernel can do from inputs that it holds anyway goes last, and so do its transposes.
        for root in roots:
            feeds_more = any(user.target in ROOTS for user in root.users)
            if first_input(root) in deferred or (feeds_more and finder.is_better_deferred(root)):
                deferred.add(root)
        for root in sorted(roots, key=deferred.__contains__):
            if root.users and (region := finder.around(root)):
                self.replace(region)

    def largest_scales(self) -> None:
        ready = [n for n in self.present(ops.common_scale) if len(shape(n)) == 2 and is_from_inputs(n.all_input_nodes)]
        for first in range(0, len(ready), largest_scale.MOST_WEIGHTS):
            group = ready[first : first + largest_scale.MOST_WEIGHTS]
            kernel = functools.partial(largest_scale.run, lengths=[shape(node)[0] for node in group])
            self._launch(kernel, [first_input(node) for node in group], range(len(group)), group)

    def run_sums(self) -> None:
        for node in self.present(ops.sum_runs):
            kernel = functools.partial(run_sums.run, count=shape(node)[0], dtype=value(node).dtype)
            self._launch(kernel, node.all_input_nodes, range(2), [node])

    def epilogues(self) -> None:
        """Where partitioning has put an epilogue out of reach, the same kernel runs with only scales and bias."""
        matmuls = self.matmuls(table.EPILOGUE, table.WRITES_FP8)
        finder = RegionFinder(self.rank, set(matmuls).__contains__)
        for node in matmuls:
            if node.users:
                self.replace(finder.epilogue_of(node) or finder.alone(node))

    def streams(self) -> None:
        for group in by_input(self.matmuls(table.STREAMING)):
            mm, tile = arguments(group[0]), group[0].meta[KERNEL].tile
            inputs = [mm.a, mm.a_scale, *(each for node in group for each in streamed_operands(node))]
            kernel = functools.partial(streaming.run, tile=tile, like=mm, widths=[int(shape(n)[-1]) for n in group])
            self._launch(kernel, inputs, range(len(inputs)), group)
            for node in group:
                self.graph.erase_node(node)

    def stored_pads(self) -> None:
        """After the transposes, so that no kernel stores the same bytes in both layouts."""
        finder = RegionFinder(self.rank, lambda _: False)
        for node in filter(pads_stored_bytes, self.present(ops.pad)):
            if region := finder.around(node):
                self.replace(region)

    def experts(self) -> None:
        for node in self.present(*streamed_experts.MATMULS):
            if node.meta[KERNEL].kernel == expert_streaming.STREAMED:
                kernel, inputs = streamed_experts.kernel_for(node, node.meta[KERNEL])
                self._launch(kernel, inputs, range(len(inputs)), [node])

    def column_sums(self) -> None:
        waiting = sorted(self.waiting, key=lambda each: self.rank[each.partials])
        for first in range(0, len(waiting), MOST_SUMS):
            partials, totals, outputs = map(list, zip(*waiting[first : first + MOST_SUMS], strict=True))
            self._launch(functools.partial(column_sums.run, outputs=outputs), partials, (), totals)

    def _hoist(self, node: fx.Node, user: fx.Node) -> None:
        """Moves a view, and any that it is made from, up before a launch that now reads it."""
        if node > user and (node.target is operator.getitem or is_view(node)):
            for source in node.all_input_nodes:
                self._hoist(source, user)
            if all(source < user for source in node.all_input_nodes):
                user.prepend(node)

    def merge(self) -> None:
        for group in merged_launches(self.graph, {node: each.kind for node, each in self.written.items() if each.kind}):
            inputs: list[Any] = []
            example: list[torch.Tensor] = []
            packed = []
            for launch in group:
                packed += [len(inputs) + index for index in self.written[launch].packed]
                for result in list(launch.users):
                    result.args = (group[0], len(example) + result.args[1])  # type: ignore[operator]
                inputs += launch.args
                example += value(launch)
            parts = [side_by_side.Part(self.written[launch].kernel, len(launch.args)) for launch in group]
            group[0].target = _kernel_target(functools.partial(side_by_side.run, parts), example, self.target, packed)
            group[0].args, group[0].meta["val"] = tuple(inputs), example
            for launch in group[1:]:
                self.graph.erase_node(launch)
            for source in inputs:
                self._hoist(source, group[0])
        stable_topological_sort(self.graph)  # A launch moves down to any other input that comes later.

    def alignments(self) -> None:
        for node in self.present(ops.align):
            node.target = _kernel_target(align.run, value(node), self.target)
            node.args = (node.args[0], *node.args[1])  # type: ignore[misc]


def _lower_matmul(node: fx.Node, target: Target, picker: table.Picker) -> None:
    choice, example = node.meta[KERNEL], problem_of(node).shape

    def fp8_mm(*args: Any) -> Any:
        return lowering.lower(ops.ScaledMatmul(*args), choice, example, target, picker)

    node.target = as_lowering(fp8_mm, value(node))


def fuse(graph: fx.Graph, target_of: Callable[[torch.device], Target | None], picker: table.Picker) -> None:
    """`target_of` gives the card behind a device, or None where the ops are to stay calls of their references."""
    choose_kernels(graph, target_of, picker, joint=False)  # for a plan that was made for no card
    ours = [node for node in graph.nodes if node.target in ops.REFERENCES or node.target in ATTENTION]
    for device in {value(node.all_input_nodes[0]).device for node in ours}:
        if (target := target_of(device)) is None:
            continue
        if picker.own_kernels and not inductor_config.emulate_precision_casts:
            scale_in_thin_matmuls(graph, device)
        if picker.own_kernels:
            concatenate_stacks(graph, device)
        fusion = _Fusion(graph, device, target)
        if picker.own_kernels:
            fusion.attention()
            fusion.normed_heads()
            fusion.sums()
            fusion.casts()
            fusion.largest_scales()
            fusion.run_sums()
            fusion.epilogues()
            fusion.streams()
            fusion.experts()
            fusion.column_sums()
            fusion.stored_pads()
            stable_topological_sort(graph)
            fusion.alignments()
            if not tunes_casts():  # under which each cast finds a config of its own
                fusion.merge()
        for node in fusion.matmuls(table.BLOCK_SCALED):
            inline(node, torch_mm.scaled_mm)
        for node in fusion.present(ops.scaled_mm):
            _lower_matmul(node, target, picker)
        for node in fusion.present(*ops.REFERENCES):
            inline(node, ops.REFERENCES[node.target])
        graph.eliminate_dead_code()  # which first checks that each node comes after its inputs
