"""generate() and diffusion."""

import copy

import pytest
import torch

import fp8_inductor
from tests.support.yardstick import Yardstick, error
from tests.workflows.common import (
    LLAMA_LINEARS,
    Block,
    compiled,
    converted,
    counting,
    forced,
    language_model,
    left_alone,
    rows,
    run_recipe,
)

pytestmark = pytest.mark.slow

LENGTHS = (3, 11, 20)


@pytest.fixture(scope="module")
def counter():
    """A model that has learnt to count, so that the right continuation is known."""
    model, tokens = language_model(), torch.stack([counting(36, start) for start in range(24)])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(30):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def prompts(start=0):
    tokens = torch.stack([torch.nn.functional.pad(counting(n, start), (max(LENGTHS) - n, 0)) for n in LENGTHS])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def assert_counts_on(output, start=0):
    assert torch.equal(output[:, max(LENGTHS) :], torch.stack([counting(12, start + n) for n in LENGTHS]))


def test_generate_with_a_static_cache(counter, device, monkeypatch):
    from torch._dynamo.utils import counters
    from transformers import CompileConfig

    monkeypatch.setattr(CompileConfig, "_compile_all_devices", True)
    model, skips = copy.deepcopy(counter).to(device, torch.bfloat16), counters["inductor"]["cudagraph_skips"]
    with forced():
        for start in (0, 5):
            assert_counts_on(run_recipe("generate", model=model, prompts=prompts(start))["output"], start)
    assert converted() == LLAMA_LINEARS
    assert fp8_inductor.report().to_dict()["graphs"] == 2  # the prompt, and one token
    assert len(rows(fp8=True)) == 2 * len(LLAMA_LINEARS)
    assert {row["operands"][1]["producer"] for row in rows(fp8=True)} == {"stored"}
    if device == "cuda":
        assert counters["inductor"]["cudagraph_skips"] == skips


def test_generate_with_a_growing_cache(counter, graphs):
    model = copy.deepcopy(counter)
    assert_counts_on(run_recipe("generate with a growing cache", model=model, prompts=prompts())["output"])
    assert graphs.fp8_matmuls == 12 * len(LLAMA_LINEARS)
    assert fp8_inductor.report().to_dict()["graphs"] <= 3  # the cache is empty, then strided, then contiguous


def test_llama_4_generates_in_fp8_with_a_growing_cache(graphs):
    model = language_model("llama4_text", num_local_experts=2, intermediate_size_mlp=128).eval()
    output = run_recipe("generate with a growing cache", model=model, prompts=prompts())["output"]
    assert output.size(1) == max(LENGTHS) + 12 and converted() >= LLAMA_LINEARS
    assert graphs.fp8_matmuls == 12 * (len(LLAMA_LINEARS) + 2)  # with the experts' two batched matmuls


def test_the_report_says_that_generate_on_a_compiled_wrapper_ran_uncompiled(counter, graphs):
    assert_counts_on(compiled(counter).generate(**prompts(), max_new_tokens=12))
    assert graphs.fp8_matmuls == 0
    assert "nothing ran in FP8" in str(fp8_inductor.report()) and "generate()" in str(fp8_inductor.report())


@pytest.mark.internals
@torch.no_grad()
def test_the_report_says_that_the_recompile_limit_was_reached(graphs):
    model = compiled(Block(), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        model(torch.randn(4, 64))
        assert "recompile limit" not in str(fp8_inductor.report())
        model(torch.randn(5, 64))
    assert graphs.fp8_matmuls == 2
    assert "recompile limit" in str(fp8_inductor.report()) and "uncompiled" in str(fp8_inductor.report())


@torch.no_grad()
def test_a_diffusion_transformer_block_by_block_at_several_resolutions(graphs):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 16}
    plain = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=2, joint_attention_dim=32, pooled_projection_dim=48, **sizes
    ).eval()
    model = run_recipe("diffusers", model=copy.deepcopy(plain))["model"]
    compiles = []
    for height, width in ((5, 7), (12, 12), (9, 22)):
        arguments = {
            "hidden_states": torch.randn(3, height * width, 16),
            "encoder_hidden_states": torch.randn(3, 10, 32),
            "pooled_projections": torch.randn(3, 48),
            "timestep": torch.rand(3),
            "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(float(height)), torch.arange(float(width))),
            "txt_ids": torch.zeros(10, 3),
        }
        got, want = model(**arguments).sample, plain(**arguments).sample
        with Yardstick(left_alone):
            assert 0 < error(got, want) <= 1.15 * error(plain(**arguments).sample, want)
        compiles.append(len(graphs.forward))
    assert compiles[0] == compiles[-1]
    linears = [
        layer
        for block in (*model.transformer_blocks, *model.single_transformer_blocks)
        for layer in block.modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    assert graphs.fp8_matmuls == 3 * len(linears)
    assert {"norm1.linear", "attn.to_out.0", "proj_out"} <= {row["module"] for row in rows(fp8=True)}
