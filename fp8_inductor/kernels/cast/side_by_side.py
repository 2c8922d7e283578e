"""Independent row or tile programs in one launch. Each keeps its own code, and gets a stretch of the grid.

def fp8_tiles(in0, out1, in2, out3):
    if (0 <= tl.program_id(0)) & (tl.program_id(0) < 4096):
        part_1f0c(in0, out1, 64, 64)
    if (4096 <= tl.program_id(0)) & (tl.program_id(0) < 5120):
        part_9ab2(in2, out3, 64, 64)
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fp8_inductor.kernels.codegen.functions import name_of
from fp8_inductor.kernels.codegen.program import Extent, LaunchConfig, Launcher
from fp8_inductor.kernels.codegen.signature import Signature


class Part(NamedTuple):
    run: Callable[..., list[Any]]  # takes inputs, a launcher, and as `first` the number of its first program
    inputs: int


class _Collector:
    """Stands in for a launcher, and keeps the parts' launches as calls in one kernel."""

    def __init__(self, launcher: Launcher) -> None:
        self._signature = Signature(launcher)
        self._body: list[str] = []
        self.programs: Extent = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._signature.launcher, name)

    def launch(self, source: str, arguments: dict[str, Any], configs: Sequence[LaunchConfig]) -> None:
        (self._config,), self._name, signature = configs, name_of(source), self._signature
        # Some versions of Inductor put all kernels in one module, so a function is named for its text.
        function = f"part_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        signature.preamble.append(source.replace(f"def {self._name}(", f"@triton.jit\ndef {function}("))
        given = [
            signature.extent(held) if name.startswith("size") else signature.argument(name.rstrip("_0123456789"), held)
            for name, held in arguments.items()
        ]
        start, self.programs = self.programs, self.programs + self._config.grid[0]
        first, stop = signature.extent(start), signature.extent(self.programs)
        self._body.append(f"if ({first} <= tl.program_id(0)) & (tl.program_id(0) < {stop}):")
        self._body.append(f"    {function}({', '.join([*given, *map(str, self._config.constants.values())])})")

    def finish(self) -> None:
        self._signature.launch(self._name, self._body, [replace(self._config, constants={}, grid=(self.programs,))])


def run(parts: Sequence[Part], inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    """The parts' results, one after another like their inputs. Each makes one launch, and all get the last's warps."""
    collector, rest, results = _Collector(launcher), iter(inputs), []
    for part in parts:
        results += part.run([*itertools.islice(rest, part.inputs)], collector, first=collector.programs)
    collector.finish()
    return results
