"""Modules that were once flagged, reduced."""

import pytest
import torch

from fp8_inductor.passes.lower.domain import is_statistic
from tests.fuzz.case import Case, load
from tests.fuzz.oracle import check
from tests.support.lockstep import through_kernels


def case(text, *shapes, **settings):
    """`text` is an expression of the inputs `x0`, `x1`..., and of `self.fc0` and `self.fc1`, both 32 wide."""
    parts = {name: f"self.{name} = nn.Linear(32, 32)" for name in ("fc0", "fc1")}
    inputs = {f"x{i}": f"torch.randn({shape}).requires_grad_()" for i, shape in enumerate(shapes)}
    return Case(parts, inputs, {"v0": text}, outputs=("v0",), **settings).pruned()


PROVEN = {"fp8.scaling": "proven"}
BATCH_NORM = Case(
    {"norm0": "self.norm0 = nn.BatchNorm1d(32)", "fc0": "self.fc0 = nn.Linear(32, 32)"},
    {"x0": "torch.randn(30, 32)"},
    {"v0": "self.fc0(self.norm0(x0))"},
    outputs=("v0",),
)
RETURNED_LOGITS = Case(
    {"head0": "self.head0 = nn.Linear(32, 257)"},
    {"x0": "torch.randn(200, 32).requires_grad_()", "i0": "torch.randint(257, (200, 1))"},
    {"v0": "self.head0(x0)", "v1": "v0.log_softmax(-1).gather(-1, i0)"},
    outputs=("v0", "v1"),
)
FOUND = {
    "the bias of a head whose logits are returned": RETURNED_LOGITS,
    "a proof's size that only a gradient has": case(
        "self.fc1(self.fc0(x0)).flatten(0, 1)", "[2, n, 32]", sizes=(70, 90), options=PROVEN
    ),
    "one scale for a whole batch": case("x0.tanh() @ x1", [6, 5, 32], [6, 32, 32], options=PROVEN),
    "a number to a tensor's power": case("self.fc0(2 ** x0.tanh())", [9, 32]),
    "a batch norm": BATCH_NORM,
    "two casts of few wide rows": case("x0 @ x1.T * 0.01", [3, 8208], [16, 8208], training=False),
    "a bound that backward takes from changed state": Case(
        {"fc0": "self.fc0 = nn.Linear(32, 32)", "state0": "self.state0 = nn.Buffer(torch.randn(30, 32))"},
        {"x0": "torch.randn(30, 32).requires_grad_()"},
        {"v0": "self.fc0(self.state0 + x0.tanh())"},
        {"state0": "self.state0.mul_(0.1)"},
        ("v0",),
        options={**PROVEN, "fp8.roles": ["dgrad", "wgrad"]},
    ),
    "an odd width in an input that lies by columns": case("x0.T @ x1.T", [140, 27], [144, 140]),
    "an odd width in a gradient that lies by columns": case(
        "(x1 @ x0.T).T.tanh() @ x2", [27, 48], [140, 48], [140, 140]
    ),
    "a number inside a piece of a concatenation": case(
        "torch.cat([x0, x0 * x1], -1) @ x2.T",
        [16, 144],
        [],
        [48, 288],
        training=False,
    ),
    "a sum of booleans": case("self.fc0(x0 + (x0 > 0).sum(-1, True, dtype=torch.bool))", [9, 32]),
    "a maximum's gradient in bf16": case(
        "self.fc1((lambda h: h - 0.1 * h.abs().amax(-1, True))(self.fc0(x0).tanh() * x1))",
        [9, 32],
        [9, 32],
        dtype="bfloat16",
    ),
    "a maximum's gradient in fp32": case(
        "self.fc0((lambda h: h - 0.1 * h.amax(-1, True))(x0 / (x1.abs() + 1)))", [9, 32], [9, 1]
    ),
    "equality with a maximum": case(
        "(lambda h, top: self.fc0(h - top) + (h == top))(*(lambda h: (h, h.amax(-1, True)))(x0 / (x1.abs() + 1)))",
        [37, 32],
        [37, 1],
        training=False,
    ),
    "the gradient of an infinity norm": case(
        "(lambda h: self.fc0(h - 0.1 * h.norm(torch.inf, -1, True)))(x0 / (x1.abs() + 1))", [37, 32], [37, 1]
    ),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FOUND)
def test_a_module_that_was_flagged_passes(name, where):
    verdict = check(FOUND[name].source, where, reraise=True)
    assert verdict.status == "passed", verdict


def test_no_kernel_reads_a_batch_norms_variance():
    """Inductor's own kernel would have to store it, and Triton 3.6 then fails on that kernel."""
    model = load(BATCH_NORM.source)["Model"]()
    with through_kernels() as graphs:
        torch.compile(model, backend="fp8", options={"fp8.strict": True})(torch.randn(30, 32))
    read = [source for node in graphs.ran if hasattr(node.target, "kernel") for source in node.all_input_nodes]
    assert [source.args[1] for source in read if is_statistic(source)] == [1]  # the mean
