"""Train an unmodified transformers LlamaForCausalLM in bf16 and in FP8, and compare the two.

    python examples/train_llama.py

The text is Python's standard library, one token per byte. Both runs start from the same weights and see the same
batches. They differ in one argument: `torch.compile(model, backend="fp8")`.
"""

import argparse
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, LlamaConfig

try:
    import fp8_inductor  # Only for the report: once installed, the backend is found without an import.
except ModuleNotFoundError:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # A checkout that is not installed.
    import fp8_inductor

UNTIMED_STEPS = 3
HELD_OUT_BATCHES = 4


@dataclass(frozen=True)
class Size:
    width: int
    heads: int
    layers: int
    batch: int
    length: int
    steps: int
    learning_rate: float


LLAMA_8B_WIDE = Size(width=4096, heads=32, layers=2, batch=32, length=512, steps=160, learning_rate=1e-4)
SMALL = Size(width=64, heads=4, layers=1, batch=8, length=64, steps=200, learning_rate=3e-3)


@dataclass(frozen=True)
class Result:
    losses: list[float]
    held_out_loss: float
    tokens_per_second: float
    compile_seconds: float


def load_batches(size: Size) -> tuple[Tensor, Tensor]:
    """Batches to train on and to hold out, as [batches, batch, length + 1] bytes. No text is in both."""
    library = Path(sysconfig.get_path("stdlib"))
    text = bytearray(b"".join(path.read_bytes() for path in sorted(library.glob("*.py"))))
    count, held_out = len(text) // (size.length + 1), HELD_OUT_BATCHES * size.batch
    if count < 2 * held_out:
        sys.exit(f"There are only {len(text)} bytes of Python source in {library}: too few to train on.")
    passages = torch.frombuffer(text, dtype=torch.uint8)[: count * (size.length + 1)].view(count, -1)
    generator = torch.Generator().manual_seed(0)
    passages = passages[torch.randperm(count, generator=generator)]
    picks = torch.randint(held_out, count, (size.steps, size.batch), generator=generator)
    return passages[picks], passages[:held_out].view(HELD_OUT_BATCHES, size.batch, -1)


def build_model(size: Size, device: torch.device) -> nn.Module:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=size.width,
        intermediate_size=size.width * 7 // 2,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 4,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def next_byte_loss(model: Callable[..., Any], batch: Tensor) -> Tensor:
    logits = model(input_ids=batch[:, :-1].long()).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].long().flatten())


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(name: str, backend: str, size: Size, batches: Tensor, held_out: Tensor) -> Result:
    device = batches.device
    model = build_model(size, device)
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=size.learning_rate, betas=(0.9, 0.95), fused=True)
    warm_up = max(1, size.steps // 5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (size.steps - step) / (size.steps - warm_up))
    )

    def step(batch: Tensor) -> Tensor:
        loss = next_byte_loss(compiled, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.detach()  # Read at the end: `.item()` here would make every step wait for the GPU.

    with tqdm(total=size.steps, desc=f"{name}, compiling", unit="step") as bar:
        began = clock(device)
        losses = [step(batch) for batch in batches[:UNTIMED_STEPS]]
        warm = clock(device)
        bar.set_description(name)
        bar.reset()
        bar.update(UNTIMED_STEPS)
        for batch in batches[UNTIMED_STEPS:]:
            losses.append(step(batch))
            bar.update()
        seconds = clock(device) - warm

    # The trained weights are scored by the plain model, so that both runs are measured in the same precision.
    with torch.no_grad():
        held_out_loss = torch.stack([next_byte_loss(model, batch) for batch in held_out]).mean().item()
    tokens = (size.steps - UNTIMED_STEPS) * size.batch * size.length
    return Result(torch.stack(losses).tolist(), held_out_loss, tokens / seconds, warm - began)


def print_comparison(bf16: Result, fp8: Result) -> None:
    print(f"\n{'':28}{'bf16':>10}{'FP8':>10}")
    steps = len(bf16.losses)
    window = -(-steps // 5)
    for start in range(0, steps, window):
        end = min(start + window, steps)
        means = (sum(result.losses[start:end]) / (end - start) for result in (bf16, fp8))
        print(f"{f'loss, steps {start + 1} to {end}':28}" + "".join(f"{mean:10.3f}" for mean in means))
    print(f"{'held-out loss':28}{bf16.held_out_loss:10.3f}{fp8.held_out_loss:10.3f}")
    print(f"{'seconds to compile':28}{bf16.compile_seconds:10.0f}{fp8.compile_seconds:10.0f}")
    print(f"{'tokens per second':28}{bf16.tokens_per_second:10,.0f}{fp8.tokens_per_second:10,.0f}")
    print(f"\nFP8 trains at {fp8.tokens_per_second / bf16.tokens_per_second:.2f}x the speed of bf16.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, help="steps in each run")
    parser.add_argument("--learning-rate", type=float, help="its peak, after the warm-up")
    args = parser.parse_args()
    if args.steps is not None and args.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be over {UNTIMED_STEPS}, since that many are not timed")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; use --device cpu")

    size = LLAMA_8B_WIDE if args.device == "cuda" else SMALL
    size = replace(size, steps=args.steps or size.steps, learning_rate=args.learning_rate or size.learning_rate)
    where = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"A {size.layers}-layer Llama of width {size.width}, {size.batch * size.length} tokens a step, on {where}")
    batches, held_out = (part.to(args.device) for part in load_batches(size))
    bf16 = train("bf16", "inductor", size, batches, held_out)
    fp8 = train("FP8", "fp8", size, batches, held_out)
    print(f"\n{fp8_inductor.report()}")
    print_comparison(bf16, fp8)
    if args.device == "cpu":
        print("A CPU emulates FP8: the losses are what to look at here, and the speed needs a GPU with FP8 units.")


if __name__ == "__main__":
    main()
