"""The generated kernels against the references, tightly: in Triton's interpreter here, and for real on a GPU."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8_inductor.kernels.cast import row_configs, rowwise
from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.kernels.codegen.program import Output, Program, Source, Value, apply
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.matmul.table import Picker
from fp8_inductor.passes.lower import regions
from tests.support.forwards import programs_of
from tests.support.interpreter import InterpreterLauncher
from tests.support.lockstep import TOLERANCE, through_kernels
from tests.support.programs import PROGRAMS, Case, swiglu_block, wide_norm
from tests.support.running import through_reference
from tests.support.tiers import sampled
from tests.support.yardstick import error, step

INTERNALS = ["squashed", "template_dynamic", "few_tokens_stored"]
QUICK = [*INTERNALS, "swiglu_block", "masked_softmax"]  # Between them, these reach each kind of kernel.
# Each ends in the same ragged block as at its full width. Past 8192, a matmul on few tokens takes its widest tile.
WIDE = {"wide_norm": 8432, "padded_wide": 4329}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", sampled(PROGRAMS, QUICK, INTERNALS))
def test_each_kernel_matches_its_reference(name, where, monkeypatch):
    case = PROGRAMS[name]
    if where == "cpu" and name in WIDE:
        # The interpreter is slow on long rows, so the limits come down with the width. The kernels are the same.
        for module in (rowwise, row_configs):
            monkeypatch.setattr(module, "WIDEST_BLOCK", 4096)
        monkeypatch.setattr(regions, "WIDEST_WITH_SUMS", 2048)
        case = replace(case, build=lambda: wide_norm(WIDE[name]))
    with torch.device(where):
        model, inputs = case.build()
    with through_kernels(where, Picker(case.options.get("fp8.gemm_backend", "auto"))) as graphs:
        case.run(model, inputs)
    assert [pair for pair in graphs.errors if not pair[0] < TOLERANCE] == []
    assert graphs.errors and set(case.kernels) <= set(map(name_of, graphs.sources))
    assert not name.startswith("template") or "fp8_template" in map(name_of, graphs.sources)
    assert name not in WIDE or any(re.search(r"def fp8_rows.*for start in range", s, re.S) for s in graphs.sources)


@pytest.mark.slow
def test_a_gated_derivative_of_a_middling_width_stays_and_matches_its_reference():
    case = Case(lambda: swiglu_block(32, 4224, (2, 5)))
    with through_kernels() as graphs:
        case.run(*case.build())
    assert graphs.errors and [pair for pair in graphs.errors if not pair[0] < TOLERANCE] == []
    assert any("4224" in source and "for first in tl.range" in source for source in graphs.sources)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_inductor_runs_the_kernels_as_accurately_as_the_references(name):
    case = PROGRAMS[name]
    with torch.device("cuda"):
        model, inputs = case.build()
    exact = step(model, model, *inputs)
    with through_reference() as graphs:
        want = case.run(model, inputs)
    got = case.run(model, inputs)
    assert graphs.fp8_matmuls and error(got[0], exact[0]) > 1e-3
    assert [each.dtype for each in got] == [each.dtype for each in want]
    ours, theirs = ([error(a, b) for a, b in zip(results, exact, strict=True)] for results in (got, want))
    assert sum(ours) <= 1.15 * sum(theirs) and max(ours) <= 1.15 * max(theirs)


@pytest.mark.slow
def test_the_references_spelt_out_for_inductor_match():
    model, inputs = PROGRAMS["gelu_block"].build()
    with through_reference():
        want = PROGRAMS["gelu_block"].run(model, inputs)
    with through_kernels(picker=Picker(own_kernels=False)) as graphs:
        got = PROGRAMS["gelu_block"].run(model, inputs)
    assert not graphs.sources
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


@pytest.mark.internals
def test_a_norm_and_its_backward_are_one_kernel_each():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.second = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)

        def forward(self, x):
            x = x + self.first(x)
            return F.relu(self.second(self.norm(x))) + x

    with through_kernels() as graphs:
        Case(Model).run(Model(), [torch.randn(40, 64, requires_grad=True)])
    left = [node for node in graphs.ran if "sum" in str(node.target) or "var_mean" in str(node.target)]
    assert not left
    # In backward, one kernel makes the residual's gradient, its cast, and the sums for gamma, beta and the bias.
    # Programs that share a launch are counted apart.
    programs = [part for source in graphs.sources if "fp8_rows" in source for part in source.split("def ")]
    assert max(program.count("tl.store") for program in programs) == 6


def test_linears_that_share_few_tokens_share_a_launch():
    case = PROGRAMS["few_tokens"]
    with through_kernels(picker=Picker("triton")) as graphs, torch.no_grad():
        case.run(*case.build())
    (source,) = [source for source in graphs.sources if name_of(source) == "fp8_stream"]
    assert len(set(re.findall(r"\bout\d+", source))) == 3


@pytest.mark.slow
def test_no_kernel_stores_the_same_bytes_in_both_layouts():
    case = PROGRAMS["gelu_block_tensorwise"]
    with through_kernels() as graphs:
        case.run(*case.build())
    programs = programs_of(graphs.ran)
    turned = [(each, out.value) for each in programs for out in each.outputs if out.kind == "transposed"]
    assert turned and not any(
        out.kind == "full" and out.value is value for each, value in turned for out in each.outputs
    )


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gelus_erf_is_accurate_into_its_tail(where):
    ends = [0.0, 9.0, 15.0, 1e30, float("inf")]
    x = torch.cat([torch.linspace(-6, 6, 2037), torch.tensor([*ends, *(-end for end in ends), float("nan")])])
    x = x.view(1, -1).to(where)
    result = apply("one_plus_erf", [Value("load", (), x.dtype, True, True, (Source(0),))])
    host = InterpreterLauncher({}, []) if where == "cpu" else EagerLauncher(x.device)
    (got,) = rowwise.run(Program(1, 1, x.numel(), (Output(result, "full", x.shape, x.dtype),)), [x], host)
    if where == "cuda":
        host()
    want, tail = torch.erfc(-x.double()), (x < 0) & (x > -3.5)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=7e-7, equal_nan=True)
    torch.testing.assert_close(got[tail].double(), want[tail], rtol=1e-4, atol=3e-8)
    assert got[x <= -9].max() < 1e-30


@pytest.mark.slow
def test_gelu_and_its_derivative_use_that_erf():
    case = PROGRAMS["loose_bound"]
    with through_kernels() as graphs:
        case.run(*case.build())
    assert sum("one_plus_erf(" in source for source in graphs.sources) >= 2
    assert not any("tl.erf" in source for source in graphs.sources)


def test_a_concatenations_pieces_are_computed_in_the_kernel_that_casts_it():
    case = PROGRAMS["concatenated_chunks"]
    with through_kernels(in_step=False) as graphs, torch.no_grad():
        Case(None).run(*case.build())
    assert [len(join.args) for each in programs_of(graphs.ran) for join in each.values("beside")] == [3]
    assert not [node for node in graphs.ran if re.search("tanh|exp|cat", str(node.target))]
