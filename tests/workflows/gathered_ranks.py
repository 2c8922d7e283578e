"""FSDP2 with and without `enable_fp8_all_gather`, as checks for `tests.support.gloo`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_inductor
from fp8_inductor.weights.sharded import gathers_uneven_shards
from tests.support.collectives import fsdp_traffic
from tests.support.yardstick import error
from tests.workflows.common import Stack, flat, rows, run_recipe

WIDTH, HIDDEN, TOKENS = 128, 384, 96
POLICY = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Gated(nn.Module):
    """Over three ranks, the rows of `gate` and `up` split evenly, and those of `down` do not."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)
        self.down = nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Experts(nn.Module):
    is_transposed = False

    def __init__(self, experts=2):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, WIDTH, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(experts, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        experts = len(self.up)
        ends = torch.arange(1, experts + 1, dtype=torch.int32) * (len(x) // experts)
        hidden = F.grouped_mm(x, self.up.mT, offs=ends).tanh()
        return x + torch.bmm(hidden.view(experts, -1, WIDTH), self.down.mT).flatten(0, 1)


def sharded(model, mesh, gathered):
    model = copy.deepcopy(model)
    return run_recipe("FP8 all-gather" if gathered else "FSDP2", model=model, mesh=mesh)["model"]


def batch(step, rank, mesh):
    """One rank's tokens, and a target that can be learnt. With a gradient for the tokens, all blocks share a graph."""
    tokens = TOKENS * ({"cpu": 5, "cuda": 20}[mesh.device_type] if mesh.size() == 1 else 1)
    x = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(step * mesh.size() + rank))
    x = x.to(mesh.device_type).bfloat16().float()
    return x.requires_grad_(), (x + x.flip(-1).abs()).detach()


def backward(model, x, target):
    output = model(x)
    loss = F.mse_loss(output.float(), target)
    loss.backward()
    return output.detach(), loss.detach()


def train(model, optimizer, mesh, steps):
    """Each step's loss, summed over the ranks."""
    losses = []
    for step in steps:
        losses.append(backward(model, *batch(step, mesh.get_local_rank(), mesh))[1])
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(total := torch.stack(losses), group=mesh.get_group())
    return total.tolist()


def taken_gradients(model):
    grads = [each.grad.full_tensor() if hasattr(each.grad, "full_tensor") else each.grad for each in model.parameters()]
    model.zero_grad()
    return grads


def assert_one_step_matches(before, after, exact, mesh, limit=1.05):
    """The outputs have the same bits. An input gradient rounds its weight otherwise, and must be as close to fp32's.

    Returns the bytes that each model gathered, and where the weights of the last graph's FP8 matmuls came from.
    """
    outputs, grads, traffic = [], [], []
    for model in (before, after):
        with fsdp_traffic() as sizes:
            outputs.append(backward(model, *batch(0, mesh.get_local_rank(), mesh))[0])
        grads.append(flat(taken_gradients(model)))
        traffic.append(sum(sizes))
    for rank in range(mesh.size()):
        backward(exact, *batch(0, rank, mesh))
    want = flat(taken_gradients(exact)) / mesh.size()
    assert torch.equal(*outputs)
    errors = [error(each, want) for each in grads]
    assert 0.01 < errors[1] <= limit * errors[0] < 0.1 and error(*grads) < errors[0], (errors, error(*grads))
    print(f"{mesh.size()} ranks: gradient errors {errors}, apart {error(*grads):.4f}, bytes {traffic}")
    return traffic, {row["module"]: row["operands"][1]["producer"] for row in rows(role="forward", fp8=True)}


def matches_plain_fsdp2(mesh, _):
    plain = Stack(block=Gated).to(mesh.device_type)
    before, after = (sharded(plain, mesh, gathered) for gathered in (False, True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traffic, sources = assert_one_step_matches(before, after, plain, mesh)
    assert len(rows()) == len(rows(fp8=True))
    is_left = WIDTH % mesh.size() != 0 and not gathers_uneven_shards()
    assert sources == {"gate": "gathered", "up": "gathered", "down": "parameter" if is_left else "gathered"}
    assert any("[128, 384] are not gathered in FP8, because their shards" in str(w.message) for w in caught) == is_left
    # Two blocks are gathered twice each. What is not converted takes two bytes an element, with its padding.
    others = 4 * 2 * -(-WIDTH // mesh.size()) * mesh.size() * (1 + HIDDEN * is_left)
    assert mesh.size() == 1 or 0.5 < (traffic[1] - others) / (traffic[0] - others) <= 0.52, traffic
    # At a rate of 1e-3, two runs without the gather already differ by 0.1% if their weights start a last bit apart.
    losses = [train(model, torch.optim.AdamW(model.parameters(), 3e-4), mesh, range(20)) for model in (before, after)]
    print(f"{mesh.size()} ranks: losses apart by at most {max(abs(b / a - 1) for a, b in zip(*losses, strict=True))}")
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[1][-1] < 0.9 * losses[1][0]
    assert_no_weight_outlives_its_block(after, mesh)


def assert_no_weight_outlives_its_block(model, mesh):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda each: each):
        output = model(batch(0, 0, mesh)[0])
    weights = [tensor for tensor in kept if sorted(tensor.shape) == [WIDTH, HIDDEN]]
    assert len(weights) >= 4 and not any(weight.untyped_storage().nbytes() for weight in weights)
    output.sum().backward()


def stacked_experts(mesh, _):
    plain = Stack(depth=1, block=Experts)  # The third of three ranks has no expert.
    before, after = (sharded(plain, mesh, gathered) for gathered in (False, True))
    # An input gradient rounds its experts twice: three roundings for two, in one of the two layers' paths.
    traffic, sources = assert_one_step_matches(before, after, plain, mesh, limit=1.1)
    is_left = mesh.size() == 3 and not gathers_uneven_shards()
    assert sources == dict.fromkeys(("up", "down"), "parameter" if is_left else "gathered")
    assert traffic[1] / traffic[0] == (1 if is_left else (WIDTH + 4) / (2 * WIDTH))


def _shard_blocks(model, mesh, **settings):
    for block in model.layers:
        block.compile(backend="fp8")
        fully_shard(block, mesh=mesh, mp_policy=POLICY, **settings)
    return fully_shard(model, mesh=mesh, mp_policy=POLICY)


def weights_that_are_gathered_as_before(mesh, _):
    plain = Stack(depth=1, block=Gated)
    models = copy.deepcopy(plain), fp8_inductor.enable_fp8_all_gather(copy.deepcopy(plain), skip=["up"])
    by_columns = {"shard_placement_fn": lambda weight: Shard(1) if weight.shape == (WIDTH, HIDDEN) else None}
    before, after = (_shard_blocks(model, mesh, **by_columns) for model in models)
    with pytest.warns(UserWarning, match=r"\[128, 384\] are not gathered in FP8, because they are sharded along dim 1"):
        _, sources = assert_one_step_matches(before, after, plain, mesh)
    assert sources == {"gate": "gathered", "up": "parameter", "down": "parameter"}


def other_ways_to_shard(mesh, _):
    """Each gives the bits of plain sharding, in forward and in the input's gradient, or is refused on every rank."""
    plain = Stack(depth=1, block=Gated)

    def run(mesh, **settings):
        model = _shard_blocks(fp8_inductor.enable_fp8_all_gather(copy.deepcopy(plain)), mesh, **settings)
        x, target = batch(0, 0, init_device_mesh("cpu", (4,)))
        for _ in range(2):
            output, _ = backward(model, x, target)
        return flat([output, x.grad])

    want, hybrid = run(mesh), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    assert torch.equal(run(hybrid), want) and torch.equal(run(mesh, reshard_after_forward=False), want)
    assert torch.equal(run(mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)), want)
    with pytest.raises(
        (AssertionError, NotImplementedError), match=r"Expected 1 all_gather_output|smaller mesh is not supported"
    ):
        run(mesh, reshard_after_forward=2)


def with_tensor_parallelism(_, __):
    mesh, plain = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), Stack(depth=1, block=Gated)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    before, after = (copy.deepcopy(plain) for _ in range(2))
    for model in (before, after):
        parallelize_module(model.layers[0], mesh["tensor"], plan)
    models = (_shard_blocks(model, mesh["data"]) for model in (before, fp8_inductor.enable_fp8_all_gather(after)))
    traffic, sources = assert_one_step_matches(*models, plain, mesh["data"])
    assert set(sources.values()) == {"gathered"} and traffic[1] <= 0.52 * traffic[0]


def _new_run(mesh, gathered):
    """On the meta device at first, as a model that is too large for one rank would be."""
    with torch.device("meta"):
        model = Stack(block=Gated)
    model = sharded(model, mesh, gathered).to_empty(device="cpu")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return model, torch.optim.AdamW(model.parameters(), 1e-3)


def _resumed(mesh, folder, gathered):
    model, optimizer = _new_run(mesh, gathered)
    state = get_state_dict(model, optimizer)
    dcp.load(dict(enumerate(state)), checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    return model, optimizer


def _whole_state(model, optimizer):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    tensors = [*weights.values(), *(each for held in state["state"].values() for each in held.values())]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}
    return flat(tensors)


def saves_and_resumes(mesh, folder):
    model, optimizer = _new_run(mesh, gathered=True)
    train(model, optimizer, mesh, range(2))
    moments = [held[key] for held in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    plain = {(type(each.to_local()), each.dtype) for each in (*model.state_dict().values(), *moments)}
    assert plain == {(torch.Tensor, torch.float32)}
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / "checkpoint")
    state = _whole_state(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(state, folder / "state.pt")
    losses = train(model, optimizer, mesh, range(2, 5))
    assert train(*_resumed(mesh, folder, gathered=True), mesh, range(2, 5)) == losses


def resumes_on_another_number_of_ranks(mesh, folder):
    runs = [_resumed(mesh, folder, gathered) for gathered in (False, True)]
    assert all(torch.equal(_whole_state(*run), torch.load(folder / "state.pt")) for run in runs)
    without, with_it = (train(*run, mesh, range(2, 5)) for run in runs)
    assert with_it[0] == without[0] and with_it == pytest.approx(without, rel=1e-3)
    assert with_it != without  # as their input gradients round otherwise


def trains_and_resumes(mesh, folder):
    """One check, so that its parts share their graphs."""
    matches_plain_fsdp2(mesh, folder)
    (saves_and_resumes if mesh.size() == 2 else resumes_on_another_number_of_ranks)(mesh, folder)
