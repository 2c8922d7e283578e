"""Random masks that are causal, all true, or nearly so. A verdict must hold at every length that its graph serves."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.support.masks import Dropping, operands, with_dynamic_length


def _positions(draw, depth):
    slip = draw.choice([0] * 8 + [1, -1])
    if not depth:
        return draw.choice([f"torch.arange({slip}, n + {slip})", f"(torch.ones(n).long().cumsum(0) - {1 + slip})"])
    inner, cut = _positions(draw, depth - 1), draw.randrange(1, 4)
    return draw.choice(
        [
            f"({inner} + 3 - {3 + slip})",
            f"(n - 1 - {inner}).flip(0)",
            f"torch.cat([{inner}[:{cut}], torch.arange(n)[{cut}:] + {slip}])",
            f"torch.arange(-600, 600)[{inner} + 600]",
            f"({inner} + 100).to(torch.{draw.choice(['int8', 'int32', 'float16'])}).long().sub(100)",
            f"({inner} % {draw.choice([20, 30, 99])})",
            f"({inner} - {slip}).abs()",
            f"torch.maximum({inner}, torch.tensor({slip}))",
            f"torch.arange(0, 2 * n, 2).sub({inner})",
        ]
    )


def _mask(draw, depth):
    slip, size = draw.choice([0] * 6 + [1, -1]), draw.choice([23, 24, 31, "n", "n - 1"])
    if not depth:
        gap = f"({_positions(draw, draw.randrange(3))}[:, None] - {_positions(draw, draw.randrange(3))})"
        ones = "torch.ones(n, n).bool()"
        return draw.choice([f"({gap} >= 0)", f"({gap} > -1)", f"({gap}.abs() < {size})", f"{ones}.tril({slip})"])
    a, b = _mask(draw, depth - 1), _mask(draw, draw.randrange(depth))
    return draw.choice(
        [
            f"({a} & {b})",
            f"({a} | {b})",
            f"torch.where({a}, {b}, {a})",
            f"{a}.clone().masked_fill_(~{b}, False)",
            f"{a}.flip(0, 1).t()",
            f"{a}.repeat(2, 1, 1)[1]",
            f"{a}.flatten().view(n, n)",
            f"(1 - {a}.float()).logical_not()",
            f"(~(~{a}).triu({1 + slip}))",
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_proven_mask_is_what_the_proof_says(seed):
    draw = random.Random(seed)
    sources = [_mask(draw, draw.randrange(3)) for _ in range(24)]
    masks = eval(f"lambda n: [{', '.join(sources)}]", {"torch": torch})

    def attend(q, k, v):
        return [F.scaled_dot_product_attention(q, k, v, mask) for mask in masks(q.size(2))]

    backend = Dropping()
    torch.compile(attend, backend=backend, fullgraph=True)(
        *(with_dynamic_length(operands()) if seed % 2 else operands())
    )
    for n in (5, 23, 24, 25, 28, 29, 30, 31, 32, 33, 101) if seed % 2 else (24,):
        for source, mask, row in zip(sources, masks(n), backend.masks, strict=True):
            if row.form and all(n <= int(guard.rpartition("<=")[2]) for guard in row.guard.split(" and ") if guard):
                expected = torch.ones(n, n, dtype=torch.bool)
                assert torch.equal(mask, expected.tril() if row.form == "causal" else expected), (n, source)
    counts = Counter(row.form for row in backend.masks)
    assert counts["causal"] and counts[""], counts
