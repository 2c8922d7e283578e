"""From a model's name on the command line to a call of it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.cli import examples, factories, hub
from fp8_inductor.cli.errors import Failure, failing_as
from fp8_inductor.cli.request import Request
from fp8_inductor.inspect.replica import Call
from fp8_inductor.stored import quantize_weights

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PLAN_SIZES = (4, 2048)  # a batch that fills a GPU
_AUDIT_SIZES = (1, 256)  # one that a CPU runs in seconds


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class Source:
    """Where a model comes from. It can be built more than once: without weights, and then with them."""

    def __init__(self, request: Request, auditing: bool = False) -> None:
        self._request, self.notes = request, list[str]()
        batch, seq = _AUDIT_SIZES if auditing else _PLAN_SIZES
        self._sizes = (request.batch or batch, request.seq or seq)
        self._factory: Callable[[], Any] | None = None
        name = request.model
        if name.endswith(".py") and Path(name).is_file():
            raise Failure(f"Name the function that returns (model, example_args) too: {name}:FACTORY")
        if name.endswith(".py"):
            raise Failure(f"There is no file {name}.")
        if re.fullmatch(r".+:[\w.]*(\(\))?", name) and not Path(name).exists():
            flags = {"--batch": request.batch, "--seq": request.seq, "--dtype": request.dtype, "--text": request.text}
            if unused := [flag for flag, given in flags.items() if given]:
                raise Failure(f"{unused[0]} does not apply to a factory, which makes its own model and arguments.")
            self._factory = factories.find(name)
        elif name in examples.PLAIN and request.text:
            raise Failure("--text needs a transformers model, for its tokenizer.")
        elif re.fullmatch(r"example[^/]*", name) and name not in examples.NAMES and not Path(name).exists():
            raise Failure(f"There is no example called {name}. There are: {', '.join(examples.NAMES)}.")
        elif name.startswith((".", "/", "~")) and not Path(name).expanduser().exists():
            raise Failure(f"There is no file or folder {name}.")

    @property
    def is_factory(self) -> bool:
        return self._factory is not None

    def build(self, real: bool) -> Call:
        request = self._request
        torch.manual_seed(0)
        if self._factory:
            call = factories.build(request.model, self._factory, real)
        else:
            call = self._named(DTYPES[request.dtype or "bf16"], real)
        if request.stored:
            if call.owner is None:
                raise Failure("--stored needs a torch.nn.Module, and the factory returned a function.")
            with failing_as("Cannot store the weights"):
                quantize_weights(call.owner)
        return call

    def _named(self, dtype: torch.dtype, real: bool) -> Call:
        request, where = self._request, device() if real else "meta"

        def placed(held: Any) -> Any:
            if not isinstance(held, Tensor):
                return held
            moved = held.detach().to(where, dtype if held.is_floating_point() else held.dtype)
            return moved.requires_grad_(held.requires_grad)

        if request.model in examples.PLAIN:
            with torch.device(where):
                model, args = examples.PLAIN[request.model](*self._sizes)
            return Call(model.to(dtype).train(request.train), tuple(map(placed, args)), {})
        call = hub.load(request, self._sizes, dtype, real, self.notes)
        assert call.owner is not None
        return Call(call.owner.to(where), (), {key: placed(held) for key, held in call.kwargs.items()})
