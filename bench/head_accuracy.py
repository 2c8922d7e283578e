"""The head's gradients on pretrained language models, against fp32, with FP8 emulated on the CPU.

    python -m bench.head_accuracy --windows 1 4

A word is *absent* if it is no token's target. Its row of the weight gradient is tiny, so the whole gradient's error
says nothing about it, yet Adam gives it a step as large as any other's. "e4m3" is the gradient cast as any linear's is.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fp8_inductor
from bench.accuracy import LENGTH, MODELS, english
from tests.support.cases import row_errors
from tests.support.running import through_reference
from tests.support.yardstick import error, rounded

SETTINGS: dict[str, dict[str, Any]] = {"proven": {}, "measured": {"fp8.scaling": "rowwise"}}


class Subject(nn.Module):
    """A pretrained head, with the hidden states and the targets of some windows of prose."""

    def __init__(self, name: str, windows: int) -> None:
        super().__init__()
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(english(), verbose=False).input_ids)
        if not 0 < windows * LENGTH < len(tokens):
            raise ValueError(f"The text has {(len(tokens) - 1) // LENGTH} windows of {LENGTH} tokens, not {windows}.")
        with torch.no_grad():
            hidden = model.base_model(tokens[: windows * LENGTH].view(windows, LENGTH), use_cache=False)[0]
        self.lm_head, self.hidden = model.lm_head, hidden.flatten(0, 1).requires_grad_()
        self.targets = tokens[1 : windows * LENGTH + 1]
        self.exact = self._step(self)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.lm_head(hidden), targets)

    def _step(self, function: Any) -> tuple[Tensor, ...]:
        loss = function(self.hidden, self.targets)
        return loss.detach(), *torch.autograd.grad(loss, [self.hidden, self.lm_head.weight])

    def _score(self, loss: Tensor, dx: Tensor, dw: Tensor) -> dict[str, float]:
        true_loss, true_dx, true_dw = self.exact
        absent = row_errors(dw, true_dw)[torch.ones(len(dw), dtype=torch.bool).index_fill(0, self.targets, False)]
        return {
            "loss": error(loss, true_loss),
            "input_grad": error(dx, true_dx),
            "weight_grad": error(dw, true_dw),
            "absent_median": float(absent.nanmedian()),
            "absent_p99": float(absent.nanquantile(0.99)),
        }

    def measure(self, setting: str) -> dict[str, float]:
        torch.compiler.reset()
        with through_reference() as graphs:
            found = self._step(torch.compile(self, backend="fp8", options={"fp8.strict": True, **SETTINGS[setting]}))
        if graphs.fp8_matmuls != 2:
            raise RuntimeError(f"The head's backward does not run in FP8:\n{fp8_inductor.report()}")
        return self._score(*found)

    def as_a_linear(self) -> dict[str, float]:
        logits = self.lm_head(self.hidden)
        (grad,) = torch.autograd.grad(loss := F.cross_entropy(logits, self.targets), logits)
        grad, x, w = rounded(grad, -1), rounded(self.hidden.detach(), -1), rounded(self.lm_head.weight.detach(), 0)
        return self._score(loss.detach(), grad @ w, grad.T @ x)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.head_accuracy", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--windows", nargs="+", type=int, default=[1], help=f"batch sizes, in {LENGTH} tokens")
    args = parser.parse_args(arguments)
    for name in args.models:
        for windows in args.windows:
            subject = Subject(name, windows)
            scores = {setting: subject.measure(setting) for setting in SETTINGS} | {"e4m3": subject.as_a_linear()}
            for setting, errors in scores.items():
                figures = "  ".join(f"{key} {value:.2%}" for key, value in errors.items())
                print(f"{name}  {windows * LENGTH} tokens  {setting:9}{figures}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
