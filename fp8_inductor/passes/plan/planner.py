"""Decides, for each linear, which matmuls run in FP8, under which scales, and what backward keeps.

The plan is data: the rewrite carries it out and the report prints it. Nothing here changes the graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.targets import TARGETS, Target, detect
from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS
from fp8_inductor.kernels.matmul import probe
from fp8_inductor.names import matches
from fp8_inductor.options import Options
from fp8_inductor.passes.bound import Ranges
from fp8_inductor.passes.graph.builder import value
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.mutation import mutated_inputs
from fp8_inductor.passes.graph.nodes import hint, identity, is_pointwise, origin, shape
from fp8_inductor.passes.match import siblings
from fp8_inductor.passes.match.linears import GROUPED, Linear, Matmul, stored_weight
from fp8_inductor.passes.match.producers import producer
from fp8_inductor.passes.plan import cost
from fp8_inductor.passes.plan.exclusions import Exclusions, obstacle
from fp8_inductor.passes.plan.keep import Keeper
from fp8_inductor.passes.plan.scales import Scale, Scales, epilogue_matmuls

_HOST_BOUND = "FP8 would be slower: its extra launches outlast this graph's work, unless CUDA graphs replay them"


@dataclass
class Decision:
    linear: Linear
    target: Target | None  # None on a CPU that stands for no GPU
    reasons: dict[str, str] = field(default_factory=dict)  # by role: why it is left alone, or ""
    gain: float | None = None
    scales: dict[str, Scale] = field(default_factory=dict)  # by operand
    fast: dict[str, bool] = field(default_factory=dict)  # by role: accumulate without promotion
    recipe: list[fx.Node] | None = None  # if backward makes the FP8 input again, the nodes that it runs again
    weight_lasts: bool = True  # backward may convert the weight again from where it came
    together: dict[str, list[Linear]] = field(default_factory=dict)  # by role: the linears that share this matmul

    @property
    def converted(self) -> list[Matmul]:
        return [matmul for matmul in self.linear.matmuls if not self.reasons[matmul.role]]

    def converts(self, role: str) -> bool:
        return any(matmul.role == role for matmul in self.converted)

    def writers(self) -> Iterator[tuple[fx.Node, Scale]]:
        """The matmuls whose epilogues can write this linear's operands in FP8, each with its proven scale."""
        for matmul in self.converted:
            name, matrix = ("grad_output", matmul.grad) if matmul.grad else ("input", self.linear.input)
            if self.scales[name].proof:
                yield from ((node, self.scales[name]) for node in epilogue_matmuls(matrix.node))


def _is_trainable(linear: Linear) -> bool:
    """From the parameter, never from the graph: reentrant checkpointing runs a forward once in each grad mode."""
    return linear.parameter is None or linear.parameter.trainable


def _selected(patterns: Sequence[str], linear: Linear) -> str | None:
    return next((pattern for pattern in patterns if any(matches(pattern, name) for name in linear.names)), None)


def target_for(device: torch.device, options: Options) -> Target | None:
    """What decisions are made for. The kernels are always chosen for the real card."""
    if options.target != "auto":
        return TARGETS[options.target]
    return detect(device) if device.type == "cuda" else None


class Planner:
    """`everything` is all the graph's linears, and `plan` takes those that are to be decided now."""

    def __init__(
        self,
        graph: fx.Graph,
        everything: list[Linear],
        weights: dict[fx.Node, Input],
        options: Options,
        cudagraphs: bool,
    ) -> None:
        self._graph, self._weights, self._options, self._cudagraphs = graph, weights, options, cudagraphs
        self._everything = everything
        self._exclusions = Exclusions(graph, everything, weights)
        names = {node: held.name for node, held in weights.items() if node.op == "placeholder"}
        names |= {n: held.name.removesuffix("_fp8") for n, held in weights.items() if n.target is ops.dequantize}
        self._ranges = Ranges(graph, names)
        self._siblings = Counter(identity(linear.input.node) for linear in everything)
        self._has_gpu = any(value(linear.node).is_cuda for linear in everything)

    def _device_reason(self, linear: Linear, target: Target | None) -> str:
        device = value(linear.node).device
        if device.type not in ("cpu", "cuda"):
            return f"FP8 is not supported on {device.type} devices"
        if device.type == "cpu" and self._has_gpu:
            return "it is on the CPU, in a model that is on a GPU"
        for card in (detect(device) if device.type == "cuda" else None, target):
            if card and not card.has_fp8:
                return f"{card.name} has no FP8 units"
        return ""

    def _work(self, linear: Linear) -> cost.Work:
        tokens, outputs, inputs = (hint(size) for size in linear.sizes)
        target = target_for(value(linear.node).device, self._options)
        has_template = target is not None and target.is_hopper and self._options.gemm_backend != "library"
        return cost.Work(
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

    def _is_forced(self, linear: Linear) -> bool:
        return self._options.force or _selected(self._options.include, linear) is not None

    def _spare_the_host(self, decisions: Sequence[Decision]) -> None:
        """Leaves alone the linears whose extra launches would make the device wait for the host."""
        candidates = [each for each in decisions if each.converted and not self._is_forced(each.linear)]
        target = next((each.target for each in candidates if each.target), None)
        if self._cudagraphs or target is None:
            return
        chosen = {each.linear.node for each in candidates}
        others = [self._work(linear) for linear in self._everything if linear.node not in chosen]
        verdicts = cost.affordable([self._work(each.linear) for each in candidates], others, target)
        for decision, affordable in zip(candidates, verdicts, strict=True):
            if not affordable:
                decision.reasons = dict.fromkeys(decision.reasons, _HOST_BOUND)

    def _decide(self, linear: Linear) -> Decision:
        options = self._options
        decision = Decision(linear, target_for(value(linear.node).device, options))
        skipped = _selected(options.skip, linear)
        reason = self._device_reason(linear, decision.target)
        reason = reason or (f"matches {skipped!r} in fp8.skip" if skipped else "") or obstacle(linear)
        if not reason and not _selected(options.include, linear):
            reason = self._exclusions.reason(linear)
        if not reason and decision.target:
            decision.gain = cost.device_gain(self._work(linear), decision.target)
            if decision.gain < cost.WORTHWHILE and not self._is_forced(linear):
                reason = f"FP8 would be slower, or no faster: an estimated {decision.gain:.2f}x"
        for matmul in linear.matmuls:
            decision.reasons[matmul.role] = reason or self._role_reason(linear, matmul.role)
        return decision

    def _role_reason(self, linear: Linear, role: str) -> str:
        if role not in self._options.roles:
            return f"fp8.roles leaves out {role}"
        if role == "wgrad" and not linear.is_batched and hint(linear.batch) != 1:
            return "the weight is expanded, so each batch entry has a gradient of its own"
        return ""

    def _is_fast(self, linear: Linear, role: str) -> bool:
        if self._options.fast_accum != "auto":
            return bool(self._options.fast_accum)
        if role != "forward":
            return role == "dgrad"
        # Long sums of one sign lose their small terms in the tensor cores' accumulator.
        one_sign = self._ranges.non_negative(linear.input.node) and self._ranges.non_negative(linear.weight.node)
        return not one_sign and producer(linear.input.node) != "softmax"

    def _can_write_fp8(self, decision: Decision, matmul: Matmul) -> bool:
        options, target = self._options, decision.target
        if options.gemm_backend == "library" or options.kernels == "inductor":
            return False
        if matmul.role == "wgrad" or not decision.fast[matmul.role] or matmul.swapped or len(shape(matmul.node)) == 3:
            return False
        if target is None:
            return True
        tokens, outputs, inputs = map(hint, decision.linear.sizes)
        sizes = (tokens, outputs, inputs) if matmul.role == "forward" else (tokens, inputs, outputs)
        if not target.is_hopper or tokens <= FEW_TOKENS or sizes[2] > DEEPEST_EPILOGUE:
            return False
        stored = stored_weight(decision.linear) is not None
        return options.force or cost.epilogue_pays(sizes, matmul.role, stored, target)

    def _join(self, decisions: Sequence[Decision], role: str, writers: Collection[fx.Node]) -> None:
        """Notes the siblings whose matmuls in a role run as one."""
        options, by_node = self._options, {decision.linear.node: decision for decision in decisions}
        if options.kernels == "inductor" or (
            role == "dgrad" and (options.gemm_backend == "library" or options.swizzle)
        ):
            return

        def kind(linear: Linear) -> Hashable | None:
            decision = by_node[linear.node]
            matmul = next((each for each in decision.converted if each.role == role), None)
            # Few tokens have a kernel that takes siblings as they are.
            if matmul is None or matmul.node in writers or hint(linear.sizes[0]) <= FEW_TOKENS:
                return None
            if matmul.node.target is GROUPED:
                return None
            scales, shared = decision.scales, (identity(linear.input.node), linear.input.transposed)
            if role == "dgrad":
                usable = decision.fast[role] and (decision.target is None or decision.target.is_hopper)
                own = siblings.dgrad_kind(linear, matmul) if usable else None
                return own and (own, shared)
            own = siblings.forward_kind(linear, self._weights) if scales["weight"].per_row else None
            return own and (own, shared, decision.fast[role], scales["weight"], scales["input"].kind)

        for group in siblings.groups([decision.linear for decision in decisions], kind):
            target = by_node[group[0].node].target
            if target is None or options.force or cost.joining_pays([*map(self._work, group)], role, target):
                for linear in group:
                    by_node[linear.node].together[role] = group

    def plan(self, linears: Sequence[Linear]) -> list[Decision]:
        decisions = [self._decide(linear) for linear in linears]
        self._spare_the_host(decisions)
        active = [decision for decision in decisions if decision.converted]
        reused: dict[Hashable, bool] = {}  # by input: siblings share its bytes, so they must agree
        for decision in active:
            linear = decision.linear
            decision.fast = {matmul.role: self._is_fast(linear, matmul.role) for matmul in decision.converted}
            key = identity(linear.input.node)
            reused[key] = reused.get(key, False) or (_is_trainable(linear) and "wgrad" in self._options.roles)
        writers = {m.node: each.target for each in active for m in each.converted if self._can_write_fp8(each, m)}

        def is_fusable(node: fx.Node) -> bool:
            return node in writers and (writers[node] is None or probe.specializes(value(node).device))

        mutated = mutated_inputs(self._graph)
        scales = Scales(self._options, self._ranges, is_fusable, mutated)
        converted = {matmul.node for decision in active for matmul in decision.converted}
        keeper = Keeper(self._graph, converted, self._weights, mutated)
        for decision in active:
            linear = decision.linear
            decision.scales["input"] = scales.choose(linear, "input", linear.input, reused[identity(linear.input.node)])
            decision.scales["weight"] = scales.choose(linear, "weight", linear.weight, False)
            grads = [matmul.grad for matmul in decision.converted if matmul.grad]
            if grads:
                # A user's own backward may give each matmul another gradient, and a proof holds for only one.
                grad = grads[0] if len({(identity(each.node), each.transposed) for each in grads}) == 1 else None
                decision.scales["grad_output"] = scales.choose(linear, "grad_output", grad, decision.converts("wgrad"))
            decision.weight_lasts = keeper.lasts(linear.weight.node)
            if decision.converts("wgrad") and self._options.recompute:
                decision.recipe = keeper.recipe(linear.input.node)
        fused = {node for decision in active for node, _ in decision.writers()}
        for role in ("forward", "dgrad"):
            self._join(decisions, role, fused)
        return decisions
