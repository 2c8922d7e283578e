"""What each matmul adds to a step's time, and what would lower that. The report sums these, and no plan reads them."""

from collections.abc import Mapping
from dataclasses import replace

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.passes.plan import cost
from fp8_inductor.reporting.records import Estimate

# The norms, activations and sums around a matmul move its input and its output about this many times.
_TRAFFIC = 1.5


def _seconds(work: cost.Work, target: Target, role: str, fp8: bool) -> float:
    elements = work.batch * work.tokens * (work.inputs / work.siblings + work.outputs)
    moved = _TRAFFIC * elements * work.itemsize
    if fp8 and role == "forward" and work.fused_input:  # Its producer writes bytes.
        moved -= work.batch * work.tokens * work.inputs / work.siblings * (work.itemsize - 1)
    return cost.role_cost(work, target, role, fp8)[0] + moved / target.bandwidth


def of_matmul(work: cost.Work, target: Target, role: str, fp8: bool, remedy: str, storable: bool) -> Estimate:
    """`remedy` is what would convert a matmul that is left, if anything."""
    before, after = _seconds(replace(work, stored=False), target, role, False), _seconds(work, target, role, fp8)
    savings = {remedy: after - _seconds(work, target, role, True)} if remedy else {}
    if storable and not work.stored:
        savings["quantize_weights(model)"] = after - _seconds(replace(work, stored=True), target, role, True)
    launches = cost.role_cost(work, target, role, fp8)[1]
    return Estimate(before, after, cost.host_seconds(launches) - cost.host_seconds(0), savings)


def of_adapter(work: cost.Work, target: Target, role: str) -> Estimate:
    """What surrounds it is counted with the linear that it adapts. Only its result is read once more."""
    seconds, launches = cost.role_cost(work, target, role, False)
    width = {"forward": work.outputs, "dgrad": work.inputs, "wgrad": 0}[role]
    seconds += work.batch * work.tokens * width * work.itemsize / target.bandwidth
    return Estimate(seconds, seconds, cost.host_seconds(launches) - cost.host_seconds(0))


def of_other(
    flops: float, target: Target | None, gains: Mapping[str, float] | None = None, saved: float = 0.0
) -> Estimate | None:
    """For work that stays as it is, at the rate of a matmul in bf16. `gains` are by what the user could change.

    `saved` is the seconds that our kernels take off what makes its operands.
    """
    if target is None:
        return None
    seconds = flops / target.bf16_flops
    savings = {change: seconds - seconds / gain for change, gain in (gains or {}).items()}
    return Estimate(seconds + saved, seconds, 0.0, savings)
