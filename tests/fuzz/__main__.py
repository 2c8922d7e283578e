"""`python -m tests.fuzz --seeds 0:200` checks each seed's module, and prints those that are flagged, reduced."""

import argparse
import collections
import gc
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path


def _serve(pipe, device, reduce_seconds):
    """Answers each seed with its verdict, then with those of smaller modules, and last with whether it can go on."""
    from tests.fuzz.generate import draw
    from tests.fuzz.oracle import check, reductions

    while True:
        case = draw(pipe.recv())
        pipe.send(("started", "", case.source))
        verdict = check(case.source, device)
        pipe.send((verdict.status, f"{verdict.kind}: {verdict.detail}".strip(": "), case.source))
        is_broken = "CUDA error" in verdict.detail  # such an error outlasts the kernel that made it
        if verdict.status == "flagged" and not is_broken:
            for smaller, found in reductions(case, verdict, device, reduce_seconds):
                pipe.send((found.status, f"{found.kind}: {found.detail}".strip(": "), smaller.source))
        if is_broken:
            return
        pipe.send(None)
        gc.collect()
        gc.freeze()  # the collector would walk torch's caches again and again


class _Worker:
    def __init__(self, arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, arguments.device, arguments.reduce))
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.latest = seed, ("waiting", "", "")
        self.pipe.send(seed)

    def stop(self):
        self.process.kill()
        self.process.join()


def _run(arguments):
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


def _seeds(text):
    """`3`, `0:200`, or several of those with commas between."""
    spans = [[int(end) for end in part.split(":", 1)] for part in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if len(span) > 1 else span)]


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--seeds", type=_seeds, metavar="A:B", help="from A up to B; or a list, as in 3,17,40:50")
    what.add_argument("--replay", type=Path, metavar="FILE", help="check a printed module, and let its error through")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cpu is Triton's interpreter")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), metavar="LIMIT", help="for the whole run")
    parser.add_argument("--reduce", type=float, default=60, metavar="SECONDS", help="for reducing each flag")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, "1")
    if arguments.replay:
        from tests.fuzz.oracle import check

        print(verdict := check(arguments.replay.read_text(), arguments.device, reraise=True))
        return int(verdict.status == "flagged")
    totals = collections.Counter()
    try:
        for seed, status, message, source in _run(arguments):
            totals[status] += 1
            if status == "flagged":
                print(f"# seed {seed} flagged: {message}\n{source}", flush=True)
    finally:
        counts = [f"{totals[status]} {status}" for status in ("passed", "discarded", "flagged")]
        print(f"{', '.join(counts)}, {len(arguments.seeds) - totals.total()} not run", flush=True)
    return int(totals["flagged"] > 0 or not totals)


if __name__ == "__main__":
    sys.exit(main())
