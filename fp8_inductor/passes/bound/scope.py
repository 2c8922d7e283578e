"""What a rule can ask while it bounds one node."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from fp8_inductor.passes.bound import margins
from fp8_inductor.passes.bound.intervals import ANYTHING, Interval, intervals
from fp8_inductor.passes.bound.leaves import Kind, Leaf
from fp8_inductor.passes.bound.terms import Broadcast, Fact, Size, Term, formula, is_per_row
from fp8_inductor.passes.graph.nodes import constant, is_float, is_tensor, op, same_rows, size_exprs, uncast, value
from fp8_inductor.passes.match.activations import match_activation


class Survey:
    """What one pass over the graph tells: constant intervals, gradients, and tensors made of parameters alone."""

    def __init__(self, graph: fx.Graph, names: Mapping[fx.Node, str]) -> None:
        self.names = names
        self.intervals = intervals(graph)
        self.gradients: set[fx.Node] = set()
        self.weights: set[fx.Node] = set(names)
        self.has_fp16 = False
        self.activation = functools.cache(match_activation)  # the dearest matcher, and a node may be asked about again
        self._terms: dict[tuple[Leaf | Size | Broadcast, str], Term] = {}
        for node in graph.nodes:
            inputs = node.all_input_nodes
            self.has_fp16 |= is_tensor(node) and value(node).dtype == torch.float16
            is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
            if is_tangent or (not self.gradients.isdisjoint(inputs) and not isinstance(value(node), torch.SymInt)):
                self.gradients.add(node)
            elif op(node) and inputs and self.weights.issuperset(inputs):
                self.weights.add(node)

    def interval(self, node: fx.Node) -> Interval:
        return self.intervals.get(node, ANYTHING)

    def name(self, node: fx.Node) -> str:
        """The user's name for a tensor, or for the parameter that it was computed from."""
        source = node
        while source not in self.names and source in self.weights:
            source = source.all_input_nodes[0]
        if source not in self.names:
            return node.name
        return self.names[source] if source is node else f"f({self.names[source]})"

    def term(self, meaning: Leaf | Size | Broadcast, name: str) -> Fact:
        if (meaning, name) not in self._terms:
            self._terms[meaning, name] = Term.of(meaning, name)
        return Fact(self._terms[meaning, name])

    def size(self, length: sympy.Expr, power: float = 1) -> Fact:
        return self.term(Size(length, power), {1: "{}", 0.5: "sqrt({})", -0.5: "1/sqrt({})"}[power].format(length))

    def largest(self, weight: fx.Node) -> Fact:
        return self.term(Leaf(weight, "max"), f"max|{self.name(weight)}|")

    def rows(self, node: fx.Node, kind: Kind, name: str) -> Fact:
        return self.term(Leaf(same_rows(node), kind), f"{kind}({name})")


@dataclass(frozen=True)
class Scope:
    """One question: a bound on `node`. Unless `rows` is set, it must be a single number for the whole tensor."""

    node: fx.Node
    rows: bool
    survey: Survey
    lookup: Callable[[fx.Node, bool], Fact | None]

    @property
    def is_gradient(self) -> bool:
        return self.node in self.survey.gradients

    def whole(self, arg: Any) -> Fact | None:
        """A single bound on an argument."""
        return self._fact(arg, False)

    def aligned(self, arg: Any) -> Fact | None:
        """A bound on an argument that has the node's rows, in the same order."""
        return self._fact(arg, self.rows)

    def operand(self, arg: Any) -> Fact | None:
        """A bound on an argument of a pointwise op, which may be broadcast."""
        fact = self.aligned(arg)
        return fact and self._broadcast(fact, arg)

    def measured(self, arg: Any, name: str) -> Fact | None:
        """The measured row maximum of an argument of a pointwise op."""
        if not self.rows or not is_float(arg) or 0 in size_exprs(arg):
            return None
        if not size_exprs(arg):
            return self.survey.term(Leaf(arg, "max"), f"|{name}|")
        return self._broadcast(self.survey.rows(uncast(arg), "row_max", name), arg).widened(margins.ROUNDING)

    def rounded(self, fact: Fact, times: int = 1) -> Fact:
        """`fact` after the value has been rounded so many times."""
        is_normal = fact.expr.is_number and fact.expr >= torch.finfo(torch.float16).smallest_normal
        if self.survey.has_fp16 and not is_normal:
            fact = fact.plus_slack(Fact.number(times * margins.FP16_UNDERFLOW))
        return fact.widened(margins.ROUNDING**times)

    def _fact(self, arg: Any, rows: bool) -> Fact | None:
        if is_tensor(arg):
            return self.lookup(arg, rows)
        number = constant(arg)
        return Fact.number(abs(number)) if number is not None and math.isfinite(number) else None

    def _broadcast(self, fact: Fact, arg: fx.Node) -> Fact:
        if not is_per_row(fact.expr) or size_exprs(arg)[:-1] == size_exprs(self.node)[:-1]:
            return fact
        spread = self.survey.term(Broadcast(fact.expr, size_exprs(arg), size_exprs(self.node)), formula(fact.expr))
        return replace(fact, expr=spread.expr)
