"""Writes an epilogue: the lines that finish one tile of a matmul, at (`top`, `left`), from its `totals`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8_inductor.kernels.cards.tuning import Tile
from fp8_inductor.kernels.codegen.program import LaunchConfig, Launcher, Output, Program, Value
from fp8_inductor.kernels.codegen.signature import indent
from fp8_inductor.kernels.codegen.writer import Writer, column_mask
from fp8_inductor.kernels.matmul.loops import persistent_matmul


class TileWriter(Writer):
    """Reaches memory through pointers. `before` has the lines that need no total, `head` those that need no tile."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher) -> None:
        super().__init__(program, inputs, launcher)
        self.holds_first_row = "top == 0"
        self.dots = sorted(program.values("dot"), key=lambda dot: dot.detail)
        self.depth = self.layouts[self.dots[0].detail[0]].sizes[-1]
        self.tile = Tile(128, 128 // len(self.dots), 128, stages=3, warps=4, swizzle=16, parts=2, resident=2)
        self.part_width = self.tile.n // self.tile.parts
        self.head: list[str] = []
        self.before = self.row_lines()

    def row_lines(self) -> list[str]:
        lane = f"lane = top + tl.arange(0, {self.tile.m})"
        return [lane, f"row = lane[:, None].to({self.index_type})", f"row_ok = row < {self.rows}"]

    def column_lines(self, numbers: str) -> list[str]:
        return [f"across = {numbers}", "column = across[None, :]", column_mask(self.program.width, self.tile.n)]

    def _text(self, value: Value) -> str:
        return f"parts{self.dots.index(value)}[part]" if value.op == "dot" else super()._text(value)

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if output.kind != "column_sum":
            return super().store(output, pointer, only)
        width = self.program.width
        return f"tl.store({pointer} + tile_m * {width} + across, {self.column_sum(output)}, across < {width})"

    def each_part(self) -> Iterator[None]:
        """The lines that the caller adds in this loop are for one part of the tile's columns."""
        self.lines += [f"parts{i} = column_parts(totals[{i}], {self.tile.parts})" for i in range(len(self.dots))]
        outer = self.lines
        self.lines = self.column_lines(f"left + part * {self.part_width} + tl.arange(0, {self.part_width})")
        yield
        self.lines = [*outer, f"for part in tl.static_range({self.tile.parts}):", *indent(self.lines)]

    def launch_tiles(self) -> None:
        raise NotImplementedError


class PersistentWriter(TileWriter):
    """For `persistent_matmul`. Whole tiles go through TMA descriptors, where their layout allows."""

    def _tiles(self, pointer: str, stride: int) -> str:
        sizes = f"[{self.rows}, {self.program.width}], [{stride}, 1], [{self.tile.m}, {self.part_width}]"
        return self.assign(f"tl.make_tensor_descriptor({pointer}, {sizes})", self.head)

    def load(self, value: Value) -> str:
        if (stride := self.tile_stride(value)) is None:
            return super().load(value)
        return f"{self._tiles(self.input(value.detail[0].index), stride)}.load([top, left + part * {self.part_width}])"

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if output.kind != "full" or output.dtype == torch.bool:
            return super().store(output, pointer, only)
        tiles = self._tiles(pointer, self.program.width)
        return f"{tiles}.store([top, left + part * {self.part_width}], {self.converted(output)})"

    def launch_tiles(self) -> None:
        """Two programs to a multiprocessor, so that one's epilogue runs beside the other's main loop."""
        tile, state = self.tile, [*self.arguments, *(line.split()[0] for line in self.head)]
        body = [f"top, left = tile_m * {tile.m}, tile_n * {tile.n}", *self.before, *self.lines]
        self.preamble += ["@triton.jit", f"def epilogue(totals, _, tile_m, tile_n, {', '.join(state)}):", *indent(body)]
        operands = self.inputs[self.dots[0].detail[0]], [self.inputs[dot.detail[1]] for dot in self.dots]
        sizes, programs = (1, self.rows, self.program.width, self.depth), tile.resident * self.launcher.multiprocessors
        settings = (tile.m, tile.n, tile.k), tile.swizzle, programs, False, True
        call = self.call(persistent_matmul, *operands, sizes, "epilogue", state, *settings)
        self.launch("fp8_mm", [*self.head, call], [LaunchConfig({}, (programs,), tile.warps, tile.stages)])
