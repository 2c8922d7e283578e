"""`enable_fp8_all_gather` in one process. tests/workflows/test_distributed.py has it on several ranks."""

import copy
import io
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fp8_inductor import enable_fp8_all_gather
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.cast import outside_graphs, rowwise
from fp8_inductor.weights.sharded import ShardedWeight
from tests.real_size import planning, runs
from tests.support import programs
from tests.support.gathering import as_gathered
from tests.support.interpreter import InterpreterLauncher
from tests.support.lockstep import through_kernels
from tests.support.yardstick import error, step
from tests.workflows import gathered_ranks
from tests.workflows.common import Stack, compiled, flat, forced, language_model, rows
from tests.workflows.gathered_ranks import WIDTH, Experts, Gated


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def wrapped(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, ShardedWeight)}


def left_alone(model, **settings):
    with mock.patch.object(logging.getLogger("fp8_inductor.all_gather"), "info") as info:
        enable_fp8_all_gather(model, **settings)
    return dict(call.args[1:] for call in info.call_args_list)


def test_each_weight_that_is_left_has_a_reason():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(32, 32)
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("plain", "named", "tied", "too")})
    model.update({"odd": nn.Linear(32, 40), "conv": conv1d, "turned": Experts(), "stack": Experts()})
    model.too.weight, model.turned.is_transposed = model.tied.weight, True
    reasons = left_alone(model, skip=["named"])
    assert wrapped(model) == {"plain.weight", "stack.up", "stack.down"}
    wanted = {"named.weight": "skip", "tied.weight": "tied", "too.weight": "tied", "odd.weight": "multiples of 16"}
    wanted |= dict.fromkeys(["conv.weight", "turned.up", "turned.down"], "[in, out]")
    assert reasons.keys() == wanted.keys() and all(wanted[name] in reason for name, reason in reasons.items())


def test_a_transformers_model_has_its_experts_gathered_and_not_its_head():
    model = language_model("mixtral", num_local_experts=4)
    assert left_alone(model) == {"lm_head.weight": "output head over a vocabulary"}
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in wrapped(model)} == {
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj")
    }


def test_bad_calls_say_what_is_wrong_and_change_nothing(mesh):
    model = Gated()
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not dict"):
        enable_fp8_all_gather({})
    with pytest.raises(TypeError, match="skip takes globs"):
        enable_fp8_all_gather(model, skip=[3])
    fully_shard(model.down, mesh=mesh)
    with pytest.raises(RuntimeError, match="before fully_shard, and down is sharded already"):
        enable_fp8_all_gather(model)
    assert not wrapped(model)
    with pytest.warns(UserWarning, match="'dwon' matches no weight"):
        enable_fp8_all_gather(Gated(), skip="dwon")
    with pytest.warns(UserWarning, match="found no weight"):
        enable_fp8_all_gather(nn.Linear(3, 5))


def test_what_is_saved_is_plain_and_what_is_loaded_stays_wrapped():
    plain = Gated()
    model = enable_fp8_all_gather(enable_fp8_all_gather(Gated()))
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
        assert len(wrapped(model)) == len(wrapped(copy.deepcopy(model))) == 3
        torch.save(model.state_dict(), file := io.BytesIO())
        assert b"fp8_inductor" not in file.getvalue()
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert torch.equal(flat(saved.values()), flat(plain.state_dict().values()))
    assert torch.equal(model(x := torch.randn(4, WIDTH)), plain(x))  # Nothing is rounded until it is gathered.
    assert len(wrapped(model.bfloat16())) == 3 and model.up.weight.plain.dtype == torch.bfloat16


@pytest.mark.internals
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_uncompiled_blocks_train_on_the_rounded_weights_under_each_optimizer(mesh, kind):
    plain, x = Stack(depth=1, block=Gated), torch.randn(8, WIDTH)
    model, rounded = enable_fp8_all_gather(copy.deepcopy(plain)), copy.deepcopy(plain)
    for module in (model.layers[0], model):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2, **kind) for each in (model, plain)]
    for _ in range(2):
        for weight, master in zip(rounded.parameters(), plain.parameters(), strict=True):
            weight.data = master.detach().clone()
            if weight.dim() == 2:
                weight.data = ops.dequantize(*reference.quantize_rows(weight.data), weight.dtype)
        got, want = model(x), rounded(x)
        assert torch.equal(got, want) and not torch.equal(got, plain(x))
        got.sum().backward()
        for master, grad in zip(
            plain.parameters(), torch.autograd.grad(want.sum(), [*rounded.parameters()]), strict=True
        ):
            master.grad = grad
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


CHANGES = {
    "itself": lambda weight: weight.mul_(2),
    "transposed": lambda weight: weight.t().mul_(2),
    "in_a_list": lambda weight: torch._foreach_mul_([weight], 2),
    "as_a_result": lambda weight: torch.neg(torch.ones(16, 16), out=weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gathered_weight_cannot_be_changed(change):
    with torch.no_grad(), pytest.raises(RuntimeError, match="would change a weight that was gathered"):
        CHANGES[change](as_gathered(nn.Linear(16, 16)).weight)


@pytest.mark.slow
def test_one_rank_matches_plain_fsdp2(mesh, graphs):
    with forced():
        gathered_ranks.matches_plain_fsdp2(mesh, None)


def test_the_report_says_that_a_skipped_layers_weight_is_rounded(graphs):
    compiled(as_gathered(Gated()), {"fp8.skip": ["down"]})(torch.randn(8, WIDTH))
    assert "rounded to FP8 all the same" in rows(module="down", role="forward")[0]["reason"]


@pytest.mark.slow
def test_the_kernels_take_gathered_weights():
    plain, (x,) = programs.swiglu_block()
    model = as_gathered(copy.deepcopy(plain))
    with through_kernels() as graphs:
        got = step(compiled(model), model, x)
    assert not graphs.faults and len(rows()) == len(rows(fp8=True)) >= 9
    assert 0.01 < error(flat(got[2:]), flat(step(plain, plain, x)[2:])) < 0.08


@pytest.mark.parametrize("width", [48, 14336])
@pytest.mark.parametrize(("held", "dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16)])
def test_the_kernel_that_casts_a_shard_gives_the_references_bytes(width, held, dtype):
    x = torch.randn(5, width, dtype=held)
    data, scale = rowwise.run(outside_graphs.row_cast(5, width, held, dtype), [x], InterpreterLauncher({}, []))
    want = reference.quantize_rows(x.to(dtype))
    assert torch.equal(data.float(), want[0].float()) and torch.equal(scale, want[1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 48), (1792, 4096), (512, 14336), (3, 64, 768)])
def test_a_gpu_casts_a_shard_as_the_reference_does(shape):
    x = torch.randn(shape, device="cuda")
    want = reference.quantize_rows(x.bfloat16())
    data, scale = map(torch.empty_like, want)
    outside_graphs.quantize_rows_into(x, torch.bfloat16, data, scale)
    assert torch.equal(scale, want[1]) and (data.float() != want[0].float()).float().mean() < 1e-3


@pytest.mark.slow
def test_a_llama_8b_block_casts_no_weight_and_keeps_only_the_gathered_bytes(monkeypatch):
    def faked(layer, kwargs, fake=planning._faked):
        kwargs = fake(layer, kwargs)
        with next(layer.parameters()).fake_mode:
            as_gathered(layer)
        return kwargs

    def note(watcher, options, module, *args, fuse=planning.fuse_and_watch, **kwargs):
        values = [(node, node.meta.get("val")) for node in module.graph.nodes if node.op == "call_function"]
        written.append({n.target for n, v in values if torch.is_tensor(v) and {*v.shape} in sizes and not v._is_view()})
        fuse(watcher, options, module, *args, **kwargs)

    written, sizes = [], [{4096}, {1024, 4096}, {14336, 4096}]
    monkeypatch.setattr(planning, "_faked", faked)
    monkeypatch.setattr(planning, "fuse_and_watch", note)
    (plan,) = planning.plans(*runs.build("llama3_8b", "train_16384"), True, [runs.SETTINGS["h100"]])
    matmuls = [row for row in plan["matmuls"] if row["fp8"]]
    assert len(matmuls) == 21
    assert {row["operands"][1]["producer"] for row in matmuls if row["role"] != "wgrad"} == {"gathered"}
    assert not written[0] and ops.transpose in written[1] and not {ops.cast, ops.dequantize} & written[1], written
