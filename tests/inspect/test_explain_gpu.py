"""`explain`, as a machine with no GPU would run it, against the backend on the card."""

import pytest
import torch

import fp8_inductor
from bench.workloads import BLOCKS, TRANSFORMERS, WORKLOADS
from fp8_inductor.kernels.cards.targets import TARGETS
from tests.support.running import planned_matmuls

pytestmark = pytest.mark.gpu

# The grid's two ends and its middle, where the cost rule's answers differ.
MLPS = ["mlp_w256_t16_train", "mlp_w1024_t8192_train", "mlp_w4096_t512_infer_graphs"]


def build(workload, device):
    with torch.device(device):
        model = workload.build(workload.shape).bfloat16().train(workload.train)
        x = torch.randn(workload.shape, dtype=torch.bfloat16)
    return model, x.requires_grad_(workload.train and not workload.images)


def decisions(report):
    """Node names are left out: they count nodes, and a norm is spelt a little differently on each device."""
    rows = [{**row, "node": None} for row in report.to_dict()["matmuls"]]
    for operand in (operand for row in rows for operand in row["operands"]):
        del operand["derivation"]
    return rows


@pytest.mark.parametrize("name", [*BLOCKS, *TRANSFORMERS, *MLPS])
def test_explain_decides_as_a_compile_on_the_gpu_does(name, graphs):
    workload = WORKLOADS[name]
    targets = [target for target in TARGETS if target in torch.cuda.get_device_name().lower()]
    if not targets:
        pytest.skip("fp8.target has no name for this card")
    options = {"fp8.strict": True, "triton.cudagraphs": workload.cuda_graphs}
    model, x = build(workload, "meta")
    planned = fp8_inductor.explain(model, (x,), options={**options, "fp8.target": targets[0]}, train=workload.train)

    model, x = build(workload, "cuda")
    with torch.set_grad_enabled(workload.train):
        torch.compile(model, backend="fp8", options=options)(x)
    compiled = decisions(fp8_inductor.report())
    assert [(row["module"], row["reason"]) for row in decisions(planned)] == [
        (r["module"], r["reason"]) for r in compiled
    ]
    pairs = zip(decisions(planned), compiled, strict=True)
    differences = [f"{a['module']} {a['role']} {k}: {a[k]} != {b[k]}" for a, b in pairs for k in a if a[k] != b[k]]
    assert compiled and not differences, "\n".join(differences)
    assert graphs.fp8_matmuls == planned_matmuls(row for row in compiled if row["role"] == "forward")
