"""Decides, for each linear, which matmuls run in FP8, under which scales, and what backward keeps."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Protocol

from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS
from fp8_inductor.kernels.matmul import probe, table
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.bound import Prover
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import hint, identity, is_pointwise, origin, shape, value
from fp8_inductor.passes.match import siblings
from fp8_inductor.passes.match.linears import Linear, Matmul, stored_weight
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.plan import cost
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.devices import device_obstacle, target_for
from fp8_inductor.passes.plan.exclusions import Exclusions, obstacle
from fp8_inductor.passes.plan.keep import KeptValues
from fp8_inductor.passes.plan.scales import choose_scale

_HOST_BOUND = "FP8 would be slower: its extra launches outlast this graph's work, unless CUDA graphs replay them"


class Terms(Protocol):
    """What the planner asks of a conversion."""

    def refuse(self, linear: Linear, matmul: Matmul, target: Target | None, options: Options) -> str: ...

    def cost(self, work: cost.Work) -> cost.Work: ...


def _is_trainable(linear: Linear) -> bool:
    """From the parameter, never from the graph: reentrant checkpointing runs a forward once in each grad mode."""
    return linear.parameter is None or linear.parameter.trainable


def _selected(patterns: Sequence[str], linear: Linear) -> str | None:
    return next((pattern for pattern in patterns if any(matches(pattern, name) for name in linear.names)), None)


def _problem(decision: Decision, matmul: Matmul) -> table.Problem:
    m, n, k = map(hint, decision.linear.sizes_in(matmul.role))
    return table.Problem((m, n, k), decision.fast[matmul.role], batched=len(shape(matmul.node)) == 3)


class Planner:
    """`neighbours` are all the graph's linears, and `plan` takes those that are to be decided now."""

    def __init__(
        self, graph: fx.Graph, neighbours: list[Linear], weights: dict[fx.Node, Input], options: Options, terms: Terms
    ) -> None:
        self._graph, self._neighbours, self._weights = graph, neighbours, weights
        self._options, self._terms, self._picker = options, terms, options.picker()
        self._exclusions = Exclusions(graph, neighbours, weights)
        self._siblings = Counter(identity(linear.input.node) for linear in neighbours)
        self._has_gpu = any(value(linear.node).is_cuda for linear in neighbours)

    def plan(self, linears: Sequence[Linear]) -> list[Decision]:
        decisions = [self._decide(linear) for linear in linears]
        self._spare_the_host(decisions)
        active = [decision for decision in decisions if decision.converted]
        matmuls = {matmul.node: (decision, matmul) for decision in active for matmul in decision.converted}
        prover = Prover(self._graph, self._weights, lambda n: n in matmuls and self._may_write_fp8(*matmuls[n]))
        kept = KeptValues(self._graph, matmuls, self._weights)
        for decision, matmul in matmuls.values():
            decision.fast[matmul.role] = self._is_fast(decision.linear, matmul.role, prover)
        # Siblings share their input's bytes, so if these may serve one weight gradient, they suit that for all.
        trained = [decision.linear for decision in active if _is_trainable(decision.linear)]
        reused = {identity(linear.input.node) for linear in trained if "wgrad" in self._options.roles}
        for decision in active:
            linear = decision.linear
            self._choose_scales(decision, prover, identity(linear.input.node) in reused)
            decision.weight_lasts = kept.lasts(linear.weight.node)
            if decision.converts("wgrad") and self._options.recompute:
                decision.recomputed = kept.steps_to(linear.input.node)
        casting = {node for decision in active for scale in decision.scales.values() for node in scale.epilogues}
        for role in ("forward", "dgrad"):
            self._join(decisions, role, casting)
        return decisions

    def _work(self, linear: Linear) -> cost.Work:
        tokens, outputs, inputs = (hint(size) for size in linear.sizes)
        target = target_for(value(linear.node).device, self._options)
        has_template = not table.TEMPLATE.refusal(table.Problem((tokens, outputs, inputs)), target, self._picker)
        work = cost.Work(
            batch=hint(linear.batch) if linear.is_batched else 1,
            tokens=tokens,
            outputs=outputs,
            inputs=inputs,
            itemsize=value(linear.node).dtype.itemsize,
            stored=stored_weight(linear) is not None,
            trainable=_is_trainable(linear),
            fused_input=is_pointwise(origin(linear.input.node)),
            siblings=self._siblings[identity(linear.input.node)],
            looped=linear.is_batched and not has_template,
        )
        return self._terms.cost(work)

    def _is_forced(self, linear: Linear) -> bool:
        return self._options.force or _selected(self._options.include, linear) is not None

    def _decide(self, linear: Linear) -> Decision:
        options, device = self._options, value(linear.node).device
        decision = Decision(linear, target_for(device, options))
        skipped = _selected(options.skip, linear)
        reason = device_obstacle(device, decision.target, self._has_gpu)
        reason = reason or (f"matches {skipped!r} in fp8.skip" if skipped else "") or obstacle(linear)
        if not reason and not _selected(options.include, linear):
            reason = self._exclusions.reason(linear)
        if not reason and decision.target:
            decision.gain = cost.device_gain(self._work(linear), decision.target)
            if decision.gain < cost.WORTHWHILE and not self._is_forced(linear):
                reason = f"FP8 would be slower, or no faster: an estimated {decision.gain:.2f}x"
        for matmul in linear.matmuls:
            left_out = "" if matmul.role in options.roles else f"fp8.roles leaves out {matmul.role}"
            refusal = reason or left_out or self._terms.refuse(linear, matmul, decision.target, options)
            decision.reasons[matmul.role] = refusal
        return decision

    def _spare_the_host(self, decisions: Sequence[Decision]) -> None:
        """Leaves alone the linears whose extra launches would make the device wait for the host."""
        candidates = [each for each in decisions if each.converted and not self._is_forced(each.linear)]
        target = next((each.target for each in candidates if each.target), None)
        if inductor_config.triton.cudagraphs or target is None:
            return
        chosen = {each.linear.node for each in candidates}
        others = [self._work(linear) for linear in self._neighbours if linear.node not in chosen]
        verdicts = cost.affordable([self._work(each.linear) for each in candidates], others, target)
        for decision, affordable in zip(candidates, verdicts, strict=True):
            if not affordable:
                decision.reasons = dict.fromkeys(decision.reasons, _HOST_BOUND)

    def _is_fast(self, linear: Linear, role: str, prover: Prover) -> bool:
        if self._options.fast_accum != "auto":
            return bool(self._options.fast_accum)
        if role != "forward":
            return role == "dgrad"
        # Long sums of one sign lose their small terms in the tensor cores' accumulator.
        one_sign = prover.non_negative(linear.input.node) and prover.non_negative(linear.weight.node)
        return not one_sign and producer(linear.input.node) != "softmax"

    def _may_write_fp8(self, decision: Decision, matmul: Matmul) -> bool:
        """Whether a matmul should cast what follows from it in its own epilogue, given a scale beforehand."""
        target, problem = decision.target, _problem(decision, matmul)
        if matmul.role == "wgrad" or matmul.swapped or table.WRITES_FP8.refusal(problem, target, self._picker):
            return False
        if target is None:
            return True
        stored = stored_weight(decision.linear) is not None
        pays = self._options.force or cost.epilogue_pays(problem.shape, matmul.role, stored, target)
        return pays and problem.shape[2] <= DEEPEST_EPILOGUE and probe.specializes(value(matmul.node).device)

    def _choose_scales(self, decision: Decision, prover: Prover, input_reused: bool) -> None:
        linear = decision.linear
        operands = {"input": (linear.input, input_reused), "weight": (None, False)}
        if grads := [matmul.grad for matmul in decision.converted if matmul.grad]:
            # A user's own backward may give each matmul another gradient, and a bound holds for only one.
            is_one = len({grad.identity for grad in grads}) == 1
            operands["grad_output"] = (grads[0] if is_one else None, bool(decision.converts("wgrad")))
        for name, (matrix, reused) in operands.items():
            decision.scales[name] = choose_scale(linear, name, matrix, reused, self._options, prover)

    def _join(self, decisions: Sequence[Decision], role: str, casting: set[fx.Node]) -> None:
        """Notes the siblings whose matmuls in a role run as one. Those that cast in their epilogues stay apart."""
        by_node = {decision.linear.node: decision for decision in decisions}

        def kind(linear: Linear) -> Hashable | None:
            decision = by_node[linear.node]
            matmul, scales = decision.converts(role), decision.scales
            is_small = hint(linear.sizes[0]) <= FEW_TOKENS  # their kernel takes siblings as they are
            if not self._picker.own_kernels or not matmul or matmul.node in casting or is_small:
                return None
            if role == "dgrad":
                refused = table.SUMMED.refusal(_problem(decision, matmul), decision.target, self._picker)
                own = None if refused else siblings.dgrad_kind(linear, matmul)
                return own and (own, linear.input.identity)
            own = siblings.forward_kind(linear, self._weights) if scales["weight"].format.block == "row" else None
            return own and (own, linear.input.identity, decision.fast[role], scales["weight"], scales["input"].kind)

        for group in siblings.groups([decision.linear for decision in decisions], kind):
            target = by_node[group[0].node].target
            if target is None or self._options.force or cost.joining_pays([*map(self._work, group)], role, target):
                for linear in group:
                    by_node[linear.node].together[role] = group
