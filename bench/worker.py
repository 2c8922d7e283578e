"""The process that holds one contender: it compiles its workloads, then measures them when asked.

It sends `(workload, facts)` for each result and None when it has finished what it was asked.
"""

import faulthandler
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from bench import steps, whole
from bench.card import Card
from bench.contenders import Contender
from bench.workloads import WORKLOADS, Workload

EVERYTHING: dict[str, Workload | whole.WholeModel] = {**WORKLOADS, **whole.WHOLE}


@dataclass(frozen=True)
class Settings:
    device: str
    tiny: bool
    scratch: Path
    """Holds the lock file and each process's compile cache."""
    jobs: int
    live: int
    rounds: int
    round_s: float
    deadline: float
    """The `time.time()` at which compiling stops."""
    profile: bool = True


class OutOfTime(BaseException):
    """Not an Exception, so that the compiler's own handlers let it through."""


@contextmanager
def interrupt_at(deadline: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    # It repeats, because an exception that is raised inside a finaliser is dropped.
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3), 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def isolate(contender: Contender, cache: Path) -> None:
    """One core, a cold cache, and no torchao unless it is the contender: importing it patches Inductor."""
    os.environ.update(
        TORCHINDUCTOR_COMPILE_THREADS="1",
        TORCHINDUCTOR_CACHE_DIR=str(cache),
        TRITON_CACHE_DIR=str(cache / "triton"),
        TEARDOWN_CUPTI="0",  # Restarting CUPTI between profiles can crash CUDA graphs.
    )
    torch.set_num_threads(1)
    if not contender.torchao:
        sys.modules["torchao"] = None  # type: ignore[assignment]
    if contender.backend:
        from torch._dynamo import config
        from torch._functorch import config as autograd_config

        # Workloads share their code objects, and past the limit the later ones would run eagerly.
        config.recompile_limit = len(WORKLOADS)
        config.fail_on_recompile_limit_hit = True
        # Or a process would hold forward's activations on the shared card for as long as backward compiles.
        autograd_config.force_non_lazy_backward_lowering = True


def failure(key: str) -> dict[str, Any]:
    traceback.print_exc()
    return {key: traceback.format_exc()[-4000:]}


def prepare(workload: Workload | whole.WholeModel, contender: Contender, card: Card) -> tuple[Any, dict[str, Any]]:
    if isinstance(workload, whole.WholeModel):
        return whole.prepare(workload, contender, card)
    return steps.prepare(workload, contender, card)


def answer(request: str, step: Any, settings: Settings) -> dict[str, Any]:
    try:
        if request == "grow":
            return step.grow()
        return steps.time_round(step, settings.round_s) if request == "time" else steps.profile_kernels(step)
    except Exception:
        return failure("profile_failed" if request == "profile" else "failed")


def serve(parent: Connection, contender: Contender, workloads: list[str], cache: Path, settings: Settings) -> None:
    faulthandler.enable()
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    isolate(contender, cache)
    card = Card(settings.device, settings.scratch / "card.lock")
    if card.is_cuda:
        card.tune_alone()
    prepared: dict[str, Any] = {}
    with suppress(OutOfTime):
        for name in workloads:
            workload = EVERYTHING[name].tiny() if settings.tiny else EVERYTHING[name]
            try:
                with interrupt_at(settings.deadline):
                    prepared[name], facts = prepare(workload, contender, card)
                facts["card"] = card.name()
            except Exception:
                facts = failure("failed")
            parent.send((name, facts))
    parent.send(None)

    with suppress(EOFError):
        while True:
            request, names = parent.recv()
            for name in names:
                parent.send((name, answer(request, prepared[name], settings)))
            parent.send(None)
