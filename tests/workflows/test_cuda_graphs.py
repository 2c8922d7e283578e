"""The recipe for CUDA graphs, against the same blocks compiled without them."""

import copy

import pytest
import torch

from tests.support.yardstick import error
from tests.workflows.common import LLAMA_LINEARS, converted, counting, flat, forced, language_model, run_recipe

pytestmark = pytest.mark.gpu


def with_and_without(model, blocks_of, run):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    plain, skips = copy.deepcopy(model), counters["inductor"]["cudagraph_skips"]
    for block in blocks_of(plain):
        block.compile(backend="fp8", dynamic=False)
    run_recipe("CUDA graphs, block by block", model=model, blocks=blocks_of(model))
    with forced():
        results = run(model), run(plain)
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert list(get_manager(0, create_if_none_exists=False).get_roots())
    return results


@pytest.mark.parametrize(("lora", "accumulated"), [(False, 1), (False, 2), (True, 1)])
def test_training(lora, accumulated):
    model = language_model(dtype=torch.bfloat16, num_hidden_layers=3, use_cache=False).cuda()
    if lora:
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    batches = torch.stack([counting(48, start) for start in range(24)]).view(6, 4, 48).cuda()

    def train(model):
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer, losses = torch.optim.Adam(trained, 3e-3), []
        for each in trained if accumulated > 1 else ():
            each.grad = torch.zeros_like(each)
        for step in range(10 * accumulated):
            losses.append(model(batches[step % 6], labels=batches[step % 6]).loss)
            losses[-1].backward()
            if (step + 1) % accumulated == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=accumulated == 1)
        return [loss.item() for loss in losses]

    got, want = with_and_without(model, lambda model: model.model.layers, train)
    assert converted("forward") >= LLAMA_LINEARS <= converted("dgrad")
    assert got == pytest.approx(want, rel=5e-3) and got[-1] < 0.95 * got[0]


@torch.no_grad()
def test_a_diffusion_transformers_results_outlast_its_next_call():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 16}
    with torch.device("cuda"):
        model = diffusers.FluxTransformer2DModel(
            num_layers=1, num_single_layers=3, joint_attention_dim=32, pooled_projection_dim=48, **sizes
        ).eval()
        images = torch.randn(5, 2, 144, 16)
        rest = torch.randn(2, 10, 32), torch.randn(2, 48), torch.rand(2), torch.rand(144, 3), torch.zeros(10, 3)

    def run(model):
        return [model(image, *rest).sample for image in images]

    got, want = with_and_without(model, lambda model: model.single_transformer_blocks, run)
    assert {"proj_mlp", "proj_out", "to_q"} <= converted()
    assert error(flat(got), flat(want)) < 1e-3 < error(got[0], got[1])
