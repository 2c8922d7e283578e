"""An FP8 matmul adds the low-rank updates that are only ever added to its result, and nothing else."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fp8_inductor.kernels import ops
from tests.support import cases
from tests.support.cases import fp8, in_fp64
from tests.support.forwards import in_each_mode
from tests.support.lockstep import through_kernels
from tests.support.programs import Lambda, adapted_siblings, linear
from tests.support.yardstick import error, step

aten = torch.ops.aten
_KEEPS_MATMULS = functools.partial(create_selective_checkpoint_contexts, [aten.mm.default, aten.addmm.default])


def updates(modules):
    """For each sum: its FP8 matmuls, and its factors."""
    sums = [node.args for each in modules for node in each.graph.nodes if node.target is ops.add_updates]
    return [(len(args[0].args[0]) if args[0].target is ops.add_products else 1, list(args[3])) for args in sums]


def test_each_adapted_linear_is_one_matmul_and_so_are_siblings_gradients(graphs):
    model, (x,) = adapted_siblings()
    step(fp8(model, target="h200"), model, x)
    assert updates(graphs.forward) == [(1, [0.3])] * 3
    assert updates(graphs.backward) == [(1, [1.0]), (2, [1.0, 1.0])]
    assert {row["kernel"] for row in cases.matmuls() if row["fp8"]} == {"triton 128x256x128"}


def test_an_update_that_a_matmul_adds_costs_nothing_in_the_estimate(graphs):
    model, (x,) = adapted_siblings()
    step(fp8(model, target="h200"), model, x)
    left = [row for row in cases.matmuls() if not row["fp8"]]
    free = [row["role"] for row in left if row["estimate"]["after"] == 0 < row["estimate"]["before"]]
    assert len(left) == 18 and sorted(free) == ["dgrad"] * 3 + ["forward"] * 3


def _thin(m, x):
    return x @ m.a @ m.b


def _used_again(m, x):
    y = m.fc(x)
    return (y + _thin(m, x)) * y


def _update_used_again(m, x):
    y = _thin(m, x)
    return (m.fc(x) + y) * y


SPELLINGS = {
    "two_adapters_and_a_residual": (lambda m, x: _thin(m, x.sin()) * 2 + (x + m.fc(x)) + _thin(m, x) * -0.5, [2, -0.5]),
    "in_fp32": (lambda m, x: m.fc(x).float() + _thin(m, x).float() * 3, [3]),
    "the_result_is_used_again": (_used_again, []),
    "the_update_is_used_again": (_update_used_again, []),
    "subtracted": (lambda m, x: m.fc(x) - _thin(m, x), []),
    "alpha": (lambda m, x: torch.add(m.fc(x), _thin(m, x), alpha=3), []),
    "the_result_is_scaled": (lambda m, x: m.fc(x) * 3 + _thin(m, x), []),
    "broadcast": (lambda m, x: m.fc(x) + _thin(m, x[:1]), []),
    "another_shape": (lambda m, x: m.fc(x) + (x.view(-1, 128)[:, :64] @ m.a @ m.b.repeat(1, 2)).view_as(x), []),
    "transposed": (lambda m, x: m.fc(x) + _thin(m, x).transpose(0, 1).contiguous().view_as(x), []),
    "through_integers": (lambda m, x: m.fc(x) + _thin(m, x.detach()).int().bfloat16() + m.a.sum() + m.b.sum(), []),
    "dropped_out": (lambda m, x: m.fc(x) + _thin(m, x) * (x > 0), []),
}


def one_adapter(function):
    parts = {"fc": linear(64, 64).requires_grad_(False), "a": torch.randn(64, 8) / 8, "b": torch.randn(8, 64) / 4}
    return Lambda(function, **parts).bfloat16(), torch.randn(2, 80, 64, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_a_plain_sum_is_taken(graphs, name):
    function, factors = SPELLINGS[name]
    model, x = one_adapter(function)
    got, want = step(fp8(model, target="h200"), model, x), in_fp64(model, x)
    assert updates(graphs.forward) == [(1, factors)] * bool(factors) and graphs.fp8_matmuls == 2
    assert all(error(*pair) < cases.GRADIENT_LIMIT for pair in zip(got, want, strict=True))


@pytest.mark.parametrize("settings", [{}, {"context_fn": _KEEPS_MATMULS}], ids=["whole", "selective"])
def test_a_checkpoint_does_not_part_the_sum_from_its_matmul(settings):
    def forward(m, x):
        return checkpoint(lambda x: F.silu(m.fc(x) + _thin(m, x) * 2), x, use_reentrant=False, **settings)

    model, x = one_adapter(forward)
    with through_kernels(in_step=False) as graphs:
        outputs = in_each_mode(model, lambda module: fp8(module, target="h200"), x)
    assert sum("def fp8_mm_sum" in source for source in graphs.sources) == len(outputs)
    assert all(torch.equal(output, outputs["training"]) for output in outputs.values())


@pytest.mark.gpu
def test_an_update_of_zero_changes_no_bit():
    """A policy starts as its reference, which runs with the adapter off and so on the library's kernel."""
    with torch.device("cuda"):
        parts = {"fc": linear(4096, 4096, False), "a": torch.randn(4096, 16), "b": torch.zeros(16, 4096)}
        model = Lambda(lambda m, x, on: m.fc(x) + _thin(m, x) * 2 if on else m.fc(x), **parts).bfloat16()
        x = torch.randn(4096, 4096, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(fp8(model)(x, True), fp8(model)(x, False))
    assert [row["kernel"] for row in cases.matmuls("fc")] == ["triton 128x256x128", "library"]
