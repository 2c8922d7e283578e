"""Runs contenders side by side: they compile in parallel processes, and are then timed one at a time, in rounds.

Nothing compiles while anything is timed. This process never touches the device, and outlives any contender.
"""

import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from bench.card import LONGEST_TURN_S
from bench.contenders import Contender
from bench.results import Row, last_line
from bench.whole import WHOLE
from bench.worker import EVERYTHING, Settings, serve

GRACE_S = 20
"""How long after the deadline a process with finished workloads may take to abandon its next one."""

PATIENCE_S = LONGEST_TURN_S + 15

Heat = list[list[Row]]
"""Processes that must be alive together so that their rounds interleave. Each is the rows of one contender."""

STARTED = time.time()


def log(message: str) -> None:
    print(f"[{time.time() - STARTED:4.0f} s] {message}", file=sys.stderr, flush=True)


def plan_waves(rows: list[Row], jobs: int, live: int) -> list[Heat]:
    """Share rows among processes, and processes among waves of at most `live`. No workload is split over waves."""
    entered: dict[str, dict[str, Row]] = {}
    for row in rows:
        entered.setdefault(row["workload"], {})[row["contender"]] = row
    groups: list[list[str]] = []
    light: dict[tuple[str, ...], list[str]] = {}
    for workload, by_contender in entered.items():
        if EVERYTHING[workload].light:
            light.setdefault(tuple(by_contender), []).append(workload)
        else:
            groups.append([workload])
    cores_each = jobs // max(1, len(light))
    for contenders, workloads in light.items():
        # An even number keeps a case with its CUDA graphs form, which reuses its kernels.
        size = 2 * math.ceil(len(workloads) / max(1, cores_each // len(contenders)) / 2)
        groups += [workloads[start : start + size] for start in range(0, len(workloads), size)]
    waves: list[Heat] = []
    for group in groups:
        heat = [[entered[workload][contender] for workload in group] for contender in entered[group[0]]]
        if waves and len(waves[-1]) + len(heat) <= live:
            waves[-1] += heat
        else:
            waves.append(heat)
    return waves


class Worker:
    """This side of a contender's process. What the process sends is entered in its rows."""

    def __init__(self, rows: list[Row], contender: Contender, settings: Settings) -> None:
        self.rows = {row["workload"]: row for row in rows}
        self.alive = self.busy = True
        cache = Path(tempfile.mkdtemp(prefix=f"{rows[0]['workload']}.{rows[0]['contender']}.", dir=settings.scratch))
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, contender, list(self.rows), cache, settings))
        self.process.start()
        far_end.close()

    def ready(self) -> list[str]:
        """The workloads that can be measured."""
        return [name for name, row in self.rows.items() if self.alive and "compile_s" in row and "failed" not in row]

    def ask(self, request: str, workloads: list[str]) -> None:
        self.busy = True
        try:
            self.pipe.send((request, workloads))
        except OSError:
            self.died()

    def receive(self) -> None:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.died()
            return
        if message is None:
            self.busy = False
        else:
            record(self.rows[message[0]], message[1])

    def died(self) -> None:
        self.process.join(2)
        self.abandon(f"its process died with exit code {self.process.exitcode}")

    def abandon(self, reason: str) -> None:
        self.stop()
        for row in self.rows.values():
            if "failed" not in row and "kernels" not in row:
                record(row, {"profile_failed" if "ms" in row else "failed": reason})

    def stop(self) -> None:
        self.process.kill()
        self.alive = self.busy = False


def record(row: Row, facts: dict[str, Any]) -> None:
    label = f"{row['workload']} {row['contender']}"
    if "ms" in facts:
        for key in ("ms", "host_ms"):
            rounds = row.setdefault(f"rounds_{key}", [])
            rounds.append(facts[key])
            row[key] = statistics.median(rounds)
        row["spread"] = max(row["rounds_ms"]) / min(row["rounds_ms"]) - 1
        return
    row.update(facts)
    if "compile_s" in facts:
        log(f"{label}: compiled in {facts['compile_s']:.0f} s")
    for key in facts.keys() & {"failed", "profile_failed"}:
        log(f"{label}: {key.replace('_', ' ')}: {last_line(facts[key])}")


def listen(workers: list[Worker], until: float) -> bool:
    """Take in the next messages from the busy workers. False if none is busy, or none came in time."""
    busy = [worker for worker in workers if worker.busy]
    if not busy:
        return False
    heard = wait([worker.pipe for worker in busy], timeout=max(0, until - time.time()))
    for worker in busy:
        if worker.pipe in heard:
            worker.receive()
    return bool(heard)


def finish(workers: list[Worker], patience_s: float, reason: str) -> None:
    """Wait until the workers are idle, and abandon those still busy once all have been silent for `patience_s`."""
    while listen(workers, time.time() + patience_s):
        pass
    for worker in workers:
        if worker.busy:
            worker.abandon(reason)


def compile_wave(wave: Heat, workers: list[Worker], contenders: dict[str, Contender], settings: Settings) -> None:
    """Start the wave's processes, `settings.jobs` at a time, and add them to `workers`."""
    waiting = list(wave)
    while time.time() < settings.deadline and (waiting or any(worker.busy for worker in workers)):
        if waiting and sum(worker.busy for worker in workers) < settings.jobs:
            rows = waiting.pop(0)
            workers.append(Worker(rows, contenders[rows[0]["contender"]], settings))
        else:
            listen(workers, settings.deadline)
    finish([worker for worker in workers if not worker.ready()], 0, "timed out")
    finish(workers, GRACE_S, "timed out")
    for rows in wave:
        for row in rows:
            if "compile_s" not in row and "failed" not in row:
                record(row, {"failed": "timed out"})


def measure_whole(worker: Worker, settings: Settings) -> None:
    """A whole model has all its rounds at once, and its process then ends to free the card."""
    for request in ("grow", *["time"] * settings.rounds, *["profile"] * settings.profile):
        if worker.ready():
            worker.ask(request, worker.ready())
            finish([worker], PATIENCE_S, f"it hung at the request to {request}")
    worker.stop()
    worker.process.join(10)


def measure_wave(workers: list[Worker], settings: Settings, save: Callable[[], None]) -> None:
    for worker in workers:
        if worker.rows.keys() <= WHOLE.keys():
            measure_whole(worker, settings)
            save()
    for workload in dict.fromkeys(name for worker in workers for name in worker.ready()):
        for number in range(settings.rounds):
            # Each round starts one contender further on, so that none always follows the same rival's heat.
            field = [worker for worker in workers if workload in worker.ready()]
            for worker in field[number:] + field[:number]:
                worker.ask("time", [workload])
                finish([worker], PATIENCE_S, "it hung while being timed")
        save()
    log("timed")
    if not settings.profile:
        return
    for worker in workers:
        if worker.ready():
            worker.ask("profile", worker.ready())
    finish(workers, PATIENCE_S, "it hung while being profiled")
    log("profiled")


def race(rows: list[Row], contenders: dict[str, Contender], settings: Settings, save: Callable[[], None]) -> None:
    """Fill in each row, which names a workload and a contender, with figures or with why it has none."""
    for row in rows:
        if reason := contenders[row["contender"]].reason_to_skip(EVERYTHING[row["workload"]], settings.device):
            row["skipped"] = reason
    for reason in dict.fromkeys(f"{row['contender']}: {row['skipped']}" for row in rows if "skipped" in row):
        log(f"skipping {reason}")
    waves = plan_waves([row for row in rows if "skipped" not in row], settings.jobs, settings.live)
    for number, wave in enumerate(waves, start=1):
        log(f"wave {number} of {len(waves)}: {len(wave)} processes")
        workers: list[Worker] = []
        try:
            compile_wave(wave, workers, contenders, settings)
            save()
            measure_wave(workers, settings, save)
        finally:
            for worker in workers:
                worker.stop()
            save()
            for worker in workers:
                worker.process.join(10)
