"""Compiled matmuls on block scales and on stored experts, and LoRA on them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.matmul import block_scaled, torch_mm
from tests.support.blocks import expanded, rounded_in_blocks, store_in_blocks
from tests.support.programs import Lambda
from tests.support.running import through_reference
from tests.support.yardstick import error, rounded, step
from tests.weights.checkpoints import dequantized, fine_grained, small, transformers
from tests.workflows.common import LLAMA_LINEARS, VOCABULARY, compiled, converted, rows

EXACT = {"fp8.pow2_scales": True, "fp8.scaling": "rowwise"}  # as the yardstick rounds


def ragged(bias=True, dtype=torch.float32):
    return store_in_blocks(nn.Sequential(nn.Linear(272, 400, bias=bias, dtype=dtype)))


def weight_sources():
    return {row["role"]: row["operands"][1]["scale_source"] for row in rows(fp8=True)}


def on_exact_weights(model, x, grad):
    """The result and the input's gradient, if only the tokens and their gradients are rounded."""
    weight = expanded(model[0].weight_fp8, model[0].weight_scale)
    return rounded(x.detach().float(), -1) @ weight.T + model[0].bias.float(), rounded(grad.float(), -1) @ weight


@pytest.mark.internals
@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_the_input_gradient_run_on_the_published_bytes(device, dynamic):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if not block_scaled.is_available(torch.device(device), None, E4M3, dtype, 400, 272):
        pytest.skip("the library has no matmul for block scales here")
    model = ragged(dtype=dtype)
    function = compiled(model, EXACT, dynamic=dynamic)
    for count in (37, 200)[: 1 + dynamic]:
        x, grad = torch.randn(count, 272, dtype=dtype, requires_grad=True), torch.randn(count, 400, dtype=dtype)
        got, plain = step(function, model, x, grad=grad), step(model, model, x, grad=grad)
        for ours, want, unrounded in zip(got, on_exact_weights(model, x, grad), plain, strict=False):
            assert error(ours, want) < max(1e-5, torch.finfo(dtype).eps) and error(ours, unrounded) > 0.015
    assert weight_sources() == dict.fromkeys(["forward", "dgrad"], "in its stored blocks")


@pytest.mark.internals
def test_without_that_kernel_they_are_cast_to_row_scales_and_the_report_says_so(device):
    model, x, grad = ragged(), torch.randn(50, 272, requires_grad=True), torch.randn(50, 400)
    with mock.patch.object(block_scaled, "is_available", return_value=False), torch._inductor.utils.fresh_cache():
        got = step(compiled(model, EXACT), model, x, grad=grad)
    for ours, want in zip(got, on_exact_weights(model, x, grad), strict=False):
        assert 0.005 < error(ours, want) < 0.03  # one more rounding of the weight
    again = "cast again, from block to {} scales"
    assert weight_sources() == {"forward": again.format("row"), "dgrad": again.format("tensor")}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 128, 128), (1, 16, 16), (37, 400, 272), (130, 256, 640), (512, 1024, 4096)]
)
def test_the_librarys_kernel_matches_the_reference(m, n, k):
    if not block_scaled.is_available(torch.device("cuda"), None, E4M3, torch.bfloat16, n, k):
        pytest.skip("the library has no matmul for block scales here")
    with torch.device("cuda"):
        operands = torch.randn(m, k).to(E4M3), torch.rand(m, 1) + 0.1, *rounded_in_blocks(torch.randn(n, k))
    got, want = (
        block_scaled.library_block_mm(*operands, torch.bfloat16),
        block_scaled.block_scaled_mm(*operands, torch.float32),
    )
    assert got.shape == (m, n) and (got - want).norm() <= 0.004 * want.norm()


@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 16), (37, 400, 272), (128, 256, 512)])
def test_the_library_is_given_the_scales_that_its_layout_calls_for(m, n, k):
    def library(a, b, a_scale, _, b_scale, __, output_dtype):
        """cuBLASLt reads both scales column by column, and a weight's in runs of four."""
        blocks = -(-k // 128)
        assert len(a) % 4 == 0 and a_scale.shape == (len(a), blocks) and a_scale.stride() == (1, len(a))
        assert b_scale.shape == (-(-blocks // 4) * 4, -(-n // 128)) and b_scale.stride() == (1, len(b_scale))
        assert a.is_contiguous() and b.T.is_contiguous()
        return (a.float() * a_scale.repeat_interleave(128, 1)[:, :k]) @ expanded(b.T, b_scale[:blocks].T).T

    operands = torch.randn(m, k).to(E4M3), torch.rand(m, 1) + 0.1, *rounded_in_blocks(torch.randn(n, k))
    with mock.patch.object(F, "scaled_mm", library):
        got = block_scaled.call_library(*operands, torch.float32)
    assert error(got, block_scaled.block_scaled_mm(*operands, torch.float32)) < 1e-5


@pytest.mark.parametrize("weight_first", [False, True])
def test_the_lowering_takes_the_blocks_on_either_side_and_adds_the_bias(weight_first):
    sides = [
        (torch.randn(37, 272).to(E4M3), torch.rand(37, 1), "row"),
        (*rounded_in_blocks(torch.randn(400, 272)), "block"),
    ]
    a, b = reversed(sides) if weight_first else sides
    args = (*a[:2], *b[:2], torch.randn(len(b[0])), torch.float32, False, a[2], b[2])
    want = expanded(*a[:2]) @ expanded(*b[:2]).T + args[4]
    assert error(torch_mm.scaled_mm(*args), want) < 1e-5 and error(ops.scaled_mm(*args), want) < 1e-5


def test_a_weight_that_is_used_the_other_way_round_is_not_taken_for_its_bytes(graphs):
    model = store_in_blocks(Lambda(lambda m, x: x @ m.fc.weight, fc=nn.Linear(272, 272, bias=False)))
    x = torch.randn(40, 272, requires_grad=True)
    for got, want in zip(step(compiled(model), model, x), step(model, model, x), strict=True):
        assert 0.01 < error(got, want) < 0.05
    assert graphs.fp8_matmuls == 2


@pytest.mark.slow
@pytest.mark.parametrize("store", [fp8_inductor.quantize_weights, store_in_blocks])
def test_stored_experts_run_as_grouped_matmuls(device, store):
    model = store(small("mixtral")).model.layers[0].mlp
    x = torch.randn(1, 40, 256, dtype=torch.bfloat16, requires_grad=True)
    got, want = step(compiled(model), model, x), step(model, model, x)
    assert 0.01 < error(got[0], want[0]) < 0.07 and 0.01 < error(got[1], want[1]) < 0.09
    assert sorted((row["role"], row["operands"][1]["producer"]) for row in rows(fp8=True)) == sorted(
        [("forward", "stored"), ("dgrad", "stored")] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(("target", "block"), [("h100", "block"), ("l40s", "row")])
def test_a_layer_of_llama_8b_is_converted_under_the_default_options(target, block):
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, attn_implementation="sdpa")
    with torch.device("meta"):
        layer = store_in_blocks(transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, 0).bfloat16())
        x, angles = torch.empty(2, 4096, 4096).bfloat16().requires_grad_(), torch.empty(2, 4096, 128).bfloat16()
    options = {"fp8.target": target, "fp8.strict": True}
    plan = fp8_inductor.explain(layer, (x,), {"position_embeddings": (angles, angles)}, options=options, train=True)
    found = [row for row in plan.to_dict()["matmuls"] if row["fp8"]]
    assert len(found) == 14
    assert {row["operands"][1]["granularity"] for row in found if row["role"] == "forward"} == {block}
    assert {row["kernel"] == "library, block scales" for row in found} == {block == "block"}


@pytest.mark.slow
def test_lora_on_a_published_checkpoint_learns_as_on_its_dequantised_model(tmp_path):
    peft = pytest.importorskip("peft")
    fine_grained(small(num_hidden_layers=1), tmp_path / "source").save_pretrained(tmp_path / "fp8")
    starts = torch.randint(VOCABULARY, (50, 4, 1))
    batches = (starts + torch.randint(1, 3, (50, 4, 32)).cumsum(-1)) % VOCABULARY  # each token is 1 or 2 on

    def losses(base, prepare):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
        function, seen = prepare(model), []
        for ids in batches:
            loss = function(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(loss.item())
        return seen

    want = losses(dequantized(tmp_path / "fp8", tmp_path / "plain", torch.float32), lambda model: model)
    with through_reference() as graphs:
        got = losses(fp8_inductor.from_pretrained(tmp_path / "fp8", dtype=torch.float32), compiled)
    print(f"From {want[0]:.4f} to {want[-1]:.4f}, and in FP8 to {got[-1]:.4f}")
    assert got[-1] < got[0] - 1 and 0 < abs(got[-1] / want[-1] - 1) < 0.01
    # The first layer's input needs no gradient.
    assert converted("forward") == LLAMA_LINEARS and converted("dgrad") == LLAMA_LINEARS - {
        "q_proj",
        "k_proj",
        "v_proj",
    }
    assert graphs.fp8_matmuls == 50 * 11 and not graphs.count(ops.dequantize)
    assert set(weight_sources().values()) == {"in its stored blocks"}
