"""Each rule on the input that comes closest to its bound, where a smaller constant must be caught."""

from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.nn.functional as F

from fp8_inductor.passes.bound import intervals, layer_rules, margins, op_rules
from tests.support.bound_graphs import Traced
from tests.support.bound_layers import ACTIVATIONS, NORMS

N = 64
ONES = torch.ones(4, N)
ONE_HOT = 100 * torch.eye(4, N)
SWEEP = torch.linspace(-8, 8, 4 * N).view(4, N)


@dataclass
class Case:
    """With `tangents`, the subject is the first input's gradient. `shrink` times the rule's bound is too small."""

    function: object
    inputs: list
    parameters: dict = field(default_factory=dict)
    tangents: list | None = None
    shrink: float = 0.9
    fp8: torch.dtype | None = None

    def usage(self):
        inputs = [x.clone().requires_grad_(bool(self.tangents)) for x in self.inputs]
        traced = Traced(self.function, inputs, self.parameters)
        node = traced.grad if self.tangents else traced.output
        torch.manual_seed(0)
        return traced.usage([node], tangents=self.tangents, fp8=self.fp8)[node]


def of_weight(function):
    return Case(function, [], {"w": 3 * ONES})


def norm_case(spelling, **options):
    return Case(NORMS[spelling][1], parameters={"weight": 3 * ONES[0], "bias": 2 * ONES[0]}, **options)


def norm_backward_case(spelling, shrink):
    """A one-hot gradient at right angles to the input, which the projection leaves nearly whole."""
    x = torch.tensor([0.0, 0.0, *[0.1, -0.1] * (N // 2 - 1)])[None]
    return norm_case(spelling, inputs=[x], tangents=[ONE_HOT[:1]], shrink=shrink)


def attend(v, dropout=0.0):
    return F.scaled_dot_product_attention(v, v, v, dropout_p=dropout)


def normed_values(x, gamma, weight):
    return attend(F.linear(F.rms_norm(x, (N,), gamma, 1e-6), weight)[None, None])


TWO_LOGITS = torch.tensor([[0.0, 0.0, -99.0]])
LINEAR = {"weight": 2 * torch.ones(8, N), "bias": torch.full((8,), 9.0)}
# Rule: its cases. The shrink factor is just under 1 / margin.
LAYER_CASES = {
    "matmul": [
        Case(F.linear, [ONES], LINEAR, shrink=0.75),
        Case(F.linear, [ONES], LINEAR, tangents=[ONES[:, :8]], shrink=0.75),
        Case(lambda x, w: torch.einsum("bsd,df->bsf", x, w), [ONES.view(2, 2, N)], {"w": ONES.T}, shrink=0.75),
        Case(
            lambda x, b, w: torch.addmm(b, x, w, alpha=3, beta=-2),
            [ONES],
            {"b": -ONES[0, :4], "w": ONES.T},
            shrink=0.75,
        ),
        Case(lambda x, w: F.linear(x.tanh(), w).t(), [9 * ONES], {"w": ONES}, shrink=0.75),
        Case(normed_values, [ONES], {"gamma": 3 * ONES[0], "weight": ONES}, shrink=0.7),
    ],
    "attention": [
        Case(lambda v: attend(v.tanh()), [9 * ONES[None, None]]),
        Case(lambda v: attend(v.tanh(), 0.5), [9 * torch.ones(16, 1, 2, 4)], shrink=0.75),
    ],
    "softmax": [Case(lambda x: x.softmax(-1), [SWEEP])],
    "softmax_backward": [Case(lambda x: x.softmax(-1), [TWO_LOGITS], tangents=[torch.tensor([[1.0, -1.0, 0.0]])])],
    "norm": [norm_case(spelling, inputs=[ONE_HOT], shrink=0.88) for spelling in NORMS],
    "norm_backward": [
        norm_backward_case(spelling, 0.8 if name == "rms_norm" else 0.49) for spelling, (name, _) in NORMS.items()
    ],
    "activation": [
        *(Case(function, [], {"w": SWEEP}) for name, function in ACTIVATIONS.values() if name in ("gelu", "silu")),
        # Quick GELU shares GELU's constant, and peaks at SiLU's.
        *(
            Case(function, [SWEEP], tangents=[ONES], shrink=0.91 if spelling == "gelu_quick" else 0.93)
            for spelling, (_, function) in ACTIVATIONS.items()
        ),
        Case(lambda gate, up: F.silu(gate) * up, [], {"gate": SWEEP, "up": SWEEP}),
        Case(lambda gate, up: F.silu(gate) * up, [SWEEP, 5 * ONES], tangents=[ONES]),
    ],
}
OP_CASES = {
    "neg": of_weight(lambda w: -w),
    "convert_element_type": of_weight(lambda w: w.bfloat16()),
    "permute": of_weight(lambda w: w.t()),
    "cat": of_weight(lambda w: torch.cat([w, 2 * w])),
    "constant_pad_nd": of_weight(lambda w: F.pad(w, (1, 1), value=7.0)),
    "where": of_weight(lambda w: torch.where(w > 0, 2 * w, w)),
    "clamp_min": of_weight(lambda w: w.clamp(min=5)),
    "sub": of_weight(lambda w: torch.sub(w, -w, alpha=2)),
    "mul": of_weight(lambda w: F.dropout(w, 0.5) * w),
    "div": of_weight(lambda w: w / (0.25 + (-9 * w).sigmoid())),
    "pow": of_weight(lambda w: w**3),
    "sum": of_weight(lambda w: w.sum(-1, keepdim=True)),
    "mean": of_weight(lambda w: w.mean(0)),
}


def shrunk(rule, factor):
    def mutant(*args):
        fact = rule(*args)
        return fact and replace(fact, expr=fact.expr * factor)

    return mutant


@pytest.mark.internals
def test_every_rule_has_a_case():
    assert LAYER_CASES.keys() == layer_rules.LAYERS.keys()
    assert {op_rules.RULES[name] for name in OP_CASES} == set(op_rules.RULES.values()) - {op_rules.collective}


@pytest.mark.internals_sample
@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in LAYER_CASES.items() for case in cases])
def test_layer_rule_holds_and_its_mutant_does_not(name, case, monkeypatch):
    assert case.usage() <= 1
    match, rule = layer_rules.LAYERS[name]
    monkeypatch.setitem(layer_rules.LAYERS, name, (match, shrunk(rule, case.shrink)))
    assert case.usage() > 1


@pytest.mark.internals
@pytest.mark.parametrize("name", OP_CASES)
def test_op_rule_holds_and_its_mutant_does_not(name, monkeypatch):
    case = OP_CASES[name]
    assert case.usage() <= 1
    monkeypatch.setitem(op_rules.RULES, name, shrunk(op_rules.RULES[name], case.shrink))
    assert case.usage() > 1


@pytest.mark.parametrize("name", intervals.IMAGES)
def test_image_holds_and_its_mutant_does_not(name, monkeypatch):
    case = Case(lambda x: getattr(torch, name)(x).t(), [SWEEP])
    monkeypatch.delitem(layer_rules.LAYERS, "activation")
    assert case.usage() <= 1
    monkeypatch.setitem(intervals.IMAGES, name, intervals.Interval(-0.98, 0.98))
    assert case.usage() > 1


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda x: x.clamp(-2, 3), 3),
        (F.relu6, 6),
        (F.hardtanh, 1),
        (F.hardsigmoid, 1),
        (lambda x: 30 * torch.tanh(x / 2), 30),
        (lambda x: 1 - x.sigmoid(), 1),
        (lambda x: torch.exp(-(x * x)), 1),
        (lambda x: 1 / (2 + x.abs()), 0.5),
        (lambda x: x.tanh() / 2**-10, 1024),
        (lambda x: 1 / (2**-10 * (1 + x.sigmoid())), 1024),
        (lambda x: F.dropout(x.sigmoid(), 0.5), 2),
        (lambda x: (9 * x).softmax(0), 1),
    ],
)
def test_constant_bound_is_reached(function, limit):
    traced = Traced(function, [SWEEP])
    assert float(traced.ranges.bound(traced.output).formula) == limit
    assert 0.93 < traced.usage([traced.output])[traced.output] <= 1


def test_interval_ends_are_rounded_as_the_values_are():
    assert 0.9 < Case(lambda x: x.clamp(100, 100.3) - 100, [(200 * ONES).bfloat16()]).usage() <= 1


@pytest.mark.parametrize("spelling", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_derivative_at_every_half_precision_value(spelling, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None].expand(-1, 3).contiguous()
    tangent = torch.tensor([1.0, 1.45, 1.99], dtype=dtype).expand_as(x)
    assert Case(ACTIVATIONS[spelling][1], [x.reshape(-1, 1)], tangents=[tangent.reshape(-1, 1)]).usage() <= 1


def off_centre():
    """In bf16 the mean of these two neighbours rounds to one of them."""
    return torch.tensor([[256.0, 258.0]], dtype=torch.bfloat16)


def layer_norm(x):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + 1e-5)


MARGIN_CASES = [
    (
        "OFF_CENTRE_NORM",
        1.0,
        Case(lambda x, w: F.linear(layer_norm(x), w).flip(0), [off_centre()], {"w": torch.eye(2).bfloat16()}),
    ),
    ("ROUNDING", 1.0, Case(lambda w: w.bfloat16(), [], {"w": (1 + 2**-8 + 2**-12) * ONES})),
    ("FP16_UNDERFLOW", 0.0, Case(lambda w: w * 0.6, [], {"w": (2**-24 * ONES).half()})),
    ("FP8_MATMUL", 1.14, Case(F.linear, [1.126 * ONES], {"w": 1.063 * ONES}, fp8=torch.float8_e5m2)),
    (
        "FP8_UNDERFLOW",
        0.0,
        Case(
            normed_values,
            [torch.cat([0 * ONES[:, :1], ONES[:, 1:]], 1)],
            # The weight's largest entry meets no input. The rest are just over half the smallest subnormal.
            {"gamma": 1 - torch.eye(N)[0], "weight": torch.cat([448 * ONES[:, :1], 1.01 * 2**-10 * ONES[:, 1:]], 1)},
            fp8=torch.float8_e4m3fn,
        ),
    ),
]


@pytest.mark.parametrize(("name", "smaller", "case"), MARGIN_CASES)
def test_margin_is_needed(name, smaller, case, monkeypatch):
    assert case.usage() <= 1
    monkeypatch.setattr(margins, name, smaller)
    assert case.usage() > 1


def test_layer_norm_with_a_rounded_mean(monkeypatch):
    forward = Case(layer_norm, [off_centre()])
    assert 0.9 < forward.usage() <= 1
    backward = Case(lambda x: F.layer_norm(x, (2,)), [off_centre()], tangents=[torch.tensor([[0.3, 1]]).bfloat16()])
    assert backward.usage() <= 1
    monkeypatch.setattr(margins, "OFF_CENTRE_BACKWARD", 1.0)
    assert backward.usage() > 1
