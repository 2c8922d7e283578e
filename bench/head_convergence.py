"""Train a transformer with a vocabulary of 32768 words, with its head converted and with it skipped, on two seeds each.

    python -m bench.head_convergence bench/results/head_convergence.json

The text is Python source, cut into words and runs of punctuation. Its blocks are in FP8 in every run. The status is 1
unless the converted runs end within 0.25% of the skipped ones, or within the gap between the skipped runs' seeds.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8_inductor
from bench import results
from bench.card import Card
from bench.convergence import read_text
from bench.models import LlamaBlock

TOLERANCE = 0.0025
HEADS = {"skipped": {"fp8.skip": ["lm_head"]}, "converted": {}, "forward_too": {"fp8.include": ["lm_head"]}}
_WORD = re.compile(rb" ?[A-Za-z]+| ?\d|[^\sA-Za-z\d]{1,3}| [^\sA-Za-z\d]{1,3}|\s+")
_BYTES_PER_WORD = 4
_STEPS_IN_A_TURN = 50


@dataclass(frozen=True)
class Size:
    vocabulary: int = 32768
    common: int = 4096  # words. The loss on the others is given apart, since a starved row would show there first
    width: int = 512
    layers: int = 4
    batch: int = 64
    length: int = 128
    steps: int = 1000
    held_out_batches: int = 24
    learning_rate: float = 1e-3


TINY = Size(512, 64, width=64, layers=1, batch=8, length=32, steps=30, held_out_batches=2, learning_rate=3e-3)


def passages(size: Size) -> tuple[Tensor, Tensor]:
    """To train on, and held out, as [passages, length + 1]. Words are numbered by frequency, and 0 is any other."""
    wanted = size.steps * size.batch * (size.length + 1)
    texts = [_WORD.findall(text) for text in read_text(max(wanted * _BYTES_PER_WORD, 1 << 20))]
    numbers = {word: i for i, (word, _) in enumerate(Counter(texts[0]).most_common(size.vocabulary - 1), 1)}
    parts = []
    for words, batches in zip(texts, (size.steps, size.held_out_batches), strict=True):
        count = len(words) // (size.length + 1)
        rows = torch.tensor([numbers.get(word, 0) for word in words[: count * (size.length + 1)]]).view(count, -1)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        parts.append(rows[order[torch.arange(batches * size.batch) % count]])
    return parts[0], parts[1]


class Ending(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.norm, self.lm_head = nn.RMSNorm(size.width, eps=1e-5), nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        logits = self.lm_head(self.norm(hidden))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding, self.ending = nn.Embedding(size.vocabulary, size.width), Ending(size)
        self.blocks = nn.Sequential(*(LlamaBlock(size.width) for _ in range(size.layers)))

    def forward(self, batch: Tensor) -> Tensor:
        """Each token's loss, in nats."""
        with torch.autocast(batch.device.type, torch.bfloat16, cache_enabled=False):
            return self.ending(self.blocks(self.embedding(batch[:, :-1])), batch[:, 1:])  # type: ignore[no-any-return]


def _compiled(head: str, size: Size, seed: int, device: str) -> Transformer:
    torch.manual_seed(seed)
    with torch.device(device):
        model = Transformer(size)
    for part in (*model.blocks, model.ending):
        options = {"fp8.force": True, "fp8.strict": True, **(HEADS[head] if part is model.ending else {})}
        part.compile(backend="fp8", fullgraph=True, dynamic=False, options=options)
    return model


def _train(model: Transformer, batches: Tensor, size: Size, card: Card) -> float:
    """The last batch's loss. On a GPU the whole step is one CUDA graph, so that the host plays no part."""
    parameters, batch = list(model.parameters()), batches[0].clone()
    rate, loss = torch.zeros((), device=card.device), torch.zeros((), device=card.device)
    optimizer = torch.optim.AdamW(parameters, rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=card.is_cuda)

    def step() -> None:
        optimizer.zero_grad()
        mean = model(batch).mean()
        mean.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        loss.copy_(mean.detach())

    run = step
    if card.is_cuda:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        card.synchronize()
        with torch.cuda.stream(stream):
            step()  # It compiles, and at a rate of zero changes no weight.
        with torch.cuda.graph(graph, stream=stream):
            step()
        run = graph.replay
    warm_up = max(1, size.steps // 10)
    for first in range(0, size.steps, _STEPS_IN_A_TURN):
        with card.alone():
            for done in range(first, min(size.steps, first + _STEPS_IN_A_TURN)):
                rate.fill_(
                    size.learning_rate * min((done + 1) / warm_up, (size.steps - done) / (size.steps + 1 - warm_up))
                )
                batch.copy_(batches[done])
                run()
    return loss.item()


def train(head: str, size: Size, seeds: list[int], device: str, lock: Path) -> list[results.Row]:
    """A seed sets the initial weights and the order of the passages. Every run is scored uncompiled, without FP8."""
    began, card, rows = time.perf_counter(), Card(device, lock), []
    text, held_out = (each.to(device) for each in passages(size))
    for seed in seeds:
        model = _compiled(head, size, seed, device)
        order = torch.randperm(len(text), generator=torch.Generator().manual_seed(seed))
        last = _train(model, text[order].view(size.steps, size.batch, -1), size, card)
        roles = [row["fp8"] for row in fp8_inductor.report().to_dict()["matmuls"] if row["module"] == "lm_head"]
        if roles != [head == "forward_too", *[head != "skipped"] * 2]:
            raise RuntimeError(f"The head is not {head}:\n{fp8_inductor.report()}")
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            losses = torch.cat([model(batch) for batch in held_out.split(size.batch)])
        rare = losses[held_out[:, 1:].flatten() >= size.common]
        rows.append({"head": head, "seed": seed, "held_out": losses.mean().item(), "rare_words": rare.mean().item()})
        rows[-1] |= {"last_batch": last, "card": card.name(), "seconds": round(time.perf_counter() - began, 1)}
        print(
            "{head:12} seed {seed}  held-out {held_out:.4f}  rare words {rare_words:.4f}  {seconds} s".format(
                **rows[-1]
            ),
            flush=True,
        )
    return rows


def passes(rows: list[results.Row]) -> bool:
    """Prints each head's gap from the skipped one, seed by seed."""
    skipped = {row["seed"]: row["held_out"] for row in rows if row["head"] == "skipped"}
    spread, gaps = max(skipped.values()) / min(skipped.values()) - 1, []
    print(f"The skipped runs' seeds are {spread:.2%} apart.")
    for row in (row for row in rows if row["head"] != "skipped"):
        gap = row["held_out"] / skipped[row["seed"]] - 1
        print(f"{row['head']:12} seed {row['seed']}  ends {gap:+.2%} from the skipped run")
        gaps += [gap] if row["head"] == "converted" else []
    return all(abs(gap) <= max(TOLERANCE, spread) for gap in gaps)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.head_convergence", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the JSON file to write")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to check the script itself")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--forward-too", action="store_true", help="also with the head in fp8.include")
    lock = Path(tempfile.gettempdir(), "fp8_inductor_bench.lock")
    parser.add_argument("--lock", type=Path, default=lock, help="processes that name one file take turns")
    args = parser.parse_args(arguments)
    size = TINY if args.tiny else Size()
    size = size if args.steps is None else replace(size, steps=args.steps)
    if min(size.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be positive")
    heads, settings = list(HEADS)[: 2 + args.forward_too], (list(range(args.seeds)), "cpu" if args.tiny else "cuda")
    with ProcessPoolExecutor(len(heads), multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(train, head, size, *settings, args.lock) for head in heads]
        rows = [row for run in runs for row in run.result()]
    header = results.describe_run(arguments, args.tiny) | {"command": " ".join([parser.prog, *arguments])}
    results.write(args.data, header | {"size": asdict(size)}, rows)
    return int(not passes(rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
