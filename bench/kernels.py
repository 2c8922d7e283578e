"""LayerNorm, RMSNorm and softmax, each with the FP8 cast of its result: eager PyTorch, Inductor and the backend.

    python -m bench.kernels run kernels.csv --plot kernels.png

Device time is that of calls replayed back to back by a CUDA graph. Launcher time is what one call takes to launch.
"""

import functools
import itertools
import statistics
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import pool
from bench.results import Row
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.formats import E4M3

aten = torch.ops.aten
ROWS = (128, 2560, 4096, 8192, 16384)
WIDTHS = (32, 64, 128, 256, 512, 768, 1024, 4096, 8192)
LARGE = (32768, 4096)
CALLS, REPLAYS = 8, 7
EPS = 1e-5


def layer_norm_backward(x: Tensor, dy: Tensor, gamma: Tensor, statistic: Tensor, affine: bool) -> Any:
    mean, rstd = statistic
    return aten.native_layer_norm_backward(dy, x, gamma.shape, mean, rstd, gamma, gamma, [True, affine, affine])


def rms_norm_backward(x: Tensor, dy: Tensor, gamma: Tensor, statistic: Tensor, affine: bool) -> Any:
    return aten._fused_rms_norm_backward(dy, x, gamma.shape, statistic[1], gamma, [True, affine])


# Each takes x, the incoming gradient, gamma and the rows' statistics. Its first result is cast.
KERNELS: dict[str, Callable[..., Any]] = {
    "layer_norm forward": lambda x, dy, gamma, _: [F.layer_norm(x, gamma.shape, gamma, dy[0], EPS)],
    "layer_norm backward": functools.partial(layer_norm_backward, affine=False),
    "layer_norm backward with gamma and beta": functools.partial(layer_norm_backward, affine=True),
    "rms_norm forward": lambda x, dy, gamma, _: [F.rms_norm(x, gamma.shape, gamma, EPS)],
    "rms_norm backward": functools.partial(rms_norm_backward, affine=False),
    "rms_norm backward with gamma": functools.partial(rms_norm_backward, affine=True),
    "softmax forward": lambda x, *_: [x.softmax(-1)],
    "softmax backward": lambda y, dy, *_: [aten._softmax_backward_data(dy, y, -1, y.dtype)],
}


def with_cast(kernel: str, using: Any) -> Callable[..., list[Tensor]]:
    """`using` is the ops that the backend inserts, or their reference."""
    function = KERNELS[kernel]

    def call(*inputs: Tensor) -> list[Tensor]:
        result, *sums = function(*inputs)
        scale = using.scale_for(result.float().abs().amax(-1, keepdim=True), E4M3, True)
        return [using.cast(result, scale, E4M3), scale, *(each for each in sums if each is not None)]

    # Code of its own, or each call would first try the guards of every other case.
    return types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)


def make_inputs(rows: int, width: int, device: str = "cuda") -> list[Tensor]:
    x, dy = (torch.randn(rows, width, device=device, dtype=torch.bfloat16) for _ in range(2))
    return [x, dy, dy[0].clone(), torch.rand(2, rows, 1, device=device) + 0.5]


def host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def device_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, call in calls.items():
            graphs[name].capture_begin()
            for _ in range(1 if name == "eager" else CALLS):
                call()
            graphs[name].capture_end()
    events = {name: [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(REPLAYS)] for name in calls}
    torch.cuda._sleep(4_000_000)  # The host gets ahead of the card.
    for replay, (name, graph) in itertools.product(range(REPLAYS), graphs.items()):
        events[name][replay][0].record()
        graph.replay()
        events[name][replay][1].record()
    torch.cuda.synchronize()
    spans = {name: statistics.median(start.elapsed_time(end) for start, end in pairs) for name, pairs in events.items()}
    return {name: span * 1e3 / (1 if name == "eager" else CALLS) for name, span in spans.items()}


def check(name: str, got: list[Tensor], want: list[Tensor]) -> None:
    real = [[data.float() * scale, *(each.float() for each in sums)] for data, scale, *sums in (got, want)]
    for ours, theirs in zip(*real, strict=True):
        if not (ours - theirs).norm() <= 0.04 * theirs.norm():
            raise ArithmeticError(f"{name} gave a wrong result")


def prepare(kernel: str, rows: int, width: int) -> Callable[[], list[Row]]:
    contenders = {
        "eager": with_cast(kernel, reference),
        "inductor": torch.compile(with_cast(kernel, reference), dynamic=False, fullgraph=True),
        "fp8": torch.compile(with_cast(kernel, ops), backend="fp8", dynamic=False, fullgraph=True),
    }
    inputs = make_inputs(rows, width)
    want = contenders["eager"](*inputs)
    for name in ("inductor", "fp8"):
        check(f"{name}, for {kernel} at {rows} x {width},", contenders[name](*inputs), want)

    def measure() -> list[Row]:
        inputs = make_inputs(rows, width)
        calls = {name: functools.partial(function, *inputs) for name, function in contenders.items()}
        host = {name: host_us(call) for name, call in calls.items()}
        device = device_us(calls | {"copy": functools.partial(torch.empty_like(inputs[0]).copy_, inputs[0])})
        # A copy moves 4 bytes for each element, a forward kernel 3 and a backward one 5.
        share = (3 if "forward" in kernel else 5) / 4 * device["copy"] / device["fp8"]
        row: Row = {"kernel": kernel, "rows": rows, "width": width}
        row |= {f"{name}_device_us": round(device[name], 2) for name in calls}
        row |= {f"{name}_host_us": round(host[name]) for name in calls}
        return [row | {"share_of_copy_bandwidth": round(share, 3)}]

    return measure


def summary(rows: list[Row]) -> str:
    lines = [
        "| Kernel | Over Inductor: worst | Geometric mean | Over eager | Launcher us: eager / Inductor / ours "
        "| 32768 x 4096: us | Share of a copy's bandwidth |",
        "|---|---|---|---|---|---|---|",
    ]
    for kernel in KERNELS:
        own = [row for row in rows if row["kernel"] == kernel]
        gains, over_eager = ([speed(row, rival) for row in own] for rival in ("inductor", "eager"))
        hosts = (
            statistics.median(float(row[f"{name}_host_us"]) for row in own) for name in ("eager", "inductor", "fp8")
        )
        (large,) = (row for row in own if (int(row["rows"]), int(row["width"])) == LARGE)
        lines.append(
            f"| {kernel} | {min(gains):.2f} | {statistics.geometric_mean(gains):.2f} "
            f"| {statistics.geometric_mean(over_eager):.1f} | {' / '.join(f'{host:.0f}' for host in hosts)} "
            f"| {float(large['fp8_device_us']):.0f} | {float(large['share_of_copy_bandwidth']):.0%} |"
        )
    return "\n".join(lines)


def speed(row: Row, rival: str) -> float:
    return float(row[f"{rival}_device_us"]) / float(row["fp8_device_us"])


def main() -> None:
    args = pool.parse(__doc__)
    if args.action == "run":
        shapes = [LARGE, *([] if args.quick else itertools.product(ROWS, WIDTHS))]
        pool.write(args.file, pool.run(prepare, [(name, *shape) for name in KERNELS for shape in shapes], args.jobs))
    rows = pool.read(args.file)
    print(summary(rows))
    if args.plot:
        maps = {
            f"{kernel}: speed over Inductor": {
                (int(row["rows"]), int(row["width"])): speed(row, "inductor") for row in rows if row["kernel"] == kernel
            }
            for kernel in KERNELS
        }
        pool.heat_maps(maps, ("rows", "width"), 2, args.plot)


if __name__ == "__main__":
    main()
