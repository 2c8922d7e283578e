"""Checks seeds in processes of their own, so that a crash loses only the seed that caused it."""

import collections
import gc
import importlib
import multiprocessing
import time
from multiprocessing.connection import wait


def _serve(pipe, kind, device, reduce_seconds):
    """Answers each seed with its verdict, then with those of smaller modules, and last with None."""
    import torch

    from tests.fuzz.oracle import check, reductions

    draw = importlib.import_module(f"tests.fuzz.{kind}").draw
    while True:
        case = draw(pipe.recv())
        pipe.send(("started", "", case.source))
        verdict = check(case.source, device)
        pipe.send((verdict.status, f"{verdict.kind}: {verdict.detail}".strip(": "), case.source))
        if verdict.status == "flagged":
            for smaller, found in reductions(case, verdict, device, reduce_seconds):
                pipe.send((found.status, f"{found.kind}: {found.detail}".strip(": "), smaller.source))
        if device == "cuda":
            torch.cuda.synchronize()  # an error that outlasts its kernel ends this process, and spoils no other seed
        pipe.send(None)
        gc.collect()
        gc.freeze()  # the collector would walk torch's caches again and again


class _Worker:
    def __init__(self, arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, arguments.draw, arguments.device, arguments.reduce))
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.latest = seed, ("waiting", "", "")
        self.pipe.send(seed)

    def stop(self):
        self.process.kill()
        self.process.join()


def run(arguments):
    """Each seed with its status, message and source, as it is finished."""
    seeds, deadline = collections.deque(arguments.seeds), time.monotonic() + arguments.seconds
    busy = {}

    def carry_on(worker=None):
        if seeds:
            worker = worker or _Worker(arguments)
            worker.give(seeds.popleft())
            busy[worker.pipe] = worker
        elif worker:
            worker.stop()

    try:
        for _ in range(arguments.jobs):
            carry_on()
        while busy and (left := deadline - time.monotonic()) > 0:
            for pipe in wait(list(busy), min(left, 60)):
                worker = busy[pipe]
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    worker.process.join(5)
                    busy.pop(pipe).stop()
                    status, _, source = worker.latest
                    if status == "waiting":
                        raise RuntimeError(f"a process died before it had drawn seed {worker.seed}") from None
                    died = "flagged", f"its process ended with status {worker.process.exitcode}", source
                    yield worker.seed, *(worker.latest if status == "flagged" else died)
                    carry_on()
                    continue
                if message:
                    worker.latest = message
                else:
                    yield worker.seed, *worker.latest
                    carry_on(busy.pop(pipe))
        yield from ((worker.seed, *worker.latest) for worker in busy.values() if worker.latest[0] == "flagged")
    finally:
        for worker in busy.values():
            worker.stop()
