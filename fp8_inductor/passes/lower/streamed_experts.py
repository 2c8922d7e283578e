"""Which matmuls of stored experts get the kernel for few tokens, and what it is then given."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul import expert_streaming
from fp8_inductor.kernels.matmul.expert_streaming import STREAMED, Form, Operands, can_stream, is_few, tile_for
from fp8_inductor.kernels.matmul.picked import PickedMatmul, picked_mm
from fp8_inductor.kernels.matmul.table import Kernel, KernelChoice, Picker
from fp8_inductor.passes.graph.nodes import hint, origin, shape, value

REDUCTION = Kernel("a reduction, by Inductor")
MATMULS = (picked_mm, ops.grouped_scaled_mm)


def choices(
    graph: fx.Graph, target_of: Callable[[torch.device], Target | None], picker: Picker
) -> Iterator[tuple[fx.Node, KernelChoice]]:
    for node in graph.nodes:
        if node.target not in MATMULS or not (target := target_of(value(node).device)):
            continue
        args: Any = node.args
        if node.target is picked_mm:
            tile = tile_for(1, PickedMatmul(*args).b_block)
            yield node, KernelChoice(STREAMED, tile) if can_stream(target, picker) else KernelChoice(REDUCTION)
            continue
        mm, rows = ops.GroupedMatmul(*args), shape(node)[0]
        is_stored, experts = origin(mm.b).op == "placeholder", shape(mm.b)[0]
        if is_stored and can_stream(target, picker) and is_few(rows, experts):
            yield node, KernelChoice(STREAMED, tile_for(hint(rows) / hint(experts), mm.b_block))


def kernel_for(node: fx.Node, choice: KernelChoice) -> tuple[Callable[..., list[Any]], list[fx.Node]]:
    """The kernel, and its inputs."""
    args: Any = node.args
    assert choice.tile is not None
    if node.target is picked_mm:
        mm = PickedMatmul(*args)
        operands = Operands(*mm[:4], experts=mm.experts)
        form = Form(choice.tile, mm.dtype, mm.a_block, mm.b_block, repeats=mm.repeats)
    else:
        groups = ops.GroupedMatmul(*args)
        operands = Operands(*groups[:5], a_rows=groups.a_rows, bias=groups.bias)
        form = Form(choice.tile, groups.dtype, groups.a_block, groups.b_block, groups.fast)
    given = {name: each for name, each in operands._asdict().items() if each is not None}
    return functools.partial(expert_streaming.run, names=[*given], form=form), [*given.values()]
