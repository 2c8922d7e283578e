"""What attention becomes once its mask is proven, by hand and in whole models, and what the report says."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8_inductor
from fp8_inductor.passes.masks import dropping
from tests.support.cases import fp8
from tests.support.masks import Dropping, operands, with_dynamic_length
from tests.support.yardstick import error

pytestmark = pytest.mark.internals_sample
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"vocab_size": 320, "num_hidden_layers": 1, "use_cache": False}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}


def expanded(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, -1, x.size(-1))


def changed_afterwards(x):
    source = x * 1
    repeated = expanded(source)
    source.data.mul_(2)
    return repeated


REPEATS = {
    "expand": (expanded, True),
    "flatten": (lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1, -1).contiguous().flatten(1, 2), True),
    "repeat_interleave": (lambda x: torch.repeat_interleave(x, 2, dim=1), True),
    "tiled": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    "along the batch": (lambda x: x.repeat_interleave(2, 0).view(2, 4, -1, 16), False),
    "copy changed": (lambda x: expanded(x).mul_(2), False),
    "source changed": (changed_afterwards, False),
    "by columns": (lambda x: expanded(x.mT.contiguous().mT), False),
}


def attend(q, k, v, repeat=expanded):
    n = q.size(2)
    return F.scaled_dot_product_attention(q, repeat(k), repeat(v), torch.ones(n, n, device=q.device).tril().bool())


def with_gradients(function, inputs):
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(sum(each.float().square().sum() for each in outputs), inputs)]


def test_only_a_true_repeat_becomes_grouped_queries():
    def several(q, k, v):
        return [attend(q, k, v, repeat) for repeat, _ in REPEATS.values()]

    backend = Dropping()
    inputs = with_dynamic_length([each.clone().requires_grad_() for each in operands(groups=2, dtype=torch.bfloat16)])
    got = with_gradients(torch.compile(several, backend=backend, fullgraph=True), inputs)
    assert backend.outcomes == ["causal"] * len(REPEATS)
    assert [call.get("enable_gqa", False) for call in backend.calls] == [grouped for _, grouped in REPEATS.values()]
    assert max(map(error, got, with_gradients(several, inputs))) < 0.01


def with_one_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(q, k, v)


@pytest.mark.parametrize(
    ("function", "settings", "grouped"),
    [
        (attend, {"width": 256}, True),
        (attend, {"width": 264}, False),
        (attend, {"width": 20}, False),
        (attend, {"dtype": torch.float32}, False),
        (with_one_kernel, {}, False),
    ],
)
def test_heads_stay_repeated_where_no_fused_kernel_is_sure_to_group_them(function, settings, grouped):
    backend, inputs = Dropping(), operands(**{"groups": 2, "dtype": torch.bfloat16, **settings})
    assert error(torch.compile(function, backend=backend, fullgraph=True)(*inputs), function(*inputs)) < 0.01
    assert [(row.form, row.grouped) for row in backend.masks] == [("causal", grouped)]


def test_a_result_keeps_the_strides_that_a_view_was_traced_with():
    """With a mask that lies by columns torch takes no fused kernel, and the two lay their results out differently."""

    def viewed(q, k, v):
        mask = torch.ones(24, 24).triu().bool().T
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, mask).view(8, 24, 16)

    def without_the_context(module, inputs):
        for node in [node for node in module.graph.nodes if "sdpa_kernel" in node.name]:
            module.graph.erase_node(node)
        return backend(module, inputs)

    backend, inputs = Dropping(), [each.transpose(1, 2).contiguous().transpose(1, 2) for each in operands()]
    assert not F.scaled_dot_product_attention(*inputs, is_causal=True).is_contiguous()
    torch.testing.assert_close(torch.compile(viewed, backend=without_the_context)(*inputs), viewed(*inputs))
    assert backend.outcomes == ["causal"]


def test_a_failure_leaves_the_masks_and_warns(graphs):
    inputs = operands(groups=2)
    with mock.patch.object(dropping, "Replay", side_effect=KeyError("renamed")):
        with pytest.warns(UserWarning, match="keeps its masks, because the passes failed: KeyError"):
            torch.testing.assert_close(fp8(attend, strict=False)(*inputs), attend(*inputs))
        with pytest.raises(Exception, match="renamed"):
            fp8(attend)(*inputs)


def language_model(family, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **TINY | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_whole_model_trains_on_the_causal_kernel(device, checkpointed):
    model, ids = language_model("mistral", sliding_window=64), torch.randint(320, (2, 40))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        torch._dynamo.mark_dynamic(ids, 1)
    weight = model.model.layers[0].self_attn.k_proj.weight
    got, want = (
        [logits := each(input_ids=ids).logits, *torch.autograd.grad(logits.float().pow(3).sum(), weight)]
        for each in (fp8(model), model)
    )
    report = fp8_inductor.report().to_dict()
    assert [(row["form"], row["grouped"], bool(row["guard"])) for row in report["masks"]] == [
        ("causal", True, checkpointed)
    ]
    assert (
        report["summary"]["converted"] >= 21 and 0.005 < error(got[0], want[0]) < 0.08 and error(got[1], want[1]) < 0.2
    )


@pytest.mark.slow
def test_explain_has_the_plan_that_runs_and_attention_gets_no_mask(graphs):
    model, ids = language_model("llama"), torch.randint(320, (2, 40))
    options = {"fp8.target": "h100", "fp8.force": True, "fp8.strict": True}
    planned = fp8_inductor.explain(model, (ids,), options=options, train=True).to_dict()
    torch.compile(model, backend="fp8", options=options)(ids).logits.sum().backward()
    ran = fp8_inductor.report().to_dict()
    assert (
        all(planned[key] == ran[key] for key in ("masks", "other", "summary")) and ran["masks"][0]["form"] == "causal"
    )
    forward, _ = (node for node in graphs.ran if "scaled_dot_product" in str(node.target))
    assert forward.args[4] is True and "attn_mask" not in forward.kwargs and forward.args[1].meta["val"].size(1) == 2
    assert not any(getattr(node.meta.get("val"), "shape", ())[-2:] == (40, 40) for node in graphs.ran)


@pytest.mark.slow
def test_the_report_gives_a_dropped_masks_gain_and_a_kept_ones_cost_at_real_size():
    with torch.device("meta"):
        model, ids = language_model("llama", **LLAMA_1B).model, torch.zeros(2, 4096, dtype=torch.long)
    options = {"fp8.target": "h200", "fp8.strict": True}
    dropped, kept = (
        fp8_inductor.explain(model, (ids,), kwargs, options=options, train=True)
        for kwargs in ({}, {"attention_mask": ids.clone()})
    )
    said = [" ".join(str(each).split()) for each in (dropped, kept)]
    assert "layers.0.self_attn is proven causal" in said[0] and "Dropping masks alone would give" in said[0]
    assert all(part in said[1] for part in ("input attention_mask", "ms in the causal form", "compile each block"))
    fast, slow = (each.to_dict()["summary"] for each in (dropped, kept))
    assert fast["estimated_gain"] > slow["estimated_gain"] > 1.1 and slow["gain_from_masks"] is None
    assert fast["estimated_gain"] > fast["gain_from_masks"] > 1.1
