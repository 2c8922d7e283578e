"""`python -m tests.fuzz --seeds 0:200` checks each seed's module, and prints those that are flagged, reduced."""

import argparse
import collections
import os
import sys
from pathlib import Path

from tests.fuzz.workers import run

_KINDS = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef draw(" in path.read_text())


def _seeds(text):
    """`3`, `0:200`, or several of those with commas between."""
    spans = [[int(end) for end in part.split(":", 1)] for part in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if len(span) > 1 else span)]


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--seeds", type=_seeds, metavar="A:B", help="from A up to B; or a list, as in 3,17,40:50")
    what.add_argument("--replay", type=Path, metavar="FILE", help="check a printed module, and let its error through")
    parser.add_argument("--draw", choices=_KINDS, default="generate", help="the file that draws the modules")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cpu is Triton's interpreter")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), metavar="LIMIT", help="for the whole run")
    parser.add_argument("--reduce", type=float, default=60, metavar="SECONDS", help="for reducing each flag")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it would speak after the totals
    if arguments.replay:
        from tests.fuzz.oracle import check

        print(verdict := check(arguments.replay.read_text(), arguments.device, reraise=True))
        return int(verdict.status == "flagged")
    totals = collections.Counter()
    try:
        for seed, status, message, source in run(arguments):
            totals[status] += 1
            if status == "flagged":
                print(f"# seed {seed} flagged: {message}\n{source}", flush=True)
            elif "Inductor" in message:
                print(f"# seed {seed} {status}: {message}", flush=True)
    finally:
        counts = [f"{totals[status]} {status}" for status in ("passed", "discarded", "flagged")]
        print(f"{', '.join(counts)}, {len(arguments.seeds) - totals.total()} not run", flush=True)
    return int(totals["flagged"] > 0 or not totals)


if __name__ == "__main__":
    sys.exit(main())
