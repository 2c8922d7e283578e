"""The driver: applies the rules on demand, and remembers what they found."""

from collections.abc import Mapping

import sympy
from torch import fx

from fp8_inductor.passes.bound import margins
from fp8_inductor.passes.bound.emit import Bound
from fp8_inductor.passes.bound.layer_rules import LAYERS
from fp8_inductor.passes.bound.op_rules import RULES
from fp8_inductor.passes.bound.scope import Scope, Survey
from fp8_inductor.passes.bound.terms import Fact, formula, is_per_row, leaves
from fp8_inductor.passes.graph.nodes import is_float, op, size_exprs, value

# A bound with more parts than this is dropped. It would be loose, and along a residual stream it would keep growing.
_MAX_COST = 128
# Rules call each other this deep at most. Deeper questions go on an explicit stack.
_MAX_DEPTH = 24

_Question = tuple[fx.Node, bool]


class _TooDeep(Exception):
    def __init__(self, question: _Question) -> None:
        self.question = question


class Ranges:
    """Bounds on the tensors of an ATen graph. `names` holds the user's name for each parameter and buffer.

    Ask before the graph is rewritten: the rules know nothing of FP8 nodes.
    """

    def __init__(self, graph: fx.Graph, names: Mapping[fx.Node, str]) -> None:
        self._survey = Survey(graph, names)
        self._facts: dict[_Question, Fact | None] = {}
        self._bounds: dict[fx.Node, Bound | None] = {}
        self._depth = 0

    def non_negative(self, node: fx.Node) -> bool:
        return self._survey.interval(node).low >= 0

    def bound(self, node: fx.Node) -> Bound | None:
        """A bound on the magnitude of `node`'s finite values, or None if none can be proven."""
        if node not in self._bounds:
            fact = self._solve(node) if is_float(node) else None
            self._bounds[node] = _finish(fact, node) if fact else None
        return self._bounds[node]

    def _solve(self, node: fx.Node) -> Fact | None:
        pending = [(node, True)]
        while pending:
            self._depth = 0
            try:
                self._lookup(*pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.question)
        return self._facts[node, True]

    def _lookup(self, node: fx.Node, rows: bool) -> Fact | None:
        if (node, rows) not in self._facts:
            if self._depth == _MAX_DEPTH:
                raise _TooDeep((node, rows))
            self._depth += 1
            self._facts[node, rows] = self._derive(Scope(node, rows, self._survey, self._lookup))
            self._depth -= 1
        return self._facts[node, rows]

    def _derive(self, scope: Scope) -> Fact | None:
        node, survey = scope.node, self._survey
        usable = is_float(node) and 0 not in size_exprs(node)[-1:]
        fact = _apply_rules(scope) if usable else None
        if fact and (fact.cost > _MAX_COST or not all(map(_fits, fact.expr.atoms(sympy.Float)))):
            fact = None
        limit = survey.interval(node).magnitude
        if _fits(limit) and (fact is None or (fact.expr.is_number and limit < fact.expr * fact.margin)):
            return Fact.number(limit).because(f"range of {op(node) or 'a mask'}")
        if fact is None and usable and node in survey.weights and 0 not in size_exprs(node):
            return survey.largest(node)
        return fact


def _finish(fact: Fact, node: fx.Node) -> Bound:
    return Bound(
        formula=formula(fact.expr),
        leaves=leaves(fact.expr),
        per_row=is_per_row(fact.expr),
        steps=fact.steps,
        cauchy_schwarz=fact.cauchy_schwarz,
        margin=fact.margin * margins.ROUNDING,  # The bound's own arithmetic rounds too.
        expr=fact.expr,
        shape=size_exprs(node),
        device=value(node).device,
    )


def _fits(number: float) -> bool:
    """Whether fp32 holds a constant with room to spare. A mask's -3e38 is no bound worth having."""
    return number == 0 or 2.0**-100 < number < 2.0**100


def _apply_rules(scope: Scope) -> Fact | None:
    for match, rule in LAYERS.values():
        if found := match(scope):
            return rule(scope, found)
    own = RULES.get(op(scope.node))
    return own(scope) if own else None
