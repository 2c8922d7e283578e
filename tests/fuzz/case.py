"""A fuzzed module as plain source, and the smaller modules that may show the same fault."""

import re
from dataclasses import dataclass, field, replace

import torch
import torch._inductor.inductor_prims  # defines prims.fma
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_inductor
from tests.support import rotary
from tests.support.blocks import store_in_blocks

_NAME = re.compile(r"\b[a-z]+\d+\b")


def _indented(lines, depth):
    return [" " * 4 * depth + line for text in lines for line in text.splitlines()]


@dataclass(frozen=True)
class Case:
    """Each name is a word and a number, such as `v3`, and is defined in one of the first three tables."""

    parts: dict = field(default_factory=dict)  # lines of `__init__`
    inputs: dict = field(default_factory=dict)  # expressions, in which `n` is the size that may change
    values: dict = field(default_factory=dict)  # expressions of `forward`, in order
    updates: dict = field(default_factory=dict)  # by buffer or input: the line that changes it in place
    outputs: tuple = ()
    sizes: tuple = (0,)  # `n` in each call
    dynamic: bool = False  # whether all sizes are symbols, or only an `n` that changes
    dtype: str = "float32"
    autocast: str = ""
    training: bool = True
    options: dict = field(default_factory=dict)

    def pruned(self):
        """Without what no output needs."""
        live, pending = set(), list(self.outputs)
        while pending:
            if (name := pending.pop()) not in live:
                live.add(name)
                pending += _NAME.findall(f"{self.values.get(name)} {self.updates.get(name)}")
        tables = {key: getattr(self, key) for key in ("parts", "inputs", "values", "updates")}
        options = dict(self.options)
        if bounds := {name: bound for name, bound in options.pop("fp8.bounds", {}).items() if name in live}:
            options["fp8.bounds"] = bounds
        kept = {key: {name: text for name, text in table.items() if name in live} for key, table in tables.items()}
        return replace(self, **kept, options=options)

    @property
    def source(self):
        body = [f"{name} = {text}" for name, text in self.values.items()]
        lines = [
            "class Model(nn.Module):",
            "    def __init__(self):",
            *_indented(["super().__init__()", *self.parts.values()], 2),
            "",
            f"    def forward({', '.join(['self', *self.inputs])}):",
            *_indented([*body, *self.updates.values(), f"return [{', '.join(self.outputs)}]"], 2),
            "",
            "def inputs(n):",
            f"    return [{', '.join(self.inputs.values())}]",
            "",
        ]
        settings = ("sizes", "dynamic", "dtype", "autocast", "training", "options")
        return "\n".join([*lines, f"settings = { {key: getattr(self, key) for key in settings} }", ""])

    def smaller(self):
        """Cases that each lack one thing, the larger cuts first. Some are not valid, and eager mode refuses those."""
        for name in self.values:
            if self.outputs != (name,):
                yield replace(self, outputs=(name,)).pruned()
        plain = Case()
        for key in ("training", "dynamic", "dtype", "autocast"):
            wanted = key != "training" and getattr(plain, key)
            if getattr(self, key) != wanted:
                yield replace(self, **{key: wanted})
        if len(self.sizes) > 1:
            yield replace(self, sizes=self.sizes[:1])
        for name, text in reversed(self.values.items()):
            bounded = name in " ".join(self.values[each] for each in self.values if self._has_bound(each))
            for operand in dict.fromkeys(_NAME.findall(text)):
                if operand != text and not bounded and (operand in self.values or operand in self.inputs):
                    yield replace(self, values={**self.values, name: operand}).pruned()
        for table in ("updates", "options"):
            for key in getattr(self, table):
                rest = {name: held for name, held in getattr(self, table).items() if name != key}
                yield replace(self, **{table: rest}).pruned()

    def _has_bound(self, name):
        """A given bound holds only while its linear's input stays as it is."""
        return any(each in self.options.get("fp8.bounds", {}) for each in _NAME.findall(self.values[name]))


def load(source):
    """The names that a case's source defines."""
    scope = {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint, "rotary": rotary, "__name__": __name__}
    scope |= {"quantize_weights": fp8_inductor.quantize_weights, "store_in_blocks": store_in_blocks}
    exec(source, scope)
    return scope
