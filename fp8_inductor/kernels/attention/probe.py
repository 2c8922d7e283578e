"""Runs attention's kernels outside Inductor, and by that finds whether they work with this Triton."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fp8_inductor.kernels.attention import launch, producers, reference
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.launch.trial import succeeds

# Ragged, with more tiles than a card has multiprocessors, and more blocks than stages.
_SHAPES = ((2, 24, 700, 128), (2, 6, 700, 128), (2, 6, 700, 128))
_TOLERANCE = 0.01


def prepared(
    operands: Sequence[torch.Tensor], causal: bool, scale: float, pow2: bool | None = None
) -> tuple[EagerLauncher, list[torch.Tensor]]:
    """What launches an op on Q, K and V, and the tensors that it then fills."""
    query, key, _ = operands
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    sizes = Sizes(batch, heads, key_heads, queries, keys, width)
    sources = [producers.loaded(number, each.shape) for number, each in enumerate(operands)]
    launcher = EagerLauncher(query.device, specializes=True)
    return launcher, launch.run(
        launch.Call(sizes, sizes, query.dtype, causal, scale, pow2), sources, operands, launcher
    )


def _attempt(where: torch.device) -> None:
    generator = torch.Generator(where)
    query, key, value = (torch.randn(shape, device=where, generator=generator).bfloat16() for shape in _SHAPES)
    launcher, (result,) = prepared((query, key, value), True, 0.1)
    with torch.cuda.device(where):
        launcher()
    expected = reference.attention(query, key, value, True, 0.1).float()
    if not (result - expected).norm() < _TOLERANCE * expected.norm():
        raise ArithmeticError("it gave a wrong result")


@functools.cache
def works(where: torch.device) -> bool:
    """For a Hopper card."""
    return succeeds("The attention kernel", _attempt, where)
