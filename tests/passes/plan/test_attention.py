"""Which attention is converted, and what the report says of the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from fp8_inductor.kernels.attention.casts import Sizes
from fp8_inductor.kernels.cards.targets import TARGETS
from fp8_inductor.passes.plan import attention_cost
from tests.real_size import planning
from tests.real_size.runs import build

ON = {"fp8.attention": True, "fp8.target": "h200", "fp8.strict": True}
LONG = (1, 16, 8192, 128)


class Attend(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **self.settings)


class Block(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.attend = Attend(**settings)

    def forward(self, q, k, v):
        return self.attend(q, k, v)


def plan(q=LONG, k=None, v=None, options=ON, train=False, dtype=torch.bfloat16, **settings):
    shapes = q, k or q, v or k or q
    inputs = [torch.empty(each, device="meta", dtype=dtype, requires_grad=train) for each in shapes]
    return fp8_inductor.explain(Block(**settings), inputs, options=options, train=train)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"train": True}, "a gradient goes through it"),
        ({"attn_mask": torch.empty(8192, 8192, device="meta", dtype=torch.bfloat16)}, "it has a mask or a bias"),
        ({"dropout_p": 0.1}, "it has dropout"),
        ({"q": (1, 16, 8192, 96)}, "its heads are 96 wide"),
        ({"v": (1, 16, 8192, 64)}, "its heads are 128 and 64 wide"),
        ({"dtype": torch.float64}, "in bf16, fp16 or fp32"),
        ({"scale": -1.0}, "its scale is not a positive constant"),
        ({"q": (1, 16, 1, 128), "k": LONG}, "8 bits would be no faster"),
        ({"q": (1, 16, 256, 128)}, "8 bits would be no faster"),
        ({"options": ON | {"fp8.target": "b200"}}, "the kernel is for Hopper, not the b200"),
        ({"options": ON | {"fp8.skip": ["attend"]}}, "matches 'attend' in fp8.skip"),
        ({"options": ON | {"fp8.roles": ["wgrad"]}}, "fp8.roles leaves out forward"),
        ({"options": ON | {"fp8.kernels": "inductor"}}, "our own kernels are not in use"),
    ],
)
def test_what_stays_has_its_reason(case, reason):
    data = plan(**case).to_dict()
    (row,) = data["other"]
    assert not row["fp8"] and row["reason"].startswith("fused attention: ") and reason in row["reason"]
    assert not data["unmatched_patterns"]


def test_it_is_off_by_default_and_the_report_says_when_it_would_pay():
    off = {"fp8.target": "h200"}
    report = plan(options=off)
    assert [row["fp8"] for row in report.to_dict()["other"]] == [False]
    assert 1.2 < report.to_dict()["summary"]["gain_with"]["fp8.attention"] < 1.7 and "with fp8.attention" in str(report)
    for case in ({"train": True}, {"q": (1, 16, 256, 128)}):
        assert not plan(options=off, **case).to_dict()["summary"]["gain_with"]


def test_what_converts_is_counted_with_its_formats():
    data = plan(k=(1, 4, 8192, 128), is_causal=True, enable_gqa=True).to_dict()
    (row,) = data["other"]
    assert (row["module"], row["fp8"], row["flops"]) == ("attend", True, 2 * 16 * 8192**2 * 128)
    assert [each["format"] for each in row["operands"]] == ["int8", "int8", "e4m3", "e4m3"]
    assert data["summary"]["share"] == 1 and data["summary"]["estimated_gain"] > 1.2


def test_force_lifts_the_cost_rule():
    assert plan(q=(1, 2, 16, 64), options=ON | {"fp8.force": True}).to_dict()["other"][0]["fp8"]


def test_short_attention_pays_only_where_cuda_graphs_hide_its_launches():
    short, card = Sizes(1, 22, 22, 2304, 2304, 128), TARGETS["h200"]
    assert [attention_cost.pays(short, False, 2, card, replayed) for replayed in (False, True)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "proven"), [("llama3_8b", ["self_attn.o_proj"]), ("flux_double", []), ("wan_14b", ["attn1.to_out.0"])]
)
def test_a_real_layer_is_converted_and_lowered(layer, proven):
    pytest.importorskip("diffusers")
    (data,) = planning.plans(*build(layer, "infer_16384"), False, [ON])
    assert not data["faults"] and data["other"][0]["fp8"]
    assert {"fp8_attention_qv", "fp8_attention_k", "fp8_attention"} <= set(data["kernels"]["forward"])
    inputs = {row["module"]: row["operands"][0] for row in data["matmuls"] if row["fp8"]}
    fed = [module for module, each in inputs.items() if each["bound"] == "max|V|" and each["derivation"]]
    assert fed[:1] == proven and data["kernels"]["forward"].count("fp8_attention_guard") == len(fed)
