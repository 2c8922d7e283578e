"""A GELU MLP under measured scales, under every guarded proof, and under those that the cost rule takes.

python -m bench.proofs run proofs.csv
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fp8_inductor
from bench import pool
from bench.results import Row
from fp8_inductor.kernels.launch.eager import race

# Tokens and the MLP's width. It is four times as wide inside.
CASES = [(32768, 1024), (65536, 512), (131072, 768), (16384, 2048)]
_OPTIONS = {"measured": {"fp8.scaling": "rowwise"}, "proven": {"fp8.force": True}, "default": {}}


def _infer(model: Any, x: Tensor) -> None:
    with torch.no_grad():
        model(x)


def _train(model: Any, x: Tensor) -> None:
    torch.autograd.grad(model(x), [x, *model.parameters()], x.detach())


def prepare(tokens: int, width: int) -> Callable[[], list[Row]]:
    with torch.device("cuda"):
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        mlp, x = nn.Sequential(*layers).bfloat16(), torch.randn(tokens, width).bfloat16().requires_grad_()
    calls: dict[str, Callable[[], object]] = {}
    for name, options in _OPTIONS.items():
        model = torch.compile(mlp, backend="fp8", dynamic=False, options=options)
        for phase, step in (("infer", _infer), ("forward", lambda model, x: model(x)), ("train", _train)):
            calls[f"{phase}_{name}_us"] = partial(step, model, x)
            step(model, x)
    if not any(
        each["scale_source"] == "proven"
        for row in fp8_inductor.report().to_dict()["matmuls"]
        for each in row["operands"]
    ):
        raise RuntimeError("no scale was proven: this card has no kernel that would use one")

    def measure() -> list[Row]:
        times = {name: round(seconds * 1e6, 1) for name, seconds in race(calls, 2e-2, rounds=5).items()}
        return [{"tokens": tokens, "width": width, **times}]

    return measure


def summary(rows: list[Row]) -> str:
    lines = ["| Card | Tokens | Width | Inference, us: measured / proven / default | Training: forward | Backward |"]
    lines.append("|---|---|---|---|---|---|")
    for row in rows:
        infer, forward, train = (
            [float(row[f"{phase}_{name}_us"]) for name in _OPTIONS] for phase in ("infer", "forward", "train")
        )
        backward = [whole - part for whole, part in zip(train, forward, strict=True)]
        cells = " | ".join(" / ".join(f"{time:.0f}" for time in phase) for phase in (infer, forward, backward))
        lines.append(f"| {row['card']} | {row['tokens']} | {row['width']} | {cells} |")
    return "\n".join(lines)


def main() -> None:
    args = pool.parse(__doc__)
    if args.action == "run":
        pool.write(args.file, pool.run(prepare, CASES[:1] if args.quick else CASES, args.jobs))
    print(summary(pool.read(args.file)))


if __name__ == "__main__":
    main()
