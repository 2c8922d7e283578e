"""Sequence parallelism with and without `fp8.cast_before_gather`, as checks for `tests.support.gloo`."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.support.collectives import graph_traffic
from tests.support.yardstick import error
from tests.workflows.common import OPTIONS, Stack, compiled, flat, rows, run_recipe
from tests.workflows.gathered_ranks import HIDDEN, TOKENS, WIDTH, backward, taken_gradients

IN_FP8 = (WIDTH + 4) / (2 * WIDTH)  # a row's bytes and its scale, over the row in bf16


class Mlp(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(WIDTH), Mlp(bias)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def batch(step):
    x = torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(step)).bfloat16()
    return x, (x + x.flip(-1).abs()).float()


def my_part(mesh, x, target):
    x, target = (each.chunk(mesh.size(), 1)[mesh.get_local_rank()].clone() for each in (x, target))
    return x.requires_grad_(), target


def one_step(plain, mesh, setting, **options):
    """The model, with its output, its input's and its parameters' gradients, and the bytes of each all-gather."""
    torch.compiler.reset()
    model = run_recipe("Sequence parallelism", model=copy.deepcopy(plain).bfloat16(), mesh=mesh)["model"]
    x, target = my_part(mesh, *batch(0))
    with mock.patch.dict(OPTIONS, {"fp8.cast_before_gather": setting, **options}), graph_traffic() as sizes:
        output, _ = backward(model, x, target)
    return model, (output, x.grad, flat(taken_gradients(model))), sizes


def assert_alike(plain, mesh, before, after):
    """The outputs have the same bits, and the gradients are as close to fp32's."""
    x, target = batch(0)
    backward(plain, x := x.float().requires_grad_(), target)
    wanted = my_part(mesh, x.grad, target)[0].detach(), flat(taken_gradients(plain))
    assert torch.equal(before[0], after[0])
    for old, new, want in zip(before[1:], after[1:], wanted, strict=True):
        errors = [error(each.float(), mesh.size() * want) for each in (old, new)]
        print(f"sequence parallelism: gradient errors {errors}")
        assert 0.005 < errors[1] <= 1.05 * errors[0] < 0.1, errors


def losses(model, mesh):
    """With master weights in fp32, as under FSDP2."""
    masters = {weight: weight.detach().float() for weight in model.parameters()}
    optimizer, found = torch.optim.AdamW(masters.values(), 3e-4, foreach=False), []
    for step in range(20):
        found.append(backward(model, *my_part(mesh, *batch(step)))[1])
        for weight, master in masters.items():
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for weight, master in masters.items():
            weight.detach().copy_(master)
    return collectives.all_reduce(torch.stack(found), "sum", mesh).tolist()


def tokens_and_gradients_are_gathered_in_fp8(mesh, _):
    plain, runs = Stack(block=Block), []
    for setting in (False, "auto"):
        model, results, sizes = one_step(plain, mesh, setting)
        runs.append((results, sum(sizes), losses(model, mesh)))
    results, traffic, (without, with_it) = zip(*runs, strict=True)
    assert len(rows()) == len(rows(fp8=True)) == 9
    assert {row["module"] for row in rows(role="forward") if row["operands"][0]["producer"] == "gathered"} == {
        "mlp.gate",
        "mlp.up",
    }
    assert_alike(plain, mesh, *results)
    apart = max(abs(b / a - 1) for a, b in zip(without, with_it, strict=True))
    print(f"sequence parallelism: bytes {traffic}, losses apart by at most {apart}")
    assert traffic[1] / traffic[0] == IN_FP8 <= 0.52
    assert with_it == pytest.approx(without, rel=1e-3) and with_it[-1] < 0.9 * with_it[0]


def a_bias_keeps_its_gradient_in_bf16_under_a_checkpoint(mesh, _):
    plain = Stack(depth=1, block=lambda: Checkpointed(bias=True))
    (_, before, old), (_, after, new) = (one_step(plain, mesh, setting) for setting in (False, "auto"))
    assert_alike(plain, mesh, before, after)
    # The tokens are gathered in forward and again in backward.
    assert len(old) == 3 and sum(new) == old[0] * (1 + 2 * IN_FP8), (old, new)


def ranks_that_convert_differently_gather_as_before(mesh, _):
    """One rank's 192 columns are converted as they are, and the other's 191 are not."""
    style = ColwiseParallel(input_layouts=Shard(1))
    linear, even = (parallelize_module(nn.Linear(WIDTH, n).bfloat16(), mesh, style) for n in (HIDDEN - 1, HIDDEN))
    with graph_traffic() as sizes, torch.no_grad():
        compiled(linear)(my_part(mesh, *batch(0))[0])
    assert sizes == [batch(0)[0].nbytes] and rows(fp8=True)
    torch.compiler.reset()  # Dynamo's guards see only this rank's sizes.
    with graph_traffic() as sizes, torch.no_grad():
        compiled(even)(my_part(mesh, *batch(0))[0])
    assert sizes[0] == batch(0)[0].numel()


@torch.no_grad()
def a_gather_written_by_hand(mesh, _):
    linear, (whole, _) = nn.Linear(WIDTH, WIDTH).bfloat16(), batch(0)

    def layer(x, returns_tokens):
        tokens = torch.cat(collectives.all_gather_tensor(x, 0, mesh).chunk(2), 1)
        return linear(tokens), tokens * 2 if returns_tokens else None

    def run(length, returns_tokens=False, **options):
        tokens, options = whole[:, :length], {f"fp8.{name}": each for name, each in options.items()}
        with graph_traffic() as sizes:
            function = compiled(layer, options, fullgraph=True, dynamic=True)
            output, _ = function(my_part(mesh, tokens, tokens)[0].detach(), returns_tokens)
        assert 0.02 < error(output, linear(tokens)) < 0.045
        return output, sum(sizes) / tokens.nbytes

    want, share = run(48)
    assert share == 1  # A plain tensor does not say what the other ranks hold.
    for length in (48, 20):
        output, share = run(length, cast_before_gather=True)
        assert torch.equal(output, want[:, :length]) and share == IN_FP8
    assert run(48, cast_before_gather=True, bounds={"*": {"input": 6.0}})[1] == 0.5
    assert run(48, cast_before_gather=True, scaling="tensorwise")[1] == 1
    assert run(48, returns_tokens=True, cast_before_gather=True)[1] == 1
