"""The matmul kernels, what each one needs, and the choice among those that take a matmul as it stands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fp8_inductor.kernels.cards.targets import Target
from fp8_inductor.kernels.cards.tuning import DEEPEST_EPILOGUE, FEW_TOKENS, PROMOTING_TILE, Shape, Tile, best_entry


@dataclass(frozen=True)
class Problem:
    shape: Shape  # M, N and K in the example
    fast: bool = True
    batched: bool = False
    static: bool = True  # N and K are the same in every call
    blocks: bool = False  # a weight has a scale for each 128 x 128 block


@dataclass(frozen=True)
class Picker:
    """The options that bear on the choice of kernel."""

    backend: str = "auto"
    swizzles: tuple[int, ...] = ()
    table: str | None = None
    own_kernels: bool = True  # beside the template
    autotunes: bool = False

    def streaming(self, problem: Problem, target: Target) -> KernelChoice | None:
        """The kernel for few tokens, if it is the one for these matmuls of one input taken together."""
        if STREAMING.refusal(problem, target, self):
            return None
        entry = best_entry(problem.shape, self.table, streaming=True)
        return KernelChoice(STREAMING, entry.tile) if self.backend == "triton" or not entry.library else None

    def alone(self, problem: Problem, target: Target) -> KernelChoice:
        """For a matmul with nothing fused into it."""
        if problem.blocks:
            return KernelChoice(BLOCK_SCALED)
        if TEMPLATE.refusal(problem, target, self):
            return KernelChoice(LIBRARY)
        # Only `torch._scaled_mm` promotes its sums at speed, and only the template takes a batch in one launch.
        entry = best_entry(problem.shape, self.table, streaming=False) if problem.fast else None
        tile = entry.tile if entry else PROMOTING_TILE
        tile = replace(tile, swizzle=self.swizzles[0]) if self.swizzles else tile
        if entry and self.autotunes:
            return KernelChoice(AUTOTUNED, tile if self.swizzles else None)
        wanted = self.backend == "triton" or problem.batched or (entry and (self.swizzles or not entry.library))
        return KernelChoice(TEMPLATE, tile) if wanted else KernelChoice(LIBRARY)


# No target is the CPU's emulation, which plans as for a Hopper card and at any size.
_NEEDS: dict[str, Callable[[Problem, Target | None, Picker], bool]] = {
    "a Hopper GPU": lambda _, target, __: target is None or target.is_hopper,
    "Triton": lambda _, __, picker: picker.backend != "library",
    "our own kernels": lambda _, __, picker: picker.own_kernels,
    "its own swizzle": lambda _, __, picker: not picker.swizzles,
    "a free choice of kernel": lambda _, __, picker: picker.backend == "auto" and not picker.swizzles,
    "fast accumulation": lambda problem, _, __: problem.fast,
    "a single matrix": lambda problem, _, __: not problem.batched,
    "fixed widths": lambda problem, _, __: problem.static,
    "row or tensor scales": lambda problem, _, __: not problem.blocks,
    "few tokens": lambda problem, _, __: problem.shape[0] <= FEW_TOKENS,
    "many tokens": lambda problem, target, _: target is None or problem.shape[0] > FEW_TOKENS,
    "a short sum": lambda problem, _, __: problem.shape[2] <= DEEPEST_EPILOGUE,
}
_TRITON = ("a Hopper GPU", "Triton", "row or tensor scales")
_GENERATED = (*_TRITON, "our own kernels", "fast accumulation", "a single matrix", "fixed widths")


@dataclass(frozen=True)
class Kernel:
    name: str  # in the report
    needs: tuple[str, ...] = ()

    def refusal(self, problem: Problem, target: Target | None, picker: Picker) -> str:
        return next((f"it needs {need}" for need in self.needs if not _NEEDS[need](problem, target, picker)), "")


LIBRARY = Kernel("library")
GROUPED = Kernel("library, grouped", ("a Hopper GPU",))
OWN_GROUPED = Kernel("triton {tile}, grouped", (*_TRITON, "our own kernels"))
BLOCK_SCALED = Kernel("library, block scales", ("a Hopper GPU",))
TEMPLATE = Kernel("triton {tile}", _TRITON)
AUTOTUNED = Kernel("autotuned", TEMPLATE.needs)  # the template's tiles, and with a free choice the library too
STREAMING = Kernel("streaming {tile}", (*_GENERATED, "its own swizzle", "few tokens"))
SUMMED = Kernel("triton {tile}", (*_GENERATED, "its own swizzle", "many tokens"))
WRITES_FP8 = Kernel("triton, writes FP8", (*_GENERATED, "many tokens"))
EPILOGUE = Kernel("triton, with epilogue", (*WRITES_FP8.needs, "a free choice of kernel", "a short sum"))


@dataclass(frozen=True)
class KernelChoice:
    kernel: Kernel
    tile: Tile | None = None

    @property
    def swizzle(self) -> int | None:
        return self.tile.swizzle if self.tile else None

    def __str__(self) -> str:
        return self.kernel.name.format(tile=self.tile and f"{self.tile.m}x{self.tile.n}x{self.tile.k}")
