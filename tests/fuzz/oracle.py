"""Runs a module under the backend, and tells a fault from FP8's own rounding.

The truth is eager mode in fp64. What rounding may do to each result is found by drawing: the yardstick runs eagerly
several times, with other scales each time, and so with other roundings.
"""

import copy
import itertools
import re
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from triton.compiler.errors import CompilationError

import fp8_inductor
from fp8_inductor.kernels.ops import grouped_scaled_mm
from fp8_inductor.options import parse
from tests.fuzz.case import load
from tests.support.lockstep import through_kernels
from tests.support.mixtures import as_a_loop
from tests.support.yardstick import Dithered

_FIRST_DRAWS, _ALL_DRAWS = 2, 32  # the rest are drawn only for a result that the first do not explain
_MARGIN = 1.4  # over the worst draw
_FLOOR, _HALF_FLOOR = 0.01, 0.03  # for results that FP8 hardly touches: the compiler rounds less often than eager mode
_WORST_OUTPUT = 0.12  # up to this error in the yardstick, one of 20% in the backend shows
_NOISE = 0.3  # a result that the yardstick gets this wrong says nothing: it is the remainder of a cancellation


@dataclass(frozen=True)
class Verdict:
    status: str  # "passed", "discarded" or "flagged"
    kind: str = ""  # a reduced module must be flagged for the same
    detail: str = ""


def _distance(got, want):
    got, want = got.double(), want.double()
    return float(((got - want).norm() / want.norm().clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf))


class _Trial:
    def __init__(self, source, device):
        scope = load(source)
        vars(self).update(scope["settings"], device=device)
        torch.manual_seed(0)
        self.dtype = getattr(torch, self.dtype)
        self.model = scope["Model"]().to(device, self.dtype)
        self.calls = [scope["inputs"](size) for size in self.sizes]
        self.is_half = self.dtype != torch.float32 or bool(self.autocast) or bool(re.search(r"half|bfloat16", source))
        self.has_maximum = bool(re.search("amax|amin", source))

    def _inputs(self, call, dtype):
        for x, *others in zip(call, *self.calls, strict=True):
            y = x.detach().to(self.device, self.dtype if x.is_floating_point() else None, copy=True)
            y = (y.to(dtype) if x.is_floating_point() else y).requires_grad_(x.requires_grad)
            for dim, size in enumerate(x.shape):
                if any(other.size(dim) != size for other in others):
                    torch._dynamo.maybe_mark_dynamic(y, dim)
            yield y

    def results(self, function, model, dtype):
        """By name: the outputs, the gradients, and the buffers and inputs as forward leaves them."""
        found, narrow = {}, getattr(torch, self.autocast or "bfloat16")
        for size, call in zip(self.sizes, self.calls, strict=True):
            inputs = {f"input {i}": x for i, x in enumerate(self._inputs(call, dtype))}
            before = [buffer.clone() for buffer in model.buffers()]
            with torch.set_grad_enabled(self.training), torch.autocast(self.device, narrow, bool(self.autocast)):
                outputs = function(*inputs.values())
            now = {f"output {i}": y.detach().clone() for i, y in enumerate(outputs)}
            leaves = {name: x for name, x in (*inputs.items(), *model.named_parameters()) if x.requires_grad}
            if ends := [y for y in outputs if y.requires_grad and self.training]:
                generator = torch.Generator().manual_seed(1)
                # Sixteenths are exact in every dtype.
                grads = [(torch.randn(y.shape, generator=generator) * 16).round().div(16).to(y) for y in ends]
                grads = torch.autograd.grad(ends, list(leaves.values()), grads, allow_unused=True)
                for (name, x), grad in zip(leaves.items(), grads, strict=True):
                    now[f"gradient of {name}"] = torch.zeros_like(x) if grad is None else grad
            now |= {f"state of {name}": x.detach().clone() for name, x in (*inputs.items(), *model.named_buffers())}
            for buffer, old in zip(model.buffers(), before, strict=True):
                buffer.copy_(old)
            found |= {name + f" at n={size}" * bool(size): result for name, result in now.items()}
        return found

    def eager(self, model, dtype):
        with as_a_loop():
            return self.results(model, model, dtype)

    def yardstick(self, seed):
        per_row = self.options.get("fp8.scaling") != "tensorwise"
        with Dithered(seed, per_row, self.options.get("fp8.grad_dtype") == "e5m2"):
            return self.eager(self.model, self.dtype)

    def without_fp8(self):
        torch.compiler.reset()
        options = {key: held for key, held in self.options.items() if not key.startswith("fp8.")}
        function = torch.compile(self.model, dynamic=self.dynamic or None, options=options)
        return self.results(function, self.model, self.dtype)

    def compiled(self):
        """The results, whether FP8 matmuls ran, and the kernels that differ from the reference."""
        torch.compiler.reset()
        options = {"fp8.strict": True, "fp8.force": True, "fp8.include": ["*"], **self.options}
        function = torch.compile(
            self.model, backend="fp8", fullgraph=True, dynamic=self.dynamic or None, options=options
        )
        if self.device != "cpu":
            results = self.results(function, self.model, self.dtype)
            rows = fp8_inductor.report().to_dict()["matmuls"]
            return results, any(row["fp8"] for row in rows), []
        ours = parse(None, {key: held for key, held in options.items() if key.startswith("fp8.")})[0]
        # References round each half-precision value, and kernels only if asked. Otherwise their own results go on.
        # So they do beside a maximum, whose gradient looks for the very bits that forward found.
        in_step = (not self.is_half or "emulate_precision_casts" in options) and not self.has_maximum
        with through_kernels("cpu", ours.picker(), in_step) as graphs:
            results = self.results(function, self.model, self.dtype)
        return results, bool(graphs.matmuls or graphs.count(grouped_scaled_mm)), graphs.faults


def _crash(error):
    error = getattr(error, "inner_exception", error)
    while isinstance(error, CompilationError) and isinstance(error.__cause__, CompilationError):
        error = error.__cause__  # Triton wraps it once for each call on the way
    frame = traceback.extract_tb(error.__traceback__)[-1:] or [traceback.FrameSummary("", 0, "")]
    kind = f"{type(error).__name__} in {Path(frame[0].filename).name}, {frame[0].name}"
    return Verdict("flagged", kind, " ".join(str(error).split())[:400])


def _fails_without_fp8(trial, verdict):
    try:
        trial.without_fp8()
    except Exception as error:
        return _crash(error).kind == verdict.kind
    return False


def _has_only_sums():
    """On a CPU, Inductor turns a linear of one token and up to 16 features into a sum, before any pass sees it."""
    rows = fp8_inductor.report().to_dict()["matmuls"]
    return bool(rows) and all(row["role"] != "forward" and max(row["shape"]) <= 16 for row in rows)


def _judge(trial, reraise):
    try:
        truth = trial.eager(copy.deepcopy(trial.model).double(), torch.float64)
        first = [trial.yardstick(seed) for seed in range(_FIRST_DRAWS)]
    except (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError) as error:
        if "CUDA" in str(error):
            raise
        return Verdict("discarded", "eager mode refuses it", str(error)[:200])
    worst = {name: max(_distance(draw[name], true) for draw in first) for name, true in truth.items()}
    gradients = [worst[name] > _NOISE for name in worst if name.startswith("gradient")]
    outputs = [worst[name] for name in worst if name.startswith("output")]
    if max(outputs) > _WORST_OUTPUT or 2 * sum(gradients) > len(gradients) or max(worst.values()) == torch.inf:
        return Verdict("discarded", "ill-conditioned")
    if max(worst.values()) < _FLOOR / 10:
        return Verdict("discarded", "no result depends on a matmul's rounding")
    try:
        got, ran, faults = trial.compiled()
    except Exception as error:
        if reraise:
            raise
        verdict = _crash(error)
        if trial.device != "cpu" and "CUDA error" not in verdict.detail and _fails_without_fp8(trial, verdict):
            return Verdict("discarded", "plain Inductor fails on it too", verdict.kind)
        return verdict
    if faults:
        return Verdict("flagged", "a kernel differs from its reference", faults[0])
    for name, eager in first[0].items():
        result = got.get(name, torch.zeros_like(eager))
        if (result.shape, result.dtype) != (eager.shape, eager.dtype):
            return Verdict("flagged", "a wrong shape or dtype", f"{name} is {result.dtype} {list(result.shape)}")
    errors = {name: _distance(got.get(name, torch.zeros_like(true)), true) for name, true in truth.items()}
    floor = _HALF_FLOOR if trial.is_half else _FLOOR

    def explained(name):
        return errors[name] <= _MARGIN * worst[name] + floor or (worst[name] > _NOISE and errors[name] < torch.inf)

    for seed in range(_FIRST_DRAWS, _ALL_DRAWS):
        if suspects := [name for name in errors if not explained(name)]:
            draw = trial.yardstick(seed)
            worst |= {name: max(worst[name], _distance(draw[name], truth[name])) for name in suspects}
    for name in itertools.filterfalse(explained, errors):
        detail = f"{name} is {errors[name]:.1%} off, the yardstick {worst[name]:.1%}"
        if trial.device != "cpu":  # the fault may be Inductor's own
            detail += f", plain Inductor {_distance(trial.without_fp8()[name], truth[name]):.1%}"
        return Verdict("flagged", "a wrong number", detail)
    if not ran and "forward" not in trial.options.get("fp8.roles", ["forward"]):
        return Verdict("discarded", "no gradient passes through its linears")
    if not ran and _has_only_sums():
        return Verdict("discarded", "Inductor left no forward matmul")
    if not ran:
        return Verdict("flagged", "no FP8 matmul ran")
    if max(errors.values()) < 1e-5:
        return Verdict("discarded", "FP8 left no trace in the results")
    return Verdict("passed")


def check(source, device="cpu", reraise=False):
    """The verdict on a case's source: by Triton's interpreter on the CPU, and by the whole backend on a GPU."""
    # Dynamo times its guards for a log, which takes longer than tracing one of these modules.
    with warnings.catch_warnings(), mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        warnings.simplefilter("ignore")
        return _judge(_Trial(source, device), reraise)


def reductions(case, verdict, device="cpu", seconds=60):
    """Ever smaller cases, each with its verdict, that are flagged for the same kind of fault."""
    tried, deadline = {case.source}, time.monotonic() + seconds
    while time.monotonic() < deadline:
        candidate = next((each for each in case.smaller() if each.source not in tried), None)
        if candidate is None:
            return
        tried.add(candidate.source)
        if (found := check(candidate.source, device)).kind == verdict.kind:
            case = candidate
            yield case, found
