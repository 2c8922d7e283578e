"""The grouped matmuls of a mixture of experts, in TFLOPS: bf16, the library's FP8 and each of our tiles.

    python -m bench.grouped

Each figure is the fastest of 8 launches, on uneven groups. A weight gradient's includes its transposes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8_inductor.kernels import ops
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem, tiles_for
from fp8_inductor.kernels.grouped import dispatch, sweep

# Experts, tokens for each, outputs and inputs.
SHAPES = {
    "Qwen3-30B, gate and up": (128, 1024, 1536, 2048),
    "Qwen3-30B, down": (128, 1024, 2048, 768),
    "Qwen3-30B, short batch": (128, 128, 1536, 2048),
    "gpt-oss-20B, gate and up": (32, 2048, 5760, 2880),
    "Mixtral, gate and up": (8, 4096, 28672, 4096),
    "Mixtral, down": (8, 4096, 4096, 14336),
}
_LAUNCHES = 8


def calls(problem: GroupedProblem) -> dict[str, Callable[[], object]]:
    mm: Any = sweep.example(problem, torch.device("cuda", 0))
    a, b, op = mm.a.bfloat16(), mm.b.bfloat16(), ops.grouped_weight_grad if problem.wgrad else ops.grouped_scaled_mm
    found = {"bf16": functools.partial(torch._grouped_mm, *((a.T, b) if problem.wgrad else (a, b.mT)), mm.ends)}
    for tile in [*[None] * (not problem.wgrad), *tiles_for(problem)]:
        name = f"{tile.m}x{tile.n}" if tile else "library"
        found[name] = functools.partial(op, *mm._replace(kernel=dispatch.kernel_name(tile)))
    return dict(found)


def fastest(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In seconds. The calls take turns."""
    events: dict[str, list[Any]] = {name: [] for name in calls}
    torch.cuda._sleep(10_000_000)  # so that the host is ahead
    for name, call in [*calls.items()] * _LAUNCHES:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: min(start.elapsed_time(end) for start, end in pairs) / 1e3 for name, pairs in events.items()}


def main() -> None:
    print(torch.cuda.get_device_name())
    for name, (experts, m, n, k) in SHAPES.items():
        for role, shape in (("forward", (m, n, k)), ("wgrad", (n, k, m))):
            prepared = calls(GroupedProblem(experts, shape, role == "wgrad", role == "forward"))
            for call in prepared.values():
                call()
            rates = (f"{key} {2 * experts * m * n * k / time / 1e12:.0f}" for key, time in fastest(prepared).items())
            print(f"{name}, {role}: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
