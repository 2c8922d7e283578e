"""The kernel that a launcher sees: a flat list of tensors and sizes, and the lines that use them.

A fixed algorithm takes its tensors in tuples, which Inductor cannot pass. `launch_fixed` writes the one line between.
"""

from collections.abc import Sequence
from typing import Any

import sympy

from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher, is_static
from fp8_inductor.kernels.formats import FP8


def indent(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


class Signature:
    """A kernel writes the arguments whose names start with "out", and no others."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.arguments: dict[str, Any] = {}
        self.preamble: list[str] = []  # the lines before the kernel's own

    def argument(self, stem: str, held: Any) -> str:
        name = f"{stem}{len(self.arguments)}"
        self.arguments[name] = held
        return name

    def extent(self, size: Extent) -> str:
        if is_static(size):
            return str(size)
        known = [name for name, held in self.arguments.items() if name.startswith("size") and held == size]
        return known[0] if known else self.argument("size", size)

    def spell(self, held: Any, stem: str = "in") -> str:
        """Tensors and dynamic sizes become arguments, and a string is code already."""
        if isinstance(held, list | tuple):
            return f"({''.join(self.spell(each, stem) + ', ' for each in held).rstrip()})"
        if isinstance(held, sympy.Expr):
            return self.extent(held)
        if held is None or isinstance(held, str | int | float):
            return str(held)
        name = self.argument(stem, held)
        # A stored weight's buffer is uint8.
        return f"{name}.to(tl.pointer_type({TRITON_TYPES[held.dtype]}))" if held.dtype in FP8 else name

    def call(self, function: Any, *args: Any) -> str:
        """The text that calls one of the package's `@triton.jit` functions."""
        if (line := f"from {function.fn.__module__} import {function.fn.__name__}") not in self.preamble:
            self.preamble.insert(0, line)
        return f"{function.fn.__name__}({', '.join(map(self.spell, args))})"

    def launch(self, name: str, body: Sequence[str], configs: Sequence[LaunchConfig]) -> None:
        parameters = [*self.arguments, *(f"{constant}: tl.constexpr" for constant in configs[0].constants)]
        source = "\n".join([*self.preamble, f"def {name}({', '.join(parameters)}):", *indent(body)]) + "\n"
        self.launcher.launch(source, self.arguments, configs)


def launch_fixed(name: str, function: Any, launcher: Launcher, config: LaunchConfig, out: Any, *args: Any) -> None:
    """Launches `function(out, *args, *config.constants)`, which writes the tensors in `out`."""
    signature = Signature(launcher)
    signature.launch(name, [signature.call(function, signature.spell(out, "out"), *args, *config.constants)], [config])
