"""Matmuls that finish their result in registers: bias, activation or its derivative, column sums, and the cast.

Two matmuls of one input, as in a gated activation, run side by side. A tile never holds a whole row, so the cast needs
a proven scale, with or without a `guard`.
"""

import logging
from collections.abc import Sequence
from typing import Any

from fp8_inductor.kernels.codegen import column_sums
from fp8_inductor.kernels.codegen.program import Launcher, Output, Program, ceil_div, walk
from fp8_inductor.kernels.launch.gluon import Unbuildable
from fp8_inductor.kernels.matmul import warp_specialized
from fp8_inductor.kernels.matmul.guard import Guard, redo
from fp8_inductor.kernels.matmul.tile_writer import PersistentWriter, TileWriter

log = logging.getLogger("fp8_inductor")


def _is_guarded(output: Output) -> bool:
    return any(value.op == "guard" for value in walk([output.value]))


def _run(writer: TileWriter) -> list[Any]:
    program = writer.program
    guards = [Guard(value, writer) for value in program.values("guard")]
    tensors = [writer.allocate(output, ceil_div(program.rows, writer.tile.m)) for output in program.outputs]
    results = list(zip(program.outputs, tensors, strict=True))
    # A guarded scale is known only once the whole row is, so it is left to `redo`.
    stored = [(output, tensor) for output, tensor in results if output.kind == "full" or not _is_guarded(output)]
    stored += [(guard.output, guard.scales) for guard in guards]
    pointers = [(output, writer.argument("out", tensor)) for output, tensor in stored]
    for _ in writer.each_part():
        for guard in guards:
            guard.measure_part(writer)
        for output, pointer in pointers:
            writer.lines.append(writer.store(output, pointer))
    for guard in guards:
        guard.store_peaks(writer)
    writer.launch_tiles()
    if guards:
        guarded = [(output, tensor) for output, tensor in results if _is_guarded(output)]
        redo(TileWriter(program, writer.inputs, writer.launcher), guards, guarded)
    return column_sums.finished(program, tensors, writer.launcher)


def run(program: Program, inputs: Sequence[Any], launcher: Launcher) -> list[Any]:
    if warp_specialized.takes(program) and launcher.specializes:
        try:
            return _run(warp_specialized.WarpSpecializedWriter(program, inputs, launcher))
        except Unbuildable:
            log.info("A matmul runs without warp specialisation", exc_info=True)
    return _run(PersistentWriter(program, inputs, launcher))
