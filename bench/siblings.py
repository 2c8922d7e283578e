"""Linears that share an input: their matmuls apart, in the library's kernel, and as one.

    python -m bench.siblings run siblings.csv

Input gradients that run apart are then added up, by a kernel that reads each of them. That is left out of their time.
"""

from collections.abc import Callable

import torch

from bench import pool
from bench.results import Row
from fp8_inductor.kernels.launch.eager import EagerLauncher, race
from fp8_inductor.kernels.matmul import summed, sweep
from fp8_inductor.kernels.ops import ScaledMatmul

# Tokens, the input's width, and each sibling's output's.
CASES = [
    *((tokens, 4096, widths) for widths in ((4096, 1024, 1024), (14336, 14336)) for tokens in (512, 2048, 8192)),
    (25216, 1024, (1024, 1024, 1024)),
    (8192, 8192, (28672, 28672)),
]


def prepare(tokens: int, depth: int, widths: tuple[int, ...]) -> Callable[[], list[Row]]:
    x, x_scale, w, w_scale = sweep.operands((tokens, sum(widths), depth))
    weights = list(zip(w.split(widths), w_scale.split(widths), strict=True))
    terms = [sweep.operands((tokens, depth, width)) for width in widths]
    for term in terms:
        term[3].fill_(term[3].max())
    host = EagerLauncher(x.device)
    likes = [ScaledMatmul(*term, None, torch.bfloat16, True) for term in terms]
    (total,) = summed.run([tensor for term in terms for tensor in term], host, likes, [])
    host()
    want = torch.stack([sweep.library(*term) for term in terms]).sum(0, dtype=torch.float32)
    if not (total - want).norm() <= 0.02 * want.norm():
        raise ArithmeticError(f"the sum gave a wrong result for {tokens} x {depth}")
    calls: dict[str, Callable[[], object]] = {
        "forward_apart_us": lambda: [sweep.library(x, x_scale, *weight) for weight in weights],
        "forward_joined_us": lambda: sweep.library(x, x_scale, w, w_scale),
        "dgrad_apart_us": lambda: [sweep.library(*term) for term in terms],
        "dgrad_summed_us": host,
    }

    def measure() -> list[Row]:
        times = {name: round(seconds * 1e6, 1) for name, seconds in race(calls, 1e-2, rounds=5).items()}
        return [{"tokens": tokens, "inputs": depth, "outputs": " + ".join(map(str, widths)), **times}]

    return measure


def summary(rows: list[Row]) -> str:
    lines = ["| Tokens | Inputs | Outputs | Forward, us: apart / joined | Input gradient, us: apart / summed |"]
    lines.append("|---|---|---|---|---|")
    for row in rows:
        times = [f"{float(held):.0f}" for key, held in row.items() if key.endswith("_us")]
        sizes = f"| {row['tokens']} | {row['inputs']} | {row['outputs']} |"
        lines.append(f"{sizes} {' / '.join(times[:2])} | {' / '.join(times[2:])} |")
    return "\n".join(lines)


def main() -> None:
    args = pool.parse(__doc__)
    if args.action == "run":
        pool.write(args.file, pool.run(prepare, CASES[2:3] if args.quick else CASES, args.jobs))
    print(summary(pool.read(args.file)))


if __name__ == "__main__":
    main()
