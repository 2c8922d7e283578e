"""Launches generated kernels directly, outside Inductor, and times them."""

import functools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from fp8_inductor.kernels.cards.targets import TARGETS, detect
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Layout
from fp8_inductor.kernels.launch import gluon

Key = TypeVar("Key", bound=Hashable)
_CYCLES_PER_LAUNCH = 400_000  # longer than a slow host takes to queue one


class EagerLauncher:
    """Collects a kernel's launches, so that calling it runs them again on the same tensors."""

    tune = False

    def __init__(self, where: torch.device, specializes: bool = False) -> None:
        self.where, self.specializes = where, specializes
        card = detect(where) if where.type == "cuda" else TARGETS["h100"]
        self.multiprocessors, self.shared_memory = card.multiprocessors, card.shared_memory
        self.launches: list[functools.partial[Any]] = []

    def layout(self, tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)

    def empty(self, shape: Sequence[Extent], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty([int(size) for size in shape], dtype=dtype, device=self.where)

    def launch(self, source: str, arguments: dict[str, Any], configs: Sequence[LaunchConfig]) -> None:
        config = configs[0]
        kernel = functions.jit(source)[tuple(map(int, config.grid))]
        options = {**config.constants, "num_warps": config.warps, "num_stages": config.stages}
        self.launches.append(functools.partial(kernel, **arguments, **options))

    def launch_specialized(self, source: str, arguments: dict[str, Any]) -> None:
        tensors = [held for held in arguments.values() if isinstance(held, torch.Tensor)]
        self.launches.append(functools.partial(gluon.Kernel(source), tensors, [*arguments.values()][len(tensors) :]))

    def __call__(self) -> None:
        gluon.allow_descriptors()
        for launch in self.launches:
            launch()


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The card waits while the host queues the calls, so that only the card's time is measured.
    torch.cuda._sleep(_CYCLES_PER_LAUNCH * repeats)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def race(calls: Mapping[Key, Callable[[], object]], turn_s: float = 4e-3, rounds: int = 3) -> dict[Key, float]:
    """Each call's median time on the device, in seconds. They take turns, since a card's speed drifts with its heat."""
    repeats = {}
    for key, call in calls.items():
        call()
        repeats[key] = max(2, min(40, round(turn_s / _seconds(call, 1))))
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for number in range(rounds):
        for key in list(calls)[:: -1 if number % 2 else 1]:
            times[key].append(_seconds(calls[key], repeats[key]))
    return {key: statistics.median(each) for key, each in times.items()}
