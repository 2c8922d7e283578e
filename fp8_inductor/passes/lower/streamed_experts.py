"""Which matmuls of experts get the kernel for few tokens, and what it is then given."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import statically_known_true
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul import expert_streaming
from fp8_inductor.kernels.matmul.expert_streaming import FEW_ROWS_EACH, Form, Operands, tile_for
from fp8_inductor.kernels.matmul.picked import PickedMatmul, picked_mm
from fp8_inductor.kernels.matmul.table import Kernel, KernelChoice, Picker, Problem
from fp8_inductor.passes.graph.nodes import Size, extent, hint, shape, value

STREAMED = Kernel("streaming experts {tile}", ("a Hopper GPU", "Triton", "our own kernels"))
REDUCTION = Kernel("a reduction, by Inductor")
MATMULS = (picked_mm, ops.grouped_scaled_mm)


def is_few(rows: Size, experts: Size) -> bool:
    """In every call: a short example says nothing of the batches that a dynamic graph will serve."""
    return isinstance(extent(experts), int) and bool(statically_known_true(rows <= FEW_ROWS_EACH * experts))


def can_stream(target: Target | None, picker: Picker) -> bool:
    return not STREAMED.refusal(Problem((0, 0, 0)), target, picker)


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
        elif can_stream(target, picker) and is_few(rows := shape(node)[0], experts := shape(args[2])[0]):
            yield node, KernelChoice(STREAMED, tile_for(hint(rows) / hint(experts), args[7]))


def kernel_for(node: fx.Node, choice: KernelChoice) -> tuple[Callable[..., list[Any]], list[fx.Node]]:
    """The kernel, and its inputs."""
    args: Any = node.args
    assert choice.tile is not None
    if node.target is picked_mm:
        mm = PickedMatmul(*args)
        operands = Operands(*mm[:4], experts=mm.experts)
        form = Form(choice.tile, mm.dtype, mm.a_block, mm.b_block, repeats=mm.repeats)
    else:
        operands, form = Operands(*args[:5]), Form(choice.tile, value(node).dtype, args[6], args[7], args[5])
    given = {name: each for name, each in operands._asdict().items() if each is not None}
    return functools.partial(expert_streaming.run, names=[*given], form=form), [*given.values()]
