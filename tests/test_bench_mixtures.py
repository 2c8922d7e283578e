import pytest
import torch

from bench import mixtures, whole_models

pytest.importorskip("transformers")


@pytest.mark.parametrize(("name", "share"), [("qwen3_moe_skewed", 0.5), ("mixtral_skewed", 1)])
def test_one_expert_takes_its_share_of_the_tokens_and_no_token_names_it_twice(name, share):
    model, forward = mixtures.WORKLOADS[name][0](whole_models.Setup(1, True, lambda _: None, None))
    seen = []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    forward()
    times = (seen[0] == 0).sum(-1)
    assert times.max() == 1 and times[:: round(1 / share)].all() and bool(times.all()) == (share == 1)
    assert len(torch.unique(seen[0])) > 4
