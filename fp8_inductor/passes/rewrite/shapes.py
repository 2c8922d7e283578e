"""Between a matmul as the graph has it and the plain matrices that an FP8 matmul takes and gives."""

import torch
from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.passes.graph.builder import Builder, sizes_of
from fp8_inductor.passes.graph.nodes import CONVERT, aten, depends_on_data, same, shape, value
from fp8_inductor.passes.match.linears import GROUPED, Linear, Matmul, Matrix, bias
from fp8_inductor.passes.rewrite.casts import swap


def token_matrix(build: Builder, linear: Linear, matrix: Matrix) -> Matrix:
    """An input or a gradient. A batch that shares one weight is folded into the rows."""
    padded = depends_on_data(linear.sizes[0])
    if linear.is_batched if len(shape(matrix.node)) == 3 else not padded:
        return matrix
    node = swap(build, matrix.node) if matrix.transposed else matrix.node
    if len(shape(node)) == 3:
        strides = value(node).stride()
        if not (same(shape(node)[0], 1) or same(strides[0], strides[1] * shape(node)[1])):
            node = build(aten.clone.default, node, memory_format=torch.contiguous_format)
        node = build(aten.view.default, node, [-1, int(matrix.columns)])
    # A count that depends on data may be 0 or 1 at run time. With rows of zeros added, no kernel ever sees those.
    return Matrix(build(aten.constant_pad_nd.default, node, [0, 0, 0, ALIGNMENT]) if padded else node)


def weight_matrix(build: Builder, linear: Linear) -> Matrix:
    if len(shape(linear.weight.node)) == 2 or linear.is_batched:
        return linear.weight
    return Matrix(build(aten.select.int, linear.weight.node, 0, 0), linear.weight.transposed)


def widening(wgrad: fx.Node) -> list[fx.Node]:
    """The transposes and the conversion that make a weight gradient an fp32 one, as under autocast, if that is all."""
    steps = [wgrad]
    while len(steps[-1].users) == 1 and (steps[-1] is wgrad or steps[-1].target is aten.permute.default):
        steps += steps[-1].users
    last = steps[-1]
    # fp16 keeps its rounding, since a loss scaler watches for its overflow.
    is_plain = wgrad.target in (aten.mm.default, GROUPED) and value(wgrad).dtype == torch.bfloat16
    is_plain &= not inductor_config.emulate_precision_casts
    return steps[1:] if is_plain and last.target is CONVERT and value(last).dtype == torch.float32 else []


class ResultShape:
    """What it takes to make an FP8 product into the result that the graph expects."""

    def __init__(self, linear: Linear, matmul: Matmul) -> None:
        self._linear, self._node = linear, matmul.node
        self._folded = len(shape(matmul.node)) == 3 and not linear.is_batched
        self._padded = depends_on_data(linear.sizes[0]) and matmul.role != "wgrad"
        # A transposed result is had by swapping the operands, unless tokens were padded or folded and must stay rows.
        tokens_stay_rows = self._padded or (self._folded and not same(shape(matmul.node)[0], 1))
        self._transposes_result = matmul.swapped and tokens_stay_rows
        self.swaps_operands = matmul.swapped and not tokens_stay_rows
        self._bias = bias(matmul.node)
        self._alpha, self._beta = (matmul.node.kwargs.get(name, 1) for name in ("alpha", "beta"))

    @property
    def fused_bias(self) -> fx.Node | None:
        """The bias, if the FP8 matmul can add it: one plain value for each column."""
        if self._bias is None or self._alpha != 1 or self._beta != 1 or self._transposes_result:
            return None
        is_vector = len(shape(self._bias)) == 1 and same(shape(self._bias)[0], shape(self._node)[-1])
        return self._bias if is_vector else None

    def restore(self, build: Builder, result: fx.Node) -> fx.Node:
        if self._padded:
            result = build(aten.slice.Tensor, result, 0, 0, -ALIGNMENT)
        if self._folded:
            batch = sizes_of(build, self._linear.input.node)[0]
            result = build(aten.view.default, result, [batch, -1, sizes_of(build, result)[-1]])
        if self._transposes_result:
            result = build(aten.clone.default, swap(build, result), memory_format=torch.contiguous_format)
        if self._alpha != 1:
            result = build(aten.mul.Tensor, result, self._alpha)
        if self._bias is not None and self.fused_bias is None and self._beta != 0:
            term = self._bias if self._beta == 1 else build(aten.mul.Tensor, self._bias, self._beta)
            result = build(aten.add.Tensor, result, term)
        return result
