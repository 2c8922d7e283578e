"""Matches activations and their derivatives, alone or times other tensors."""

import math
from dataclasses import dataclass

from torch import fx

from fp8_inductor.passes.graph.nodes import argument, constant, is_float, op, uncast, upstream
from fp8_inductor.passes.match.polynomial import ARITHMETIC, FUNCTIONS, Polynomial, apply, atom, read


@dataclass(frozen=True)
class Activation:
    """`gain * f(input) * prod(factors)`, where f is the named function or its derivative."""

    name: str
    derivative: bool
    input: fx.Node
    factors: tuple[fx.Node, ...] = ()
    gain: float = 1.0


def _forms() -> list[tuple[str, bool, Polynomial]]:
    x = atom("x")
    root = math.sqrt(2 / math.pi)
    cubic = root * (x + 0.044715 * x**3)
    erf_gate = 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    tanh_gate = 0.5 * (1 + apply("tanh", cubic))
    sigmoid, quick = apply("sigmoid", x), apply("sigmoid", 1.702 * x)
    pairs = [
        ("gelu", x * erf_gate, erf_gate + 0.5 * root * x * apply("exp", -0.5 * x**2)),
        ("gelu", x * tanh_gate, tanh_gate + 0.5 * root * x * apply("sech2", cubic) * (1 + 0.134145 * x**2)),
        ("gelu", x * quick, quick + 1.702 * x * quick * apply("sigmoid", -1.702 * x)),
        ("silu", x * sigmoid, sigmoid + x * sigmoid * apply("sigmoid", -x)),
        ("sigmoid", sigmoid, sigmoid * apply("sigmoid", -x)),
        ("tanh", apply("tanh", x), apply("sech2", x)),
    ]
    return [(name, bool(order), form) for name, *forms in pairs for order, form in enumerate(forms)]


_FORMS = _forms()


def match_activation(node: fx.Node) -> Activation | None:
    """The reading of `node` as an activation that leaves the fewest other factors."""
    if not is_float(node):
        return None
    if relu := _match_relu(node):
        return relu
    inputs: dict[fx.Node, None] = {}
    for core in upstream(node, _is_arithmetic, limit=40):
        if op(core) in FUNCTIONS:
            inputs.update(dict.fromkeys(upstream(argument(core, 0), _is_arithmetic, limit=8)))
    matches = [found for x in list(inputs)[:16] if (found := _identify(node, x))]
    return min(matches, key=lambda found: len(found.factors), default=None)


def _is_arithmetic(node: fx.Node) -> bool:
    return op(node) in ARITHMETIC


def _match_relu(node: fx.Node) -> Activation | None:
    if op(node) == "relu":
        return Activation("relu", False, argument(node, 0))
    if op(node) == "where" and constant(node.args[1]) == 0:
        test = argument(node, 0)
        if op(test) == "le" and constant(test.args[1]) == 0 and op(relu := uncast(test.args[0])) == "relu":
            return Activation("relu", True, relu.args[0], (argument(node, 2),))
    return None


def _identify(node: fx.Node, x: fx.Node) -> Activation | None:
    poly = read(node, lambda other: atom("x") if other is x else None, "x", first=x)
    others = {frozenset(item for item in term if isinstance(item[0], fx.Node)) for term in poly.terms}
    if len(others) != 1:
        return None
    (common,) = others
    curve = Polynomial({term - common: weight for term, weight in poly.terms.items()})
    for name, derivative, form in _FORMS:
        if curve.terms.keys() == form.terms.keys():
            gain = max((curve.terms[term] / weight for term, weight in form.terms.items()), key=abs)
            if math.isfinite(gain) and curve == form * gain:
                factors = [base for base, power in common if isinstance(base, fx.Node) for _ in range(power)]
                return Activation(name, derivative, x, tuple(sorted(factors)), gain)
    return None
