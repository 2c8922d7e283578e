"""The head's kernels against their references: in Triton's interpreter, and on a GPU."""

import contextlib
from unittest import mock

import pytest
import torch

from fp8_inductor.kernels.formats import E5M2
from fp8_inductor.kernels.loss import chunked, probe, reference
from fp8_inductor.kernels.reference import quantize_rows, transpose
from tests.support.heads import kernels_in_interpreter
from tests.support.yardstick import error


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Chunks are one tile long, so that small tensors have several."""
    with (
        kernels_in_interpreter() if request.param == "cpu" else contextlib.nullcontext(),
        mock.patch.multiple(chunked, LOGITS_BYTES=1, TURNED_BYTES=1, TILE=16),
        torch.device(request.param),
    ):
        yield torch.device(request.param)


def assert_as_reference(name, *args, limit=2e-6):
    """A last bit can move a value to the next in FP8, so those results have a limit of their own."""
    found, wanted = (getattr(module, name)(*args) for module in (chunked, reference))
    for ours, theirs in zip(*([each] if torch.is_tensor(each) else each for each in (found, wanted)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype == E5M2 and ours.numel():
            assert torch.equal(ours.float() == 0, theirs.float() == 0) or (ours.float() != theirs.float()).sum() < 9
            assert (ours.float() != theirs.float()).float().mean() < max(1e-3, 10 * limit)
        elif ours.numel():
            assert error(ours, theirs) <= limit
    return found


def logits_and_targets(words, tokens=5, dtype=torch.bfloat16):
    """The first and the last word are targets, and the rows lie apart, at an odd offset."""
    target = torch.randint(words, (tokens,))
    target[:2] = torch.tensor([0, words - 1])
    return (torch.randn(tokens, words + 3) * 3 - 40).to(dtype)[:, 1:-2], target


@pytest.mark.parametrize(
    ("words", "dtype", "settings"),
    [
        (1100, torch.bfloat16, (1.0, 0.0, False, True)),
        (512, torch.float16, (0.5, 0.0, True, True)),
        (129, torch.float32, (30.0, 1 / 30, False, True)),
        (2049, torch.bfloat16, (3000.0, 1 / 3000, True, True)),
    ],
)
def test_softmax_rows(where, words, dtype, settings):
    logits, target = logits_and_targets(words, dtype=dtype)
    *statistics, _ = assert_as_reference("softmax_rows", logits, target, words, *settings, limit=1e-5)
    *alone, nothing = chunked.softmax_rows(logits, target, words, *settings[:-1], False)
    assert nothing.numel() == 0 and all(map(torch.equal, alone, statistics))


def test_a_row_that_is_not_finite_spoils_no_other(where):
    logits, target = logits_and_targets(1100)
    clean = chunked.softmax_rows(logits, target, 1100, 1.0, 0.0, False, True)
    logits[0, 7], logits[1, 1098], logits[2, 1:900] = torch.nan, torch.inf, -torch.inf
    found = chunked.softmax_rows(logits, target, 1100, 1.0, 0.0, False, True)
    assert reference.Statistics(*found[:-1]).total.isfinite().tolist() == [False, False, True, True, True]
    assert not found[-1][2, 1:900].float().any() and found[-1][2].float().isfinite().all()
    assert all(torch.equal(ours[3:].float(), theirs[3:].float()) for ours, theirs in zip(found, clean, strict=True))


@pytest.mark.parametrize("word", [-1, 200])
def test_a_target_outside_the_vocabulary_is_an_error(word):
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        chunked.softmax_rows(torch.zeros(1, 200), torch.tensor([word]), 200, 1.0, 0.0, False, True)


@pytest.mark.parametrize(("words", "biased", "in_fp8"), [(203, True, False), (208, False, False), (203, True, True)])
def test_logits_in_chunks(where, words, biased, in_fp8):
    """Small whole numbers, whose sums are exact in any order. FP8 operands come padded."""
    x, w = (torch.randint(-1, 2, (rows, 32)).bfloat16() for rows in (35, 208 if in_fp8 else words))
    bias = torch.randint(-2, 3, (len(w),)).bfloat16() if biased else None
    operands = [
        each for pair in ((x, None), (w, None)) for each in (quantize_rows(pair[0], pow2=True) if in_fp8 else pair)
    ]
    linear = *operands, bias, x.dtype, False, "row", "row"
    assert_as_reference("linear_softmax_rows", *linear, torch.randint(words, (35,)), words, 1.0, 0.0, False, True)


@pytest.mark.parametrize("with_powers", [False, True])
def test_cast_gradient(where, with_powers):
    grad, target = logits_and_targets(1100)
    powers = reference.softmax_rows(grad, target, 1100, 1.0, 0.0, False, True)[-1]
    grad[2:4], factor = 0, torch.tensor([1e-3, -1e-2, 3e-9, 0.0, 0.0])
    rest = (powers, factor) if with_powers else (None, None)
    data, _ = assert_as_reference("cast_gradient", grad, -0.5, target, *rest)
    assert torch.equal(data[2].float(), powers[2].float() * with_powers) and not data[3].float().any()
    grad[0, 1099], grad[1, 5] = torch.inf, torch.nan
    assert chunked.cast_gradient(grad, 1.0, target, *rest)[1].isfinite().tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(("dtype", "even"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, True)])
def test_weight_gradient(where, dtype, even):
    """One word is the target of more tokens than a step of its sum takes, and some tokens have no gradient."""
    logits, target = logits_and_targets(43, tokens=37)
    grad = reference.softmax_rows(logits, target, 43, 1.0, 0.0, False, True)[-1]
    x, own, shift = torch.randn(37, 48).to(dtype), torch.randn(37), 2.0 ** -torch.randint(20, (37,))
    target[10:30], own[5:12] = 9, 0
    data, scale = quantize_rows(x.T)
    operands = grad, shift, transpose(data.T), scale / 2**15, x[0] if even else None, False
    limit = max(2e-4, torch.finfo(dtype).eps)
    assert_as_reference("head_weight_gradient", *operands, x, target, own, 43, limit=limit)


def test_chunks_cover_everything_and_keep_to_their_size():
    for count in (0, 1, 128, 129, 16384, 16385, 128256):
        parts = chunked.chunks(count, 1000, 2_100_000)
        assert [i for part in parts for i in range(count)[part]] == list(range(count))
        assert all(part.stop - part.start <= min(2048, parts[0].stop) and part.start % 128 == 0 for part in parts)


@pytest.mark.gpu
def test_the_probe_passes_and_sees_a_fault():
    assert probe.works(torch.device("cuda", 0))
    with mock.patch.object(chunked, "_add_targets"), pytest.raises(ArithmeticError, match="head_weight_gradient"):
        probe.attempt(torch.device("cuda", 0))


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_past_two_billion_entries():
    tokens, words = 131072, 16400
    grad = torch.full((tokens, words), 0x3D, dtype=torch.uint8, device="cuda").view(E5M2)  # 1.25
    x, ones = torch.rand(tokens, 32, device="cuda").bfloat16(), torch.ones(tokens, device="cuda")
    data, scale = quantize_rows(x.T)
    target = torch.zeros(tokens, dtype=torch.long, device="cuda")
    found = chunked.head_weight_gradient(grad, ones, data, scale, None, False, x, target, ones, words)
    dense = 1.25 * (data.double() * scale).sum(1)
    assert error(found[1:], dense.expand(words - 1, -1)) < 0.01 and error(found[0], dense + x.double().sum(0)) < 0.01
