"""DDP, FSDP2 and tensor parallelism against one process, as checks for `tests.support.gloo`."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fp8_inductor
from tests.support.blocks import store_in_blocks
from tests.support.yardstick import Yardstick, error
from tests.workflows.common import Block, Stack, compiled, flat, rows, run_recipe

HIDDEN = 160


def gradients(model, function, x, target):
    (function(x).float() * target).sum(-1).mean().backward()
    return {
        name: p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for name, p in model.named_parameters()
    }


def assert_close_to_one_process(got, plain, x, target, pieces=lambda grads: [flat(grads.values())], dtype=None):
    rounded = copy.deepcopy(plain).to(dtype)
    want = gradients(plain, plain, x, target)
    with Yardstick(lambda a, b: HIDDEN not in (*a.shape, *b.shape)):
        yardstick = gradients(rounded, rounded, x.to(dtype), target)
    for ours, theirs, exact in zip(pieces(got), pieces(yardstick), pieces(want), strict=True):
        assert 0.005 < error(ours, exact) <= 1.15 * error(theirs, exact), (error(ours, exact), error(theirs, exact))


def my_share(*tensors):
    return (tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in tensors)


def ddp(mesh, _):
    plain, (x, target) = Stack(), torch.randn(2, 400, 64)
    model = copy.deepcopy(plain)
    got = gradients(model, run_recipe("DDP", model=model)["model"], *my_share(x, target))
    assert len(rows()) == len(rows(fp8=True)) == 12
    assert_close_to_one_process(got, plain, x, target)


def ddp_with_a_bucket_boundary_after_each_norm(mesh, _):
    plain, (x, target) = Stack(), torch.randn(2, 400, 64)
    model = copy.deepcopy(plain)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.01)
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000):  # a megabyte would hold the whole model
        got = gradients(model, compiled(wrapped, {"fp8.scaling": "proven"}), *my_share(x, target))
    inputs = {row["module"]: row["operands"][0] for row in rows(role="forward", fp8=True)}
    assert {name.removeprefix("module.") for name in inputs} == {
        f"layers.{i}.{n}" for i in "01" for n in ("up", "down")
    }
    assert any(name.endswith("up") and operand["producer"] == "input" for name, operand in inputs.items()), inputs
    assert {row["operands"][1]["producer"] for row in rows(role="forward")} == {"parameter"}
    assert len(rows()) == len(rows(fp8=True)) == 12
    assert_close_to_one_process(got, plain, x, target)


class Gained(Block):
    """With two ranks, one has an empty shard of the gain."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return super().forward(x) * self.gain


def keeping_no_weight(model):
    kept = []

    def forward(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            output = model(x)
        weights = [tensor for tensor in kept if sorted(tensor.shape) == [64, HIDDEN]]
        assert len(weights) >= 4 and not any(weight.untyped_storage().nbytes() for weight in weights)
        return output

    return forward


def fsdp2(mesh, _):
    plain = Stack(block=Gained).to(mesh.device_type)
    x, target = torch.randn(2, 400, 64, device=mesh.device_type).bfloat16().float()
    model = copy.deepcopy(plain)
    run_recipe("FSDP2", model=model, mesh=mesh)
    assert model.layers[0].gain.to_local().numel() == (dist.get_rank() == 0)
    got = gradients(model, keeping_no_weight(model), *my_share(x, target))
    assert len(rows()) == len(rows(fp8=True)) > 0
    matrices = lambda grads: [flat(grad for grad in grads.values() if grad.dim() == 2)]  # noqa: E731
    assert_close_to_one_process(got, plain, x, target, matrices, torch.bfloat16)
    assert all(grad.isfinite().all() and grad.any() for grad in got.values())


def tensor_parallel_with_one_shard_1000_times_larger(mesh, _):
    plain, (x, target) = Stack(depth=1), torch.randn(2, 400, 64)
    with torch.no_grad():
        plain.layers[0].up.weight[HIDDEN // 2 :] *= 1000
    model = copy.deepcopy(plain)
    run_recipe("Tensor parallelism", model=model, mesh=mesh)
    got = gradients(model, model, x, target)
    assert len(rows()) == len(rows(fp8=True)) == 6
    assert all(HIDDEN // 2 in row["shape"] for row in rows())

    def each_shard(grads):
        return [*grads["layers.0.up.weight"].chunk(2, 0), *grads["layers.0.down.weight"].chunk(2, 1)]

    assert_close_to_one_process(got, plain, x, target, each_shard)


def trained_beside_stored(model, function, x, target):
    (function(x).float() * target).sum(-1).mean().backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return flat(grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads)


def half_in_blocks():
    return fp8_inductor.quantize_weights(store_in_blocks(Stack(), skip=["up"]))


def ddp_sends_stored_bytes_once(mesh, _):
    alone, (x, target) = half_in_blocks().to(mesh.device_type), torch.randn(2, 400, 64, device=mesh.device_type)
    model = copy.deepcopy(alone)
    if dist.get_rank():
        model.layers[0].up.weight_fp8.zero_()
    wrapped = DistributedDataParallel(model.requires_grad_())
    assert torch.equal(model.layers[0].up.weight, alone.layers[0].up.weight)
    assert sum(each.nbytes for each in wrapped.modules_buffers) < 0.05 * 4 * 64 * HIDDEN
    got = trained_beside_stored(model, compiled(wrapped), *my_share(x, target))
    assert 0.005 < error(got, trained_beside_stored(alone, alone, x, target)) < 0.06


def fsdp2_shards_stored_bytes(mesh, _):
    alone = half_in_blocks().to(mesh.device_type)
    x, target = torch.randn(2, 400, 64, device=mesh.device_type).bfloat16().float()
    model = copy.deepcopy(alone)
    run_recipe("FSDP2", model=model.requires_grad_(), mesh=mesh)
    got = trained_beside_stored(model, keeping_no_weight(model), *my_share(x, target))
    assert 0.005 < error(got, trained_beside_stored(alone, alone, x, target)) < 0.06
    assert {row["operands"][1]["producer"] for row in rows(fp8=True)} == {"stored"}
    for name in ("up", "down"):
        layer, whole = (getattr(each.layers[1], name) for each in (model, alone))
        assert layer.weight_fp8.to_local().nbytes == 64 * HIDDEN // mesh.size()
        assert torch.equal(layer.weight.full_tensor(), whole.weight)


CHECKS = [ddp, ddp_with_a_bucket_boundary_after_each_norm, fsdp2, tensor_parallel_with_one_shard_1000_times_larger]
ON_STORED_WEIGHTS = [ddp_sends_stored_bytes_once, fsdp2_shards_stored_bytes]
CHECKS += ON_STORED_WEIGHTS
