"""Whether the head's kernels work with this Triton and this card, found by trying them.

They are built when they first run, which is too late for a fallback.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels.launch.trial import succeeds
from fp8_inductor.kernels.loss import chunked, reference
from fp8_inductor.kernels.reference import quantize_rows, transpose

_TOKENS, _WORDS, _WIDTH = 150, 1100, 64  # ragged, with several blocks in a row
_TOLERANCE = 0.02  # far over what last bits explain, and under what a fault does


def _both(name: str, *args: Any) -> list[Tensor]:
    """The reference's results, once the kernels have given the same."""
    results = (getattr(module, name)(*args) for module in (chunked, reference))
    found, wanted = ([*each] if isinstance(each, tuple) else [each] for each in results)
    for ours, theirs in zip(found, wanted, strict=True):
        if not (ours.float() - theirs.float()).norm() <= _TOLERANCE * theirs.float().norm():
            raise ArithmeticError(f"{name} gave a wrong result")
    return wanted


def attempt(where: torch.device) -> None:
    generator = torch.Generator(where).manual_seed(0)
    logits, x = (torch.randn(_TOKENS, n, device=where, generator=generator).bfloat16() for n in (_WORDS, _WIDTH))
    target = torch.randint(_WORDS, (_TOKENS,), device=where, generator=generator)
    *statistics, powers = _both("softmax_rows", logits, target, _WORDS, 1.0, 0.0, False, True)
    scale = reference.Statistics(*statistics).scale
    grad, _ = _both("cast_gradient", logits, 1.0, target, powers, scale)
    data, xt_scale = quantize_rows(x.T)
    xt = transpose(data.T)
    _both("head_weight_gradient", grad, scale, xt, xt_scale, x[0], False, x, target, statistics[0], _WORDS)


@functools.cache
def works(where: torch.device) -> bool:
    if where.type != "cuda" or not torch.cuda.is_available():
        return True  # the references run, or the plan is for another machine
    return succeeds("The head's loss", attempt, where)
