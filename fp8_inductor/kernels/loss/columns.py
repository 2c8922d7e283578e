"""The kernels on either side of the weight gradient's matmul, which sums down each word's column of the gradient."""

from __future__ import annotations

from fp8_inductor.kernels.triton_or_stub import tl, triton


@triton.jit
def fp8_turn_gradient(
    turned: tl.tensor, grad: tl.tensor, shifts: tl.tensor, tokens: tl.tensor, length: tl.tensor, words: tl.tensor,
    STRIDE: tl.constexpr, TOKENS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    # `turned` is [words, length], with zeros past the last token. Both of those sizes are multiples of 16.
    across = tl.cdiv(words, WORDS)
    token = (tl.program_id(0) // across) * TOKENS + tl.arange(0, TOKENS)[:, None]
    word = (tl.program_id(0) % across) * WORDS + tl.arange(0, WORDS)[None, :]
    held = tl.load(grad + token.to(tl.int64) * STRIDE + word, (token < tokens) & (word < words), other=0.0)
    shifted = held.to(tl.float32) * tl.load(shifts + token, token < tokens, other=0.0)
    tl.store(turned + word.to(tl.int64) * length + token, shifted.to(tl.float8e5), (token < length) & (word < words))


@triton.jit
def fp8_add_targets(
    out: tl.tensor, x: tl.tensor, own: tl.tensor, words: tl.tensor, order: tl.tensor, ends: tl.tensor,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # `words` are the targets, sorted. The program at the start of each run of equal ones sums the run, in fp32.
    # Atomics would round a common word's row once for each of its tokens, in an order that varies.
    place = tl.program_id(0)
    word = tl.load(words + place)
    if (word != tl.load(words + place - 1, place > 0, other=-1)) & (word >= 0) & (word < VOCABULARY):
        end, column = tl.load(ends + place), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        sums = tl.zeros((TOKENS, BLOCK), tl.float32)
        for start in range(place, end, TOKENS):
            places = start + tl.arange(0, TOKENS)[:, None]
            token = tl.load(order + places, places < end, other=0)
            rows = tl.load(x + token * WIDTH + column[None, :], (places < end) & (column[None, :] < WIDTH), other=0.0)
            sums += rows.to(tl.float32) * tl.load(own + token, places < end, other=0.0)
        row = out + word.to(tl.int64) * WIDTH + column
        tl.store(row, tl.load(row, column < WIDTH).to(tl.float32) + tl.sum(sums, 0), column < WIDTH)
