"""Times the grouped matmuls on this card, for `max-autotune` and for a tuning table."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.cards.tuning import SWIZZLES, Entry, Tile
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.grouped import dispatch, library
from fp8_inductor.kernels.launch.eager import race
from fp8_inductor.kernels.launch.trial import outside_compiler

_TOLERANCE = 0.02  # far above what the order of a sum changes, and far below what a misplaced tile does
_CHUNK = 1 << 26  # elements that are held in more than 8 bits at a time


def _gaussian(generator: torch.Generator, *shape: int) -> Tensor:
    """Bytes as a cast makes them. The power that a card draws, and so its speed, follows their bits."""
    out = torch.empty(shape, dtype=E4M3, device=generator.device)
    for part in out.view(-1).split(_CHUNK):
        part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(0, 100, generator=generator).clamp_(-448, 448))
    return out


def example(problem: GroupedProblem, where: torch.device) -> ops.GroupedMatmul | ops.GroupedWeightGrad:
    """The busiest expert gets three times the tokens of the idlest."""
    generator, groups, (m, n, k) = torch.Generator(where), problem.groups, problem.shape
    rows = groups * (k if problem.wgrad else m)
    shares = torch.linspace(0.5, 1.5, groups, dtype=torch.float64, device=where).cumsum(0)
    ends = (shares / shares[-1] * rows).round().int()
    one = torch.ones((rows, 1), dtype=torch.float32, device=where)
    if problem.wgrad:
        return ops.GroupedWeightGrad(
            _gaussian(generator, rows, m), one, _gaussian(generator, rows, n), one, ends, problem.fast
        )
    a, b = _gaussian(generator, rows, k), _gaussian(generator, groups, n, k)
    return ops.GroupedMatmul(a, one, b, one.new_ones(groups, n, 1), ends, problem.fast, "row", "row")


def _candidates(problem: GroupedProblem, swizzles: Sequence[int]) -> list[Tile]:
    """A swizzle changes nothing once its stripe is as tall as the result."""
    distinct = [size for size in SWIZZLES if size == SWIZZLES[0] or size * 32 < problem.shape[0]]
    return [replace(tile, swizzle=size) for tile in tiles_for(problem) for size in swizzles or distinct]


def time_kernels(
    problem: GroupedProblem, where: torch.device, swizzles: Sequence[int] = ()
) -> dict[Tile | None, float]:
    """Seconds for each tile, and under None for the library if it takes the matmul."""
    mm, op = example(problem, where), ops.grouped_weight_grad if problem.wgrad else ops.grouped_scaled_mm
    tiles = [*_candidates(problem, swizzles), *[None] * (isinstance(mm, ops.GroupedMatmul) and library.takes(mm))]
    calls = {tile: functools.partial(op, *mm._replace(kernel=dispatch.kernel_name(tile))) for tile in tiles}
    samples = [call().flatten()[-_CHUNK // 16 :].float() for call in calls.values()]
    for tile, sample in zip(tiles, samples, strict=True):
        if not (sample - samples[-1]).norm() <= _TOLERANCE * samples[-1].norm():
            raise RuntimeError(f"{tile!r} gave a wrong result for {problem}.")
    return race(calls)


@functools.cache
def best(problem: GroupedProblem, where: torch.device, swizzles: tuple[int, ...] = ()) -> Entry:
    def timed() -> dict[Tile | None, float]:
        with torch.cuda.device(where):
            return time_kernels(problem, where, swizzles)

    seconds = outside_compiler(timed)
    tile = min(filter(None, seconds), key=seconds.__getitem__)
    return Entry(problem.shape, tile, None in seconds and seconds[None] < seconds[tile], problem.groups, problem.wgrad)


def tune(problems: Sequence[GroupedProblem], progress: Callable[[], None]) -> list[Entry]:
    entries = []
    for problem in problems:
        entries.append(best(problem, torch.device("cuda", torch.cuda.current_device())))
        progress()
    return entries
