"""The Triton for each pointwise op that a kernel can take in. All but ours are named as in ATen."""

import torch

from fp8_inductor.kernels import reference
from fp8_inductor.kernels.formats import E4M3, E5M2

TRITON_TYPES = {
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.bool: "tl.int1",
    E4M3: "tl.float8e4nv",
    E5M2: "tl.float8e5",
}

# NaN propagates, as in ATen.
_MAXIMUM = "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"
_MINIMUM = "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})"

ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "tl.fma({0}, {1}, {2})",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "reciprocal": "1.0 / {0}",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "tl.rsqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "erf": "tl.erf({0})",
    "tanh": "libdevice.tanh({0})",
    "sigmoid": "sigmoid({0})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "maximum": _MAXIMUM,
    "minimum": _MINIMUM,
    "clamp_min": _MAXIMUM,
    "clamp_max": _MINIMUM,
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
LOGIC = {
    "logical_not": "{0} == 0",
    "bitwise_not": "{0} == 0",
    "logical_and": "{0} & {1}",
    "bitwise_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "bitwise_or": "{0} | {1}",
}
FORMULAS = {
    **ARITHMETIC,
    **LOGIC,
    "where": "tl.where({0}, {1}, {2})",
    "copy": "{0}",
    "approximate_tanh": "approximate_tanh({0})",
    "one_plus_erf": "one_plus_erf({0})",
    "invert": "tl.div_rn(tl.full((), 1.0, tl.float32), {0})",
    "exact_div": "tl.div_rn({0}, {1})",
    "guard": f"tl.where(({{1}} <= {{0}}) & ({{1}} * {reference.SLACK_BUDGET} >= {{0}}), {{0}}, {{1}})",
    # The hardware's conversion saturates, infinities too. Adding x * 0 makes them NaN first.
    "cast": "({0} * {1} + {0} * 0.0).to({type})",
    "rescale": "({0} * {1}).to({type})",
}


def scale_for(dtype: torch.dtype, pow2: bool, bound: str, partner: str = "") -> str:
    """`reference.scale_for` in Triton."""
    if partner:
        fraction = f"({partner}.to(tl.int32, bitcast=True) & {reference.MANTISSA_MASK})"
        mantissa = f"({fraction} | {reference.HALF}).to(tl.float32, bitcast=True)"
        return f"{scale_for(dtype, pow2, f'({bound} * {mantissa})')} * {FORMULAS['invert'].format(mantissa)}"
    if pow2:
        carried = f"({bound}.to(tl.int32, bitcast=True) + {reference.CARRY_ABOVE_LARGEST})"
        exponent = f"({carried} & {reference.EXPONENT_MASK})"
        bits = f"tl.maximum({exponent} - {reference.LARGEST_EXPONENT[dtype] << 23}, {1 << 23})"
        scale = f"{bits}.to(tl.float32, bitcast=True)"
    else:
        scale = f"tl.maximum({bound} * {1 / torch.finfo(dtype).max!r}, {reference.SMALLEST_SCALE!r})"
    return f'tl.where({bound} < float("inf"), {scale}, float("nan"))'
