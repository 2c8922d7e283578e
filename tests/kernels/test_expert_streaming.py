"""The kernel for experts with few tokens, against sums in fp64 of the same FP8 values."""

from dataclasses import replace

import pytest
import torch

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.matmul import expert_streaming
from fp8_inductor.kernels.matmul.expert_streaming import Form, Operands, tile_for
from fp8_inductor.kernels.matmul.picked import picked_scaled_mm
from tests.support.blocks import expanded, rounded_in_blocks
from tests.support.interpreter import InterpreterLauncher

WHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
BLOCKS = pytest.mark.parametrize("block", ["row", "block", "tensor"])
N, K = 144, 272  # each ends inside a tile, and inside a block


def stack(experts, block, n=N, k=K):
    weight = torch.randn(experts, n, k) * torch.logspace(-1, 1, experts)[:, None, None]
    if block == "tensor":
        scale = weight.abs().amax((1, 2), keepdim=True) / 448
        return (weight / scale).to(E4M3), scale
    return rounded_in_blocks(weight) if block == "block" else reference.quantize_rows(weight)


def values(data, scale):
    return torch.stack([expanded(*pair) for pair in zip(data, scale, strict=True)]).double()


def launch(operands, form, where):
    if where == "cuda":
        return expert_streaming.call(Operands(*(x if x is None else x.cuda() for x in operands)), form).cpu()
    given = {name: each for name, each in operands._asdict().items() if each is not None}
    return expert_streaming.run([*given.values()], InterpreterLauncher({}, []), [*given], form)[0]


def worst_row(got, want):
    return float(((got - want).norm(dim=1) / want.norm(dim=1)).max())


@WHERE
@BLOCKS
def test_each_row_meets_the_expert_that_it_names(block, where):
    (a, a_scale), (b, b_scale) = reference.quantize_rows(torch.randn(2, K)), stack(5, block)
    experts = torch.tensor([4, 0, 4, -2, 1, 3])
    want = torch.einsum("snk,sk->sn", values(b, b_scale)[experts], (a.double() * a_scale).repeat_interleave(3, 0))
    assert worst_row(picked_scaled_mm(a, a_scale, b, b_scale, experts, 3, torch.float32, "row", block), want) < 1e-5
    b[2] = torch.nan  # which nobody chose
    form = Form(tile_for(1, block), torch.float32, "row", block, repeats=3)
    assert worst_row(launch(Operands(a, a_scale, b, b_scale, experts=experts), form, where), want) < 1e-3


@WHERE
def test_an_expert_that_does_not_exist_gives_nan(where):
    operands = Operands(*reference.quantize_rows(torch.randn(3, 32)), *stack(2, "row", 16, 32))
    form = Form(tile_for(1, "row"), torch.bfloat16, "row", "row")
    got = launch(operands._replace(experts=torch.tensor([2, 1, -3], dtype=torch.int32)), form, where)
    assert got[[0, 2]].isnan().all() and got[1].isfinite().all()


@WHERE
@pytest.mark.parametrize(
    ("block", "counts", "rows_each", "gathered"),
    [
        ("row", (0, 1, 15, 16, 17, 0, 2), 1, True),
        ("block", (33, 0, 1), 16, False),
        ("tensor", (0, 0, 65), 64, False),
        ("block", (127, 0, 129, 128, 1), 200, True),
    ],
)
def test_sorted_groups_of_any_size_with_nan_in_the_unused_rows(block, counts, rows_each, gathered, where):
    used, (b, b_scale), bias = sum(counts), stack(len(counts), block), torch.randn(len(counts), N).bfloat16()
    rows = torch.cat([torch.randperm(used) if gathered else torch.arange(used), used + torch.arange(3)])
    a, scale = reference.quantize_rows(torch.cat([torch.randn(used, K), torch.full((3, K), torch.nan)]))
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    products = torch.einsum("enk,sk->sen", values(b, b_scale), (a.double() * scale)[rows[:used]])
    want = products[torch.arange(used), experts] + bias[experts]
    operands = Operands(a, scale[rows], b, b_scale, torch.tensor(counts).cumsum(0).int(), bias=bias)
    form = Form(tile_for(rows_each, block), torch.float32, "row", block, fast=gathered)
    got = launch(operands._replace(a_rows=rows if gathered else None), form, where)
    assert worst_row(got[:used], want) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("block", ["row", "block"])
def test_a_long_sum_of_one_sign_is_promoted(block):
    a, scale = reference.quantize_rows(torch.rand(2, 16384))
    b, b_scale = (rounded_in_blocks if block == "block" else reference.quantize_rows)(torch.rand(1, 64, 16384))
    operands, want = Operands(a, scale, b, b_scale), (a.double() * scale) @ values(b, b_scale)[0].T
    form = Form(tile_for(1, block), torch.float32, "row", block)
    assert worst_row(launch(operands._replace(experts=torch.tensor([0, 0])), form, "cuda"), want) < 0.01
    if block == "row":  # It would not be otherwise.
        fast = launch(operands._replace(experts=torch.tensor([0, 0])), replace(form, fast=True), "cuda")
        assert worst_row(fast, want) > 0.01


@pytest.mark.gpu
def test_a_stack_of_over_2_to_the_31_bytes():
    a, scale = (each.cuda() for each in reference.quantize_rows(torch.randn(1, 4096)))
    b, b_scale = torch.empty(130, 4096, 4096, dtype=E4M3, device="cuda"), torch.ones(130, 4096, 1, device="cuda")
    b[-1] = torch.randn(4096, 4096, device="cuda")
    form, want = Form(tile_for(1, "row"), torch.float32, "row", "row"), (a.double() * scale) @ b[-1].double().T
    ends = (torch.arange(130, device="cuda") == 129).int()
    for route in ({"experts": torch.tensor([129], device="cuda")}, {"ends": ends}):
        assert worst_row(expert_streaming.call(Operands(a, scale, b, b_scale, **route), form), want) < 1e-3
