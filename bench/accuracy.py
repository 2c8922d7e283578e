"""Accuracy of pretrained language models in FP8, emulated on the CPU: `python -m bench.accuracy`.

For each model and setting it writes the KL divergence from fp32, the cosine of the weight gradients, and each operand's
signal-to-noise per token, each beside the same figure for the tests' yardstick. docs/accuracy.md explains them.
"""

import argparse
import contextlib
import re
import shlex
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, fx, nn

import fp8_inductor
from bench import results
from fp8_inductor.kernels import ops, reference
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.passes.graph.builder import RULE
from fp8_inductor.passes.graph.source import module_name
from tests.support.running import Graphs, Run, graphs_run_by
from tests.support.yardstick import Dithered, Yardstick, error, rounded

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "proven": {"fp8.scaling": "proven"},
    "rowwise": {"fp8.scaling": "rowwise"},
    "tensorwise": {"fp8.scaling": "tensorwise"},
    "exact": {"fp8.pow2_scales": False},
}
LENGTH = 512
BUDGET_BITS = range(6, 11)
_MOST_DRAWS, _SURE = 32, 0.015  # the standard error at which a mean is taken for sure
_TILE = 128  # the rows that the guard's second launch does again together
_OPERANDS = {"cast input": "input", "cast gradient": "grad_output"}


def english() -> str:
    """The paragraphs of Python's language reference that are plain prose. Every installation has them."""
    paragraphs = (paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    prose = (" ".join(each.split()) for each in paragraphs if len(each) > 300 and not re.search(r"^\s|[*=|]", each))
    return "\n\n".join(dict.fromkeys(prose))


def decibels(x: Tensor, approximation: Tensor) -> float:
    """The mean over rows of each row's signal-to-noise. A row of zeros, like the last token's gradient, has none."""
    signal, noise = x.double().norm(dim=-1), (approximation.double() - x.double()).norm(dim=-1)
    return float(20 * (signal / noise)[signal > 0].log10().mean())


def _loss(x: Tensor, scale: Tensor) -> float:
    return round(decibels(x, rounded(x, -1)) - decibels(x, reference.cast(x, scale, E4M3).float() * scale), 3)


def _yardstick_errors(a: Tensor, b: Tensor, true: Tensor) -> list[float]:
    """In `a.T @ b`. Where few terms dominate, one rounding is mostly luck, so it draws until their mean is sure."""
    errors = []
    for draw in map(Dithered, range(_MOST_DRAWS)):
        errors.append(float((draw.rounded(a, 0).T @ draw.rounded(b, 0) - true).norm() / true.norm()))
        if len(errors) > 2 and statistics.stdev(errors) < _SURE * statistics.mean(errors) * len(errors) ** 0.5:
            break
    return errors


class _Scores:
    """What the first step's casts and weight gradients lose, each beside the yardstick on the same operands."""

    def __init__(self) -> None:
        self.casts: dict[tuple[str, str], tuple[float, float]] = {}
        self.wgrads: dict[str, tuple[float, list[float]]] = {}
        self.guards: list[tuple[Tensor, Tensor, Tensor]] = []  # values, and their proven and measured scales
        # By address: FP8 bytes, held so that the address stays theirs, and the values that they were cast from.
        self._sources: dict[int, tuple[Tensor, Tensor]] = {}
        self._choices: dict[int, tuple[Tensor, ...]] = {}

    def note(self, block: int, node: fx.Node, args: Sequence[Any], result: Any) -> None:
        rule, name = node.meta.get(RULE), f"{block}.{module_name(node)}"
        if node.target is ops.guard:
            self._choices[result.data_ptr()] = result, *args
        elif node.target is ops.cast and rule in _OPERANDS:
            x, scale, _ = args
            if choice := self._choices.pop(scale.data_ptr(), None):
                self.guards.append((x, *choice[1:]))
            self._sources[result.data_ptr()] = result, x
            self.casts[name, _OPERANDS[rule]] = decibels(x, result.float() * scale), decibels(x, rounded(x, -1))
        elif node.target in (ops.rescale, ops.transpose) and rule == "transpose bytes":
            self._sources[result.data_ptr()] = result, self._sources[args[0].data_ptr()][1]
        elif node.target is ops.scaled_mm and rule == "wgrad matmul":
            a, b = (self._sources[data.data_ptr()][1] for data in (args[0], args[2]))
            true = a.T @ b
            self.wgrads[name] = error(result, true), _yardstick_errors(a, b, true)

    def guard_at(self, bits: int) -> dict[str, float]:
        """With a budget of 2^bits: what is done again, and the worst operand's loss, as it is and at full slack."""
        redone, losses, at_the_limit = [], [], []
        for x, proven, measured in self.guards:
            limit = measured * 2**bits
            redone.append((proven > limit) & x.any(-1, keepdim=True))
            losses.append(_loss(x, torch.where(proven > limit, measured, proven)))
            at_the_limit.append(_loss(x, limit))
        rows = torch.cat(redone)
        shares = {"rows": float(rows.float().mean()), "tiles": float(rows.view(-1, _TILE).any(1).float().mean())}
        return {"bits": bits, **shares, "worst_db": max(losses), "full_slack_db": max(at_the_limit)}


class _Listener(Run):
    """Runs the graph that all blocks share. `blocks` has their numbers, in the order of the first step's calls."""

    def __init__(self, module: fx.GraphModule, scores: _Scores, blocks: Sequence[int]) -> None:
        super().__init__(module, [])
        self.scores, self.blocks = scores, list(blocks)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if self.blocks and node.op == "call_function":
            self.scores.note(self.blocks[0], node, self.fetch_args_kwargs_from_env(node)[0], result)
        elif self.blocks and node.op == "output":
            del self.blocks[0]
        return result


class Subject:
    """A pretrained model, its text, and what it gives in fp32."""

    def __init__(self, name: str, windows: int) -> None:
        self.name = name
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokens = transformers.AutoTokenizer.from_pretrained(name)(english(), verbose=False).input_ids
        if len(tokens) < windows * LENGTH:
            raise ValueError(f"The text has {len(tokens) // LENGTH} windows of {LENGTH} tokens, not {windows}.")
        self.windows = torch.tensor(tokens[: windows * LENGTH]).view(windows, 1, LENGTH)
        kinds = (nn.Linear, transformers.pytorch_utils.Conv1D)
        self.linears = {
            key: module for key, module in self.model.base_model.named_modules() if isinstance(module, kinds)
        }
        self.blocks = next(each for each in self.model.base_model.children() if isinstance(each, nn.ModuleList))
        self.states, self.grads = self.run()

    def run(self, mode: Any = None) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Each window's last hidden states, and the weight gradients of the first window's loss."""
        states, grads = [], ()
        with mode or contextlib.nullcontext():
            for window in self.windows:
                state = self.model.base_model(window, use_cache=False).last_hidden_state[0]
                states.append(state.detach())
                if not grads:
                    loss = F.cross_entropy(self.model.lm_head(state[:-1]), window[0, 1:])
                    grads = torch.autograd.grad(loss, [linear.weight for linear in self.linears.values()])
        return states, grads

    @torch.no_grad()
    def score(self, states: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, float]:
        divergences = []
        for pair in zip(states, self.states, strict=True):
            got, want = (self.model.lm_head(state).log_softmax(-1) for state in pair)
            divergences.append(float(F.kl_div(got, want, reduction="batchmean", log_target=True)))
        pairs = zip(grads, self.grads, strict=True)
        cosines = [float(F.cosine_similarity(got.flatten(), want.flatten(), 0, 0.0)) for got, want in pairs]
        return {
            "kl": statistics.mean(divergences),
            "cosine_mean": statistics.mean(cosines),
            "cosine_least": min(cosines),
        }

    def yardstick(self) -> dict[str, Any]:
        vocabulary = self.model.config.vocab_size
        mode = Yardstick(leave=lambda a, b: a.dim() == 3 or vocabulary in (*a.shape, *b.shape))
        return {"model": self.name, "setting": "yardstick", **self.score(*self.run(mode))}

    def measure(self, setting: str, budgets: Sequence[int] = BUDGET_BITS) -> dict[str, Any]:
        """The backend's own passes and partitioner, with its graphs run through the references."""
        torch.compiler.reset()
        scores, numbers, options = _Scores(), range(len(self.blocks)), {"fp8.strict": True, **SETTINGS[setting]}

        def listen(module: fx.GraphModule, graphs: Graphs) -> Any:
            assert len(graphs.forward) == 1, "the blocks do not share a graph"
            return _Listener(module, scores, numbers[::-1] if graphs.backward else numbers).run

        with graphs_run_by(listen), contextlib.ExitStack() as patches:
            for block in self.blocks:
                compiled = torch.compile(block.forward, backend="fp8", options=options)
                patches.enter_context(mock.patch.object(block, "forward", compiled))
            figures = self.score(*self.run())
        rows = [row for row in fp8_inductor.report().to_dict()["matmuls"] if row["fp8"]]
        sources = {(row["module"], each["name"]): each["scale_source"] for row in rows for each in row["operands"]}
        operands = [
            {"module": name, "operand": operand, "scale": sources[name.partition(".")[2], operand]}
            | {"db": round(ours, 2), "row_db": round(row, 2)}
            for (name, operand), (ours, row) in scores.casts.items()
        ]
        roles = [row["module"] for row in rows]
        return {
            "model": self.name,
            "setting": setting,
            **figures,
            "linears": len(self.linears),
            "converted": sum(roles.count(name.split(".", 2)[2]) == 3 for name in self.linears),
            "operands": sorted(operands, key=lambda operand: operand["db"] - operand["row_db"]),
            "guard": [scores.guard_at(bits) for bits in budgets if scores.guards],
            "wgrads": [
                {"module": name, "error": round(ours, 4)}
                | {"yardstick": round(statistics.mean(theirs), 4), "worst_draw": round(max(theirs), 4)}
                for name, (ours, theirs) in sorted(scores.wgrads.items(), key=lambda item: -item[1][0])
            ],
        }


def abridged(row: dict[str, Any]) -> dict[str, Any]:
    """Totals over the operands and the weight gradients, and the worst three of each."""
    operands, wgrads = row["operands"], row["wgrads"]
    return row | {
        "operands": operands[:3],
        "operand_count": len(operands),
        "proven_count": sum(each["scale"] == "proven" for each in operands),
        "over_half_a_db_short": sum(each["db"] < each["row_db"] - 0.5 for each in operands),
        "wgrads": wgrads[:3],
        "wgrad_error_mean": statistics.mean(each["error"] for each in wgrads),
        "wgrad_yardstick_mean": statistics.mean(each["yardstick"] for each in wgrads),
    }


def summary(row: dict[str, Any], yardstick: dict[str, Any]) -> str:
    text = f"{row['model']} {row['setting']}: KL {row['kl']:.4f} ({row['kl'] / yardstick['kl']:.2f}x the yardstick's)"
    text += f", gradient cosine {row['cosine_mean']:.3f} (least {row['cosine_least']:.3f})"
    if "operands" in row:
        worst = row["operands"][0]
        text += f", {row['converted']} of {row['linears']} linears, worst operand {worst['module']} {worst['operand']}"
        text += f" {worst['db'] - worst['row_db']:+.2f} dB"
        text += f", weight gradients err by {row['wgrad_error_mean']:.1%} (most {row['wgrads'][0]['error']:.1%})"
    return text


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face names or folders")
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument(
        "--windows", type=int, default=8, choices=range(1, 17), metavar="1..16", help=f"of {LENGTH} tokens"
    )
    parser.add_argument("--out", type=Path, default=Path("bench/results/accuracy.json"))
    chosen = parser.parse_args(arguments)
    run = results.describe_run([], tiny=False)
    run |= {"command": shlex.join(["python", "-m", "bench.accuracy", *arguments]), "tokens": chosen.windows * LENGTH}
    chosen.out.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    for name in chosen.models:
        subject = Subject(name, chosen.windows)
        yardstick = subject.yardstick()
        for setting in (None, *chosen.settings):
            rows.append(abridged(subject.measure(setting)) if setting else yardstick)
            print(summary(rows[-1], yardstick), flush=True)
            results.write(chosen.out, run, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
