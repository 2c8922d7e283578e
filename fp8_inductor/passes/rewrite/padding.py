"""Pads the FP8 matmuls of a linear whose widths are no multiples of 16, once they are in the graph.

before                            after
y = scaled_mm(xq, sx, wq, sw)     y = scaled_mm(pad(xq), sx, pad(wq, rows too), pad(sw))[:, :N]

A `pad` is no pass of its own: the kernel that casts its values stores them so. Whatever else reads those values then
takes a view of the padded ones. Stored bytes have no cast: `lower/padded_weights.py` says what becomes of their `pad`.
"""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.reference import padded
from fp8_inductor.passes.graph.builder import SERVES, Builder
from fp8_inductor.passes.graph.nodes import aten, first_input, origin, same, shape
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.rewrite import joining
from fp8_inductor.passes.rewrite.shapes import ResultShape


def _lacks(node: fx.Node, dim: int) -> int:
    """How many rows or columns. That size must be a width, which is never dynamic."""
    return padded(int(shape(node)[dim])) - int(shape(node)[dim])


class Padding:
    """Made before the rewrite, while the matmuls have their arguments, and run after it."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        planned = [(each.linear, matmul) for each in decisions if each.linear.is_padded for matmul in each.converted]
        self._swaps = {matmul.node.name: ResultShape(linear, matmul).swaps_operands for linear, matmul in planned}
        self._padded: dict[tuple[fx.Node, bool], fx.Node] = {}

    def run(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=ops.scaled_mm):
            if (name := node.meta[SERVES][0]) in self._swaps:
                self._matmul(node, self._swaps[name])
        self._share()

    def _operand(self, matmul: fx.Node, data: fx.Node, rows_too: bool) -> fx.Node:
        """A transpose has padded its columns already."""
        if not rows_too and (data.target is ops.transpose or not _lacks(data, -1)):
            return data
        if (data, rows_too) not in self._padded:
            # Backward must not keep a second copy of a stored weight.
            is_stored = origin(data).op == "placeholder"
            build = Builder(matmul, "pad", CheckpointPolicy.MUST_RECOMPUTE) if is_stored else Builder(data, "pad")
            is_transpose = data.target is ops.transpose
            new = build(ops.transpose, first_input(data), True) if is_transpose else build(ops.pad, data, rows_too)
            self._padded[data, rows_too] = new
        return self._padded[data, rows_too]

    def _matmul(self, old: fx.Node, weight_is_first: bool) -> None:
        """The weight's rows are a width, as are those of the input in a weight gradient. The other's may be tokens."""
        build = Builder(old, "pad")
        args: list[Any] = list(old.args)
        place, dim = (0, 0) if weight_is_first else (2, 1)
        extra, scale, bias = _lacks(args[place], -2), args[place + 1], args[4]
        for position in (0, 2):
            args[position] = self._operand(old, args[position], rows_too=bool(extra) and position == place)
        if not extra:
            old.args = tuple(args)
            return
        if not same(shape(scale)[-2], 1):
            args[place + 1] = build(aten.constant_pad_nd.default, scale, [0, 0, 0, extra], 1.0)
        if bias is not None and not weight_is_first:
            args[4] = build(aten.constant_pad_nd.default, bias, [0, extra])
        product = build(ops.scaled_mm, *args)
        product.meta[SERVES] = old.meta[SERVES]
        part = build(aten.slice.Tensor, product, dim, 0, int(shape(old)[dim]))
        (new,) = joining.results(build, [old], [part], ())
        joining.update_strides(old, new)
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)  # which this conversion has added itself

    def _share(self) -> None:
        """A value that backward casts again is left alone, since that cast is fused into what reads it."""
        pads = [new for new in self._padded.values() if new.target is ops.pad]
        for data, new in {first_input(new): new for new in pads}.items():
            readers = [user for user in data.users if user not in pads]
            if data.target is not ops.cast or data.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE:
                continue
            if data.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
                del data.meta["recompute"]  # `new` has the tag too
            build = Builder(data, "pad")
            view = build(aten.slice.Tensor, new, 1, 0, int(shape(data)[1]))
            view = (
                view if same(shape(view)[0], shape(data)[0]) else build(aten.slice.Tensor, view, 0, 0, shape(data)[0])
            )
            for reader in readers:
                reader.replace_input_with(data, view)
