"""The expressions that modules are made of. Each keeps its value's shape, and roughly its magnitude.

`a` is the value at hand. `b` and `c` are floats that broadcast against it, `p`, `q` and `r` booleans, and `i` integers.
`d` is any one dim, `dims` any set of them, and `last` the last, each in any spelling. `k` is a number.
"""

_POSITIVE = "({a} * {a} + 0.5)"

# By the name of the op that a region can take.
FLOATS = {
    "add": ["{a} + {b}", "{k} + {a}", "{a} + 1"],
    "sub": ["{a} - {b}", "{k} - {a}", "{b} - {a}"],
    "mul": ["{a} * {b}", "{a} * {k}", "{a} * {p}", "{a} * {a}"],
    "div": ["{a} / ({b}.abs() + 1)", "{a} / {k}", "{b} / ({a} * {a} + 1)", "{a} / ((-{b}).exp() + 1)"],
    "fma": ["{a} + torch.ops.prims.fma({a}.detach(), {a}.detach().sin(), {a}.detach())"],
    "neg": ["-{a}"],
    "abs": ["{a} + 0.3 * {a}.abs()", "{b}.abs() * {a}"],
    "reciprocal": [_POSITIVE + ".reciprocal()"],
    "sqrt": [_POSITIVE + ".sqrt()"],
    "rsqrt": [_POSITIVE + ".rsqrt()"],
    "exp": ["({a}.tanh() * {k}).exp()", "(-{a} * {a}).exp()"],
    "log": [_POSITIVE + ".log()"],
    "erf": ["{a}.erf()", "F.gelu({a})", "({a}.erf() + 1) * {b}"],
    "tanh": ["{a}.tanh()", "F.gelu({a}, approximate='tanh')", "({a} * {k}).tanh() + 1", "0.5 * {a} * ({b}.tanh() + 1)"],
    "sigmoid": ["{a}.sigmoid()", "{a}.sigmoid() * {b}"],
    "relu": ["{a} + 0.5 * {a}.relu()", "{a}.relu().square()", "F.relu({a})"],
    "maximum": ["{a} + torch.maximum({a}, {b})"],
    "minimum": ["{a} + torch.minimum({b}, {a})"],
    "clamp_min": ["{a}.clamp_min(-1)", "{a}.clamp(-2, 1.5)", "{a} + {a}.clamp_min({b})"],
    "clamp_max": ["{a}.clamp_max(1.5)"],
    "pow": ["{a} ** 2", "{a}.tanh() ** 3", *(f"{_POSITIVE} ** {power}" for power in (1, -1, -2, 0.5, -0.5))],
    "where": ["torch.where({p}, {a}, {b})", "torch.where({p}, {k}, {a})", "{a}.masked_fill({p}, 0)"],
    "clone": ["{a}.clone()", "{a}.clone(memory_format=torch.contiguous_format)"],
    "convert_element_type": [
        "{a}.bfloat16().to({a}.dtype)",
        "{a}.half().sigmoid().to({a}.dtype)",
        "({a}.float() * {b}).to({a}.dtype)",
        "{a} + {p}.to({a}.dtype)",
        "{a} + {i}.to({a}.dtype)",
    ],
    "expand": ["{b}.expand_as({a}) * {a}", "{a} + {b}.expand_as({a}).contiguous()"],
    "full": ["{a} + torch.full_like({a}, {k})", "{a} * {a}.new_full((), {k})"],
    "scalar_tensor": ["torch.where({p}, {a}, torch.scalar_tensor({k}, dtype={a}.dtype, device={a}.device))"],
    "alias": ["torch.ops.aten.alias({a})"],
    "_unsafe_view": ["torch.ops.aten._unsafe_view({a}.contiguous() * {k}, {a}.shape)"],
    "detach": ["{a} + {a}.detach().sigmoid()"],
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
BOOLEANS = {
    **{
        name: [f"{{b}}.round() {sign} 0", f"{{b}} {sign} {{c}}", f"{{b}} {sign} {{k}}"]
        for name, sign in COMPARISONS.items()
    },
    "logical_not": ["torch.logical_not({p})", "torch.logical_not({b}.round())"],
    "bitwise_not": ["~{p}"],
    "logical_and": ["torch.logical_and({p}, {q})", "torch.logical_and({p}, {i})"],
    "bitwise_and": ["{p} & {q}", "torch.where({p}, {q}, {r}) & {s}", "{p} & True", "({i} & 1) > 0"],
    "logical_or": ["torch.logical_or({p}, {q})"],
    "bitwise_or": ["{p} | {q}", "{p}.clone() | ({q} == {r})", "({p} * {q}) | ({r} ^ {s})", "{i}.bool() | {p}"],
    "any": [
        "({a} > 1.5).any({last}, keepdim=True)",
        "{a}.round().any({d}, keepdim=True)",
        "({a} > 1.5).sum({dims}, keepdim=True, dtype=torch.bool) & {p}",
    ],
}
REDUCTIONS = {
    "sum": [
        "{a} - {a}.sum({leading}, keepdim=True) / {count}",
        "{a} * ({a}.sum({leading}) / {count}).sigmoid()",
        "{a} + 0.1 * {a}.sum({dims}, keepdim=True).tanh()",
        "{a} - ({a} * {p}).sum({d}, keepdim=True) / {a}.size({d})",
        "{a} + 0.2 * ({a} * {b}).sum({last}, keepdim=True)",
        "{a} + 0.02 * {p}.expand_as({a}).sum({last}, keepdim=True, dtype={a}.dtype)",
        "{a} + 0.1 * {a}.sum({d}).unsqueeze({d})",
    ],
    "mean": [
        "{a} - 0.5 * {a}.mean({dims}, keepdim=True)",
        "{a} * ({a}.square().mean({last}, keepdim=True) + 0.01).rsqrt()",
        "{a} + {a}.mean()",
    ],
    "amax": [
        "{a} - 0.1 * {a}.amax({dims}, keepdim=True)",
        "{a} + 0.1 * ({a} == {a}.amax({last}, keepdim=True))",
        "{a} - 0.1 * {a}.amax({last}, keepdim=True)",
        "{a} / ({a}.abs().amax({last}, keepdim=True).detach() + 1)",
    ],
    "var_mean": [
        "({a} - torch.var_mean({a}, {last}, keepdim=True)[1]) * torch.var_mean({a}, {last}, keepdim=True)[0].sqrt()",
        "{a} * (torch.var_mean({a}, {dims}, correction=0, keepdim=True)[0] + 1).rsqrt()",
        "F.layer_norm({a}, {a}.shape[-1:])",
    ],
    "softmax": [
        "{a}.softmax({last}) * 8",
        "{a}.softmax({d})",
        "{a}.log_softmax({d}) + 3",
        "{a}.masked_fill({p}, -1e4).softmax({last}, dtype=torch.float32).to({a}.dtype)",
    ],
}
# Like the above, but no region may take them, or not as it takes the op that they resemble.
NEAR_MISSES = [
    "torch.add({a}, {b}, alpha={k})",
    "torch.sub({a}, {b}, alpha=2)",
    "torch.rsub({a}, {b}, alpha=2)",
    "torch.addcmul({a}, {b}, {c}, value={k})",
    "{a} + torch.div({b}, 2, rounding_mode='floor').detach()",
    "{a} + {i}",
    "{a} * ({i} - 1)",
    "{a} + ({i} / 2).to({a}.dtype)",
    "{a} + ({b} * 2).to(torch.int8)",
    "{a} + {b}.detach().to(torch.float8_e5m2).to({a}.dtype)",
    "{a}.double().tanh().to({a}.dtype)",
    _POSITIVE + " ** 1.5",
    "2 ** {a}.tanh()",
    "{a}.sin()",
    "F.silu({a})",
    "F.softplus({a})",
    "F.elu({a})",
    "F.leaky_relu({a}, 0.6)",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a} + 0.1 * {a}.cumsum({d})",
    "{a} - 0.1 * {a}.amin({dims}, keepdim=True)",
    "{a} - 0.1 * {a}.max({d}, keepdim=True).values",
    "{a} + {a}.narrow({d}, 0, 1)",
    "{a} * {a}.std({last}, keepdim=True)",
    "F.normalize({a}, dim={last}) * 4",
    "F.pad({a}[..., 3:], (0, 3))",
    "{a}.clone().mul_({k}).add_(1)",
]
# These may change the sizes, so `Generator` writes them itself.
VIEWS = ("view", "reshape", "unsqueeze", "squeeze", "permute", "cat")

OPTIONS = {
    "fp8.scaling": ["rowwise", "tensorwise", "proven"],
    "fp8.pow2_scales": [True, False],
    "fp8.grad_dtype": ["e5m2"],
    "fp8.roles": [["forward"], ["forward", "dgrad"], ["forward", "wgrad"], ["dgrad", "wgrad"]],
    "fp8.fast_accum": [True, False],
    "fp8.gemm_backend": ["triton", "triton", "library"],
    "fp8.swizzle": [2],
    "fp8.kernels": ["inductor", "auto", "auto"],
    "fp8.recompute": [False],
    "fp8.target": ["h100", "h100", "l40s"],
}
