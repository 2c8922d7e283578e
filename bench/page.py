"""Rewrite the tables and plots of a markdown page from benchmark results.

    python -m bench.page docs/performance.md steps.json grid.json

The text between `<!-- bench:KIND WORKLOADS -->` and `<!-- /bench -->` is replaced, and the rest is kept. KIND is speed,
whole, kernels, cost, grid, plot or runs. WORKLOADS lists globs in the table's order, and is all if left out. Ratios are
only ever taken within one run, so a workload that is in several files comes from the last file that timed it.
The page is for the first file's card. Any other card gets a column in the tables of whole models.
"""

import argparse
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bench import results
from bench.results import Row, cell, converted_cell, errors_cell, last_line, speedup

BLOCK = re.compile(r"(<!-- bench:(\w+) *([^>\n]*?) *-->)((?:(?!<!-- bench:).)*?)(<!-- /bench -->)", re.DOTALL)
MIB = 2**20
TOLERANCE = 0.03
"""A step is slower than bf16's if it loses by more than this, and by more than bf16 differs from itself."""


def markdown(header: str, lines: Iterable[list[str]]) -> str:
    titles = header.split(" | ")
    table = [titles, ["---"] * len(titles), *lines]
    return "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in table)


def names(row: Row) -> list[str]:
    return [row["workload"], row["contender"]]


def ratios(row: Row, rows: list[Row], kernels: bool = False) -> list[str]:
    return [cell(speedup(row, rows, rival, kernels), ".2f") for rival in ("bf16", "torchao")]


def speed_table(rows: list[Row]) -> str:
    def figures(row: Row) -> list[str]:
        if "ms" not in row:
            return [f"failed: {last_line(row.get('failed', 'not run'))}", "-", "-", "-", "-"]
        return [cell(row["ms"], ".3f"), cell(row["spread"], ".1%"), *ratios(row, rows), errors_cell(row)]

    header = "Workload | Contender | Step, ms | Spread | Over bf16 | Over torchao | Error, % (output/weights/input)"
    return markdown(header, (names(row) + figures(row) for row in rows))


def whole_table(rows: list[Row], by_card: Mapping[str, list[Row]]) -> str:
    """The backend's rows alone, each beside its rivals' figures and its gain on other cards."""

    def gain_among(others: list[Row], row: Row) -> str:
        same = next((each for each in others if names(each) == names(row)), None)
        return cell(speedup(same, others, "bf16") if same else None, ".2f")

    def line(row: Row) -> list[str]:
        bf16 = next((each for each in rows if names(each) == [row["workload"], "bf16"]), {})
        launches = row["launches"] / bf16["launches"] if "launches" in row and "launches" in bf16 else None
        peaks = " / ".join(cell(each.get("peak_bytes"), ".1f", 2**30) for each in (row, bf16))
        gains = (speedup(row, rows, "bf16", kernels=True), row.get("summary", {}).get("estimated_gain"))
        kernels = " / ".join(cell(gain, ".2f") for gain in gains)
        figures = [cell(row.get("ms"), ".0f"), *ratios(row, rows), kernels, cell(launches, ".2f"), peaks]
        return [*names(row), *figures, *(gain_among(others, row) for others in by_card.values())]

    header = "Workload | Contender | Step, ms | Over bf16 | Over torchao | In kernel time: measured / estimated"
    header += " | Launches over bf16's | Peak GiB: ours / bf16"
    header += "".join(f" | Over bf16 on an {card.removeprefix('NVIDIA ').split()[0]}" for card in by_card)
    return markdown(header, (line(row) for row in rows if row["contender"].startswith("fp8")))


def kernels_table(rows: list[Row]) -> str:
    header = "Workload | Contender | Kernels, ms | Matmul | Attention | FP8 overhead | Other | Launches"
    lines = (
        [
            *names(row),
            *(cell(ms, ".3f") for ms in row["kernel_ms"].values()),
            cell(row["launches"], ".0f"),
            *ratios(row, rows, kernels=True),
        ]
        for row in rows
        if "kernel_ms" in row
    )
    return markdown(f"{header} | Over bf16 | Over torchao", lines)


def cost_table(rows: list[Row]) -> str:
    header = "Workload | Contender | Kept for backward, MiB | Weights, MiB | Launcher, ms | Compile, s | Matmuls in FP8"
    lines = (
        [
            *names(row),
            cell(row.get("saved_bytes"), ".0f", MIB),
            cell(row["weight_bytes"], ".0f", MIB),
            cell(row["host_ms"], ".2f"),
            cell(row["compile_s"], ".0f"),
            converted_cell(row),
        ]
        for row in rows
        if "ms" in row
    )
    return markdown(header, lines)


def grid_table(rows: list[Row]) -> str:
    """Whether the backend is ever slower than bf16, by more than bf16 differs between its rounds and its compiles."""
    lines = []
    for row in rows:
        ratio = speedup(row, rows, "bf16")
        if not row["contender"].startswith("fp8") or ratio is None:
            continue
        baselines = [other for other in rows if other["workload"] == row["workload"] and "bf16" in other["contender"]]
        rounds = [ms for baseline in baselines for ms in baseline.get("rounds_ms", [])]
        noise = max(rounds) / min(rounds) - 1
        verdict = "**slower**" if 1 / ratio - 1 > max(TOLERANCE, noise) else ""
        figures = [cell(row["ms"], ".3f"), cell(ratio, ".2f"), cell(noise, ".1%"), converted_cell(row)]
        lines.append([*names(row), *figures, verdict])
    return markdown("Workload | Contender | Step, ms | Over bf16 | bf16's spread | Matmuls in FP8 | Verdict", lines)


def runs_table(runs: list[dict[str, Any]]) -> str:
    def line(run: dict[str, Any]) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version)
        return [run["date"][:10], run["card"] or "-", versions, run["commit"] or "-", f"`{run['command']}`"]

    return markdown("Date | Card | Versions | Commit | Command", map(line, runs))


def draw(rows: list[Row], path: Path) -> None:
    """Bars of whole-step speed over bf16, grouped by workload."""
    from matplotlib.figure import Figure

    bars = [(row, ratio) for row in rows if (ratio := speedup(row, rows, "bf16")) and "bf16" not in row["contender"]]
    if not bars:
        raise ValueError(f"nothing to draw in {path.name}: no workload was timed with both bf16 and a rival")
    workloads = list(dict.fromkeys(row["workload"] for row, _ in bars))
    heights = [index + workloads.index(row["workload"]) for index, (row, _) in enumerate(bars)]
    figure = Figure(figsize=(8, 1.2 + 0.2 * (heights[-1] + 1)), layout="constrained")
    axes = figure.subplots()

    def heights_of(key: str, value: str) -> list[int]:
        return [height for height, (row, _) in zip(heights, bars, strict=True) if row[key] == value]

    for contender in dict.fromkeys(row["contender"] for row, _ in bars):
        lengths = [ratio for row, ratio in bars if row["contender"] == contender]
        drawn = axes.barh(heights_of("contender", contender), lengths, height=0.9, label=contender)
        axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
    groups = [heights_of("workload", workload) for workload in workloads]
    axes.set_yticks([sum(group) / len(group) for group in groups], workloads)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(f"Whole-step speed over compiled bf16 ({bars[0][0]['card']})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


TABLES = {"speed": speed_table, "kernels": kernels_table, "cost": cost_table, "grid": grid_table}


def latest_rows(runs: list[dict[str, Any]]) -> list[Row]:
    latest: dict[str, list[Row]] = {}
    for run in runs:
        for workload in dict.fromkeys(row["workload"] for row in run["rows"] if "ms" in row):
            latest[workload] = [row for row in run["rows"] if row["workload"] == workload and "skipped" not in row]
    return [row for rows in latest.values() for row in rows]


def update(page: Path, runs: list[dict[str, Any]]) -> None:
    by_card = {run["card"]: latest_rows([each for each in runs if each["card"] == run["card"]]) for run in runs}
    text, rows = page.read_text(), by_card.pop(runs[0]["card"])
    if not 0 < len(BLOCK.findall(text)) == text.count("<!-- bench:"):
        raise ValueError(f"{page} needs at least one <!-- bench:KIND -->, and a <!-- /bench --> after each")
    plots: list[Path] = []

    def fill(block: re.Match[str]) -> str:
        opening, kind, patterns, _, closing = block.groups()
        globs = patterns.replace(",", " ").split() or ["*"]
        wanted = dict.fromkeys(row["workload"] for glob in globs for row in rows if fnmatchcase(row["workload"], glob))
        chosen = [row for workload in wanted for row in rows if row["workload"] == workload]
        if not chosen:
            raise ValueError(f"no timed workload matches {opening}")
        if kind in TABLES:
            body = TABLES[kind](chosen)
        elif kind == "whole":
            body = whole_table(chosen, by_card)
        elif kind == "runs":
            body = runs_table(runs)
        elif kind == "plot":
            plots.append(page.with_name(f"{page.stem}-{len(plots) + 1}.png"))
            draw(chosen, plots[-1])
            body = f"![Whole-step speed over compiled bf16]({plots[-1].name})"
        else:
            raise ValueError(f"unknown kind in {opening}: use {', '.join(TABLES)}, whole, plot or runs")
        return f"{opening}\n\n{body}\n\n{closing}"

    page.write_text(BLOCK.sub(fill, text))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.page", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("page", type=Path, help="the markdown file to rewrite; plots are saved beside it")
    parser.add_argument("results", type=Path, nargs="+", help="files written by `python -m bench`")
    args = parser.parse_args()
    try:
        update(args.page, [results.read(path) for path in args.results])
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
