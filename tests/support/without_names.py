"""A program that imports the package once for each private torch name, with that name gone, and trains a step.

It prints, by name, the warnings, the error, and whether FP8 ran. Each trial is a fork, since torch is slow to load.
"""

import importlib
import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch._functorch._aot_autograd.utils import make_boxed_func

# Inductor's own configuration is left out: without it there is no Inductor to fall back on.
NAMES = {
    "torch._dispatch.python": ["enable_python_dispatcher"],
    "torch._dynamo.eval_frame": ["cached_backends"],
    "torch._dynamo.exc": ["RestartAnalysis", "SkipFrame"],
    "torch._dynamo.utils": ["counters"],
    "torch._guards": ["detect_fake_mode"],
    "torch._inductor.compile_fx": ["compile_fx"],
    "torch._inductor.cudagraph_trees": ["reset_cudagraph_trees"],
    "torch._inductor.custom_graph_pass": ["CustomGraphPass"],
    "torch._inductor.decomposition": ["select_decomp_table"],
    "torch._inductor.pattern_matcher": ["stable_topological_sort"],
    "torch._inductor.runtime.cache_dir_utils": ["cache_dir"],
    "torch.fx.experimental.symbolic_shapes": ["statically_known_true"],
    "torch.utils._sympy.functions": ["FloorDiv"],
}


def gradient(function, x):
    return torch.autograd.grad(function(x).sin().sum(), x)[0]


def trial(module, name):
    torch.set_num_threads(1)  # Torch makes its pool again after a fork, and aborts if two threads do so at once.
    home = vars(importlib.import_module(module))
    with mock.patch.dict(home):
        del home[name]
        import fp8_inductor.backend
    from tests.support.running import through_reference

    model, x = torch.nn.Linear(64, 64), torch.randn(40, 64, requires_grad=True)
    with through_reference() as graphs, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        got, want = gradient(torch.compile(model, backend=fp8_inductor.backend.backend), x), gradient(model, x)
    said = [text for each in said if "fp8_inductor" in (text := str(each.message)) and "emulated" not in text]
    return said, float((got - want).norm() / want.norm()), graphs.fp8_matmuls > 0


def main():
    def warm_up(module, inputs):
        return torch._inductor.compile_fx.compile_fx(module, inputs, lambda half, *_, **__: make_boxed_func(half))

    torch.set_num_threads(1)
    torch._functorch.config.enable_autograd_cache = False
    with torch.no_grad():  # autograd's threads do not survive a fork
        torch.compile(torch.nn.Linear(8, 8), backend=warm_up)(torch.ones(2, 8))
    outcomes = {}
    for module, names in NAMES.items():
        for name in names:
            # Unlike a `Pool`, it raises if its process dies, and it forks from this thread.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
                outcomes[name] = fork.submit(trial, module, name).result()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
