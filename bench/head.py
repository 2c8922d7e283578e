"""Time the output head with its loss, forward and backward, as one graph at a real model's size.

    python -m bench.head llama1b llama8b llama8b_frozen
    python -m bench.head llama1b --contenders fp8 fp8_measured --kernels

Memory is the peak over what the hidden states and the weight take. Errors are against the first contender.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8_inductor
from bench.card import Card
from bench.steps import relative_error

_ROUNDS, _STEPS = 3, 4


@dataclass(frozen=True)
class Size:
    tokens: int
    width: int
    vocabulary: int
    trained: bool = True
    returned: bool = False  # the logits, beside the loss, as from a whole transformers model
    cap: float = 0.0


SIZES = {
    "llama1b": Size(16384, 2048, 128256),
    "llama8b": Size(8192, 4096, 128256),
    "llama8b_frozen": Size(4096, 4096, 128256, trained=False),
    "llama1b_returned": Size(8192, 2048, 128256, returned=True),
    "gpt2_medium": Size(16384, 1024, 50257),
    "gemma2_2b": Size(8192, 2304, 256000, cap=30.0),
    "gemma2_2b_returned": Size(4096, 2304, 256000, returned=True, cap=30.0),
}
CONTENDERS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {},
    "fp8_measured": {"fp8.scaling": "rowwise"},
    "fp8_forward_too": {"fp8.include": ["lm_head"]},
}


class Head(nn.Module):
    """With the loss as transformers spells it."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, self.lm_head = size, nn.Linear(size.width, size.vocabulary, bias=False, dtype=torch.bfloat16)
        nn.init.normal_(self.lm_head.weight, std=2 / size.width**0.5).requires_grad_(size.trained)

    def forward(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, cap = self.lm_head(hidden), self.size.cap
        logits = torch.tanh(logits / cap) * cap if cap else logits
        shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        loss = F.cross_entropy(logits.float().view(-1, self.size.vocabulary), shifted.view(-1))
        return loss, logits if self.size.returned else None


def _kernel_times(step: Any) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return {f"{event.count} x {event.key[:70]}": round(event.device_time_total / 1e3, 3) for event in events[:14]}


def measure(size: Size, contenders: list[str], card: Card, kernels: bool) -> list[dict[str, Any]]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(card.device):
        model = Head(size)
        hidden = torch.randn(2, size.tokens // 2, size.width, dtype=torch.bfloat16, requires_grad=True)
        labels = (size.vocabulary ** torch.rand(2, size.tokens // 2)).long() - 1  # by Zipf's law, as in text
    leaves = [each for each in (hidden, model.lm_head.weight) if each.requires_grad]

    def step_of(name: str) -> Any:
        options = CONTENDERS[name]
        ours = {"backend": "fp8", "options": {"fp8.strict": True, **(options or {})}}
        function = torch.compile(model, dynamic=False, **({} if options is None else ours))  # type: ignore[call-overload]

        def step() -> list[Tensor]:
            loss = function(hidden, labels)[0]
            return [loss.detach(), *torch.autograd.grad(loss, leaves)]

        return step

    steps, rows, first = {name: step_of(name) for name in contenders}, {}, None
    for name, step in steps.items():
        found = step()
        first = first or found
        rows[name] = {"contender": name, "errors": [relative_error([pair]) for pair in zip(found, first, strict=True)]}
        del found
        converted = [row["fp8"] for row in fp8_inductor.report().to_dict()["matmuls"][-len(leaves) :]]
        if CONTENDERS[name] is not None and not all(converted):
            sys.exit(f"The head's backward does not run in FP8:\n{fp8_inductor.report()}")
        if card.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step()
            rows[name]["peak_gb"] = round((torch.cuda.max_memory_allocated() - before) / 1e9, 2)
            card.release_memory()
    times: dict[str, list[float]] = {name: [] for name in steps}
    with card.alone():
        for name, step in [*steps.items()] * _ROUNDS:
            step()
            times[name].append(card.elapsed_ms(lambda step=step: [len(step()) for _ in range(_STEPS)]) / _STEPS)  # type: ignore[misc]
        for name, step in steps.items():
            rows[name] |= {"ms": round(statistics.median(times[name]), 2)}
            rows[name] |= {"kernels_ms": _kernel_times(step)} if kernels and card.is_cuda else {}
    return list(rows.values())


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.head", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--kernels", action="store_true", help="list the longest kernels too")
    parser.add_argument("--tiny", action="store_true", help="small sizes on the CPU, to check the script itself")
    lock = Path(tempfile.gettempdir(), "fp8_inductor_bench.lock")
    parser.add_argument("--lock", type=Path, default=lock, help="processes that name one file take turns to time")
    args = parser.parse_args(arguments)
    card = Card("cpu" if args.tiny else "cuda", args.lock)
    for name in args.sizes:
        size = replace(SIZES[name], tokens=64, width=32, vocabulary=300) if args.tiny else SIZES[name]
        for row in measure(size, args.contenders, card, args.kernels):
            print(json.dumps({"size": name, "card": card.name(), **row}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
