"""Whether our grouped matmuls work with this Triton, found by trying them."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.grouped import launch, reference, staging
from fp8_inductor.kernels.ops import GroupedMatmul, GroupedWeightGrad
from fp8_inductor.kernels.triton_or_stub import HAS_TRITON, triton

log = logging.getLogger("fp8_inductor")

# Ragged, with several tiles for each group of warps and more steps than stages.
_ENDS, _WIDTH, _DEPTH = (0, 1, 130, 130, 4000), 1168, 912
_FORWARD, _WGRAD = (tiles_for(GroupedProblem(8, (1024, 1024, 1024), wgrad, not wgrad))[0] for wgrad in (False, True))


def _build() -> None:
    blocks, meta = torch.empty((1, _WIDTH, staging.BLOCK), dtype=E4M3, device="meta"), torch.empty(1, device="meta")
    launch.staged_product(staging.Staged(blocks, blocks, meta.float(), meta.int()), torch.bfloat16, False, _WGRAD)


def _run(where: torch.device) -> None:
    """On small whole numbers, whose sums are exact."""
    rows, generator = _ENDS[-1], torch.Generator(where)
    sizes = (rows, _DEPTH), (rows, _WIDTH), (len(_ENDS), _WIDTH, _DEPTH)
    x, g, w = (torch.randint(-1, 2, size, device=where, generator=generator).to(E4M3) for size in sizes)
    x_one, w_one = (torch.ones((*each.shape[:-1], 1), dtype=torch.float32, device=where) for each in (x, w))
    ends = torch.tensor(_ENDS, dtype=torch.int32, device=where)
    mm, grad = (
        GroupedMatmul(x, x_one, w, w_one, ends, True, "row", "row"),
        GroupedWeightGrad(g, x_one, x, x_one, ends, False),
    )
    with torch.cuda.device(where):
        found = launch.matmul(mm, _FORWARD), launch.weight_grad(grad, _WGRAD)
    if not all(map(torch.equal, found, (reference.grouped_scaled_mm(*mm), reference.grouped_weight_grad(*grad)))):
        raise ArithmeticError("they gave a wrong result")


@functools.cache
def works(where: torch.device) -> bool:
    """A Hopper card runs the kernels and checks them. For any other device it is enough that they compile."""
    if not HAS_TRITON:
        return True  # the plan is for another machine
    runs = where.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(where)[0] == 9
    try:
        # A thread of its own is outside the compiler's fake tensors and the caller's autocast.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(functools.partial(_run, where) if runs else _build).result()
    except Exception:
        log.info("Our grouped matmuls do not work with Triton %s", triton.__version__, exc_info=True)
        return False
    return True
