"""Each FP8 op in plain torch: its specification, its test oracle and its CPU implementation.

Throughout, real value = FP8 value x scale, and scales are fp32. Matrices may have one leading batch dimension.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_inductor.kernels.formats import ALIGNMENT, E4M3, E5M2, Block, scale_shape, spread

# The scale of a row of zeros: the smallest normal fp32, whose reciprocal is still finite.
SMALLEST_SCALE = 2.0**-126
# How far a proven scale may exceed the measured one. docs/proofs.md has what that costs in accuracy.
SLACK_BUDGET = 2.0**8

EXPONENT_MASK, MANTISSA_MASK = 0x7F800000, 0x007FFFFF
HALF = 0x3F000000  # the bits of 0.5. Times a mantissa under this exponent, no finite bound overflows
# Both formats' largest value is 1.75 x a power of 2. Adding this carries exactly when a mantissa is above 1.75.
CARRY_ABOVE_LARGEST = 0x1FFFFF
LARGEST_EXPONENT = {E4M3: 8, E5M2: 15}


def scale_for(bound: Tensor, dtype: torch.dtype, pow2: bool, partner: Tensor | None = None) -> Tensor:
    """The smallest scale, or power of 2, under which magnitudes up to `bound` fit. NaN if `bound` is not finite.

    With a `partner`, which is another scale, it is their product that is a power of 2, to within fp32's rounding.
    """
    if partner is not None:
        mantissa = ((partner.view(torch.int32) & MANTISSA_MASK) | HALF).view(torch.float32)
        return scale_for(bound * mantissa, dtype, pow2) * mantissa.reciprocal()
    if pow2:
        exponent = (bound.view(torch.int32) + CARRY_ABOVE_LARGEST) & EXPONENT_MASK
        scale = (exponent - (LARGEST_EXPONENT[dtype] << 23)).clamp_min(1 << 23).view(torch.float32)
    else:
        scale = (bound * (1 / torch.finfo(dtype).max)).clamp_min(SMALLEST_SCALE)
    return torch.where(bound < float("inf"), scale, float("nan"))


def guard(proven: Tensor, measured: Tensor) -> Tensor:
    """The proven scale where it is close enough to the measured one, else the measured one."""
    return torch.where((measured <= proven) & (measured * SLACK_BUDGET >= proven), proven, measured)


def common_scale(scales: Tensor, length: int) -> Tensor:
    """The largest of some row scales, once for each of `length` rows."""
    return scales.amax(-2, keepdim=True).expand(*scales.shape[:-2], length, 1).contiguous()


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """x / scale in FP8. Finite values saturate, and an infinity becomes NaN so that it is not mistaken for one."""
    largest = torch.finfo(dtype).max
    scaled = (x.float() * scale.reciprocal()).clamp(-largest, largest)
    return torch.where(x.isinf(), float("nan"), scaled).to(dtype).contiguous()


def rescale(q: Tensor, factor: Tensor) -> Tensor:
    """FP8 values times a factor of at most 1. For a power of 2 this is exact, apart from underflow."""
    return (q.float() * factor).to(q.dtype).contiguous()


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def pad(q: Tensor, rows_too: bool) -> Tensor:
    """With columns of zeros, and perhaps rows, up to the sizes that an FP8 matmul accepts."""
    rows, columns = q.shape[-2:]
    edges = (0, padded(columns) - columns, 0, padded(rows) - rows if rows_too else 0)
    return F.pad(q.float(), edges).to(q.dtype).contiguous()


def transpose(q: Tensor, rows_too: bool = False) -> Tensor:
    """The transposed copy, padded."""
    return pad(q.mT, rows_too)


def align(input_scale: Tensor, grad_scales: Sequence[Tensor]) -> list[Tensor]:
    """Moves per-token scales to common ones, for weight gradients, which sum over tokens.

    Only the product of a token's two scales must be common, so its shift is split between the input and the
    gradient, and each loses half as much to underflow. Linears that share an input share its shift.
    Where the products are powers of 2, as a `partner` makes them, so are the factors.
    Returns a per-token factor and a common scale for the input, then the same pair for each gradient.
    """
    products = [input_scale * scale for scale in grad_scales]
    tops = [product.amax(-2, keepdim=True).clamp_min(SMALLEST_SCALE) for product in products]
    shifts = [product / top for product, top in zip(products, tops, strict=True)]
    least = torch.stack(shifts).amax(0).clamp_min(SMALLEST_SCALE)
    root = (((least.view(torch.int32) >> 23) + 128) >> 1 << 23).view(torch.float32)
    result = [root, torch.ones_like(tops[0])]
    for shift, top in zip(shifts, tops, strict=True):
        result += [shift / root, top]
    return result


def widen(q: Tensor, scale: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """An operand in fp32, and the scale that is left for after the sum. Blocks' scales vary along it, so they go in."""
    if block == "block":
        return q.float() * spread(scale, q.shape, block), scale.new_ones(1, 1)
    return q.float(), scale


def scaled_mm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    a_block: Block = "row",
    b_block: Block = "row",
) -> Tensor:
    """(a x a_scale) @ (b x b_scale).T + bias.

    With `fast`, a GPU may leave partial sums in the tensor cores' shorter accumulator. That is not emulated.
    """
    if (a_scale.shape, b_scale.shape) != (scale_shape(a.shape, a_block), scale_shape(b.shape, b_block)):
        raise ValueError(f"scales of {a_scale.shape} and {b_scale.shape} are not one for each {a_block} and {b_block}")
    if a.size(-1) % ALIGNMENT or a.size(-1) != b.size(-1):
        raise ValueError(f"an FP8 matmul needs one inner size, a multiple of {ALIGNMENT}: got {a.shape} and {b.shape}")
    if a.dtype == b.dtype == E5M2:
        raise ValueError("an FP8 matmul cannot take two e5m2 operands")
    (a, a_scale), (b, b_scale) = widen(a, a_scale, a_block), widen(b, b_scale, b_block)
    with torch.autocast(a.device.type, enabled=False):
        out = (a @ b.mT) * b_scale.mT * a_scale
    return (out if bias is None else out + bias).to(dtype)


def grouped_scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, fast: bool, a_block: Block, b_block: Block
) -> Tensor:
    """`scaled_mm` of each group of `a`'s rows with its own matrix of `b`, in bf16.

    Group i ends before row `ends[i]`. Rows after the last group are undefined, as in torch's own grouped matmul.
    """
    out = a.new_zeros((a.size(0), b.size(1)), dtype=torch.bfloat16)
    a_scale, edges = a_scale.expand(a.size(0), 1), [0, *ends.tolist()]
    for group, rows in enumerate(map(slice, edges, edges[1:])):
        out[rows] = scaled_mm(a[rows], a_scale[rows], b[group], b_scale[group], None, out.dtype, fast, "row", b_block)
    return out


def add_products(products: Sequence[Tensor]) -> Tensor:
    """Of `scaled_mm`s whose second operands each have one scale throughout, and which nothing else uses."""
    return sum(products[1:], products[0])


def add_updates(product: Tensor, lefts: Sequence[Tensor], rights: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
    """A `scaled_mm` or an `add_products` that nothing else uses, plus each (left x factor) @ right."""
    updates = ((left * factor) @ right for left, right, factor in zip(lefts, rights, factors, strict=True))
    return sum(updates, product.float()).to(product.dtype)


def snapshot(x: Tensor) -> Tensor:
    """A clone that the compiler cannot take for needless, as it does even where `x` is changed afterwards."""
    return x.clone()


def quantize_rows(x: Tensor, dtype: torch.dtype = E4M3, pow2: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 values and their measured scales, one per row."""
    scale = scale_for(x.float().abs().amax(-1, keepdim=True), dtype, pow2)
    return cast(x, scale, dtype), scale
