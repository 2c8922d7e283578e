"""The time of the backend's own passes against a model's depth. It needs no GPU.

    python -m bench.depth --layers 4 10 20 40

The model is Llama 3 8B's blocks in training, on fake tensors, planned for an H200. Times are the process's CPU time.
"""

import argparse
import gc
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import nn

from bench.models import LlamaBlock
from fp8_inductor.inspect import kernel_text, tracing
from fp8_inductor.inspect.diff.watch import Watcher
from fp8_inductor.inspect.replica import Call
from fp8_inductor.passes.pipeline import Pipeline

PASSES = {"linears": (Pipeline, "convert_linears"), "batched": (Pipeline, "convert_batched")}


def measure(layers: int, width: int, tokens: int) -> Counter[str]:
    """Seconds in each pass, and under "all" in everything up to Inductor's lowering."""
    seconds: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.process_time()
            result = function(*args, **kwargs)
            seconds[name] += time.process_time() - began  # type: ignore[assignment]
            return result

        return call

    with torch.device("meta"):
        model = nn.Sequential(*(LlamaBlock(width) for _ in range(layers))).bfloat16()
        x = torch.empty(2, tokens // 2, width, dtype=torch.bfloat16, requires_grad=True)
    with ExitStack() as stack:
        for name, (owner, attribute) in {**PASSES, "fuse": (kernel_text, "fuse")}.items():
            stack.enter_context(mock.patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
        stack.enter_context(mock.patch.object(Watcher, "apply", Pipeline.apply))  # A compile takes no snapshots.
        options = {"fp8.target": "h200", "fp8.strict": True}
        seen = timed("all", tracing.trace)(Call(model, (x,), {}), options, True, "kernels")
    if not all(row.fp8 for record in seen.records for row in record.matmuls):
        raise RuntimeError("some matmuls were left alone, so the passes had less to do")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 10, 20, 40])
    args = parser.parse_args()
    measure(1, 4096, 8192)  # Pays for the imports.
    print("| Layers | Linears, s | Batched, s | Fuse, s | Ours for each layer, s | With tracing and partitioning, s |")
    print("|---|---|---|---|---|---|")
    for layers in args.layers:
        gc.collect()
        seconds = measure(layers, 4096, 8192)
        ours = [seconds[name] for name in (*PASSES, "fuse")]
        figures = [*(f"{each:.2f}" for each in ours), f"{sum(ours) / layers:.2f}", f"{seconds['all']:.0f}"]
        print(f"| {layers} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
