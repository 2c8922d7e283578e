"""The FP8 matmul alone: the library, Inductor's own template, ours, and ours by swizzle size.

    python -m bench.matmul run matmul.csv --plot matmul.png

Inductor's is its persistent TMA template, with the tile that its autotuner picks for each shape. Ours is not autotuned.
The whole sweep is timed in short bursts. `--quick` times the headline shapes under sustained load, as in training.
"""

import functools
import itertools
import statistics
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench import pool
from bench.results import Row
from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.tuning import Shape
from fp8_inductor.kernels.launch.eager import race
from fp8_inductor.kernels.matmul import sweep
from fp8_inductor.kernels.matmul.sweep import library

HEADLINE = [
    *((size, size, size) for size in (4096, 8192, 16384)),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (32768, 4096, 1024),
    (1024, 4096, 32768),
]
GRID = list(itertools.product((1024, 4096, 16384), repeat=3))
SWIZZLES = (1, 4, 8, 16, 32)
GRAPH_FLOPS = 25 * 10**12  # about 20 ms
ROUNDS, REPLAYS = 5, 3
INDUCTORS = {
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.enable_persistent_tma_matmul": True,
    "test_configs.autotune_choice_name_regex": "tma",
}


def ours(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return ops.scaled_mm(a, a_scale, b, b_scale, None, torch.bfloat16, True)


def compiled(function: Any, **arguments: Any) -> Callable[..., Tensor]:
    return torch.compile(types.FunctionType(function.__code__.replace(), globals()), dynamic=False, **arguments)


def operands(shape: Shape, scaling: str) -> list[Tensor]:
    a, a_scale, b, b_scale = sweep.operands(shape)
    return [a, a_scale, b, b_scale] if scaling == "rowwise" else [a, a_scale[:1].clone(), b, b_scale[:1].clone()]


def sustained(calls: dict[str, Any], flops: int) -> dict[str, float]:
    """Median seconds with no idle gaps, in turns long enough for the card's power limit to act on each kernel alone."""
    repeats = max(3, GRAPH_FLOPS // flops)
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, call in calls.items():
            call()
            graphs[name].capture_begin()
            for _ in range(repeats):
                call()
            graphs[name].capture_end()
    torch.cuda.synchronize()
    spans: dict[str, list[Any]] = {name: [] for name in calls}
    for number in range(ROUNDS):
        for name in list(calls)[:: -1 if number % 2 else 1]:
            spans[name].append([torch.cuda.Event(enable_timing=True) for _ in "ab"])
            # The replays before the first event are not timed: they outlast the clock that the last kernel left.
            for event in spans[name][-1]:
                for _ in range(REPLAYS):
                    graphs[name].replay()
                event.record()
    torch.cuda.synchronize()
    ms = {name: statistics.median(start.elapsed_time(end) for start, end in pairs) for name, pairs in spans.items()}
    return {name: each / 1e3 / REPLAYS / repeats for name, each in ms.items()}


def prepare(shape: Shape, scaling: str, under_load: bool) -> Callable[[], list[Row]]:
    template = {"fp8.gemm_backend": "triton"}
    contenders = {
        "library": library,
        "inductor": compiled(library, options=INDUCTORS),
        "ours": compiled(ours, backend="fp8", options=template),
    }
    for size in SWIZZLES:
        contenders[f"swizzle_{size}"] = compiled(ours, backend="fp8", options=template | {"fp8.swizzle": size})
    inputs = operands(shape, scaling)
    want = library(*inputs)[-256:].float()
    for name, function in contenders.items():
        sweep.check(function(*inputs)[-256:], want, name, shape)

    def measure() -> list[Row]:
        inputs = operands(shape, scaling)
        calls = {name: functools.partial(function, *inputs) for name, function in contenders.items()}
        m, n, k = shape
        bursts = (15e-3, 5) if shape in HEADLINE else (2e-3, 3)
        seconds = sustained(calls, 2 * m * n * k) if under_load else race(calls, *bursts)
        tflops = {name: round(2 * m * n * k / each / 1e12) for name, each in seconds.items()}
        return [{"m": m, "n": n, "k": k, "scaling": scaling, **tflops}]

    return measure


def summary(rows: list[Row]) -> str:
    by_case = {(int(row["m"]), int(row["n"]), int(row["k"]), row["scaling"]): row for row in rows}
    lines = [
        "| M x N x K | Library, rowwise / tensorwise | Inductor's | Ours | Over the faster library kernel "
        f"| Ours at swizzle {' / '.join(map(str, SWIZZLES))} |",
        "|---|---|---|---|---|---|",
    ]
    ratios = []
    for shape in HEADLINE:
        row, other = by_case[(*shape, "rowwise")], by_case[(*shape, "tensorwise")]
        ratios.append(int(row["ours"]) / max(int(row["library"]), int(other["library"])))
        lines.append(
            f"| {' x '.join(map(str, shape))} | {row['library']} / {other['library']} | {row['inductor']} "
            f"| {row['ours']} | {ratios[-1]:.2f} | {' / '.join(row[f'swizzle_{size}'] for size in SWIZZLES)} |"
        )
    return "\n".join([*lines, f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.3f} | |"])


def main() -> None:
    args = pool.parse(__doc__)
    if args.action == "run":
        shapes = list(dict.fromkeys(HEADLINE + ([] if args.quick else GRID)))
        cases = list(itertools.product(shapes, ("rowwise", "tensorwise"), [args.quick]))
        pool.write(args.file, pool.run(prepare, cases, args.jobs))
    rows = pool.read(args.file)
    print(summary(rows))
    if args.plot:
        maps: dict[str, dict[tuple[int, int], float]] = {}
        pairs = [("ours", "library"), ("ours", "inductor"), ("swizzle_16", "swizzle_1")]
        for (ours_name, rival), scaling in itertools.product(pairs, ("rowwise", "tensorwise")):
            for row in sorted(rows, key=lambda row: int(row["k"])):
                if (int(row["m"]), int(row["n"]), int(row["k"])) in GRID and row["scaling"] == scaling:
                    cells = maps.setdefault(f"{ours_name} / {rival}\n{scaling}, K = {row['k']}", {})
                    cells[int(row["m"]), int(row["n"])] = int(row[ours_name]) / int(row[rival])
        pool.heat_maps(maps, ("M", "N"), 6, args.plot)


if __name__ == "__main__":
    main()
