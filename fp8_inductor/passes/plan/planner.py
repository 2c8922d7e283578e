"""Decides, for each linear, which matmuls run in FP8, under which scales, and what backward keeps."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from torch import fx

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS
from fp8_inductor.kernels.formats import ALIGNMENT
from fp8_inductor.kernels.matmul import probe, table
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.bound import Prover
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import hint, identity, is_pointwise, op, origin, shape, value
from fp8_inductor.passes.match import siblings
from fp8_inductor.passes.match.linears import Linear, Matmul, stored_block, stored_weight
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.plan import cost
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.devices import device_obstacle, target_for
from fp8_inductor.passes.plan.exclusions import HEAD, Exclusions, obstacle
from fp8_inductor.passes.plan.gathers import plan_gathers
from fp8_inductor.passes.plan.keep import KeptValues
from fp8_inductor.passes.plan.lengths import Lengths, Measure
from fp8_inductor.passes.plan.scales import choose_scale
from fp8_inductor.reporting.summary import CUDA_GRAPHS

_SLOWER = "FP8 would be slower on {tokens} tokens, or no faster: an estimated {gain:.2f}x"
_HOST_BOUND = "FP8 would be slower on {tokens} tokens: its extra launches outlast this graph's work without CUDA graphs"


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
    batched, blocks = len(shape(matmul.node)) == 3, stored_block(decision.linear) == "block"
    return table.Problem((m, n, k), decision.fast[matmul.role], batched=batched, blocks=blocks)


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
        self._works: dict[fx.Node, cost.Work] = {}
        self._measure: Measure = hint

    def plan(self, linears: Sequence[Linear], lengths: Lengths) -> list[Decision]:
        decisions = [self._decide(linear) for linear in linears]
        self._judge_speed([each for each in decisions if each.converted and each.target], lengths)
        active = [decision for decision in decisions if decision.converted]
        matmuls = {matmul.node: (decision, matmul) for decision in active for matmul in decision.converted}
        prover = Prover(self._graph, self._weights, lambda n: n in matmuls and self._may_write_fp8(*matmuls[n]))
        kept = KeptValues(self._graph, matmuls, self._weights)
        for decision, matmul in matmuls.values():
            decision.fast[matmul.role] = self._is_fast(decision.linear, matmul.role, prover)
        for decision in active:
            linear = decision.linear
            self._choose_scales(decision, prover)
            decision.weight_lasts = kept.lasts(linear.weight.node)
            if decision.converts("wgrad") and self._options.recompute:
                decision.recomputed = kept.steps_to(linear.input.node)
        plan_gathers(active, self._weights, self._options.cast_before_gather)
        casting = {node for decision in active for scale in decision.scales.values() for node in scale.epilogues}
        for role in ("forward", "dgrad"):
            self._join(decisions, role, casting)
        return decisions

    def _work(self, linear: Linear, measure: Measure | None = None) -> cost.Work:
        if linear.node not in self._works:
            self._works[linear.node] = self._work_in_example(linear)
        measure = measure or self._measure
        batch = measure(linear.batch) if linear.is_batched else 1
        return replace(self._works[linear.node], batch=batch, tokens=measure(linear.sizes[0]))

    def _work_in_example(self, linear: Linear) -> cost.Work:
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
            fused_input=is_pointwise(source := origin(linear.input.node)) or op(source) == "cat",
            siblings=self._siblings[identity(linear.input.node)],
            looped=linear.is_batched and not has_template,
        )
        return self._terms.cost(work)

    def _is_forced(self, linear: Linear) -> bool:
        return self._options.force or _selected(self._options.include, linear) is not None

    def _decide(self, linear: Linear) -> Decision:
        """All but the question of speed."""
        options, device = self._options, value(linear.node).device
        decision = Decision(linear, target_for(device, options), self._picker)
        skipped, unfit = _selected(options.skip, linear), device_obstacle(device, decision.target, self._has_gpu)
        ruled_out = unfit or obstacle(linear)
        excluded = "" if ruled_out or _selected(options.include, linear) else self._exclusions.reason(linear)
        reason = unfit or (f"matches {skipped!r} in fp8.skip" if skipped else "") or ruled_out or excluded
        remedy = f"fp8.include=[{linear.module!r}]" if reason.startswith(HEAD) else ""
        remedy = "an empty fp8.skip" if skipped and not (ruled_out or excluded) else remedy
        for matmul in linear.matmuls:
            left_out = "" if matmul.role in options.roles else f"fp8.roles leaves out {matmul.role}"
            refusal = "" if ruled_out else self._terms.refuse(linear, matmul, decision.target, options)
            decision.reasons[matmul.role] = reason or left_out or refusal
            if not refusal and bool(reason) != bool(left_out):
                decision.remedies[matmul.role] = remedy if reason else "the default fp8.roles"
        decision.work = self._work(linear, hint)
        decision.storable = linear.parameter is not None and not decision.reasons["forward"]
        return decision

    def _too_slow(self, decisions: Sequence[Decision], measure: Measure) -> dict[fx.Node, str]:
        """The linears that would lose on the device, or whose extra launches would make it wait for the host."""
        slow, candidates = {}, {}
        for decision in decisions:
            linear, target = decision.linear, decision.target
            if target and not self._is_forced(linear):
                work = self._work(linear, measure)
                if cost.device_gain(work, target) < cost.WORTHWHILE:
                    slow[linear.node] = _SLOWER
                else:
                    candidates[linear.node] = work
        if candidates and target and not inductor_config.triton.cudagraphs:
            others = [self._work(linear, measure) for linear in self._neighbours if linear.node not in candidates]
            verdicts = cost.affordable([*candidates.values()], others, target)
            slow |= {node: _HOST_BOUND for node, fits in zip(candidates, verdicts, strict=True) if not fits}
        return slow

    def _judge_speed(self, decisions: Sequence[Decision], lengths: Lengths) -> None:
        def converted_at(measure: Measure) -> int:
            slow = self._too_slow(decisions, measure)
            sizes = [each.linear.sizes for each in decisions if each.linear.node not in slow]
            return sum(hint(outputs) * hint(inputs) for _, outputs, inputs in sizes)

        lengths.settle([decision.linear.sizes[0] for decision in decisions], converted_at)
        self._measure = lengths.measure
        slow = self._too_slow(decisions, self._measure)
        for decision in decisions:
            assert decision.target is not None
            work = self._work(decision.linear)
            decision.gain = cost.device_gain(work, decision.target)
            if reason := slow.get(decision.linear.node):
                remedy = CUDA_GRAPHS if reason == _HOST_BOUND else ""
                decision.remedies = {matmul.role: remedy for matmul in decision.converted}
                decision.reasons = dict.fromkeys(
                    decision.reasons, reason.format(tokens=work.tokens, gain=decision.gain)
                )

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
        is_cut = bool(problem.shape[1] % ALIGNMENT)  # from a padded result
        if (
            matmul.role == "wgrad"
            or matmul.swapped
            or is_cut
            or table.WRITES_FP8.refusal(problem, target, self._picker)
        ):
            return False
        if target is None:
            return True
        stored = stored_weight(decision.linear) is not None
        pays = self._options.force or cost.epilogue_pays(problem.shape, matmul.role, stored, target)
        return pays and problem.shape[2] <= DEEPEST_EPILOGUE and probe.specializes(value(matmul.node).device)

    def _choose_scales(self, decision: Decision, prover: Prover) -> None:
        linear, scales = decision.linear, decision.scales
        for name, matrix in (("input", linear.input), ("weight", None)):
            scales[name] = choose_scale(linear, name, matrix, self._options, prover)
        if grads := [matmul.grad for matmul in decision.converted if matmul.grad]:
            # A user's own backward may give each matmul another gradient, and a bound holds for only one.
            only = grads[0] if len({grad.identity for grad in grads}) == 1 else None
            partner = scales["input"] if decision.converts("wgrad") else None
            scales["grad_output"] = choose_scale(linear, "grad_output", only, self._options, prover, partner)

    def _join(self, decisions: Sequence[Decision], role: str, casting: set[fx.Node]) -> None:
        """Notes the siblings whose matmuls in a role run as one. Those that cast in their epilogues stay apart."""
        by_node = {decision.linear.node: decision for decision in decisions}

        def kind(linear: Linear) -> Hashable | None:
            decision = by_node[linear.node]
            matmul, scales = decision.converts(role), decision.scales
            is_small = hint(linear.sizes[0]) <= FEW_TOKENS  # their kernel takes siblings as they are
            if not self._picker.own_kernels or not matmul or matmul.node in casting or is_small or linear.is_padded:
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
