"""One device shared by many processes."""

import faulthandler
import fcntl
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

LONGEST_TURN_S = 45


class Card:
    """The device as one process sees it. Processes that name the same lock file take turns on it."""

    def __init__(self, device: str, lock_file: Path) -> None:
        self.device = device
        self.is_cuda = device == "cuda"
        self.waited_s = 0.0
        self._lock_file = lock_file
        self._held = False

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for a turn. A process that hangs in its turn prints its stack and exits, which frees the others."""
        if self._held:
            yield
            return
        with self._lock_file.open("w") as lock:
            asked = time.perf_counter()
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.waited_s += time.perf_counter() - asked
            try:
                self._held = True
                faulthandler.dump_traceback_later(LONGEST_TURN_S, exit=True, file=sys.__stderr__ or sys.stderr)
                yield
                self.synchronize()
            finally:
                faulthandler.cancel_dump_traceback_later()
                self._held = False

    def tune_alone(self) -> None:
        """Make each of Inductor's autotuning measurements take a turn, so that other compiles do not skew them."""
        from torch._inductor.runtime.benchmarking import benchmarker

        benchmarker.benchmark_gpu = self.alone()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]

    def name(self) -> str:
        return torch.cuda.get_device_name() if self.is_cuda else f"{platform.machine()} CPU"

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize()

    def release_memory(self) -> None:
        if self.is_cuda:
            torch.cuda.empty_cache()

    def elapsed_ms(self, work: Callable[[], object]) -> float:
        """Time on the device, from the end of whatever is already queued to the end of `work`."""
        if not self.is_cuda:
            began = time.perf_counter()
            work()
            return (time.perf_counter() - began) * 1e3
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)
