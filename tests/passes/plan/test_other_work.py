"""Matmuls that hide inside other ops are converted or listed, and their arithmetic counts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn

import fp8_inductor
from fp8_inductor.passes.graph import fused_layers
from tests.support.cases import assert_all_fp8, fp8
from tests.support.programs import Lambda
from tests.support.yardstick import error

HEADS, LENGTH, DEPTH = 8, 4096, 128
ATTENTION = 4 * HEADS * LENGTH**2 * DEPTH


def plan(function, *shapes, train=False, **parts):
    with torch.device("meta"):
        model = Lambda(function, **{name: build() for name, build in parts.items()}).bfloat16()
        inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=train) for shape in shapes]
    return fp8_inductor.explain(model, inputs, options={"fp8.target": "h100"}, train=train).to_dict()


def packed(m, q):
    starts = torch.tensor([0, LENGTH], dtype=torch.int32)
    q = q[0].transpose(0, 1)
    return varlen_attn(q, q, q, starts, starts, LENGTH, LENGTH)


ATTENDING = {
    "plain": (lambda m, q: F.scaled_dot_product_attention(q, q, q), 1),
    "causal": (lambda m, q: F.scaled_dot_product_attention(q, q, q, is_causal=True), 0.5),
    "with dropout": (lambda m, q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1), 1),
    "values narrower than keys": (lambda m, q: F.scaled_dot_product_attention(q, q, q[..., :64]), 0.75),
    "flex": (lambda m, q: flex_attention(q, q, q), 1),
    "packed": (packed, 1),
}


@pytest.mark.internals_sample
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ATTENDING)
def test_attention_is_one_row_with_its_arithmetic(name, train):
    function, share = ATTENDING[name]
    data = plan(function, (1, HEADS, LENGTH, DEPTH), train=train)
    (row,) = data["other"]
    assert not data["matmuls"] and row["reason"] == "fused attention"
    assert row["flops"] == share * ATTENTION * (3.5 if train else 1)


@pytest.mark.internals
@pytest.mark.parametrize(
    ("build", "shapes", "reason", "flops"),
    [
        (lambda: nn.Conv2d(8, 16, 3, groups=2), [(2, 8, 12, 12)], "convolution", 2 * 2 * 16 * 100 * 4 * 9),
        (lambda: nn.ConvTranspose1d(8, 16, 4, 2), [(2, 8, 10)], "convolution", 2 * 2 * 8 * 10 * 16 * 4),
    ],
)
def test_another_layer_is_listed_with_its_arithmetic(build, shapes, reason, flops):
    (row,) = plan(lambda m, *inputs: m.layer(*inputs), *shapes, layer=build)["other"]
    assert (row["module"], row["reason"], row["flops"]) == ("layer", reason, flops)


def test_a_bilinear_layer_is_listed():
    """As one op, or as the matmuls that a newer torch makes of it."""
    data = plan(lambda m, *inputs: m.layer(*inputs), (5, 16), (5, 32), layer=lambda: nn.Bilinear(16, 32, 48))
    assert 2 * 5 * 16 * 32 * 48 in [row["flops"] for row in data["matmuls"] + data["other"]]


@pytest.mark.internals
def test_a_custom_op_on_two_matrices_is_listed():
    @torch.library.custom_op("tests::product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    product.register_fake(lambda a, b: a @ b)
    (row,) = plan(lambda m, a, b: product(a, b), (8, 16), (16, 16))["other"]
    assert "custom op" in row["reason"]


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(64, 4, 96, batch_first=True, **settings).eval()


MASKS = {
    "no mask": {},
    "padding": {"src_key_padding_mask": torch.arange(20) >= torch.tensor([[20], [11]])},
    "causal": {"src_mask": nn.Transformer.generate_square_subsequent_mask(20)},
}


@pytest.mark.internals_sample
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_torchs_encoder_layer_is_converted_in_eval(graphs, settings, mask):
    layer, x = encoder_layer(**settings), torch.randn(2, 20, 64)
    with torch.no_grad():
        want = layer(x, **MASKS[mask])
        assert 1e-3 < error(fp8(layer)(x, **MASKS[mask]), want) < 0.03
        assert_all_fp8(4)
        assert error(fp8(layer, skip="*")(x, **MASKS[mask]), want) < 1e-5


@pytest.mark.internals
@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("is_self", [True, False])
def test_fused_attention_is_spelt_out_as_torch_computes_it(is_self, average):
    layer = nn.MultiheadAttention(64, 4)
    nn.init.normal_(layer.in_proj_bias)
    inputs = [torch.randn(2, 20, 64)] * 3 if is_self else list(torch.randn(3, 2, 20, 64))
    weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
    arguments = (*inputs, 64, 4, *weights, MASKS["padding"]["src_key_padding_mask"], True, average, 1)
    with torch.no_grad():
        got, want = fused_layers._attention(*arguments), torch._native_multi_head_attention(*arguments)
    torch.testing.assert_close(got, want)
