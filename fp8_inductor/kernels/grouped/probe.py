"""Whether our grouped matmuls work with this Triton, found by trying them."""

import functools

import torch

from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.grouped import launch, reference
from fp8_inductor.kernels.launch.trial import succeeds
from fp8_inductor.kernels.matmul.probe import specializes
from fp8_inductor.kernels.ops import GroupedMatmul, GroupedWeightGrad

# Ragged, with several tiles for each group of warps and more steps than stages.
_ENDS, _WIDTH, _DEPTH = (0, 1, 130, 130, 4000), 1168, 912


def _attempt(where: torch.device) -> None:
    """On small whole numbers, whose sums are exact."""
    rows, generator = _ENDS[-1], torch.Generator(where)
    sizes = (rows, _DEPTH), (rows, _WIDTH), (len(_ENDS), _WIDTH, _DEPTH)
    x, g, w = (torch.randint(-1, 2, size, device=where, generator=generator).to(E4M3) for size in sizes)
    x_one, w_one = (torch.ones((*each.shape[:-1], 1), dtype=torch.float32, device=where) for each in (x, w))
    ends = torch.tensor(_ENDS, dtype=torch.int32, device=where)
    mm = GroupedMatmul(x, x_one, w, w_one, ends, True, "row", "row")
    grad = GroupedWeightGrad(g, x_one, x, x_one, ends, False)
    tiles = [tiles_for(GroupedProblem.of(each))[0] for each in (mm, grad)]
    with torch.cuda.device(where):
        found = launch.matmul(mm, tiles[0]), launch.weight_grad(grad, tiles[1])
    if not all(map(torch.equal, found, (reference.grouped_scaled_mm(*mm), reference.grouped_weight_grad(*grad)))):
        raise ArithmeticError("they gave a wrong result")


@functools.cache
def works(where: torch.device) -> bool:
    """A Hopper card runs the kernels and checks them. A plan for another machine needs only that Gluon compiles."""
    if not (where.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(where)[0] == 9):
        return specializes(where)
    return succeeds("The grouped matmul", _attempt, where)
