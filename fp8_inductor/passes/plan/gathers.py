"""Decides which all-gathers of tokens carry FP8 bytes: those that nothing reads but casts of one kind.

Every rank must decide alike, or they would wait in different collectives.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import shape
from fp8_inductor.passes.match.gathers import Gather, gather_of
from fp8_inductor.passes.match.linears import stored_weight
from fp8_inductor.passes.plan.decision import Decision
from fp8_inductor.passes.plan.scales import Scale


def _before_gather(decision: Decision, operand: str) -> Scale | None:
    """The operand's scale, as the rank that holds a row can find it. A tensor's maximum would take an all-reduce."""
    scale = decision.scales[operand]
    if (scale.proof and scale.format.block != "row") or not (scale.given or scale.format.block == "row"):
        return None
    if operand == "grad_output" and stored_weight(decision.linear):
        return None  # The gradient is first multiplied by this rank's own weight scales.
    if scale.paired and decision.scales["input"].proof and decision.recomputed is None:
        return None  # The input's second cast would take a pass over a tensor that forward never writes.
    # Each rank has an input scale of its own for a token, so no gradient's scale can make up for them all.
    return replace(scale, proof=None, pow2=scale.pow2 or scale.paired, paired=False)


def plan_gathers(decisions: Sequence[Decision], weights: dict[fx.Node, Input], setting: bool | str) -> None:
    """Puts the gather into the scale of each operand that is cast before it. `setting` is `fp8.cast_before_gather`."""
    if not setting or any(weight.even is False for weight in weights.values()):
        return  # Another rank's shards have other sizes, and may not be converted.
    operands: dict[Gather, list[tuple[Decision, str]]] = defaultdict(list)
    served: dict[Gather, set[fx.Node]] = defaultdict(set)
    for decision in decisions:
        matmuls, x, parameter = decision.converted, decision.linear.input, decision.linear.parameter
        # Only a DTensor says what the other ranks hold.
        is_alike = setting is True or (parameter is not None and parameter.even)
        if not is_alike or decision.linear.is_padded or len(shape(decision.linear.weight.node)) != 2:
            continue
        for operand, readers in (
            ("input", {matmul.node: x for matmul in matmuls if matmul.role != "dgrad"}),
            ("grad_output", {matmul.node: matmul.grad for matmul in matmuls if matmul.grad}),
        ):
            found = {gather_of(matrix) for matrix in readers.values()}
            if len(found) == 1 and (gather := found.pop()):
                operands[gather].append((decision, operand))
                served[gather] |= readers.keys()
    for gather, uses in operands.items():
        scales = {_before_gather(*use) for use in uses}
        if len(scales) == 1 and (scale := scales.pop()) and gather.readers() <= served[gather]:
            for decision, operand in uses:
                again = decision.scales[operand].paired
                decision.scales[operand] = replace(scale, gather=gather, casts_input_again=again)
