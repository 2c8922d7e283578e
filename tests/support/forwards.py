"""One model's forward in each way that it can be asked for, and what its kernels compute."""

import copy
import hashlib

import torch

from fp8_inductor.kernels.codegen.program import Program, Value


def in_each_mode(model, compile, x, *args, **kwargs):
    """The outputs of a model in training, without gradients, and as a frozen copy with and without them."""
    frozen = copy.deepcopy(model).requires_grad_(False)
    modes = {
        "training": (model, True),
        "no_grad": (model, False),
        "frozen": (frozen, False),
        "frozen, with an input gradient": (frozen, True),
    }
    outputs = {}
    for name, (module, with_gradients) in modes.items():
        with torch.set_grad_enabled(with_gradients):
            outputs[name] = compile(module)(x.detach().requires_grad_(with_gradients), *args, **kwargs).detach()
    return outputs


def _formula(value: Value, known: dict) -> str:
    if value not in known:
        detail = None if value.op in ("load", "dot") else value.detail
        parts = value.op, value.dtype, value.rows, value.columns, detail, [_formula(arg, known) for arg in value.args]
        known[value] = hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
    return known[value]


def programs_of(nodes):
    """The generated programs that some nodes launch."""
    held = [each for node in nodes for each in getattr(getattr(node.target, "kernel", None), "args", ())]
    held += [part.run.args[0] for parts in held if isinstance(parts, list) for part in parts]
    return [each for each in held if isinstance(each, Program)]


def formulas(graph):
    """The width, the dtype and a digest of the arithmetic of each whole tensor that a lowered graph writes."""
    programs = programs_of(graph.nodes)
    outputs = [(program.width, out) for program in programs for out in program.outputs if out.kind == "full"]
    return sorted((width, str(out.dtype), _formula(out.value, {})) for width, out in outputs)
