"""Turns a region of the graph into a program for a kernel.

As in Inductor, half-precision intermediates stay in fp32, unless `emulate_precision_casts` is on. A value that is
stored is rounded first, so that the kernel goes on with just what a later reader will see.
"""

import functools
import itertools
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.codegen.program import Output, Program, Source, Value, apply, constant
from fp8_inductor.kernels.codegen.simplify import divide, folded, power, reciprocal, tanh_by_sigmoid
from fp8_inductor.kernels.formats import FP8
from fp8_inductor.passes.graph.nodes import HALVES, argument, aten, extent, first_input, hint, op, same, shape, value
from fp8_inductor.passes.lower.domain import (
    CONSTANTS,
    COPIES,
    LAYOUTS,
    OURS,
    VIEWS,
    Domain,
    is_alternation,
    is_stacking,
    is_statistic,
)
from fp8_inductor.passes.lower.outputs import result_of
from fp8_inductor.passes.lower.regions import Region
from fp8_inductor.passes.lower.scales import measures

_EXACT = ("load", "constant", "round", "beside", "join", "half")
_KINDS = {(True, True): "full", (True, False): "row", (False, True): "column", (False, False): "scalar"}

_LAYOUT_KINDS = {ops.transpose: "transposed", ops.pad: "full", ops.join: "joined"}


def _is_half(x: Value) -> bool:
    if x.op in ("copy", "beside"):
        return all(map(_is_half, x.args))
    return x.op in ("load", "round", "half") and x.dtype in HALVES


class _Translation:
    """A piece of a concatenation has a translation of its own, whose loads begin at the column `start`."""

    def __init__(self, region: Region, inputs: dict[fx.Node, int], start: int | None = None) -> None:
        self.region, self.domain, self.inputs = region, region.domain, inputs
        self.place: dict[str, Any] = {} if start is None else {"start": start, "width": region.domain.width}
        self.values: dict[Any, Value] = {}
        for node in region.members:
            self.add(node)

    def index(self, node: fx.Node) -> int:
        return self.inputs.setdefault(node, len(self.inputs))

    def load(self, node: fx.Node, user: fx.Node) -> Value:
        span = self.domain.span(node)
        # A tensor that covers only some leading sizes, like one vector per sample, is broadcast as its user does it.
        leading = None if span else tuple(map(extent, shape(user)[:-1]))
        if (node, leading) not in self.values:
            rows, columns = span or (True, not same(shape(node)[-1], 1))
            source = Source(self.index(node), leading, **self.place)
            self.values[node, leading] = Value("load", (), value(node).dtype, rows, columns, (source,))
        return self.values[node, leading]

    def operand(self, arg: Any, user: fx.Node) -> Value:
        if not isinstance(arg, fx.Node):
            return constant(arg)
        return self.values[arg] if arg in self.region.members else self.load(arg, user)

    def mean(self, x: Value, count: float) -> Value:
        return divide(apply("row_sum", [x]), constant(count))

    def statistic(self, node: fx.Node) -> Value:
        both = first_input(node)
        x, width = self.operand(both.args[0], both.all_input_nodes[0]), self.domain.width
        if both not in self.values:
            # A constant row's mean must be exact, or the norm blows its rounding up to order 1.
            # Equal half-precision values add up exactly in fp32. Any others take a second step.
            mean = apply("exact_div", [apply("row_sum", [x]), constant(width)])
            self.values[both] = mean if _is_half(x) else apply("add", [mean, self.mean(apply("sub", [x, mean]), width)])
        mean = self.values[both]
        if node.args[1] == 1:
            return mean
        correction: Any = both.kwargs.get("correction")
        return self.mean(power(apply("sub", [x, mean]), 2), width - (1 if correction is None else correction))

    def matmul(self, node: fx.Node) -> Value:
        mm = ops.ScaledMatmul(*node.args)  # type: ignore[arg-type]
        total = Value("dot", (), torch.float32, True, True, (self.index(mm.a), self.index(mm.b)))
        source = Source(self.index(mm.b_scale), transposed=True)
        by_column = Value("load", (), torch.float32, False, mm.b_block == "row", (source,))
        total = apply("mul", [apply("mul", [total, by_column]), self.operand(mm.a_scale, node)])
        return total if mm.bias is None else apply("add", [total, self.operand(mm.bias, node)])

    def piece(self, node: fx.Node, start: int) -> Value:
        """It is rounded, as it is where it must be written too."""
        region = self.region.pieces.get(node) or Region("tiles", Domain(self.domain.rows, shape(node)[-1]))
        result, dtype = _Translation(region, self.inputs, start).operand(node, node), value(node).dtype
        return apply("round", [result], dtype) if dtype in HALVES and not _is_half(result) else result

    def concatenation(self, node: fx.Node) -> Value:
        if any(piece in self.region.pieces for piece in node.all_input_nodes):
            pieces: Any = node.args[0]
            edges = [0, *itertools.accumulate(shape(piece)[-1] for piece in pieces)]
            values = tuple(map(self.piece, pieces, edges))
            return Value("beside", values, torch.float32, True, True, tuple(map(range, edges, edges[1:])))
        sources, start = [], 0
        for piece in node.args[0]:  # type: ignore[union-attr]
            assert isinstance(piece, fx.Node)
            index, is_stack = self.index(piece), is_stacking(node)
            sources.append(Source(index, top=start) if is_stack else Source(index, start=start))
            start += shape(piece)[0 if is_stack else -1]
        return Value("load", (), value(node).dtype, True, True, tuple(sources))

    def choice(self, node: fx.Node, column: int) -> Value:
        return Value("choice", (), value(node).dtype, True, False, Source(self.index(node), choice=column))

    def gather(self, x: fx.Node, index: fx.Node | None, column: int = 0) -> Value:
        row = (self.choice(index, column),) if index else ()
        return Value("load", row, value(x).dtype, True, True, (Source(self.index(x)),))

    def sum_of_rows(self, x: fx.Node, index: fx.Node, weights: fx.Node | None) -> Value:
        terms = [self.gather(x, index, column) for column in range(shape(index)[1])]
        if weights:
            terms = [apply("mul", [term, self.choice(weights, column)]) for column, term in enumerate(terms)]
        return apply("copy", [functools.reduce(lambda a, b: apply("add", [a, b]), terms)])

    def alternation(self, node: fx.Node) -> Value:
        source = Source(self.index(first_input(node)), paired=True)
        pairs = self.values.setdefault(source, Value("load", (), torch.int32, True, True, (source,)))
        return apply("half", [pairs], value(node).dtype, node.args[2])

    def compute(self, node: fx.Node) -> Value:
        target, dtype = node.target, value(node).dtype
        if target in CONSTANTS:
            return constant(torch.tensor(node.args[-1], dtype=torch.float64).to(dtype).item(), dtype)
        if target is ops.scaled_mm:
            return self.matmul(node)
        if target is aten.cat.default:
            return self.concatenation(node)
        if is_statistic(node):
            return self.statistic(node)
        args: Any = node.args
        if target is ops.take_rows:
            return self.gather(*args[:2])
        if target is ops.sum_rows:
            return self.sum_of_rows(*args[:3])
        if target is ops.join:
            return apply("join", [self.values[piece] for piece in args[:2]], dtype, args[2])
        if is_alternation(node):
            return self.alternation(node)
        x = self.operand(node.args[0], node)
        if target in VIEWS or target in LAYOUTS or self.domain.is_column_sum(node):
            return x  # a new layout and a column sum happen as the output is stored
        if target in COPIES:
            return x if x.dtype == dtype else apply("copy", [x])
        if self.domain.is_row_reduction(node):
            return self.row_reduction(node, x)
        return self.scaling(node, x) if target in OURS else self.arithmetic(node, x)

    def row_reduction(self, node: fx.Node, x: Value) -> Value:
        if node.target is aten.any.dim:
            return apply("gt", [apply("row_max", [apply("abs", [x])]), constant(0)], value(node).dtype)
        if node.target is aten.mean.dim:
            return self.mean(x, self.domain.width)
        return apply("row_max" if node.target is aten.amax.default else "row_sum", [x])

    def scaling(self, node: fx.Node, x: Value) -> Value:
        """One of our own elementwise ops."""
        if node.target is ops.scale_for:
            partner = [self.operand(arg, node) for arg in node.args[3:]]
            return apply("scale_for", [x, *partner], detail=node.args[1:3])
        name, other = node.target.overloadpacket.__name__, self.operand(node.args[1], node)  # type: ignore[union-attr]
        if node.target is ops.cast:
            # Under a measured scale, an infinity has made the scale NaN already.
            name, other = "rescale" if measures(node) else "cast", apply("invert", [other])
        return apply(name, [x, other], value(node).dtype)

    def arithmetic(self, node: fx.Node, x: Value) -> Value:
        name, dtype = op(node), value(node).dtype
        operands = [x, *(self.operand(arg, node) for arg in node.args[1:])]
        if dtype == torch.bool:
            return apply(name, [self.as_compared(operand, node) for operand in operands], dtype)
        match name:
            case "pow":
                return power(x, operands[1].detail)
            case "tanh" if any(op(user) == "add" and 1 in user.args[1:] for user in node.users):
                return tanh_by_sigmoid(x)
            case "add" | "mul":
                return folded(name, *operands)
            case "reciprocal":
                return reciprocal(x)
            case "div":
                return divide(*operands)
        return apply(name, operands, dtype)

    @staticmethod
    def as_compared(operand: Value, node: fx.Node) -> Value:
        """A number that is compared with a half-precision tensor is rounded like it, as a mask's lowest value is."""
        dtype = value(node.all_input_nodes[0]).dtype
        if operand.op == "constant" and dtype in HALVES:
            return constant(torch.tensor(operand.detail).to(dtype).item())
        return operand

    def add(self, node: fx.Node) -> None:
        result, dtype = self.compute(node), value(node).dtype
        exact = node.target in VIEWS or result.op in _EXACT or self.domain.is_column_sum(node)
        # A matmul's or a sum's result is always rounded, so that a forward has the same bits whether or not it is kept.
        rounded = node in self.region.outputs or node.target in (ops.scaled_mm, ops.sum_rows)
        rounded |= inductor_config.emulate_precision_casts
        self.values[node] = apply("round", [result], dtype) if rounded and dtype in HALVES and not exact else result

    def output(self, node: fx.Node) -> Output:
        span = self.domain.span(node)
        if node.target in LAYOUTS:
            kind = _LAYOUT_KINDS[node.target]
        else:
            kind = "column_sum" if self.domain.is_column_sum(node) or span is None else _KINDS[span]
        assert value(node).dtype not in FP8 or self.values[node].dtype in FP8, f"{node} is no cast"
        dtype = value(result_of(node, self.domain)).dtype
        return Output(self.values[node], kind, tuple(map(extent, shape(node))), dtype)


def translate(region: Region) -> tuple[Program, list[fx.Node]]:
    """The program, whose outputs are the region's outputs, and the nodes that are its inputs."""
    work, domain = _Translation(region, {}), region.domain
    outputs = tuple(map(work.output, region.outputs))
    orders = (argument(node, 2) for node in region.members if node.target is ops.take_rows and region.kind == "rows")
    order = next(map(work.index, filter(None, orders)), None)
    return Program(extent(domain.rows), hint(domain.rows) or 1, domain.width, outputs, order), list(work.inputs)
