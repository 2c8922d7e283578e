"""Puts our stages into Inductor's config, behind any passes of the user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from fp8_inductor.internals import CustomGraphPass, functorch_config, inductor_config

_HOOKS = ("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass")


class Hook(CustomGraphPass):
    """Runs the user's own passes for a hook, if any, and then ours."""

    def __init__(self, ours: Callable[[fx.Graph], None], key: str, theirs: Any) -> None:
        self._ours, self._key = ours, key
        self._theirs = [] if theirs is None else list(theirs) if isinstance(theirs, list | tuple) else [theirs]

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self._theirs, self._ours):
            run(graph)

    def uuid(self) -> Any:
        keys = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self._theirs]
        return None if None in keys else (self._key, *keys)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hook:
        return self  # Inductor copies its config, and there is one record to fill

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self._key,)  # where the config is pickled, as for a cache key, the key stands for the pass


def install(key: str, inductor: dict[str, Any], *stages: Callable[[fx.Graph], None]) -> dict[str, Any]:
    """`inductor`, the user's patches for Inductor's config, with a stage in each hook."""
    theirs = [inductor.get(name, getattr(inductor_config, name)) for name in _HOOKS]
    return inductor | {name: Hook(run, key, own) for name, run, own in zip(_HOOKS, stages, theirs, strict=True)}


def autograd_settings(observed: bool) -> Any:
    """The context in which to call Inductor."""
    # The partitioner takes an op that it does not know for a free one, unless it is told otherwise.
    settings = {"is_non_builtin_to_include": True} if hasattr(functorch_config, "is_non_builtin_to_include") else {}
    # A hit in AOTAutograd's cache would skip the passes, and show an observer nothing. Generated code is still cached.
    return functorch_config.patch(settings | ({"enable_autograd_cache": False} if observed else {}))
