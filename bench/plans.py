"""Plan one layer of each architecture at its published width, and write that table in docs/models.md.

    python -m bench.plans docs/models.md

It needs no GPU and no weights. The plans are for an H100, with the default options.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from tests.real_size.layers import LAYERS
from tests.real_size.runs import plans

TABLE = re.compile(r"(<!-- plans -->\n).*?(<!-- /plans -->)", re.DOTALL)
HEADER = ["| Layer | Training: in FP8, estimated gain | Inference | Left alone in training |", "|---|---|---|---|"]


def _cell(plan: dict[str, Any]) -> str:
    summary = plan["summary"]
    return f"{summary['share']:.0%}, {summary['estimated_gain']:.2f}x"


def _left_alone(plan: dict[str, Any]) -> str:
    """The reasons, without the sizes and figures that follow them, for all that takes 1% of the arithmetic."""
    rows = plan["matmuls"] + plan["other"]
    flops: dict[str, float] = {}
    for row in rows:
        if reason := re.split(r"[:(]| on \d+ tokens", row["reason"])[0].strip():
            flops[reason] = flops.get(reason, 0) + row["flops"]
    least = 0.01 * sum(row["flops"] for row in rows)
    return "; ".join(reason for reason in sorted(flops, key=flops.__getitem__, reverse=True) if flops[reason] >= least)


def table_row(layer: str) -> str:
    training, inference = (plans(layer, run)["h100"] for run in ("train_16384", "infer_16384"))
    return f"| `{layer}` | {_cell(training)} | {_cell(inference)} | {_left_alone(training)} |"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.plans", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("page", type=Path, nargs="?", help="a markdown file, whose table is replaced")
    page = parser.parse_args(arguments).page
    if page and not (page.is_file() and TABLE.search(page.read_text())):
        parser.error(f"{page} must hold the lines <!-- plans --> and <!-- /plans -->")
    lines = list(HEADER)
    for layer in LAYERS:
        lines.append(table_row(layer))
        print(lines[-1], flush=True)
    if page:
        table = "\n".join(lines) + "\n"
        page.write_text(TABLE.sub(lambda found: found[1] + table + found[2], page.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
