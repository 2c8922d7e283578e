"""Uncompiled stored layers multiply their bytes in FP8 on `generate`'s prompt, and nowhere else."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fp8_inductor import quantize_weights
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.cast import outside_graphs as casts
from fp8_inductor.kernels.matmul import block_scaled, outside_graphs
from fp8_inductor.kernels.matmul.picked import picked_scaled_mm
from fp8_inductor.weights import deferred, prompts
from fp8_inductor.weights.read_only import ReadOnly
from tests.support.blocks import store_in_blocks
from tests.support.interpreter import InterpreterLauncher
from tests.support.yardstick import Yardstick, error
from tests.workflows.common import language_model

QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 144}
GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def _grouped(x, data, scale, block, ends):
    experts = torch.searchsorted(ends, torch.arange(len(x), dtype=ends.dtype), right=True).clamp_max(len(ends) - 1)
    return _picked(x, data, scale, block, experts)


def _picked(x, data, scale, block, experts):
    return picked_scaled_mm(*reference.quantize_rows(x), data, scale, experts, 1, x.dtype, "row", block)


def _linear(x, data, scale, block, bias):
    return reference.scaled_mm(*reference.quantize_rows(x), data, scale, bias, x.dtype, False, "row", block)


@contextlib.contextmanager
def on_a_prompt(wanted=True):
    token = prompts.WANTS_FP8.set(wanted)
    try:
        yield
    finally:
        prompts.WANTS_FP8.reset(token)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def counts(request, monkeypatch):
    """Counts each matmul and each expansion. On the CPU, references stand in for a Hopper card's kernels."""
    counts, on_cpu = collections.Counter(), request.param == "cpu"
    if not on_cpu and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")

    def count(module, name, function):
        monkeypatch.setattr(module, name, lambda *args: counts.update([name]) or function(*args))

    for name, stand_in in {"linear": _linear, "grouped": _grouped, "picked": _picked}.items():
        count(outside_graphs, name, stand_in if on_cpu else getattr(outside_graphs, name))
    count(ops, "dequantize", ops.dequantize)
    monkeypatch.setattr(deferred, "_failed", set())
    if on_cpu:
        monkeypatch.setattr(deferred, "_has_kernels", lambda _: True)
    with torch.device(request.param), torch.no_grad():
        yield counts


@pytest.fixture
def calls(counts):
    with on_a_prompt():
        yield counts


def expanded(model, *inputs):
    with on_a_prompt(False):
        return model(*inputs)


def assert_as_in_fp8(model, x, calls, **wanted):
    got = model(x)
    assert calls == wanted
    want = expanded(model, x)
    got, want = (each[0] if isinstance(each, tuple) else each for each in (got, want))
    assert got.dtype == want.dtype and type(got) is torch.Tensor and 0.005 < error(got, want) < 0.05


def layer(dtype=torch.bfloat16, kind=nn.Linear):
    return quantize_weights(kind(272, 144).to(dtype)).eval()


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(272,), (2, 75, 272)], ids=str)
def test_a_linear(calls, dtype, shape):
    assert_as_in_fp8(layer(dtype), tokens(*shape, dtype=dtype), calls, linear=1)


def test_a_strided_input_under_inference_mode(calls):
    with torch.inference_mode():
        assert_as_in_fp8(layer(), tokens(300, 21).T[:, 3:275], calls, linear=1)


def test_block_scales(calls):
    model = store_in_blocks(nn.Linear(272, 144).bfloat16())
    if not block_scaled.is_available(model.bias.device, None, torch.float8_e4m3fn, torch.bfloat16, 144, 272):
        pytest.skip("the library has no matmul for block scales here")
    assert_as_in_fp8(model, tokens(37, 272), calls, linear=1)


def test_conv1d(calls):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    assert_as_in_fp8(layer(kind=conv1d), tokens(2, 9, 144), calls, linear=1)


@pytest.mark.parametrize(("implementation", "matmul"), [("grouped_mm", "grouped"), ("batched_mm", "picked")])
@pytest.mark.parametrize(
    ("family", "sizes", "store"),
    [
        ("qwen3_moe", QWEN, quantize_weights),
        ("qwen3_moe", QWEN, store_in_blocks),
        ("gpt_oss", GPT_OSS, quantize_weights),
    ],
    ids=["rows", "blocks", "biases and [in, out]"],
)
def test_experts(calls, family, sizes, store, implementation, matmul):
    model = language_model(family, torch.bfloat16, **sizes)
    model.set_experts_implementation(implementation)
    block = store(model.model.layers[0].mlp)
    calls.clear()
    assert_as_in_fp8(block, tokens(1, 21, 64), calls, **{matmul: 2})


@pytest.mark.parametrize("store", [quantize_weights, store_in_blocks])
def test_experts_on_a_long_prompt(calls, store):
    model = language_model("qwen3_moe", torch.bfloat16, **QWEN)
    model.set_experts_implementation("grouped_mm")
    block = store(model.model.layers[0].mlp)
    calls.clear()
    assert_as_in_fp8(block, tokens(1, 300, 64), calls, grouped=2)


def test_a_loop_over_experts_expands_none(calls):
    model = language_model("qwen3_moe", torch.bfloat16, **QWEN)
    model.set_experts_implementation("eager")
    block = quantize_weights(model.model.layers[0].mlp)
    assert_as_in_fp8(block, tokens(1, 64, 64), calls, linear=2 * 8)


def test_rows_do_not_spoil_each_other_and_infinity_is_not_hidden(calls):
    model, x = layer(), tokens(5, 272)
    clean = model(x)
    x[1], x[2, 7], x[3] = 1e30, torch.inf, 0
    got = model(x)
    assert torch.equal(got[[0, 4]], clean[[0, 4]]) and torch.equal(got[3], model.bias)
    assert got[1].isfinite().all() and not got[2].isfinite().any() and calls == {"linear": 2}


@pytest.mark.parametrize(
    "context",
    [torch.enable_grad, Yardstick, lambda: FlopCounterMode(display=False)],
    ids=["gradients", "a dispatch mode", "a count of FLOPs"],
)
def test_where_it_expands_as_before(calls, context):
    model, x = layer(), tokens(3, 272)
    with context():
        assert torch.equal(model(x), expanded(model, x))
    assert calls == {"dequantize": 2}


def test_calls_that_no_fp8_matmul_takes(calls):
    model, x = layer(), tokens(3, 272)
    assert model(x[:0]).shape == (0, 144) and layer(torch.float32)(x.float()).dtype == torch.float32
    assert error(torch.vmap(model)(x[None])[0], F.linear(x, model.weight, model.bias)) < 0.01
    for wrong in (x.float(), x[:, :256]):
        with pytest.raises(RuntimeError, match=r"dtype|shapes"):
            model(wrong)
    assert calls.keys() == {"dequantize"} and not deferred._failed


def test_a_forward_that_does_more_with_its_weight_gets_the_values_and_cannot_write(calls):
    class Scaled(nn.Linear):
        def forward(self, x, write=False):
            weight = self.weight
            if write:
                weight.mT.mul_(2)
            assert (weight.shape, weight.dtype, weight.device, weight.mT.size(0)) == (
                (144, 272),
                x.dtype,
                x.device,
                272,
            )
            return x @ (weight * 2).T + torch.cat([weight, weight]).sum(), copy.deepcopy(weight), weight.stride()

    model, x = layer(kind=Scaled), tokens(3, 272)
    got = model(x)
    assert calls == {"dequantize": 1} and type(model.weight) is ReadOnly
    with pytest.raises(RuntimeError, match="stored in FP8"):
        model(x, write=True)
    want = expanded(model, x)
    assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1]) and got[2] == want[2]


def test_a_write_to_gathered_experts_reaches_their_matmul(calls):
    def forward(self, x, experts, factor):
        chosen = self.down_proj[experts]
        experts.zero_()
        if factor:
            chosen.mul_(factor)
        return torch.bmm(chosen, x)

    experts = quantize_weights(language_model("qwen3_moe", torch.bfloat16, **QWEN)).model.layers[0].mlp.experts.eval()
    x = tokens(2, 144, 1)
    want = torch.bmm(experts.down_proj[[5, 3]], x)
    assert 0.005 < error(forward(experts, x, torch.tensor([5, 3]), None), want) < 0.05
    assert error(forward(experts, x, torch.tensor([5, 3]), 2), 2 * want) < 1e-6 and calls["picked"] == 1


def test_a_kernel_that_fails_warns_once_and_the_weights_are_expanded(calls, monkeypatch):
    model, x, broken = layer(), tokens(3, 272), mock.Mock(side_effect=RuntimeError("no C compiler"))
    monkeypatch.setattr(outside_graphs, "linear", broken)
    with pytest.warns(UserWarning, match="high precision from now on.*no C compiler"):
        got = model(x)
    assert torch.equal(got, model(x)) and torch.equal(got, expanded(model, x)) and broken.call_count == 1


def test_elsewhere_only_the_weights_are_rounded(counts):
    model, x = layer(), tokens(3, 272)
    assert torch.equal(model(x), F.linear(x, model.weight, model.bias)) and counts.keys() == {"dequantize"}


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_moe", QWEN), ("gpt_oss", GPT_OSS)], ids=["qwen", "gpt-oss"])
@pytest.mark.parametrize(
    ("implementation", "count", "experts"), [("batched_mm", 1, 2), ("eager", 1, 2), ("batched_mm", 9, 8)]
)
def test_elsewhere_only_chosen_experts_are_expanded(counts, monkeypatch, family, sizes, implementation, count, experts):
    model = language_model(family, torch.bfloat16, **sizes)
    model.set_experts_implementation(implementation)
    stack = quantize_weights(model.model.layers[0].mlp).experts
    inputs = tokens(count, 64), torch.rand(count, 8).topk(2).indices, tokens(count, 2)
    with torch.enable_grad():  # under which whole stacks are
        want = stack(*inputs)
    monkeypatch.setattr(ops, "dequantize", spy := mock.Mock(wraps=ops.dequantize))
    assert torch.equal(stack(*inputs), want) and counts.keys() == {"dequantize"}
    one_expert = stack.gate_up_proj_fp8[0].numel() + stack.down_proj_fp8[0].numel()
    assert sum(call.args[0].numel() for call in spy.call_args_list) == experts * one_expert


@pytest.mark.parametrize(
    ("settings", "in_fp8"),
    [
        ({"backend": "fp8"}, True),
        ({"backend": "fp8", "mode": None, "options": {"fp8.strict": True}}, True),
        ({"backend": "fp8", "mode": None, "options": {"fp8.skip": ["o_proj"]}}, False),
        ({"backend": "inductor"}, False),
        (None, False),
    ],
    ids=str,
)
def test_generate_reads_its_prompt_in_fp8_only_if_it_was_given_the_backend(counts, settings, in_fp8):
    model, ids = language_model("qwen3_moe", torch.bfloat16, **QWEN).eval(), torch.randint(1, 96, (1, 21))
    model.set_experts_implementation("grouped_mm")
    quantize_weights(model.model.layers)
    config = settings and pytest.importorskip("transformers").CompileConfig(**settings)
    asked = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "compile_config": config}
    got = model.generate(ids, cache_implementation="static", **asked).logits[0]
    assert counts == ({"linear": 4, "grouped": 2} if in_fp8 else {"dequantize": 6}) and not prompts.WANTS_FP8.get()
    assert error(got, model(ids).logits[:, -1]) < (0.08 if in_fp8 else 0.01)


@pytest.mark.parametrize("width", [48, 1040])
def test_one_cast_kernel_serves_any_number_of_tokens(width):
    kernel = casts._TokenCast(width, torch.bfloat16, torch.device("cpu"))
    for count in (1, 19):
        x, launcher = tokens(count, width), InterpreterLauncher({casts._ANY_ROWS: count}, [])
        want = reference.quantize_rows(x)
        got = [launcher.empty(each.shape, each.dtype) for each in want]
        launcher.launch(kernel.source, dict(zip(kernel.names, (x, *got, count), strict=True)), [kernel.config])
        assert error(got[0].float() * got[1], want[0].float() * want[1]) < 0.003
