"""A model from the user's own code: `file.py:factory` or `module:factory`."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8_inductor.cli.errors import Failure, failing_as
from fp8_inductor.inspect.replica import Call


class _CudaStandIn(TorchFunctionMode):
    """Sends what is meant for a GPU to another device, so that a training script's factory works on a laptop."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)

    def _moved(self, held: Any) -> Any:
        is_cuda = isinstance(held, str | torch.device) and str(held).partition(":")[0] == "cuda"
        return self._device if is_cuda else held

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self._device)
        named = {key: self._moved(held) if key == "device" else held for key, held in (kwargs or {}).items()}
        return func(*(map(self._moved, args) if func is Tensor.to else args), **named)


def _without_gpu() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if torch.cuda.is_available() else _CudaStandIn("cpu")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise Failure(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` would
    # Dynamo finds a function's globals by importing its module, so the module needs a name that is free.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"_factory_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(name: str) -> Callable[[], Any]:
    place, _, attribute = name.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))
    arguments, sys.argv = sys.argv, [place]  # A script that parses its arguments must not see ours.
    try:
        with failing_as(f"Cannot import {place}"), _without_gpu():
            is_file = place.endswith(".py")
            module = _import_file(Path(place).expanduser()) if is_file else importlib.import_module(place)
    finally:
        sys.argv = arguments
    try:
        factory = functools.reduce(getattr, attribute.removesuffix("()").split("."), module)
    except AttributeError as error:
        nearest = difflib.get_close_matches(attribute, [key for key, held in vars(module).items() if callable(held)])
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise Failure(f"{place} has no {attribute!r}.{hint}") from error
    if not callable(factory) or isinstance(factory, nn.Module):
        raise Failure(f"{name} must be a function that returns (model, example_args), not a {type(factory).__name__}.")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise Failure(f"{name} must take no arguments: {error}.") from error
    return factory


def _as_call(name: str, made: Any) -> Call:
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        got = f"{len(made)} values" if isinstance(made, tuple | list) else type(made).__name__
        raise Failure(f"{name} must return (model, example_args), not {got}.")
    model, args, kwargs = (made[0], (), made[1]) if isinstance(made[1], Mapping) else (*made, None)[:3]
    try:
        return Call.of(model, args, kwargs)
    except TypeError as error:
        raise Failure(f"{name} must return (model, example_args): {error}") from error


def build(name: str, factory: Callable[[], Any], real: bool) -> Call:
    """Without `real`, the factory is first tried on the meta device, where its weights take no memory."""
    if not real:
        # It may fail there for many good reasons, such as loading a checkpoint. The second try has the last word.
        with contextlib.suppress(Exception, SystemExit), torch.device("meta"), _CudaStandIn("meta"):
            call = _as_call(name, factory())
            if call.owner is not None:  # A function's tensors are out of reach, and would stay on the meta device.
                return call
    with failing_as(f"{name} failed"), _without_gpu():
        return _as_call(name, factory())
