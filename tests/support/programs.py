"""Small models that between them reach every kind of generated kernel, on ragged sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.support.blocks import store_in_blocks
from tests.support.mixtures import routed_experts
from tests.support.yardstick import step


class Lambda(nn.Module):
    """`function(self, *inputs)`, over the modules and parameters given by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def tokens(*shape):
    return torch.randn(*shape, requires_grad=True)


def linear(inputs, outputs, bias=True):
    return nn.Linear(inputs, outputs, bias=bias)


def gelu_block(width=80, shape=(2, 75)):
    def forward(m, x):
        q, k, v = m.qkv(m.norm1(x)).chunk(3, -1)
        x = x + m.out(q * k.sigmoid() + v)
        return x + m.down(F.gelu(m.up(m.norm2(x)), approximate="tanh"))

    parts = {"norm1": nn.LayerNorm(width), "qkv": linear(width, 3 * width), "out": linear(width, width)}
    parts |= {"norm2": nn.LayerNorm(width), "up": linear(width, 2 * width), "down": linear(2 * width, width)}
    return Lambda(forward, **parts), [tokens(*shape, width)]


def wide_activations(width):
    """The rows of a GELU block of that width, between narrow linears: large weights are slow to interpret."""

    def forward(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        x = x + m.out(q * k.sigmoid() + v)
        stream = m.widen(x + m.down(F.gelu(m.up(x), approximate="tanh")))
        return stream + m.square(m.norm(stream))

    parts = {"qkv": linear(16, 3 * width), "out": linear(width, 16), "widen": linear(16, width)}
    parts |= {"up": linear(16, 2 * width), "down": linear(2 * width, 16)}
    return Lambda(forward, **parts, norm=nn.LayerNorm(width), square=linear(width, width)), [tokens(2, 9, 16)]


def swiglu_block(width=64, hidden=176, shape=(3, 50)):
    def forward(m, x):
        h = m.norm(x)
        return x + m.down(F.silu(m.gate(h)) * m.up(h))

    parts = {
        "gate": linear(width, hidden, False),
        "up": linear(width, hidden, False),
        "down": linear(hidden, width, False),
    }
    return Lambda(forward, norm=nn.RMSNorm(width), **parts), [tokens(*shape, width)]


def attention_block(width=64, shape=(2, 75), bias=True):
    """Siblings of unequal widths, of which backward keeps one."""

    def forward(m, x):
        h = m.norm(x)
        q, k, v = m.q(h), m.k(h), m.v(h)
        return x + m.out(torch.cat([(q + 1).tanh(), k.sigmoid() * v], -1))

    parts = {"q": linear(width, 144, bias), "k": linear(width, 48, bias), "v": linear(width, 48, bias)}
    return Lambda(forward, norm=nn.RMSNorm(width), **parts, out=linear(192, width)), [tokens(*shape, width)]


def in_bfloat16(build, *arguments):
    model, inputs = build(*arguments)
    return model.bfloat16(), [x.detach().bfloat16().requires_grad_() for x in inputs]


def sigmoid_linear():
    return nn.Sequential(nn.Sigmoid(), linear(144, 80)), [tokens(150, 144)]


def squashed():
    """Epilogues with a constant bound, and with a tanh that is kept."""
    layers = (linear(48, 144), nn.Sigmoid(), linear(144, 80), nn.Tanh(), linear(80, 48), nn.Tanh())
    return nn.Sequential(*layers), [tokens(200, 48)]


def loose_bound():
    """Every third row ends far below zero, where GELU is tiny beside its bound."""
    model = Lambda(lambda m, x: m.down(F.gelu(m.up(x))), up=linear(64, 144), down=linear(144, 64, False))
    with torch.no_grad():
        model.up.bias.fill_(-3.5)
    x = 6 * torch.randn(200, 64)
    x[::3] *= 0.03
    return model, [x.requires_grad_()]


def adaptive_norm():
    def forward(m, x, shift):
        return m.fc(F.layer_norm(x, (48,)) * (1 + shift[:, None]) + shift[:, None])

    return Lambda(forward, fc=linear(48, 32)), [tokens(3, 21, 48), tokens(3, 48)]


def masked_softmax(width=96):
    def forward(m, x, mask):
        return m.second((m.first(x) * 0.5).masked_fill(mask, float("-inf")).softmax(-1))

    return Lambda(forward, first=linear(32, width), second=linear(width, 32)), [
        tokens(19, 32),
        torch.rand(19, width) < 0.3,
    ]


def wide_norm(width=33008):
    return nn.Sequential(linear(16, width), nn.LayerNorm(width), linear(width, 16)), [tokens(3, 16)]


def conv1d(count=37, inputs=48, outputs=80):
    parts = {"w": torch.randn(inputs, outputs), "b": torch.randn(outputs)}
    return Lambda(lambda m, x: torch.addmm(m.b, x, m.w), **parts), [tokens(count, inputs)]


def few_tokens(count=5, stored=False):
    parts = {"q": linear(272, 80), "k": linear(272, 48), "v": linear(272, 48)}
    model = Lambda(lambda m, x: torch.cat([m.q(x), m.k(x) * m.v(x)], -1), **parts)
    if stored:
        fp8_inductor.quantize_weights(model)
    return model, [tokens(count, 272)]


def stored_odd(shape=(3, 50)):
    """Each width is odd on one side of a linear, and `v` is plain beside stored siblings."""
    parts = {"q": linear(131, 141), "k": linear(131, 48), "v": linear(131, 48), "out": linear(48, 129, False)}
    model = Lambda(lambda m, x: torch.cat([m.q(x), m.out(m.k(x) * m.v(x))], -1), **parts)
    return fp8_inductor.quantize_weights(model, skip=["v"]), [tokens(*shape, 131)]


def stored_blocks():
    parts = {"up": linear(144, 272), "down": linear(272, 144)}
    model = Lambda(lambda m, x: x + m.down(F.gelu(m.up(x))), **parts)
    return store_in_blocks(model), [tokens(37, 144)]


def parallel_branches(left=48, right=144):
    """As in Flux's single blocks: a plain piece, an activation, and a gated one with a vector and a row's factor."""

    def forward(m, x):
        gated = F.silu(m.gate(x)) * m.up(x) * m.gain * x.mean(-1, keepdim=True)
        return m.out(torch.cat([m.plain(x), F.gelu(m.wide(x), approximate="tanh"), gated], -1))

    parts = {"plain": linear(64, left), "wide": linear(64, right), "gate": linear(64, 32), "up": linear(64, 32)}
    return Lambda(forward, **parts, gain=torch.randn(32), out=linear(left + right + 32, 64)), [tokens(2, 21, 64)]


def stacked_heads():
    """As in timm's attention. Two of the three gradients lie by tokens, and the third by heads."""

    def forward(m, x):
        q, k, v = m.qkv(x).view(*x.shape[:2], 3, 2, 24).permute(2, 0, 3, 1, 4).unbind()
        return (q * k.sigmoid()).transpose(1, 2).flatten(2) + (v @ v.mT @ v).sum(1).repeat(1, 1, 2) / 99

    return Lambda(forward, qkv=linear(32, 144)), [tokens(2, 21, 32)]


def adapted(rank=4):
    """LoRA on a frozen linear."""
    parts = {"base": linear(64, 64).requires_grad_(False), "a": torch.randn(64, rank) / 8, "b": torch.randn(rank, 64)}
    return Lambda(lambda m, x: (m.base(x) + x @ m.a @ m.b * 0.3).tanh(), **parts), [tokens(2, 32, 64)]


def adapted_siblings():
    """LoRA as peft spells it, on a stored pair with odd ranks, and on a plain linear with a bias."""

    def forward(m, x):
        def lora(name, x):
            a, b = getattr(m, f"{name}_a"), getattr(m, f"{name}_b")
            return getattr(m, name)(x) + F.linear(F.linear(x, a), b) * 0.3

        return x + lora("down", F.silu(lora("gate", x)) * lora("up", x))

    parts = {}
    for name, inputs, outputs, rank in (("gate", 80, 272, 4), ("up", 80, 272, 20), ("down", 272, 80, 16)):
        parts[name] = linear(inputs, outputs, name == "down").bfloat16().requires_grad_(False)
        parts |= {f"{name}_a": torch.randn(rank, inputs) / inputs**0.5, f"{name}_b": torch.randn(outputs, rank) / 4}
    model = Lambda(forward, **parts).bfloat16()
    fp8_inductor.quantize_weights(model, skip=["down"])
    return model, [tokens(2, 75, 80).detach().bfloat16().requires_grad_()]


def experts():
    return Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.randn(3, 48, 32)), [tokens(3, 21, 48)]


def picked_experts():
    def forward(m, x, experts):
        return torch.bmm(m.w[experts.flatten()], x.repeat_interleave(2, 0)[..., None]).tanh()

    model = Lambda(forward, w=torch.randn(3, 80, 144) / 12)
    vars(model).update(num_experts=3, is_transposed=False)
    return store_in_blocks(model), [torch.randn(3, 144), torch.randint(3, (3, 2))]


def strided():
    return Lambda(lambda m, x: m.fc(x[:, 1:, 3:35].relu()), fc=linear(32, 48)), [tokens(2, 20, 40)]


@dataclass(frozen=True)
class Case:
    build: Callable
    kernels: tuple[str, ...] = ("fp8_rows", "fp8_tiles", "fp8_align")
    options: dict = field(default_factory=dict)
    dynamic: bool = False

    def run(self, model, inputs):
        torch.compiler.reset()
        options = {"fp8.strict": True, "fp8.force": True, **self.options}
        return step(torch.compile(model, backend="fp8", dynamic=self.dynamic, options=options), model, *inputs)


_FUSED = ("fp8_rows", "fp8_mm", "fp8_redo")
_SUMMED = ("fp8_rows", "fp8_tiles", "fp8_mm_sum")
_AS_EAGER_ROUNDS = {"emulate_precision_casts": True}
PROGRAMS = {
    "gelu_block": Case(gelu_block, _FUSED),
    "gelu_block_rowwise": Case(gelu_block, options={"fp8.scaling": "rowwise", "fp8.recompute": False}),
    "gelu_block_proven": Case(gelu_block, ("fp8_mm",), {"fp8.scaling": "proven"}),
    "gelu_block_tensorwise": Case(gelu_block, ("fp8_tiles",), {"fp8.scaling": "tensorwise", "fp8.grad_dtype": "e5m2"}),
    "gelu_block_dynamic": Case(gelu_block, _FUSED, dynamic=True),
    "swiglu_block": Case(swiglu_block, _SUMMED),
    "siblings": Case(attention_block, _SUMMED),
    "siblings_dynamic": Case(lambda: in_bfloat16(attention_block), _SUMMED, _AS_EAGER_ROUNDS, dynamic=True),
    "siblings_tensorwise": Case(
        attention_block, ("fp8_mm_sum",), {"fp8.scaling": "tensorwise", "fp8.grad_dtype": "e5m2"}
    ),
    "swiglu_block_proven": Case(swiglu_block, ("fp8_mm",), {"fp8.scaling": "proven"}),
    "chunked_rows": Case(lambda: wide_activations(384), options={"fp8.scaling": "rowwise"}),
    "ragged_chunks": Case(lambda: wide_activations(336), options={"fp8.scaling": "rowwise"}),
    "swiglu_block_exact": Case(swiglu_block, options={"fp8.scaling": "rowwise", "fp8.pow2_scales": False}),
    "gelu_block_bfloat16": Case(lambda: in_bfloat16(gelu_block), _FUSED, _AS_EAGER_ROUNDS),
    "sigmoid_linear_bfloat16": Case(lambda: in_bfloat16(sigmoid_linear), ("fp8_mm",), _AS_EAGER_ROUNDS),
    "squashed": Case(squashed, _FUSED),
    "loose_bound": Case(loose_bound, _FUSED),
    "adaptive_norm": Case(adaptive_norm),
    "adaptive_norm_dynamic": Case(adaptive_norm, dynamic=True),
    "masked_softmax": Case(masked_softmax),
    "wide_norm": Case(wide_norm),
    "template": Case(gelu_block, options={"fp8.scaling": "rowwise", "fp8.gemm_backend": "triton"}),
    "template_dynamic": Case(lambda: conv1d(137), options={"fp8.gemm_backend": "triton"}, dynamic=True),
    "library": Case(conv1d, options={"fp8.gemm_backend": "library"}),
    "experts_library": Case(experts, options={"fp8.gemm_backend": "library"}),
    "inductor_kernels": Case(conv1d, (), {"fp8.kernels": "inductor"}),
    "conv1d": Case(conv1d, options={"fp8.grad_dtype": "e5m2"}),
    "few_tokens": Case(few_tokens, ("fp8_stream",), {"fp8.gemm_backend": "triton"}),
    "few_tokens_stored": Case(lambda: few_tokens(70, True), ("fp8_stream",), {"fp8.gemm_backend": "triton"}, True),
    "stored_blocks": Case(lambda: in_bfloat16(stored_blocks), ("fp8_rows", "fp8_tiles"), _AS_EAGER_ROUNDS, True),
    "experts": Case(experts),
    "routed_experts": Case(routed_experts, ("fp8_rows", "fp8_tiles", "fp8_run_sums"), _AS_EAGER_ROUNDS),
    "picked_experts": Case(picked_experts, ("fp8_stream_experts",)),
    "adapted": Case(adapted, ("fp8_rows",), dynamic=True),
    "adapted_siblings": Case(adapted_siblings, ("fp8_mm_sum",), {**_AS_EAGER_ROUNDS, "fp8.target": "h200"}, True),
    "stacked_heads": Case(stacked_heads, dynamic=True),
    "concatenated": Case(parallel_branches, dynamic=True),
    "concatenated_chunks": Case(lambda: in_bfloat16(parallel_branches, 208, 400), options=_AS_EAGER_ROUNDS),
    "padded": Case(lambda: swiglu_block(64, 172)),
    "padded_dynamic": Case(lambda: gelu_block(131, (2, 21)), dynamic=True),
    "padded_tensorwise": Case(lambda: conv1d(37, 130, 141), ("fp8_tiles",), {"fp8.scaling": "tensorwise"}),
    "padded_chunks": Case(lambda: in_bfloat16(swiglu_block, 32, 333, (2, 9)), options=_AS_EAGER_ROUNDS),
    "padded_wide": Case(lambda: wide_norm(33001)),
    "padded_stored": Case(stored_odd, ("fp8_tiles",)),
    "padded_stored_few_tokens": Case(lambda: stored_odd((5,)), ("fp8_stream",), {"fp8.gemm_backend": "triton"}),
    "strided": Case(strided, options={"fp8.bounds": {"fc": {"input": 2.0}}}),
}
