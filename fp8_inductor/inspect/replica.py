"""A call of the user's model that leaves no mark on the model, its arguments or the compiler."""

from __future__ import annotations

import contextlib
import copy
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8_inductor.internals import (
    OptimizedModule,
    cache_entries,
    dynamo_config,
    input_codes,
    pgo,
    reset_code,
    tree_leaves,
)

Convert = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Call:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Any) -> Call:
        if not callable(model):
            raise TypeError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}.")
        if not isinstance(args, Tensor | tuple | list):
            hint = " Pass keyword arguments as kwargs." if isinstance(args, Mapping) else ""
            raise TypeError(f"args must be a tuple of the model's arguments, not {type(args).__name__}.{hint}")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
        return cls(model, (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))

    @property
    def owner(self) -> nn.Module | None:
        """The module that is called, or whose method is."""
        held = getattr(self.model, "__self__", self.model)
        return held if isinstance(held, nn.Module) else None

    def tensors(self) -> list[Tensor]:
        state = [*self.owner.parameters(), *self.owner.buffers()] if self.owner is not None else []
        return [*state, *(leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor))]

    def replica(self, convert: Convert) -> Call:
        """The same call on a copy of the model and the arguments, in which `convert` has made each tensor."""
        copier = _Copier(convert)
        for tensor in self.tensors():
            copier.tensor(tensor)
        if self.owner is not None:
            copier.modules(self.owner)
        return Call(*copier.any((self.model, self.args, self.kwargs)))

    def run(self, backend: Callable[..., Any], train: bool) -> Any:
        with torch.set_grad_enabled(train):
            return torch.compile(self.model, backend=backend)(*self.args, **self.kwargs)


def boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """As AOTAutograd calls a compiled graph: with one list of arguments, which the call takes over."""

    def call(args: list[Any]) -> Any:
        return function(*[args.pop(0) for _ in range(len(args))])

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def shared(tensor: Tensor) -> Tensor:
    """Weights are large, and a forward does not write to them. It may write to anything else."""
    is_weight = isinstance(tensor, nn.Parameter) or tensor.itemsize == 1 < tensor.dim()
    return tensor.detach() if is_weight else tensor.detach().clone()


class _Copier(TorchFunctionMode):
    def __init__(self, convert: Convert) -> None:
        super().__init__()
        self._convert = convert
        self._memo: dict[int, Any] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})

    def tensor(self, original: Tensor) -> Tensor:
        if id(original) not in self._memo:
            made = self._convert(original).requires_grad_(original.requires_grad)
            made = nn.Parameter(made, original.requires_grad) if isinstance(original, nn.Parameter) else made
            # These hold what mark_dynamic and its relatives said.
            vars(made).update({key: held for key, held in vars(original).items() if key.startswith("_dynamo_")})
            self._memo[id(original)] = made
        return self._memo[id(original)]  # type: ignore[no-any-return]

    def modules(self, root: nn.Module) -> None:
        """Whatever was compiled already is copied uncompiled."""
        plain = [module for module in root.modules() if not isinstance(module, OptimizedModule)]
        self._memo.update({id(module): object.__new__(type(module)) for module in plain})
        for module in reversed(list(root.modules())):
            if isinstance(module, OptimizedModule):
                self._memo[id(module)] = self._memo[id(module._orig_mod)]
        for module in plain:
            state = {key: self.any(held) for key, held in vars(module).items() if key != "_compiled_call_impl"}
            if getattr(state.get("forward"), "__func__", None) is type(module).forward:
                del state["forward"]  # all that is left of `module.forward = torch.compile(module.forward)`
            vars(self._memo[id(module)]).update(state)

    def any(self, held: Any) -> Any:
        while isinstance(held, types.FunctionType) and hasattr(held, "_torchdynamo_orig_callable"):
            held = held._torchdynamo_orig_callable
        if type(held) is tuple:
            return tuple(map(self.any, held))
        known = len(self._memo)
        try:
            with self:
                return copy.deepcopy(held, self._memo)
        except Exception:  # A lock or a process group cannot be copied, and need not be.
            for half_made in list(itertools.islice(self._memo, known, None)):
                if half_made != id(self._memo) and not isinstance(self._memo[half_made], Tensor):
                    del self._memo[half_made]
            return {key: self.any(each) for key, each in held.items()} if type(held) is dict else held


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Dynamo remembers sizes and counts compiles for each function. A tool's compiles must not count."""

    def codes() -> list[types.CodeType]:
        return [code for reference in input_codes.seen if (code := reference()) is not None]

    busy = {code: count for code in codes() if (count := len(cache_entries(code)))}
    remembered, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        limit = dynamo_config.recompile_limit + max(busy.values(), default=0)
        with dynamo_config.patch(recompile_limit=limit, suppress_errors=False), torch.random.fork_rng(devices):
            yield
    finally:
        pgo._CODE_STATE = remembered
        for code in codes():
            if code not in busy:
                reset_code(code)
