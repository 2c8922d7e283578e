"""Time whole steps of compiled bf16, torchao and the fp8 backend in one run.

    python -m bench --out steps.json
    python -m bench --case llama8b_full:bf16,torchao_tensorwise,fp8 --case flux_graphs:bf16,fp8_stored --out whole.json
    python -m bench --workloads 'mlp_*' --contenders bf16,bf16_again,fp8 --out grid.json
    python -m bench --case 'llama8b_train:bf16,torchao*,fp8' --case dit_infer:bf16,fp8_stored --out two.json
    python -m bench --define 'library={"fp8.gemm_backend": "library"}' --contenders fp8,fp8_library --out ab.json

Lists are separated by commas, and take globs. The exit status is 1 if any contender failed or timed out.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from bench import results
from bench.contenders import CONTENDERS, Contender, variants
from bench.race import race
from bench.whole import WHOLE
from bench.worker import EVERYTHING, Settings
from bench.workloads import BLOCKS, MLP_GRID, WORKLOADS

DEFAULT_CONTENDERS = "bf16,torchao*,fp8,fp8_stored"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    named = ", ".join(name for name in WORKLOADS if name not in MLP_GRID)
    whole = ", ".join(name + "[_graphs]" * (f"{name}_graphs" in WHOLE) for name in WHOLE if "_graphs" not in name)
    grid = "mlp_w{256,1024,4096}_t{16,512,8192}_{train,infer}[_graphs]"
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file to write; it is updated as results come in")
    add(
        "--workloads",
        help=f"from {named}, {grid}; the whole models {whole} (default: those before hf_*, unless --case is given)",
    )
    add("--contenders", default=DEFAULT_CONTENDERS, help=f"from {', '.join(CONTENDERS)} (default: %(default)s)")
    add("--case", action="extend", nargs="+", default=[], metavar="WORKLOADS:CONTENDERS", help="may be repeated")
    add(
        "--define",
        action="append",
        default=[],
        metavar="LABEL=JSON",
        help="add the contenders fp8_LABEL and fp8_stored_LABEL, which compile with these options",
    )
    add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="compiles at a time (default: cores)")
    add("--live", type=positive, default=24, help="processes alive at a time; lower it if memory runs out (24)")
    add("--timeout", type=positive, default=3600, help="seconds until compiling stops and what is ready is timed")
    add("--rounds", type=positive, default=3, help="rounds of timing (3)")
    add("--round-seconds", type=float, default=0.25, help="a round's length, up to 500 steps (0.25)")
    add("--no-profile", action="store_true", help="time whole steps only, and not their kernels")
    add("--keep", type=Path, metavar="DIR", help="keep the compile caches, which hold the generated code, under DIR")
    add("--commit", help="the commit to record, in a copy that git cannot describe")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--tiny", action="store_true", help="shrink every workload, to check the benchmark itself")
    return parser


def select(patterns: str, known: Collection[str], what: str) -> list[str]:
    chosen = []
    for pattern in patterns.split(","):
        matched = [name for name in known if fnmatchcase(name, pattern.strip())]
        if not matched:
            raise ValueError(f"no {what} matches {pattern!r}; --help lists them")
        chosen += matched
    return chosen


def define_contenders(definitions: list[str]) -> dict[str, Contender]:
    contenders = dict(CONTENDERS)
    for definition in definitions:
        label, _, text = definition.partition("=")
        try:
            options = json.loads(text)
        except json.JSONDecodeError:
            options = None
        if not label.isidentifier() or not isinstance(options, dict):
            raise ValueError(f"--define takes LABEL={{a JSON object}}, not {definition!r}")
        defined = variants(label, options)
        if taken := defined.keys() & contenders.keys():
            raise ValueError(f"there is already a contender named {min(taken)}")
        contenders |= defined
    return contenders


def make_rows(args: argparse.Namespace, contenders: dict[str, Contender]) -> list[results.Row]:
    cases = list(args.case)
    if args.workloads or not cases:
        cases.insert(0, f"{args.workloads or ','.join(BLOCKS)}:{args.contenders}")
    entered: dict[str, list[str]] = {}
    for case in cases:
        workloads, colon, names = case.partition(":")
        if not colon:
            raise ValueError(f"--case takes WORKLOADS:CONTENDERS, not {case!r}")
        for workload in select(workloads, EVERYTHING, "workload"):
            entered.setdefault(workload, []).extend(select(names, contenders, "contender"))
    return [
        {"workload": workload, "contender": name, "options": contenders[name].options}
        for workload, names in entered.items()
        for name in dict.fromkeys(names)
    ]


def main(arguments: list[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(arguments)
    deadline = time.time() + args.timeout
    try:
        contenders = define_contenders(args.define)
        rows = make_rows(args, contenders)
        if args.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("there is no GPU; --device cpu --tiny checks the benchmark without one")
        run = results.describe_run(arguments, args.tiny) | ({"commit": args.commit} if args.commit else {})
        for folder in filter(None, (args.out.parent, args.keep)):
            folder.mkdir(parents=True, exist_ok=True)
        results.write(args.out, run, rows)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    with tempfile.TemporaryDirectory(prefix="fp8_bench.", ignore_cleanup_errors=True) as temporary:
        scratch = Path(args.keep or temporary).resolve()
        settings = Settings(
            args.device,
            args.tiny,
            scratch,
            args.jobs,
            args.live,
            args.rounds,
            args.round_seconds,
            deadline,
            not args.no_profile,
        )
        try:
            race(rows, contenders, settings, save=lambda: results.write(args.out, run, rows))
        finally:
            results.print_summary(rows)
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    # Finished workers are killed, which is quick, and multiprocessing would remark on it below the table.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    sys.exit(main(sys.argv[1:]))
