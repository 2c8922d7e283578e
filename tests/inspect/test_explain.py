import json
import re
import threading

import pytest
import torch
from torch import nn

import fp8_inductor
from tests.cli import models


@pytest.mark.internals_sample
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("options", [{}, {"fp8.scaling": "proven", "fp8.skip": ["layers.1.up"]}])
def test_the_plan_is_that_of_a_compile(graphs, train, options):
    model, args = models.Stack(2), models.tokens()
    planned = fp8_inductor.explain(model, args, options=options, train=train).to_dict()
    assert not graphs.ran and not fp8_inductor.report().to_dict()["matmuls"]
    with torch.set_grad_enabled(train):
        torch.compile(model, backend="fp8", options=options)(*args)
    assert graphs.fp8_matmuls == 4 - len(options.get("fp8.skip", []))
    assert planned["matmuls"] == fp8_inductor.report().to_dict()["matmuls"]
    assert len(planned["linears"]) == 4 and len(planned["matmuls"]) == (12 if train else 4)


def test_a_row_has_sizes_scales_kernel_bytes_and_an_estimate():
    with torch.device("meta"):
        model, args = models.wide()
    options = {"fp8.target": "h100", "fp8.gemm_backend": "triton", "fp8.swizzle": 32, "fp8.recompute": False}
    options["fp8.force"] = True  # or the cost rule would take no proof at these sizes
    report = fp8_inductor.explain(model, args, options=options, train=True)
    header, up, down = (" ".join(row.split()) for row in re.split(r"\n(?=\S)", str(report))[:3])
    assert "est. gain" in header and "estimate" in str(report)
    assert up.startswith("up ") and "8192 x 8192 x 4096" in up and "32.0 MiB" in up and "~1." in up
    assert "swizzle 32" in down and "input proven" in down and "max|up.bias|" in down
    assert json.loads(json.dumps(report.to_dict()))["linears"][1]["kept_bytes"] == 8192 * 8192 + 4 * 8192


def test_the_model_and_its_arguments_are_left_as_they_were():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm, self.seen, self.lock = nn.Linear(32, 32), nn.BatchNorm1d(32), [], threading.Lock()

        def forward(self, x, log):
            self.seen.append(x)
            log["last"] = self.last = self.norm(self.fc(x.mul_(2)))
            return nn.functional.dropout(self.last)

    model, x, log = Stateful(), torch.ones(8, 32), {}
    state = torch.get_rng_state()
    for tool in (fp8_inductor.explain, fp8_inductor.audit):
        assert tool(model, (x,), {"log": log}, train=True).to_dict()["matmuls"]
        assert not model.seen and not log and not hasattr(model, "last") and model.fc.weight.grad is None
        assert model.norm.num_batches_tracked == 0 and x.eq(1).all() and torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_explaining_does_not_change_later_compiles(graphs):
    model = models.Block()
    for count in range(16, 26):  # more than the recompile limit, and enough to make sizes dynamic
        assert fp8_inductor.explain(model, models.tokens(count=count)).to_dict()["linears"][0]["shape"][0] == count
    compiled = torch.compile(model, backend="fp8")
    compiled(*models.tokens())
    before = fp8_inductor.report().to_dict()
    assert before["matmuls"][0]["shape"][0] == 48
    assert len(fp8_inductor.explain(compiled, models.tokens(count=7)).to_dict()["linears"]) == 2
    compiled(*models.tokens())
    assert len(graphs.forward) == 1 and fp8_inductor.report().to_dict() == before


@pytest.mark.internals
def test_functions_marks_and_blocks_that_are_compiled_already():
    weight, (x,) = nn.Parameter(torch.randn(32, 64)), models.tokens()
    torch._dynamo.mark_dynamic(x, 0)
    (row,) = fp8_inductor.explain(lambda x: x @ weight.T, x).to_dict()["linears"]
    assert row["fp8"] and isinstance(row["shape"][0], str)
    model = models.Stack()
    model.layers[0].compile(backend="fp8")
    model.layers[1] = torch.compile(model.layers[1], backend="fp8")
    model.layers[2].forward = torch.compile(model.layers[2].forward, backend="fp8")
    rows = fp8_inductor.explain(model, models.tokens()).to_dict()["linears"]
    assert [row["module"] for row in rows] == [f"layers.{i}.{name}" for i in range(3) for name in ("up", "down")]


@pytest.mark.internals
def test_a_graph_break_gives_both_graphs_and_its_line():
    data = fp8_inductor.explain(*models.broken(), train=True).to_dict()
    assert [(row["graph"], row["module"], len(row["reasons"])) for row in data["linears"]] == [
        (0, "up", 3),
        (1, "down", 3),
    ]
    assert any("graph break at" in note and "models.py:" in note for note in data["notes"])


@pytest.mark.internals
def test_a_branch_on_values_is_run_if_there_are_weights():
    data = fp8_inductor.explain(*models.branching()).to_dict()
    assert data["complete"] and [row["module"] for row in data["linears"]] == ["first", "positive"]
    with torch.device("meta"):
        model, args = models.branching()
    data = fp8_inductor.explain(model, args).to_dict()
    assert not data["complete"] and [row["module"] for row in data["linears"]] == ["first"]
    assert any("needs a tensor's values at" in note and "models.py:" in note for note in data["notes"])


@pytest.mark.parametrize("model", [models.nothing()[0], nn.Identity()])
def test_a_model_with_nothing_to_convert_says_so(model):
    assert "nothing to convert" in str(fp8_inductor.explain(model, models.tokens()))


@pytest.mark.internals
@pytest.mark.parametrize("cause", [{"dropout_p": 0.1}, {"attn_mask": torch.ones(4, 64, 64, requires_grad=True)}])
def test_attention_is_fused_as_on_the_target(cause):
    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q + 1, q + 2, **cause)

    q = torch.randn(2, 4, 64, 32, requires_grad=True)
    data = fp8_inductor.explain(attend, (q,), options={"fp8.target": "h100"}, train=True).to_dict()
    assert not data["matmuls"] and [row["reason"] for row in data["other"]] == ["fused attention"]


@pytest.mark.parametrize("tool", ["explain", "audit"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model must be"),
        ({"args": {"x": 1}}, TypeError, "as kwargs"),
        ({"kwargs": [1]}, TypeError, "kwargs must be"),
        ({"options": {"fp8.scalng": "rowwise"}}, ValueError, "fp8.scaling"),
    ],
)
def test_bad_arguments(tool, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(fp8_inductor, tool)(**{"model": models.Block(), "args": models.tokens(), **arguments})


@pytest.mark.parametrize(("strided", "products"), [(False, 0), (True, 2)])
def test_attention_is_spelt_out_where_a_gpu_has_no_kernel_for_its_mask(strided, products):
    class Attention(nn.Module):
        def forward(self, q, keep):
            mask = keep.expand(2, 1, 24, 24)
            return nn.functional.scaled_dot_product_attention(q, q + 1, q + 2, mask if strided else mask.contiguous())

    args = (torch.randn(2, 4, 24, 32, dtype=torch.bfloat16), torch.ones(24, 1, dtype=torch.bool))
    report = fp8_inductor.explain(Attention(), args, options={"fp8.target": "h200"})
    assert len(report.to_dict()["matmuls"]) == products
