"""The plan for one linear. It is data: the rewrite carries it out, and the report prints it."""

from dataclasses import dataclass, field

from torch import fx

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.matmul.table import Picker
from fp8_inductor.passes.match.linears import Linear, Matmul
from fp8_inductor.passes.plan.cost import Work
from fp8_inductor.passes.plan.scales import Scale


@dataclass
class Decision:
    linear: Linear
    target: Target | None  # None on a CPU that stands for no GPU
    picker: Picker = field(default_factory=Picker)
    reasons: dict[str, str] = field(default_factory=dict)  # by role: why it is left alone, or ""
    remedies: dict[str, str] = field(default_factory=dict)  # by role: what would lift that reason, if anything
    work: Work | None = None  # at the example's sizes
    storable: bool = False  # only its speed may be against it, and its weight is a parameter
    gain: float | None = None
    scales: dict[str, Scale] = field(default_factory=dict)  # by operand
    fast: dict[str, bool] = field(default_factory=dict)  # by role: accumulate without promotion
    recomputed: list[fx.Node] | None = None  # if backward makes the FP8 input again, the nodes that it runs again
    weight_lasts: bool = True  # backward may convert the weight again from where it came
    together: dict[str, list[Linear]] = field(default_factory=dict)  # by role: the linears that share this matmul

    @property
    def converted(self) -> list[Matmul]:
        return [matmul for matmul in self.linear.matmuls if not self.reasons[matmul.role]]

    def converts(self, role: str) -> Matmul | None:
        return next((matmul for matmul in self.converted if matmul.role == role), None)
