"""Train one transformer three times side by side: in bf16 with two seeds, and in FP8 with the first of them.

    python -m bench.convergence train bench/results/convergence.json
    python -m bench.convergence train bench/results/convergence_mixture.json --mixture
    python -m bench.convergence plot bench/results/convergence.json docs/convergence.png

The text is Python source, one token per byte: the standard library, then torch. One file in twenty is held out.
`train` rewrites its file as it goes, and exits with status 1 unless FP8 ends within 0.5% of bf16.
"""

import argparse
import json
import multiprocessing
import queue
import sys
import sysconfig
import time
import zlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import results
from bench.mixture_block import MixtureBlock
from bench.models import LlamaBlock

TOLERANCE = 0.005
RUNS = {"bf16, seed 0": ("inductor", 0), "bf16, seed 1": ("inductor", 1), "FP8, seed 0": ("fp8", 0)}
_MOST_BYTES_PER_FILE = 40_000  # so that a few large tables do not dominate
_SCORINGS = 10
_ROLES = ("forward", "dgrad", "wgrad")
_BALANCING = 0.01  # the weight of each block's loss on uneven routing


@dataclass(frozen=True)
class Size:
    """Short passages in large batches, and a rate that falls to zero, keep the seeds close to each other."""

    width: int = 1024
    layers: int = 8
    batch: int = 64
    length: int = 128
    steps: int = 1500
    held_out_batches: int = 24
    learning_rate: float = 4e-4
    experts: int = 0  # in each block, in place of its MLP


MIXTURE = Size(width=512, layers=4, steps=1000, learning_rate=8e-4, experts=8)
TINY = Size(width=64, layers=2, batch=8, length=32, steps=40, held_out_batches=4, learning_rate=3e-3)


def read_text(wanted: int) -> tuple[bytes, bytes]:
    """At least `wanted` bytes to train on, if there are so many, and the files that are held out."""
    parts: tuple[list[bytes], list[bytes]] = ([], [])
    total = 0
    for root in (Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent):
        folders = [root]
        for folder in folders:
            for path in sorted(folder.iterdir()):
                if path.suffix == ".py":
                    held_out = zlib.crc32(path.relative_to(root).as_posix().encode()) % 20 == 0
                    parts[held_out].append(path.read_bytes()[:_MOST_BYTES_PER_FILE])
                    total += 0 if held_out else len(parts[0][-1])
                elif path.name.isidentifier() and path.name not in ("include", "__pycache__") and path.is_dir():
                    folders.append(path)
            if total >= wanted:
                return b"".join(parts[0]), b"".join(parts[1])
    return b"".join(parts[0]), b"".join(parts[1])


def passages(text: bytes, size: Size, batches: int, seed: int) -> Tensor:
    """[batches, batch, length + 1] bytes. Every seed gets the same passages, in an order of its own."""
    count, wanted = len(text) // (size.length + 1), batches * size.batch
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * (size.length + 1)].view(count, -1)
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[torch.arange(wanted) % count]
    order = torch.randperm(wanted, generator=torch.Generator().manual_seed(seed))
    return rows[chosen[order]].view(batches, size.batch, -1)


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, size.width)
        block = partial(MixtureBlock, experts=size.experts) if size.experts else LlamaBlock
        self.blocks = nn.ModuleList(block(size.width) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, eps=1e-5)
        self.head = nn.Linear(size.width, 256, bias=False)

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, in nats per byte, and what training minimises."""
        batch, imbalances = batch.long(), []
        with torch.autocast(batch.device.type, torch.bfloat16):
            x = self.embedding(batch[:, :-1])
            for block in self.blocks:
                x, *imbalance = block(x) if isinstance(block, MixtureBlock) else (block(x),)
                imbalances += imbalance
            logits = self.head(self.norm(x))
        loss = F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
        return loss, loss + _BALANCING * sum(imbalances) if imbalances else loss


def compile_blocks(model: Transformer, backend: str) -> None:
    import fp8_inductor  # noqa: F401  (registers the backend in a plain checkout)

    for block in model.blocks:
        options = {"fp8.force": True, "fp8.strict": True} if backend == "fp8" else None
        block.compile(backend=backend, fullgraph=True, dynamic=False, options=options)


def count_matmuls(size: Size) -> dict[str, int]:
    """Of one block, since all share a graph. A router is meant to stay as it is."""
    import fp8_inductor

    rows = [row for row in fp8_inductor.report().to_dict()["matmuls"] if row["module"] != "router"]
    stacks = ("experts.gate_up", "experts.down") if size.experts else ()
    missing = {(name, role) for name in stacks for role in _ROLES} - {(row["module"], row["role"]) for row in rows}
    if missing or not rows or not all(row["fp8"] for row in rows):
        raise RuntimeError(f"Not every matmul of a block runs in FP8:\n{fp8_inductor.report()}")
    return {"total": len(rows), "fp8": sum(row["fp8"] for row in rows)}


def train(name: str, size: Size, device: str, progress: Any) -> None:
    """Puts the run's whole record on the queue `progress` after each scoring."""
    backend, seed = RUNS[name]
    began, on_gpu = time.perf_counter(), device == "cuda"
    text = read_text(size.steps * size.batch * (size.length + 1))
    if min(map(len, text)) < size.held_out_batches * size.batch * (size.length + 1):
        sys.exit("This Python has too little source text to train on.")
    batches = passages(text[0], size, size.steps, seed).to(device)
    held_out = passages(text[1], size, size.held_out_batches, 0).to(device)
    torch.manual_seed(seed)
    with torch.device(device):
        model = Transformer(size)
    compile_blocks(model, backend)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    warm_up = max(1, size.steps // 10)
    losses = torch.zeros(size.steps, device=device)
    record: results.Row = {"run": name, "parameters": sum(p.numel() for p in parameters), "held_out": []}
    record["training_bytes"], record["held_out_bytes"] = map(len, text)
    record["card"] = torch.cuda.get_device_name() if on_gpu else "CPU"

    def score() -> float:
        # With gradients on, so that the training graph serves, and nothing more is compiled.
        return torch.stack([model(batch)[0].detach() for batch in held_out]).mean().item()

    for step in range(1, size.steps + 1):
        rate = min(step / warm_up, (size.steps + 1 - step) / (size.steps + 1 - warm_up))
        optimizer.param_groups[0]["lr"] = size.learning_rate * rate
        loss, objective = model(batches[step - 1])
        objective.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step - 1] = loss.detach()
        if step == 1:
            record["compile_s"] = round(time.perf_counter() - began, 1)
            record["matmuls"] = count_matmuls(size) if backend == "fp8" else None
        if step * _SCORINGS // size.steps == (step - 1) * _SCORINGS // size.steps:
            continue
        point = {"step": step, "loss": score(), "seconds": round(time.perf_counter() - began, 1)}
        if on_gpu:
            point["allocated_bytes"] = torch.cuda.memory_allocated()
            point["peak_bytes"] = torch.cuda.max_memory_allocated()
            point["reserved_bytes"] = torch.cuda.memory_reserved()
            torch.cuda.reset_peak_memory_stats()
        record["held_out"].append(point)
        record["training"] = [round(each, 4) for each in losses[:step].tolist()]
        if step == size.steps:
            with torch.compiler.set_stance("force_eager"), torch.no_grad():
                record["final_uncompiled"] = score()
        progress.put(json.dumps(record))


def gaps(rows: list[results.Row]) -> dict[str, float]:
    """Each run's final held-out loss, relative to the first run's."""
    final = {row["run"]: row["held_out"][-1]["loss"] for row in rows}
    return {name: loss / final[next(iter(RUNS))] - 1 for name, loss in final.items()}


def train_all(path: Path, size: Size, device: str, header: dict[str, Any]) -> int:
    header |= {"size": asdict(size)}
    results.write(path, header, [])
    context = multiprocessing.get_context("spawn")
    progress = context.Queue()
    workers = [context.Process(target=train, args=(name, size, device, progress)) for name in RUNS]
    for worker in workers:
        worker.start()
    latest: dict[str, results.Row] = {}
    while any(worker.is_alive() for worker in workers) or not progress.empty():
        if any(worker.exitcode for worker in workers):
            for worker in workers:
                worker.terminate()
            sys.exit("A run failed, so the others were stopped.")
        try:
            record = json.loads(progress.get(timeout=0.5))
        except queue.Empty:
            continue
        latest[record["run"]] = record
        results.write(path, header, [latest[name] for name in RUNS if name in latest])
        print("{:14} step {step:5}  held-out {loss:.4f}  {seconds} s".format(record["run"], **record["held_out"][-1]))
    if not all("final_uncompiled" in latest.get(name, {}) for name in RUNS):
        sys.exit("A run did not finish.")
    found = gaps(list(latest.values()))
    for name in RUNS:
        print(f"{name:14} ends at {latest[name]['held_out'][-1]['loss']:.4f}, {found[name]:+.2%}")
    return int(not abs(found["FP8, seed 0"]) <= TOLERANCE)


def plot(path: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    rows = json.loads(path.read_text())["rows"]
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    training, held_out, gap = figure.subplots(1, 3)
    gap.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.92")
    for row, style in zip(rows, ("-", "--", ":"), strict=False):
        losses = torch.tensor(row["training"])
        window = max(1, len(losses) // 60)
        means = losses.unfold(0, window, window).mean(1)
        training.plot((torch.arange(len(means)) + 0.5) * window, means, style, label=row["run"])
        steps, scores = zip(*((point["step"], point["loss"]) for point in row["held_out"]), strict=True)
        held_out.plot(steps, scores, style, marker=".")
        ratios = [100 * (score / base["loss"] - 1) for score, base in zip(scores, rows[0]["held_out"], strict=False)]
        gap.plot(steps[: len(ratios)], ratios, style, marker=".")
    training.set(title="Training loss", xlabel="step", ylabel="nats per byte")
    held_out.set(title="Held-out loss", xlabel="step", ylabel="nats per byte")
    gap.set(title=f"Held-out loss against {rows[0]['run']}", xlabel="step", ylabel="%")
    training.legend()
    figure.savefig(picture, dpi=110)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.convergence", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    training, plotting = commands.add_parser("train"), commands.add_parser("plot")
    training.add_argument("data", type=Path, help="the JSON file to write")
    training.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the script itself")
    training.add_argument("--mixture", action="store_true", help="a smaller model, with 8 experts in each block")
    training.add_argument("--steps", type=int)
    training.add_argument("--batch", type=int, help="passages in a step")
    training.add_argument("--learning-rate", type=float, help="its peak")
    plotting.add_argument("data", type=Path, help="a file that `train` wrote")
    plotting.add_argument("picture", type=Path)
    args = parser.parse_args(arguments)
    try:
        if args.command == "plot":
            plot(args.data, args.picture)
            return 0
        given = {key: held for key in ("steps", "batch", "learning_rate") if (held := getattr(args, key)) is not None}
        if not all(held > 0 for held in given.values()):
            parser.error("--steps, --batch and --learning-rate must be positive")
        header = results.describe_run(arguments, args.tiny) | {"command": " ".join([parser.prog, *arguments])}
        args.data.parent.mkdir(parents=True, exist_ok=True)
        size = MIXTURE if args.mixture else Size()
        size = replace(replace(TINY, experts=size.experts) if args.tiny else size, **given)
        return train_all(args.data, size, "cpu" if args.tiny else "cuda", header)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
