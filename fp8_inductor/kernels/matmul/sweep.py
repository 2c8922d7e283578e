"""Times the matmul kernels on this card, shape by shape, to make a tuning table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.cards.tuning import Entry, Shape, Tile, candidates
from fp8_inductor.kernels.launch.eager import EagerLauncher, race
from fp8_inductor.kernels.matmul import streaming, template
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.kernels.triton_or_stub import triton

_TOLERANCE = 0.02  # far above what the order of a sum changes, and far below what a misplaced tile does
_BEYOND_CACHE = 128 << 20  # bytes of weights to take in turn: in a model, each comes from memory and not from L2
_MOST_COPIES = 16


def operands(shape: Shape) -> list[torch.Tensor]:
    """Gaussian input and weight in FP8, each followed by its row scales."""
    m, n, k = shape
    return [part for rows in (m, n) for part in reference.quantize_rows(torch.randn(rows, k, device="cuda"))]


def library(a: torch.Tensor, a_scale: torch.Tensor, b: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16, use_fast_accum=True)


def check(result: torch.Tensor, want: torch.Tensor, kernel: str, shape: Shape) -> None:
    if not (result - want).norm() <= _TOLERANCE * want.norm():
        raise RuntimeError(f"{kernel} gave a wrong result for the shape {shape}.")


def _prepared(tile: Tile | None, tensors: Sequence[torch.Tensor]) -> tuple[Callable[[], object], torch.Tensor]:
    """A call that runs the matmul, and its result."""
    if tile is None:
        return functools.partial(library, *tensors), library(*tensors)
    launcher = EagerLauncher(tensors[0].device)
    a, a_scale, b, b_scale = tensors
    mm = ScaledMatmul(a, a_scale, b, b_scale, None, torch.bfloat16, True)
    result = template.run(mm, launcher, tile) if tile.tma else streaming.run(tensors, launcher, tile, mm)[0]
    launcher()
    return launcher, result


def _call_next(calls: Iterator[Callable[[], object]]) -> None:
    next(calls)()


def time_shape(shape: Shape, tiles: Sequence[Tile]) -> dict[Tile | None, float]:
    """Seconds for the library, under None, and for each tile that fits this card."""
    a, a_scale, b, b_scale = operands(shape)
    count = min(_MOST_COPIES, -(-_BEYOND_CACHE // b.nbytes)) if any(not tile.tma for tile in tiles) else 1
    sets = [[a, a_scale, b.clone(), b_scale] for _ in range(count)]
    want = library(*sets[0]).float()
    calls = {}
    for tile in (None, *tiles):
        try:
            runs, results = zip(*(_prepared(tile, tensors) for tensors in sets), strict=True)
        except triton.OutOfResources:
            continue
        check(results[0], want, repr(tile), shape)
        calls[tile] = functools.partial(_call_next, itertools.cycle(runs))
    return race(calls)


def best(shape: Shape, seconds: dict[Tile | None, float]) -> Entry:
    tile = min(filter(None, seconds), key=seconds.__getitem__)
    return Entry(shape, tile, library=seconds[None] < seconds[tile])


def tune(shapes: Sequence[Shape], progress: Callable[[], None]) -> list[Entry]:
    """An entry for each M, N and K. `progress` is called as each is finished."""
    entries = []
    for shape in shapes:
        entries.append(best(shape, time_shape(shape, candidates(shape))))
        progress()
    return entries
