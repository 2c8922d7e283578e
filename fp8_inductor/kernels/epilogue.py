"""Matmuls that finish their result in registers: bias, activation or its derivative, column sums, and the cast.

Two matmuls of one input, as in a gated activation, run side by side. A tile never holds a whole row, so the cast needs
a proven scale. Under a guard the kernel also records each row's true maximum, and a second launch, which otherwise
only writes the scales, does again the rows whose bound was too loose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fp8_inductor.kernels.program import Choice, Host, Output, Program, Value, ceil_div, is_static, walk
from fp8_inductor.kernels.writer import Writer, column_mask, indent, row_strides

_ROWS = 128
_DEPTH = 128
TMA_STORES = TMA_LOADS = True


class _TileWriter(Writer):
    """Reaches whole tiles through TMA descriptors, where their layout allows."""

    holds_first_row = "top == 0"

    def __init__(self, program: Program, inputs: Sequence[Any], host: Host, tma: bool) -> None:
        super().__init__(program, inputs, host)
        self.tma = tma
        self.head: list[str] = []
        self.dots = sorted(program.values("dot"), key=lambda dot: dot.detail)
        self.depth = self.layouts[self.dots[0].detail[0]].sizes[-1]
        self.names.update({dot: f"parts{i}[part]" for i, dot in enumerate(self.dots)})

    def descriptor(self, pointer: str, rows: object, columns: object, stride: object, block: str) -> str:
        text = f"tl.make_tensor_descriptor({pointer}, [{rows}, {columns}], [{stride}, 1], [{block}])"
        return self.assign(text, self.head)

    def load(self, value: Value) -> str:
        source, *rest = value.detail
        layout = self.layouts[source.index]
        pairs = row_strides(layout, source.leading) if value.is_full else []
        if self.tma and TMA_LOADS and not rest and len(pairs) == 1 and layout.aligned and layout.strides[-1] == 1:
            stride = pairs[0][1]
            if (
                value.dtype != torch.bool
                and is_static(stride)
                and stride > 0
                and stride * value.dtype.itemsize % 16 == 0
            ):
                tiles = self.descriptor(self.input(source.index), self.rows, self.program.width, stride, "ROWS, PART")
                return f"{tiles}.load([top, left + part * PART])"
        return super().load(value)

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if not self.tma or not TMA_STORES or output.kind != "full" or output.dtype == torch.bool:
            return super().store(output, pointer, only)
        tiles = self.descriptor(pointer, self.rows, self.program.width, self.program.width, "ROWS, PART")
        return f"{tiles}.store([top, left + part * PART], {self.converted(output)})"

    def _operand(self, index: int, rows: object, first: str, block: str) -> str:
        if self.tma:
            return f"{self.descriptor(self.input(index), rows, self.depth, self.depth, f'{block}, DEPTH')}.load([{first}, k])"
        # Rows past the end read the last one again: their results are never stored.
        row = f"tl.minimum({first} + tl.arange(0, {block}), {rows} - 1).to(tl.int64)[:, None]"
        inner = "(k + tl.arange(0, DEPTH)[None, :])"
        return f"tl.load({self.input(index)} + {row} * {self.depth} + {inner}, {inner} < {self.depth}, other=0.0)"

    def products(self) -> list[str]:
        """The main loop, for the tile at (`top`, `left`)."""
        step = [f"a = {self._operand(self.dots[0].detail[0], self.rows, 'top', 'ROWS')}"]
        for i, dot in enumerate(self.dots):
            step.append(
                f"sum{i} = tl.dot(a, tl.trans({self._operand(dot.detail[1], self.program.width, 'left', 'BLOCK')}), sum{i})"
            )
        each = range(len(self.dots))
        return [
            *(f"sum{i} = tl.zeros((ROWS, BLOCK), tl.float32)" for i in each),
            f"for k in range(0, {self.depth}, DEPTH):",
            *indent(step),
        ]

    def row_lines(self) -> list[str]:
        return [f"row = (top + tl.arange(0, ROWS)[:, None]).to({self.index_type})", f"row_ok = row < {self.rows}"]

    def over_parts(self, lines: Sequence[str]) -> list[str]:
        start = ["column = left + part * PART + tl.arange(0, PART)[None, :]", column_mask(self.program.width, "BLOCK")]
        return [
            *(f"parts{i} = column_parts(sum{i}, BLOCK // PART)" for i in range(len(self.dots))),
            "for part in tl.static_range(BLOCK // PART):",
            *indent([*start, *lines]),
        ]


def _choice(program: Program, host: Host) -> Choice:
    """Two programs to a multiprocessor, so that one's epilogue runs beside the other's main loop."""
    block = 128 // len(program.values("dot"))
    constants = {"ROWS": _ROWS, "BLOCK": block, "DEPTH": _DEPTH, "PART": block // 2, "SWIZZLE": 16, "FLATTEN": 0}
    return Choice(constants, 4, 3, (2 * host.multiprocessors,))


def _peak(guard: Value) -> Value:
    """The row maximum behind a guard's measured scale."""
    return guard.args[1].args[0]


def _redo(
    program: Program, inputs: Sequence[Any], host: Host, late: list[tuple[Output, Any]], peaks: dict[Value, Any]
) -> None:
    writer = _TileWriter(program, inputs, host, tma=False)
    changed = []
    for guard, tensor in peaks.items():
        count = host.layout(tensor).sizes[0]
        writer.lines += [
            "peak = tl.zeros((ROWS, 16), tl.int32)",
            f"for start in range(0, {count}, 16):",
            "    tile = start + tl.arange(0, 16)[None, :]",
            f"    where = {writer.argument('peaks', tensor)} + tile * {writer.rows} + row",
            f"    peak = tl.maximum(peak, tl.load(where, row_ok & (tile < {count}), other=0))",
        ]
        peak = writer.assign("tl.max(peak, 1).to(tl.float32, bitcast=True)[:, None]", writer.lines)
        writer.names[_peak(guard)] = peak
        # A row of zeros has the same bytes under any scale.
        changed.append(f"(({writer.name(guard)} != {writer.name(guard.args[0])}) & ({peak} != 0.0))")
    pointers = [(output, writer.argument("out", tensor)) for output, tensor in late]
    scales = [writer.store(out, pointer, "tl.program_id(1) == 0") for out, pointer in pointers if out.kind != "full"]
    check, writer.lines = [*writer.lines, *scales, f"redo = row_ok & ({' | '.join(changed)})"], []
    stores = [writer.store(out, pointer, "redo") for out, pointer in pointers if out.kind == "full"]
    tile = [*writer.products(), *writer.over_parts(writer.lines + stores)]
    loop = f"for left in range(tl.program_id(1) * BLOCK, {program.width}, tl.num_programs(1) * BLOCK):"
    body = ["top = tl.program_id(0) * ROWS", *writer.row_lines(), *check]
    body += ["if tl.max(tl.max(redo.to(tl.int32), 1), 0) > 0:", *indent([loop, *indent(tile)])]
    block = 128 // len(writer.dots)
    shares = min(ceil_div(program.width, block), ceil_div(2 * host.multiprocessors, ceil_div(program.rows_hint, _ROWS)))
    constants = {"ROWS": _ROWS, "BLOCK": block, "DEPTH": _DEPTH, "PART": block // 2}
    writer.launch("fp8_redo", body, [Choice(constants, 8, 3, (ceil_div(program.rows, _ROWS), shares))])


def run(program: Program, inputs: Sequence[Any], host: Host) -> list[Any]:
    writer = _TileWriter(program, inputs, host, tma=True)
    choice = _choice(program, host)
    height, block = choice.constants["ROWS"], choice.constants["BLOCK"]
    guards = program.values("guard")
    before, after, peaks = [], [], {}
    for i, guard in enumerate(guards):
        writer.names[guard] = writer.name(guard.args[0])
        peaks[guard] = host.empty((ceil_div(program.width, block), program.rows), torch.int32)
        before.append(f"peak{i} = tl.zeros((ROWS,), tl.int32)")
        magnitudes = writer.masked(_peak(guard))
        writer.lines.append(f"peak{i} = tl.maximum(peak{i}, tl.max({magnitudes}.to(tl.int32, bitcast=True), 1))")
        where = f"{writer.argument('out', peaks[guard])} + tile_n * {writer.rows} + row"
        after.append(f"tl.store({where}, peak{i}[:, None], row_ok)")
    tensors, late = [], []
    for output in program.outputs:
        guarded = any(value in guards for value in walk([output.value]))
        if guarded and output.kind != "full":
            tensors.append(host.empty(output.shape, output.dtype))
        else:
            tensor, pointer = writer.allocate(output, ceil_div(program.rows, height))
            tensors.append(tensor)
            if output.kind == "column_sum":
                total = f"tl.sum(tl.where(row_ok, {writer.number(output.value)}, 0.0), 0)[None, :]"
                line = f"tl.store({pointer} + tile_m * {program.width} + column, {total}, column_ok)"
            else:
                line = writer.store(output, pointer)
            writer.lines.append(line)
        if guarded:
            late.append((output, tensors[-1]))
    locate = "tile_m, tile_n = swizzled({}, tiles_m, tiles_n, SWIZZLE)\ntop = tile_m * ROWS\nleft = tile_n * BLOCK"
    # The epilogue counts tiles for itself, or the next tile's loads could not start before it ends.
    tile = [locate.format("tile"), *writer.products(), "finished += tl.num_programs(0)", locate.format("finished")]
    tile += [*writer.row_lines(), *before, *writer.over_parts(writer.lines), *after]
    body = [
        *writer.head,
        f"tiles_m = tl.cdiv({writer.rows}, ROWS)",
        f"tiles_n = tl.cdiv({program.width}, BLOCK)",
        "finished = tl.program_id(0) - tl.num_programs(0)",
        "for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN != 0, num_stages=None if FLATTEN else 1):",
        *indent(tile),
    ]
    writer.launch("fp8_mm", body, [choice])
    if guards:
        _redo(program, inputs, host, late, peaks)
    return writer.finish(tensors)
