"""The backend keeps no state: weights, grad modes, checkpoints, seeds and long runs."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8_inductor
from tests.support.programs import Lambda
from tests.support.yardstick import Yardstick, assert_close, error, step
from tests.workflows.common import Block, Stack, assert_like_yardstick, compiled, converted, flat, rows

aten = torch.ops.aten


def fused_optimizer(model, x):
    model(x).square().mean().backward()
    torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()


def load_state_dict(model, x):
    model.load_state_dict({name: 30 * torch.randn_like(tensor) for name, tensor in model.state_dict().items()})


def copy_into_data(model, x):
    for parameter in model.parameters():
        parameter.data.copy_(1e-3 * torch.randn_like(parameter))


def merge_an_adapter(model, x):
    model.up.weight.data += torch.randn(160, 4) @ torch.randn(4, 64)


def test_the_next_call_uses_changed_weights(device):
    block = Block()
    model, x = Lambda(lambda m, x: m.block(x) - x, block=block), torch.randn(300, 64, requires_grad=True)
    function = compiled(model)
    before = step(function, model, x)
    for change in (fused_optimizer, merge_an_adapter, load_state_dict, copy_into_data):
        change(block, x)
        after = step(function, model, x)
        assert error(after[0], before[0]) > 0.5, change
        with Yardstick():
            yardstick = step(model, model, x)
        assert_like_yardstick(after, step(model, model, x), yardstick)
        before = after
    assert len(rows()) == len(rows(fp8=True)) == 6


@pytest.mark.internals
def test_every_grad_mode_runs_in_fp8_with_the_same_bits(graphs):
    model, x = Block(), torch.randn(200, 64)
    function, outputs = compiled(model), []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode) * 2:
        before = graphs.fp8_matmuls
        with mode():
            outputs.append(function(x))
        assert graphs.fp8_matmuls == before + 2
        if mode is torch.enable_grad:
            outputs[-1].sum().backward()
            assert graphs.fp8_matmuls == before + 6
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_checkpoint_loads_strictly_into_the_plain_model_and_back(graphs, tmp_path):
    model, plain, x = Stack().bfloat16(), Stack().bfloat16(), torch.randn(40, 64).bfloat16()
    model.compile(backend="fp8")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert graphs.fp8_matmuls == 3 * 12
    trained = model(x)

    def layout(module):
        return [(name, tensor.dtype, tensor.shape) for name, tensor in module.state_dict().items()]

    assert layout(model) == layout(plain)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    plain.load_state_dict(torch.load(tmp_path / "model.pt"), strict=True)
    model.load_state_dict(Stack().state_dict(), strict=True)
    assert not torch.equal(model(x), trained)
    model.load_state_dict(plain.state_dict(), strict=True)
    assert torch.equal(model(x), trained)


KEEP_MATMULS = functools.partial(create_selective_checkpoint_contexts, [aten.addmm.default, aten.mm.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": KEEP_MATMULS},
}


def trained_once(function, model, x):
    """The gradients, and the bytes kept for them other than the model's own."""
    kept, own = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    model.zero_grad()
    x.grad = None
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = function(x)
    output.square().sum().backward()
    return flat([x.grad, *(p.grad for p in model.parameters())]), sum(n for at, n in kept.items() if at not in own)


@pytest.mark.internals_sample
@pytest.mark.slow
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_checkpointing_keeps_the_gradients_and_its_saving(graphs, place, kind):
    model, x = Stack(), torch.randn(512, 64, requires_grad=True)

    def through(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, **CHECKPOINTS[kind])
        return x

    if place == "inside":
        without, function = compiled(model), compiled(lambda x: through(model.layers, x))
    else:
        blocks = [compiled(block) for block in model.layers]
        without, function = nn.Sequential(*blocks), functools.partial(through, blocks)
    want, kept_without = trained_once(without, model, x)
    before = graphs.fp8_matmuls
    got, kept = trained_once(function, model, x)
    assert graphs.fp8_matmuls - before >= 12
    assert torch.equal(got, want)
    # Each block's input, and what the policy asks for. Scales take 4 bytes a row or a channel.
    asked = 2 * (x.nbytes + (512 * 160 * 4 if (place, kind) == ("inside", "selective") else 0))
    assert kept <= 1.05 * asked and kept < kept_without


def test_only_the_head_and_the_router_are_left_alone(graphs):
    def forward(m, tokens):
        x = m.embedding(tokens)
        x = m.mlp.down(m.mlp.gate(x).sigmoid() * m.mlp.up(x))
        return m.lm_head(x * m.moe.gate(x).softmax(-1).topk(2).values.sum(-1, keepdim=True))

    mlp = nn.ModuleDict({"gate": nn.Linear(64, 96), "up": nn.Linear(64, 96), "down": nn.Linear(96, 64)})
    parts = {"embedding": nn.Embedding(128, 64), "mlp": mlp, "moe": nn.ModuleDict({"gate": nn.Linear(64, 16)})}
    model = Lambda(forward, lm_head=nn.Linear(64, 128), **parts)
    step(compiled(model, {"fp8.skip": ["mlp.dwon"]}), model, torch.randint(128, (40,)))
    assert {row["module"]: row["reason"] for row in rows(fp8=False)} == {
        "lm_head": "output head over a vocabulary",
        "moe.gate": "expert router: its output reaches a top-k",
    }
    assert graphs.fp8_matmuls == 9
    assert "'mlp.dwon' matched no linear" in str(fp8_inductor.report())


@pytest.mark.parametrize(("rows_in_table", "inputs", "is_head"), [(128, 64, True), (64, 256, False), (64, 64, False)])
def test_an_unnamed_head_is_known_by_a_tables_whole_shape(graphs, rows_in_table, inputs, is_head):
    parts = {"table": nn.Embedding(rows_in_table, 64), "first": nn.Linear(64, inputs)}
    model = Lambda(
        lambda m, tokens: m.last(m.first(m.table(tokens)).relu()), last=nn.Linear(inputs, rows_in_table), **parts
    )
    compiled(model)(torch.arange(40))
    assert converted() == ({"first"} if is_head else {"first", "last"})


def test_a_narrow_attention_head_is_not_taken_for_an_adapter(graphs):
    def forward(m, scores, values):
        return m.out((scores.softmax(-1) @ values).transpose(0, 1).flatten(1)) + m.up(m.down(scores[0, :, :64]))

    model = Lambda(forward, out=nn.Linear(64, 64), down=nn.Linear(64, 16), up=nn.Linear(16, 64))
    compiled(model)(torch.randn(4, 8, 128), torch.randn(4, 128, 16))
    assert {row["module"]: row["reason"] for row in rows(fp8=False)} == dict.fromkeys(
        ["down", "up"], "low-rank adapter"
    )
    assert graphs.fp8_matmuls == 2


def train(model, function, steps, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for _ in range(steps):
        x = torch.randn(1000, 64, dtype=torch.bfloat16)
        (function(x) - x.roll(1, -1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return flat(model.parameters())


@pytest.mark.slow
def test_the_same_seed_gives_the_same_bits_twice(device):
    def run(seed):
        torch.compiler.reset()
        torch.manual_seed(seed)
        model = nn.Sequential(Block(), nn.Dropout(0.1)).bfloat16()
        return train(model, compiled(model), 20 if device == "cuda" else 3)

    assert torch.equal(run(0), run(0))
    assert len(rows()) == len(rows(fp8=True)) > 0


@pytest.mark.gpu
def test_memory_is_flat_over_1000_steps():
    used = []
    with torch.device("cuda"):
        model = nn.Sequential(Block(), nn.Dropout(0.1)).bfloat16()  # the graph of the test above, from the cache
        weights = train(model, compiled(model), 1000, lambda: used.append(torch.cuda.memory_allocated()))
    assert weights.isfinite().all() and len(rows()) == len(rows(fp8=True)) > 0
    assert max(used[10:]) <= used[9]


@pytest.mark.gpu
def test_cuda_graphs_replay_with_scales_that_follow_the_data():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.GELU(), nn.Linear(512, 256, bias=False)).bfloat16()
        x, grad = torch.randn(2, 512, 256, dtype=torch.bfloat16)
    function, skips = compiled(model, {"mode": "reduce-overhead"}), counters["inductor"]["cudagraph_skips"]

    def replay(x, grad):
        torch.compiler.cudagraph_mark_step_begin()
        return [result.clone() for result in step(function, model, x, grad=grad)]

    for _ in range(3):  # warms up, and records
        replay(x.clone().requires_grad_(), grad.clone())
    for size in (1e6, 1e-6, 1.0):
        inputs, incoming = (x * size).requires_grad_(), grad / size
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = replay(inputs, incoming)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(got, model, inputs, grad=incoming)
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert list(get_manager(0, create_if_none_exists=False).get_roots())
    assert len(rows()) == len(rows(fp8=True)) == 6
