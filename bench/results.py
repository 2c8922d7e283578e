"""The results file, and the short table that ends a run.

The file is `{"format": 1, "date", "card", "tiny", "commit", "command", "versions", "rows"}`. A row has `workload` and
`contender`, and then `skipped`, `failed`, or figures for one step:

    ms, rounds_ms, spread   whole-step time: the median, each round's, and the slowest over the fastest less 1
    host_ms                 what the host takes to launch it
    kernel_ms               total, matmul, attention, fp8_overhead and other (absent after `profile_failed`)
    launches, kernels       their number, and the longest by name, with ms and count
    saved_bytes             kept for backward (absent on the CPU and under CUDA graphs)
    peak_bytes              the most that a whole model's step has allocated
    weight_bytes            the size of the state_dict
    error                   relative L2 against eager bf16: output, weight_grad, input_grad; null if not finite
    compile_s               the first step, less `waited_to_tune_s`; cold for a process's first workload
    cuda_graphs_skipped     graphs that Inductor declined to capture
    matmuls                 the fp8 backend's: total, fp8, and those left_alone by reason
    summary                 its report's, for a whole model: the share of arithmetic, and the estimated gain

A whole model's error is that of two blocks, where blocks share their graphs. In training its output is the loss.
"""

import json
import platform
import shlex
import subprocess
import sys
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

FORMAT = 1
Row = dict[str, Any]


def git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_run(arguments: list[str], tiny: bool) -> dict[str, Any]:
    versions = {package: version_of(package) for package in ("torch", "triton", "torchao", "transformers")}
    return {
        "format": FORMAT,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "tiny": tiny,
        "commit": git_commit(),
        "command": shlex.join(["python", "-m", "bench", *arguments]),
        "versions": {"python": platform.python_version(), **versions},
    }


def write(path: Path, run: dict[str, Any], rows: list[Row]) -> None:
    """Replace the file in one move, so that a run that is killed leaves its last complete version."""
    card = next((row["card"] for row in rows if "card" in row), None)
    draft = path.with_name(path.name + ".partial")
    draft.write_text(json.dumps({**run, "card": card, "rows": rows}, indent=1) + "\n")
    draft.replace(path)


def read(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_text())
    found = results.get("format") if isinstance(results, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} is not a benchmark result of format {FORMAT}: its format is {found!r}")
    return results


def last_line(failure: str) -> str:
    """The line of a traceback that says what went wrong. Dynamo follows it with advice on logging."""
    lines = [line for line in failure.splitlines() if line.strip() and "TORCH_LOGS" not in line]
    return lines[-1][:160]


def step_ms(row: Row, kernels: bool = False) -> float | None:
    return row.get("kernel_ms", {}).get("total") if kernels else row.get("ms")


def speedup(row: Row, rows: list[Row], rival: str, kernels: bool = False) -> float | None:
    """Speed over "bf16", or over the faster recipe of "torchao", in whole-step time or in kernel time."""
    names = ("torchao_tensorwise", "torchao_rowwise", "experts_torchao") if rival == "torchao" else (rival,)
    rivals = [other for other in rows if other["workload"] == row["workload"] and other["contender"] in names]
    best = min(filter(None, (step_ms(other, kernels) for other in rivals)), default=None)
    own = step_ms(row, kernels)
    return best / own if best and own else None


def cell(value: float | None, spec: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def errors_cell(row: Row) -> str:
    return "/".join("NaN" if error is None else f"{100 * error:.1f}" for error in row["error"].values())


def converted_cell(row: Row) -> str:
    return f"{row['matmuls']['fp8']}/{row['matmuls']['total']}" if "matmuls" in row else "-"


def print_summary(rows: list[Row]) -> None:
    """One line for each row, under its workload's name, and then whatever went wrong."""
    header = "ms +-% xbf16 xao kernels xbf16 xao mm/attn/fp8/other n host savedMB peakGB err% fp8 compile"
    table = [["", *header.split()]]
    for row in (row for row in rows if "ms" in row):
        split = [f"{ms:.3g}" for kind, ms in row.get("kernel_ms", {}).items() if kind != "total"]
        line = [row["contender"], cell(row["ms"], ".3f"), cell(row["spread"], ".0f", 0.01)]
        line += [cell(speedup(row, rows, rival), ".2f") for rival in ("bf16", "torchao")]
        line += [cell(step_ms(row, kernels=True), ".3f")]
        line += [cell(speedup(row, rows, rival, kernels=True), ".2f") for rival in ("bf16", "torchao")]
        line += ["/".join(split) or "-", cell(row.get("launches"), ".0f"), cell(row["host_ms"], ".2f")]
        line += [cell(row.get("saved_bytes"), ".0f", 2**20), cell(row.get("peak_bytes"), ".1f", 2**30)]
        line += [errors_cell(row), converted_cell(row)]
        if [row["workload"]] not in table:
            table.append([row["workload"]])
        table.append([*line, cell(row["compile_s"], ".0f")])
    widths = [max(map(len, column)) for column in zip(*(line for line in table if len(line) > 1), strict=True)]
    for name, *cells in table:
        figures = (text.rjust(width) for text, width in zip(cells, widths[1:], strict=False))
        print(f"  {name.ljust(widths[0])} {' '.join(figures)}" if cells else name)
    for row in rows:
        for key in ("failed", "profile_failed", "cuda_graphs_skipped"):
            if row.get(key):
                print(f"{row['workload']} {row['contender']}: {key.replace('_', ' ')}: {last_line(str(row[key]))}")
    sys.stdout.flush()
