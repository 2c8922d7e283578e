"""For benchmarks of many small cases: they compile in parallel processes, which then measure one at a time."""

import argparse
import csv
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from bench.card import Card
from bench.results import Row, version_of

Prepare = Callable[..., Callable[[], list[Row]]]
"""Compiles one case, and returns what measures it."""


def _serve(parent: Connection, prepare: Prepare, cases: Sequence[tuple[Any, ...]], scratch: Path) -> None:
    from torch._dynamo import config

    import fp8_inductor  # noqa: F401  (Registers the backend, where the package is not installed.)

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch)
    torch.set_num_threads(1)
    config.recompile_limit = config.accumulated_recompile_limit = 1 << 20
    Card("cuda", scratch / "card.lock").tune_alone()
    measures = []
    for case in cases:
        measures.append(prepare(*case))
        torch.cuda.empty_cache()
        parent.send(None)
    for measure in measures:
        parent.recv()
        rows = measure()
        torch.cuda.empty_cache()
        parent.send(rows)


def run(prepare: Prepare, cases: Sequence[tuple[Any, ...]], jobs: int) -> list[Row]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, jobs = multiprocessing.get_context("spawn"), min(jobs, len(cases))
    with tempfile.TemporaryDirectory(prefix="fp8_bench.", ignore_cleanup_errors=True) as scratch:
        pipes = []
        for job in range(jobs):
            near, far = context.Pipe()
            context.Process(target=_serve, args=(far, prepare, cases[job::jobs], Path(scratch)), daemon=True).start()
            far.close()
            pipes.append(near)
        for number in tqdm(range(len(cases)), "compiling", disable=None):
            pipes[number % jobs].recv()
        rows = []
        for number in tqdm(range(len(cases)), "timing", disable=None):
            pipes[number % jobs].send(None)
            rows += pipes[number % jobs].recv()
    run = {"card": torch.cuda.get_device_name(), "torch": version_of("torch"), "triton": version_of("triton")}
    return [row | run for row in rows]


def parse(description: str | None, arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "show"], help="measure and write the file, or only read it")
    parser.add_argument("file", type=Path, help="the CSV file")
    parser.add_argument("--plot", type=Path, help="where to draw the heat maps")
    parser.add_argument("--quick", action="store_true", help="only the headline shapes")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes (default: cores)")
    args = parser.parse_args(arguments)
    if args.action == "run" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    if not (args.file.parent.is_dir() if args.action == "run" else args.file.is_file()):
        parser.error(f"cannot use {args.file}: no such file or folder")
    return args


def write(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def heat_maps(maps: dict[str, dict[tuple[Any, Any], float]], axes: tuple[str, str], across: int, path: Path) -> None:
    """Each map holds a ratio for each (y, x). Blue is above 1."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    down = -(-len(maps) // across)
    widest = max(len({x for _, x in cells}) for cells in maps.values())
    figure = Figure(figsize=((1.2 + 0.45 * widest) * across, 2.3 * down), layout="constrained")
    for position, (title, cells) in enumerate(maps.items(), start=1):
        ys, xs = (sorted({key[i] for key in cells}) for i in (0, 1))
        plot = figure.add_subplot(down, across, position, xlabel=axes[1], ylabel=axes[0])
        plot.set_title(title, fontsize=9)
        grid = [[cells.get((y, x), float("nan")) for x in xs] for y in ys]
        plot.imshow(grid, cmap="RdBu", norm=LogNorm(0.4, 2.5), aspect="auto")
        plot.set_xticks(range(len(xs)), xs, fontsize=7)
        plot.set_yticks(range(len(ys)), ys, fontsize=7)
        for (y, x), ratio in cells.items():
            color = "black" if 0.55 < ratio < 1.8 else "white"
            plot.text(xs.index(x), ys.index(y), f"{ratio:.2f}", ha="center", va="center", fontsize=7, color=color)
    figure.savefig(path, dpi=110)
