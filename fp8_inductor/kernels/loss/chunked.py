"""The head's ops on a GPU. Each loops over chunks at run time, so that one graph serves any number of tokens, and only
a chunk of the logits, or of the transposed gradient, ever exists. Nothing here waits for the device."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import ALIGNMENT, E5M2, Block
from fp8_inductor.kernels.loss import columns, rows
from fp8_inductor.kernels.loss.reference import Softmax, Statistics
from fp8_inductor.kernels.matmul import torch_mm
from fp8_inductor.kernels.reference import padded

LOGITS_BYTES = 512 << 20  # the most that a chunk takes
TURNED_BYTES = 256 << 20
TILE = 128  # a chunk's length is a multiple of this, as a matmul's tiles are
_ROW_BLOCK, _ELEMENTS_PER_WARP = 16384, 512
_TURN_TILE = {"TOKENS": 128, "WORDS": 128, "num_warps": 4}
_TARGETS_TILE = {"TOKENS": 8, "BLOCK": 512, "num_warps": 4}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    with torch.cuda.device(args[0].device) if args[0].is_cuda else contextlib.nullcontext():
        kernel[grid](*args, **constants)


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def chunks(count: int, bytes_each: int, most_bytes: int) -> list[slice]:
    """Of about equal lengths, of which the first is the greatest."""
    tiles = _ceil_div(count, TILE)
    parts = max(1, _ceil_div(tiles, max(1, most_bytes // max(1, TILE * bytes_each))))
    length = max(1, _ceil_div(tiles, parts)) * TILE
    return [slice(start, min(count, start + length)) for start in range(0, count, length)]


def _row_config(width: int) -> dict[str, int]:
    block = min(_ROW_BLOCK, max(_ELEMENTS_PER_WARP, 1 << (width // 4).bit_length()))
    return {"BLOCK": block, "num_warps": block // _ELEMENTS_PER_WARP}


def _by_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _aligned(tensor: Tensor) -> Tensor:
    is_fit = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


class _Rows:
    """The results of `softmax_rows`, filled a chunk at a time."""

    def __init__(self, target: Tensor, softmax: Softmax) -> None:
        self.target, self.softmax = _aligned(target), softmax
        statistics = [target.new_empty(len(target), dtype=torch.float32) for _ in Statistics._fields]
        self.results = (
            *statistics,
            target.new_empty((len(target), padded(softmax.vocabulary) * softmax.keep), dtype=E5M2),
        )
        is_word = (target >= 0) & (target < softmax.vocabulary)
        torch._assert_async(is_word.all(), "a target of the cross-entropy is outside the vocabulary")

    def fill(self, part: slice, logits: Tensor) -> None:
        width, gain, inner, measured, _ = self.softmax
        results = [each[part] for each in self.results]
        sizes = results[-1].size(1), logits.stride(0), width
        args = *results, logits, self.target[part], *sizes, gain, inner, measured
        launch(rows.fp8_softmax_rows, (len(logits),), *args, **_row_config(width))


def softmax_rows(logits: Tensor, target: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    found = _Rows(target, Softmax(*settings))
    if len(target):
        found.fill(slice(None), _by_rows(logits))
    return found.results


def linear_softmax_rows(
    x: Tensor, x_scale: Tensor | None, w: Tensor, w_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype,
    fast: bool, x_block: Block, w_block: Block, target: Tensor, *settings: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    found, width = _Rows(target, Softmax(*settings)), len(w)
    parts = chunks(len(x), width * dtype.itemsize, LOGITS_BYTES)
    if x_scale is not None and w_scale is not None:
        x, x_scale, w, w_scale = map(_aligned, (x, x_scale, w, w_scale))
        bias = None if bias is None else _aligned(bias)
        for part in parts:
            scale = x_scale[part] if x_block == "row" else x_scale
            found.fill(
                part, _by_rows(torch_mm.scaled_mm(x[part], scale, w, w_scale, bias, dtype, fast, x_block, w_block))
            )
        return found.results
    buffer = x.new_empty(parts[0].stop if parts else 0, padded(width))
    # At an odd width cuBLAS takes a far slower kernel, so the last few words get a matmul of their own.
    bulk = width // ALIGNMENT * ALIGNMENT
    for part in parts:
        logits = buffer[: part.stop - part.start]
        for words in (each for each in (slice(0, bulk), slice(bulk, width)) if each.start < each.stop):
            if bias is None:
                torch.mm(x[part], w[words].T, out=logits[:, words])
            else:
                torch.addmm(bias[words], x[part], w[words].T, out=logits[:, words])
        found.fill(part, logits)
    return found.results


def cast_gradient(
    grad: Tensor, gain: float, target: Tensor, powers: Tensor | None, factor: Tensor | None
) -> tuple[Tensor, Tensor]:
    grad, (tokens, width) = _by_rows(grad), grad.shape
    data, scale = grad.new_empty((tokens, padded(width)), dtype=E5M2), grad.new_empty(tokens, dtype=torch.float32)
    inputs = [None if each is None else each.contiguous() for each in (target, powers, factor)]
    if tokens:
        sizes = grad.stride(0), width, padded(width)
        launch(rows.fp8_cast_gradient, (tokens,), data, scale, grad, *inputs, *sizes, gain, **_row_config(width))
    return data, scale


def _multiply(
    out: Tensor, turned: Tensor, ones: Tensor, xt: Tensor, xt_scale: Tensor, even: Tensor | None, fast: bool
) -> None:
    if out.dtype == torch.bfloat16 and out.is_cuda:  # the only dtype that every library writes under row scales
        torch._scaled_mm(turned, xt.T, ones, xt_scale.view(1, -1), even, None, out.dtype, fast, out=out)
    else:
        out.copy_(torch_mm.scaled_mm(turned, ones, xt, xt_scale, even, out.dtype, fast, "row", "row"))


def _add_targets(out: Tensor, x: Tensor, target: Tensor, own: Tensor) -> None:
    # Ignored tokens all name one word, and would make one long run of zeros.
    words, order = torch.where(own == 0, -1, target.int()).sort(stable=True)
    ends = torch.searchsorted(words, words, right=True, out_int32=True)
    grid = len(x), _ceil_div(x.size(1), _TARGETS_TILE["BLOCK"])
    args = out, x.contiguous(), own.contiguous(), words, order, ends, *out.shape
    launch(columns.fp8_add_targets, grid, *args, **_TARGETS_TILE)


def head_weight_gradient(
    grad: Tensor, shift: Tensor, xt: Tensor, xt_scale: Tensor, even: Tensor | None, fast: bool,
    x: Tensor, target: Tensor, own: Tensor, vocabulary: int,
) -> Tensor:  # fmt: skip
    (tokens, width), length = grad.shape, xt.size(1)
    if not tokens:
        return x.new_zeros(vocabulary, x.size(1))
    grad, shift, xt, xt_scale = map(_aligned, (grad, shift, xt, xt_scale))
    even = None if even is None else _aligned(even)
    out, parts = x.new_empty(width, x.size(1)), chunks(width, length, TURNED_BYTES)
    buffer, ones = grad.new_empty(parts[0].stop, length), xt_scale.new_ones(parts[0].stop, 1)
    for part in parts:
        turned = buffer[: part.stop - part.start]
        tiles = _ceil_div(length, _TURN_TILE["TOKENS"]) * _ceil_div(len(turned), _TURN_TILE["WORDS"])
        args = turned, grad[:, part], shift, tokens, length, len(turned), width
        launch(columns.fp8_turn_gradient, (tiles,), *args, **_TURN_TILE)
        _multiply(out[part], turned, ones[: len(turned)], xt, xt_scale, even, fast)
    _add_targets(out[:vocabulary], x, target, own)
    return out[:vocabulary]
