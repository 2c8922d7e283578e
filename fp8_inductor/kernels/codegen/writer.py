"""Writes the lines of Triton that load, compute and store a program's values.

The kernel around them defines `row` [R, 1], `column` [1, C], and the masks `row_ok` and `column_ok`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fp8_inductor.kernels.codegen import pointwise
from fp8_inductor.kernels.codegen.functions import fill_with_zeros
from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import (
    Extent,
    Launcher,
    Layout,
    Output,
    Program,
    Source,
    Value,
    is_static,
    walk,
)
from fp8_inductor.kernels.codegen.signature import Signature
from fp8_inductor.kernels.formats import FP8


def row_strides(layout: Layout, leading: Sequence[Extent] | None) -> list[tuple[Extent, Extent]]:
    """The (size, stride) pairs that a row's number runs through, innermost first and as few as can be."""
    own = list(zip(layout.sizes[:-1], layout.strides[:-1], strict=True))[::-1]
    if leading is not None:
        own += [(1, 0)] * (len(leading) - len(own))
        own = [(size, 0 if mine == 1 else stride) for size, (mine, stride) in zip(leading[::-1], own, strict=True)]
    merged: list[tuple[Extent, Extent]] = []
    for size, stride in own:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        elif size != 1:
            merged.append((size, stride))
    return merged


class Writer(Signature):
    """Each value is written once, into `lines`. Subclasses choose other places, and other ways to reach memory."""

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher, first: Extent = 0) -> None:
        """`first` is the number of the kernel's first program, where it shares a launch with others."""
        super().__init__(launcher)
        self.number_in_grid = "tl.program_id(0)" if first == 0 else f"(tl.program_id(0) - {self.extent(first)})"
        self.holds_first_row = f"{self.number_in_grid} == 0"  # such programs store what does not vary by row
        self.program, self.inputs = program, inputs
        self.layouts = [launcher.layout(tensor) for tensor in inputs]
        self.lines: list[str] = []
        self.names: dict[Hashable, str] = {}
        self.column, self.column_ok = "column", "column_ok"
        self.span: range | None = None  # the columns at hand, where that is known
        self._count = 0
        self.rows = self.extent(program.rows)
        spans = [program.rows * program.width]
        spans += [sum(n * s for n, s in zip(each.sizes, each.strides, strict=True)) for each in self.layouts]
        self.index_type = "tl.int32" if all(is_static(span) and span < 2**30 for span in spans) else "tl.int64"
        exact = [out.value for out in program.outputs if out.kind in ("full", "joined") and out.dtype not in FP8]
        self._exact = set(walk(exact))

    def input(self, index: int) -> str:
        self.arguments[f"in_{index}"] = self.inputs[index]
        return f"in_{index}"

    def pointer(self, value: Value, name: str) -> str:
        """Where a value's load or store starts."""
        return name

    def assign(self, text: str, lines: list[str]) -> str:
        self._count += 1
        lines.append(f"v{self._count} = {text}")
        return f"v{self._count}"

    def place(self, value: Value) -> list[str]:
        return self.lines

    def key(self, value: Value) -> Hashable:
        return value

    def name(self, value: Value) -> str:
        if self.key(value) not in self.names:
            text = self._text(value)
            self.names[self.key(value)] = self.assign(text, self.place(value))
        return self.names[self.key(value)]

    def number(self, value: Value) -> str:
        """The value in fp32."""
        name = self.name(value)
        return f"{name}.to(tl.float32)" if value.dtype in FP8 or not value.dtype.is_floating_point else name

    def _text(self, value: Value) -> str:
        op, args = value.op, value.args
        if op == "load":
            widen = value.dtype.is_floating_point and value.dtype not in FP8
            return self.load(value) + (".to(tl.float32)" if widen else "")
        if op == "choice":
            return self._choice(value)
        if op == "half":
            bits = f"{self.name(args[0])} & -65536" if value.detail else f"{self.name(args[0])} << 16"
            return f"({bits}).to(tl.float32, bitcast=True)"
        if op == "constant":
            if value.dtype == torch.bool:
                return f"tl.full((), {int(value.detail)}, tl.int1)"
            literal = repr(float(value.detail)) if math.isfinite(value.detail) else f'float("{value.detail}")'
            return f"tl.full((), {literal}, tl.float32)"
        if op in ("row_sum", "row_max"):
            return self.reduce(value)
        if op == "beside":
            return self._beside(value)
        if op == "round":
            return f"{self._narrowed(args[0], value.dtype)}.to(tl.float32)"
        if op == "scale_for":
            return pointwise.scale_for(*value.detail, *map(self.name, args))
        if op == "tanh" and value not in self._exact:
            op = "approximate_tanh"
        all_boolean = op in pointwise.LOGIC or (op == "where" and value.dtype == torch.bool)
        flags = len(args) if all_boolean else 1 if op == "where" else 0
        operands = [*map(self.name, args[:flags]), *map(self.number, args[flags:])]
        return pointwise.FORMULAS[op].format(*operands, type=TRITON_TYPES[value.dtype])

    def pieces_at_hand(self, join: Value) -> list[tuple[Value, range]]:
        """Those of a concatenation that the columns at hand may lie in."""
        pieces, span = zip(join.args, join.detail, strict=True), self.span or range(self.program.width)
        return [(piece, own) for piece, own in pieces if own.start < span.stop and span.start < own.stop]

    def _beside(self, join: Value) -> str:
        (first, _), *rest = self.pieces_at_hand(join)
        text = self.number(first)
        for piece, own in rest:
            text = f"tl.where({self.column} < {own.start}, {text}, {self.number(piece)})"
        return text

    def reduce(self, value: Value) -> str:
        return self.fold(value, self.masked(value))

    def masked(self, reduction: Value) -> str:
        """A reduction's operand, with a value that changes nothing past the last column."""
        operand = reduction.args[0]
        neutral = 'float("-inf")' if reduction.op == "row_max" and operand.op != "abs" else "0.0"
        return f"tl.where({self.column_ok}, {self.number(operand)}, {neutral})"

    @staticmethod
    def fold(reduction: Value, operand: str) -> str:
        if reduction.op == "row_sum":
            return f"tl.sum({operand}, 1)[:, None]"
        if reduction.args[0].op != "abs":
            return f"tl.reduce({operand}, 1, larger)[:, None]"
        # Magnitudes order as their bits do, with NaN on top, and a warp reduces integers in one instruction.
        return f"tl.max({operand}.to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)[:, None]"

    def _choice(self, value: Value) -> str:
        source, strides = value.detail, self.layouts[value.detail.index].strides
        place = f"{self.input(source.index)} + row * {self.extent(strides[0])}"
        place += f" + {self.extent(source.choice * strides[-1])}" if source.choice else ""
        if value.dtype.is_floating_point:
            return f"tl.load({place}, row_ok).to(tl.float32)"
        return f"tl.load({place}, row_ok, -1).to({self.index_type})"

    def _gather(self, value: Value) -> str:
        row, (source,) = self.name(value.args[0]), value.detail
        down, across = self.layouts[source.index].strides
        column = self.column if across == 1 else f"{self.column}.to({self.index_type}) * {self.extent(across)}"
        place = f"{self.input(source.index)} + {row} * {self.extent(down)} + {column}"
        return f"tl.load({place}, ({row} >= 0) & {self.column_ok}, 0.0)"

    def load(self, value: Value) -> str:
        first, *rest = value.detail
        if value.args:
            return self._gather(value)
        if first.paired:
            pairs = f"{self.input(first.index)}.to(tl.pointer_type(tl.int32))"
            return f"tl.load({pairs} + row * {self.program.width} + {self.column}, row_ok & {self.column_ok})"
        if rest and rest[0].top:
            starts = [f"{self.input(each.index)} + (row - {each.top}) * {self.program.width}" for each in value.detail]
            text = starts[0]
            for source, start in zip(rest, starts[1:], strict=True):
                text = f"tl.where(row < {source.top}, {text}, {start})"
            return f"tl.load({text} + {self.column}, row_ok & {self.column_ok})"
        is_pieced = value.columns and bool(rest or first.width)
        for source in value.detail if self.span and is_pieced else ():
            piece = range(source.start, source.start + self.layouts[source.index].sizes[-1])
            if self.span and self.span[0] in piece and self.span[-1] in piece:
                return self._load_source(value, source, False)
        text = self._load_source(value, first, is_pieced)
        for source in rest:
            text = f"tl.where({self.column} < {source.start}, {text}, {self._load_source(value, source, True)})"
        return text

    def tile_stride(self, value: Value) -> int | None:
        """The distance between a load's rows, if TMA can read it."""
        source, *rest = value.detail
        layout = self.layouts[source.index]
        pairs = row_strides(layout, source.leading) if value.is_full and value.dtype != torch.bool else []
        if rest or len(pairs) != 1 or not layout.aligned or layout.strides[-1] != 1 or not is_static(pairs[0][1]):
            return None
        stride = int(pairs[0][1])
        return stride if stride > 0 and stride * value.dtype.itemsize % 16 == 0 else None

    def _load_source(self, value: Value, source: Source, partial: bool) -> str:
        layout = self.layouts[source.index]
        terms, masks = [self.pointer(value, self.input(source.index))], []
        if value.rows:
            pairs = row_strides(layout, source.leading)
            position = "row"
            for level, (size, stride) in enumerate(pairs or [(1, 0)]):
                within = position if level >= len(pairs) - 1 else f"{position} % {self.extent(size)}"
                terms.append(f"({within}) * {self.extent(stride)}")
                position += f" // {self.extent(size)}" if level < len(pairs) - 1 else ""
            masks.append("row_ok")
        if value.columns:
            stride = layout.strides[-2 if source.transposed else -1]
            column = f"({self.column} - {source.start})" if source.start else self.column
            terms.append(column if stride == 1 else f"{column}.to({self.index_type}) * {self.extent(stride)}")
            end = source.start + layout.sizes[-1]
            masks.append(f"({self.column} >= {source.start}) & ({self.column} < {end})" if partial else self.column_ok)
        return f"tl.load({', '.join([' + '.join(terms), *([' & '.join(masks)] if masks else [])])})"

    def converted(self, output: Output) -> str:
        value = output.value
        if output.dtype in FP8:
            return self.name(value)
        is_rounded = value.op == "round" and value.dtype == output.dtype
        return self._narrowed(value.args[0] if is_rounded else value, output.dtype)

    def _narrowed(self, value: Value, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16 and value.is_full and value.dtype.is_floating_point:
            return f"to_bfloat16({self.number(value)})"
        return f"{self.name(value)}.to({TRITON_TYPES[dtype]})"

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        """The line that stores a value as it is laid out. `only` narrows the mask."""
        if output.kind == "joined":
            return self._store_joined(output, pointer)
        if output.kind == "full" and (pitch := output.shape[-1]) != self.program.width:
            data, mask = self.zeroed(output, self.column_ok), f"row_ok & ({self.column} < {pitch})"
            return f"tl.store({pointer} + row * {pitch} + {self.column}, {data}, {mask})"
        offset, mask = {
            "full": (f" + row * {self.program.width} + {self.column}", f"row_ok & {self.column_ok}"),
            "row": (" + row", "row_ok"),
            "column": (f" + {self.column}", f"{self.column_ok} & ({self.holds_first_row})"),
            "scalar": ("", f"{self.number_in_grid} == 0"),
        }[output.kind]
        pointer = self.pointer(output.value, pointer)
        return f"tl.store({pointer}{offset}, {self.converted(output)}, {mask}{f' & ({only})' if only else ''})"

    def _store_joined(self, output: Output, pointer: str) -> str:
        width, mask = self.program.width, f"row_ok & {self.column_ok}"
        first, second = (self.converted(replace(output, value=piece)) for piece in output.value.args)
        if not output.value.detail:
            place = f"{pointer} + row * {2 * width} + {self.column}"
            return f"tl.store({place}, {first}, {mask}); tl.store({place} + {width}, {second}, {mask})"
        # Interleaved. A pair is stored as one integer, so that no value has to move to another thread.
        bits = 8 * output.dtype.itemsize
        first, second = (f"{each}.to(tl.uint{bits}, bitcast=True).to(tl.uint{2 * bits})" for each in (first, second))
        place = f"{pointer}.to(tl.pointer_type(tl.uint{2 * bits})) + row * {width} + {self.column}"
        return f"tl.store({place}, {first} | ({second} << {bits}), {mask})"

    def zeroed(self, output: Output, inside: str) -> str:
        """An output's FP8 values, and zeros wherever the mask `inside` is false."""
        bits = f"{self.name(output.value)}.to(tl.uint8, bitcast=True)"
        return f"tl.where({inside}, {bits}, 0).to({TRITON_TYPES[output.dtype]}, bitcast=True)"

    def zero_rows(self, output: Output, pointer: str) -> list[str]:
        """The line that fills a padded matrix's last rows, if it has any. All programs share the work."""
        if (rows := self.program.rows_before_padding(output)) is None:
            return []
        return [self.call(fill_with_zeros, pointer, rows * output.shape[1], output.shape[0] * output.shape[1])]

    def column_sum(self, output: Output) -> str:
        """Over the rows at hand."""
        return f"tl.sum(tl.where(row_ok, {self.number(output.value)}, 0.0), 0)"

    def allocate(self, output: Output, partial_sums: Extent) -> Any:
        """An output's tensor. A column sum gets a row for each partial sum, for `column_sums` to add up."""
        if output.kind == "column_sum":
            return self.launcher.empty((partial_sums, self.program.width), torch.float32)
        return self.launcher.empty(output.shape, output.dtype)


def column_mask(width: int, block: int | str, column: str = "column") -> str:
    """Where the blocks fit exactly, the mask is a constant and costs nothing."""
    return f"column_ok = ({column} < {width}) | ({width} % {block} == 0)"
