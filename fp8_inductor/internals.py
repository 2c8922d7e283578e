"""The private torch names that the package uses, each looked up when it is first asked for.

A name that this torch lacks is no import error. It fails where it is used, and there a fallback is at hand.
The names for Inductor's lowering are in `kernels.inductor`, which as a whole has a fallback.
"""

import importlib
import tempfile
from collections import Counter, defaultdict
from typing import Any, NoReturn

import torch

# By module. `ours=theirs` renames.
_NAMES = {
    "torch._C": "dispatch_modes=_len_torch_dispatch_stack functorch_is_active=_are_functorch_transforms_active",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo": "register_backend dynamo_config=config pgo",
    "torch._dynamo.convert_frame": "input_codes",
    "torch._dynamo.eval_frame": "cached_backends OptimizedModule reset_code cache_entries=_debug_get_cache_entry_list",
    "torch._dynamo.exc": "RestartAnalysis SkipFrame",
    "torch._dynamo.utils": "counters allowing_side_effects=_disable_side_effect_safety_checks_for_current_subtracer",
    "torch._functorch": "functorch_config=config",
    "torch._guards": "detect_fake_mode",
    "torch._inductor": "inductor_config=config list_mode_options",
    "torch._inductor.compile_fx": "compile_fx compile_fx_inner",
    "torch._inductor.cudagraph_trees": "reset_cudagraph_trees",
    "torch._inductor.custom_graph_pass": "CustomGraphPass",
    "torch._inductor.decomposition": "select_decomp_table",
    "torch._inductor.pattern_matcher": "stable_topological_sort",
    "torch._inductor.runtime.cache_dir_utils": "cache_dir",
    "torch._subclasses.fake_tensor": "FakeTensorMode DataDependentOutputException DynamicOutputShapeException "
    "UnsupportedOperatorException FakeTensor",
    "torch.fx.experimental.symbolic_shapes": "statically_known_true",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._sympy.functions": "FloorDiv",
}
HOMES = {
    name.partition("=")[0]: (module, name.rpartition("=")[2])
    for module, names in _NAMES.items()
    for name in names.split()
}


class _NeverRaised(Exception):
    pass


# Without these, FP8 still runs: at worst, a compile is not cached or the report lacks a note.
_SUBSTITUTES: dict[str, Any] = {
    "cached_backends": {},
    "dispatch_modes": lambda: True,
    "functorch_is_active": lambda: True,
    "counters": defaultdict(Counter),
    "allowing_side_effects": lambda function, *args: function(*args),
    "reset_cudagraph_trees": lambda: None,
    "cache_dir": tempfile.gettempdir,
    "CustomGraphPass": type("CustomGraphPass", (), {}),
    "TorchDispatchMode": type("TorchDispatchMode", (), {}),
    "RestartAnalysis": _NeverRaised,
    "SkipFrame": _NeverRaised,
}
substituted: list[str] = []


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"torch {torch.__version__} has no {self._path}")

    def __getattr__(self, name: str) -> NoReturn:
        self()


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, own_name = HOMES[name]
    try:
        found = getattr(importlib.__import__(module, fromlist=[own_name]), own_name)
    except (ImportError, AttributeError):
        found = _SUBSTITUTES.get(name, _Missing(f"{module}.{own_name}"))
        substituted.extend([f"{module}.{own_name}"] if name in _SUBSTITUTES else [])
    globals()[name] = found
    return found
