"""Attention's reference against exact attention, and its kernels against the reference."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fp8_inductor.kernels.attention import probe, reference
from fp8_inductor.kernels.reference import SLACK_BUDGET, quantize_rows
from tests.support.attention import ON_HOPPER, by_kernels, real_values
from tests.support.yardstick import error

GPU = pytest.param("cuda", marks=ON_HOPPER)
# A last bit of a score flips the odd rounding of P, and the result is in bf16. Rounding P and V costs 3.5% on noise.
TOLERANCE = 0.008


def operands(where, batch=2, heads=4, key_heads=2, queries=200, keys=300, width=128, dtype=torch.bfloat16):
    sizes = [(batch, heads, queries, width), *[(batch, key_heads, keys, width)] * 2]
    return [torch.randn(each, device=where).to(dtype) for each in sizes]


def exact(q, k, v, causal):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)


def attend(q, k, v, causal=False):
    """By the reference on the CPU, and by the kernels on a GPU."""
    arguments = q, k, v, causal, q.size(-1) ** -0.5
    return (by_kernels(*arguments)[0] if q.is_cuda else reference.attention(*arguments)).transpose(1, 2)


@pytest.mark.parametrize("where", ["cpu", GPU])
class TestAgainstExactAttention:
    @pytest.mark.parametrize("causal", [False, True])
    def test_noise_shows_the_rounding_and_no_more(self, where, causal):
        held = operands(where)
        assert 0.02 < error(attend(*held, causal), exact(*held, causal)) < 0.045

    def test_a_large_common_offset_in_the_keys_costs_nothing(self, where):
        q, k, v = operands(where)
        k = k + 30 * torch.randn_like(k[:, :, :1])
        assert error(attend(q, k, v), exact(q, k, v, False)) < 0.045

    def test_outlier_channels(self, where):
        q, k, v = operands(where)
        q[..., 5] *= 4
        k[..., 9] = k[..., 9] * 4 + 100
        v[..., 17] *= 1000
        found, expected = attend(q, k, v), exact(q, k, v, False)
        assert max(error(found[..., channel], expected[..., channel]) for channel in range(128)) < 0.065

    def test_an_attention_sink_does_not_drown_the_other_keys(self, where):
        """Each has a ten-millionth of the sink's weight, which e4m3 could not hold under one scale for a row."""
        q, k, v = operands(where, batch=1, heads=2, queries=20, keys=8192)
        q[..., 0], k[..., 0], k[:, :, 0], v[:, :, 0] = 4, 0, 0, 0
        k[:, :, 0, 0] = 16 * math.sqrt(128) / 4
        v[:, :, 1:] += 1
        assert error(attend(q, k, v), exact(q, k, v, False)) < 0.1

    def test_blocks_of_values_may_differ_by_any_factor(self, where):
        q, k, v = operands(where, keys=640)
        v *= torch.tensor([1e-30, 1e30, 0, 1e-20, 1e29], device=where).repeat_interleave(128)[:, None].to(v.dtype)
        assert error(attend(q, k, v), exact(q, k, v, False)) < 0.045

    def test_scores_may_fall_or_rise_by_hundreds_from_block_to_block(self, where):
        q, k, v = operands(where, queries=50, keys=1024)
        q, k = torch.zeros_like(q), torch.zeros_like(k)
        q[..., 0], q[:, :, ::2, 0] = 8, -8
        k[..., 0] = torch.arange(1024, device=where) // 128 * 256
        assert error(attend(q, k, v), exact(q, k, v, False)) < 0.04

    def test_zeros_give_zeros(self, where):
        assert not attend(*map(torch.zeros_like, operands(where)), True).any()

    @pytest.mark.parametrize("bad", [math.nan, math.inf])
    @pytest.mark.parametrize("operand", range(3))
    def test_a_nan_or_an_infinity_shows_in_its_own_batch_entry_alone(self, where, operand, bad):
        held = operands(where, batch=3, queries=70, keys=140)
        clean = attend(*held)
        held[operand][1, 1, 33, 7] = bad
        found = attend(*held)
        assert torch.equal(found[::2], clean[::2]) and found[1, 1 if operand == 0 else 2, 33, 7].isnan()


@pytest.mark.parametrize("where", [GPU])
def test_131072_keys_with_values_of_one_sign(where):
    q, k, v = operands(where, batch=1, heads=2, key_heads=1, queries=256, keys=131072)
    v = v.abs()
    assert error(attend(q, k, v), exact(q, k, v, False)) < 0.01


@pytest.mark.parametrize("where", ["cpu", GPU])
@pytest.mark.parametrize(("width", "causal"), [(128, False), (128, True), (64, True), (64, False)])
def test_the_kernels_agree_with_the_reference_at_any_length(where, width, causal):
    lengths = [(1, 1), (5, 129), (63, 31), (64, 128), (192, 192), (193, 257), (385, 100), (700, 1300), (2500, 2500)]
    for queries, keys in lengths if where == "cuda" else [(33, 130) if causal else (5, 1)]:
        heads, key_heads = (6, 6) if queries % 2 and where == "cuda" else (10, 2) if where == "cuda" else (5, 1)
        held = operands(where, 3 if where == "cuda" else 2, heads, key_heads, queries, keys, width)
        (found,) = by_kernels(*held, causal, width**-0.5)
        assert error(found, reference.attention(*held, causal, width**-0.5)) < TOLERANCE, (queries, keys)


@pytest.mark.parametrize("where", [GPU])
def test_fp32(where):
    held = operands(where, dtype=torch.float32)
    (found,) = by_kernels(*held, True, 128**-0.5)
    assert found.dtype == torch.float32 and error(found, reference.attention(*held, True, 128**-0.5)) < TOLERANCE


@pytest.mark.parametrize(
    ("where", "pow2"), [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=ON_HOPPER)]
)
def test_the_guard_measures_the_rows_on_which_the_proof_is_loose(where, pow2):
    """In the first entry, only the last causal rows see a huge value. The second has none, and the third a NaN."""
    q, k, v = operands(where, batch=3, heads=2, key_heads=2, queries=140, keys=140, width=64)
    v[0, 1, 130] *= 1e6
    q[2, 0, 7, 0] = math.nan
    data, scales = by_kernels(q, k, v, True, 0.125, pow2)
    rows = reference.attention(q, k, v, True, 0.125).flatten(2)
    measured, proven = quantize_rows(rows, pow2=pow2)[1], reference.quantize_values(v)[1].flatten(1).amax(1)
    found, scales = real_values((data, scales)).view(rows.shape), scales.view(measured.shape)
    assert (scales[0, :128] * SLACK_BUDGET < proven[0]).all() and (scales[0, 130:] == proven[0]).any()
    assert (scales[1] == proven[1]).all() and found[2, 7].isnan().all()
    errors = ((found - rows).norm(dim=-1) / rows.float().norm(dim=-1)).flatten()
    assert errors.isnan().sum() == 1 and errors.nan_to_num().max() < 0.05
    expected = reference.attention_to_fp8(q, k, v, True, 0.125, pow2)[1].view(scales.shape)
    assert torch.isclose(scales, expected, rtol=0.02, equal_nan=True).float().mean() > 0.98


def test_the_result_never_passes_the_proven_bound():
    """The tightest case: every value is the largest that its scale holds."""
    q, k, v = operands("cpu", batch=1, queries=40, dtype=torch.float32)
    data, scales = reference.attention_to_fp8(q, k, torch.full_like(v, 448 * 4), False, 0.1, False)
    assert (scales == 4).all() and (data.float() == 448).all()
    assert reference.attention(q, k, torch.full_like(v, 448 * 4), False, 0.1).max() <= 448 * 4 * (1 + 1e-6)


def test_operands_that_do_not_fit_are_named():
    q, k, v = operands("cpu", heads=3, queries=4, keys=4)
    with pytest.raises(ValueError, match=r"heads that divide the queries': got \[2, 3, 4, 128\]"):
        reference.attention(q, k, v, False, 1.0)


@pytest.mark.parametrize("where", [GPU])
def test_the_probe_passes_and_can_fail(where, monkeypatch):
    assert probe.works(torch.device(where, 0))
    monkeypatch.setattr(reference, "attention", lambda q, *_: q.transpose(1, 2))
    assert not probe.works.__wrapped__(torch.device(where, 0))


@pytest.mark.slow
def test_the_kernels_build_for_hopper_and_no_path_leaves_a_descriptor_unset():
    """In a process of its own, which has not run the interpreter, and in which torch has not chosen another ptxas."""
    command, environment = [sys.executable, "-m", "tests.support.descriptors"], dict(os.environ)
    environment.pop("TRITON_PTXAS_PATH", None)
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("checked") >= 5, done.stderr[-3000:]
