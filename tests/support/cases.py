"""Compiles small models, reads the report, and scores one linear against fp64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor
from tests.support.programs import Lambda
from tests.support.yardstick import error, step

OUTPUT_LIMIT, GRADIENT_LIMIT = 0.05, 0.08
# More than a matmul needs in order to write FP8 from its epilogue, and no multiple of 16.
TOKENS = 200
# The ratio of two errors over n values wanders by 1/sqrt(n). A bias or a gain this long stays clear of a limit of 1.15.
LONG = 1024


def fp8(function, *, dynamic=None, **options):
    """Compiled whatever its size, and with no fallback. Keywords are the backend's options without their prefix."""
    options = {f"fp8.{key}": value for key, value in {"force": True, "strict": True, **options}.items()}
    return torch.compile(function, backend="fp8", dynamic=dynamic, options=options)


def each(name, values, gpu=()):
    """Parametrises a test that takes `device`: all of `values` on the CPU, and only those in `gpu` on a card."""
    cases = [pytest.param("cpu", value) for value in values]
    cases += [pytest.param("cuda", value, marks=pytest.mark.gpu) for value in gpu]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"])


def matmuls(module=None, role=None):
    rows = fp8_inductor.report().to_dict()["matmuls"]
    return [row for row in rows if module in (None, row["module"]) and role in (None, row["role"])]


def operand(module, name):
    """The report's record of a linear's input, weight or output gradient."""
    return next(held for row in matmuls(module) for held in row["operands"] if held["name"] == name)


def reasons():
    """Why each linear's forward matmul was left alone, or "" if it was converted."""
    return {row["module"]: row["reason"] for row in matmuls(role="forward")}


def assert_all_fp8(count=None):
    rows = matmuls()
    assert rows and all(row["fp8"] for row in rows), fp8_inductor.report()
    assert count in (None, len(rows)), fp8_inductor.report()


def one_linear(width=256, outputs=272, bias=True):
    return Lambda(lambda m, x: m.fc(x), fc=nn.Linear(width, outputs, bias))


def mlp(activation=F.gelu, width=128, hidden=LONG, bias=True):
    parts = {"up": nn.Linear(width, hidden, bias), "down": nn.Linear(hidden, width, bias)}
    return Lambda(lambda m, x: m.down(activation(m.up(x))), **parts)


def swiglu(width=128, hidden=256):
    parts = {name: nn.Linear(width, hidden, False) for name in ("gate", "up")}
    return Lambda(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **parts, down=nn.Linear(hidden, width, False))


def normed(width=LONG):
    return Lambda(lambda m, x: m.fc(m.norm(x)), norm=nn.LayerNorm(width), fc=nn.Linear(width, 256))


def input_width(model):
    return next(model.parameters()).size(-1)


def in_fp64(model, *inputs, grad=None):
    """What `step` gives for the model in double precision."""
    model = copy.deepcopy(model).double()
    inputs = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    return step(model, model, *inputs, grad=None if grad is None else grad.double())


def assert_within_limits(got, want):
    """For one linear: the output, then the gradients. The output must also be as far off as FP8 makes it."""
    errors = [error(ours, true) for ours, true in zip(got, want, strict=True)]
    assert errors[0] <= OUTPUT_LIMIT and all(each <= GRADIENT_LIMIT for each in errors[1:]), errors
    assert max(errors) > 0.01, errors


def row_errors(got, want):
    return (got.detach().double() - want.detach().double()).norm(dim=-1) / want.detach().double().norm(dim=-1)
