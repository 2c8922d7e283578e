"""The warp-specialised form of `epilogue`'s matmul, written in Gluon.

One warp feeds operands to two groups of four. The groups take turns on the tensor cores, so that one's epilogue is
hidden behind the other's main loop, which plain Triton cannot arrange.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fp8_inductor.kernels.codegen.pointwise import TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Extent, Launcher, Output, Program, Value, is_static
from fp8_inductor.kernels.codegen.writer import Writer, column_mask, indent

TILE = 128
_PARTS = 2
_PART = TILE // _PARTS
_SWIZZLE = 16
_SHARED_MEMORY = 224 << 10  # what is left beside barriers and conversions of layout
_SUM_SCRATCH = 4 << 10
_STAGE = 2 * TILE * TILE
_FEWEST_STAGES, _MOST_STAGES = 4, 6

_SOURCE = """\
@gluon.jit
def feed(a_tiles, b_tiles, a_ring, b_ring, filled, emptied, tiles_m):
    step = 0
    for tile in range(tl.program_id(0), tiles_m * {tiles_n}, tl.num_programs(0)):
        tile_m, tile_n = swizzled(tile, tiles_m, {tiles_n}, {swizzle})
        for k in range(0, {depth}, {tile}):
            slot = step % {stages}
            mbarrier.wait(emptied.index(slot), (step // {stages} + 1) % 2)
            mbarrier.expect(filled.index(slot), {stage})
            fetch(a_tiles, [tile_m * {tile}, k], filled.index(slot), a_ring.index(slot))
            fetch(b_tiles, [tile_n * {tile}, k], filled.index(slot), b_ring.index(slot))
            step += 1


@gluon.jit
def work({shared}, {buffers}GROUP: tl.constexpr):
    WHOLE: tl.constexpr = tl.NVMMADistributedLayout([3, 0], [4, 1], [16, {tile}, 32])
    PART: tl.constexpr = tl.NVMMADistributedLayout([3, 0], [4, 1], [16, {part}, 32])
    FLAT: tl.constexpr = tl.SliceLayout(0, tl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))
    TALL: tl.constexpr = tl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1])
    lap = 0
    for tile in range(tl.program_id(0) + GROUP * tl.num_programs(0), tiles_m * {tiles_n}, 2 * tl.num_programs(0)):
        tile_m, tile_n = swizzled(tile, tiles_m, {tiles_n}, {swizzle})
        top = tile_m * {tile}
        left = tile_n * {tile}
{before}
        mbarrier.wait(turns.index(GROUP), (lap + 1 - GROUP) % 2)
        first = (2 * lap + GROUP) * {steps}
        pending = hopper.warpgroup_mma_init(tl.zeros(({tile}, {tile}), tl.float32, WHOLE))
        for step in range(first, first + {steps}):
            slot = step % {stages}
            mbarrier.wait(filled.index(slot), step // {stages} % 2)
            pending = hopper.warpgroup_mma(a_ring.index(slot), b_ring.index(slot).permute((1, 0)), pending, is_async=True)
            pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
            mbarrier.arrive(emptied.index((step + {stages} - 1) % {stages}), pred=step > first)
        mbarrier.arrive(turns.index(1 - GROUP))
        total = hopper.warpgroup_mma_wait(0, (pending,))
        mbarrier.arrive(emptied.index((first + {steps} - 1) % {stages}))
        parts = column_parts(total, {tile} // {part})
{after}
        lap += 1
    tma.store_wait(0)


@gluon.jit
def fp8_mm({arguments}):
{head}
    a_ring = tl.allocate_shared_memory(a_tiles.dtype, [{stages}, {tile}, {tile}], a_tiles.layout)
    b_ring = tl.allocate_shared_memory(b_tiles.dtype, [{stages}, {tile}, {tile}], b_tiles.layout)
    filled = tl.allocate_shared_memory(tl.int64, [{stages}, 1], mbarrier.MBarrierLayout())
    emptied = tl.allocate_shared_memory(tl.int64, [{stages}, 1], mbarrier.MBarrierLayout())
    turns = tl.allocate_shared_memory(tl.int64, [2, 1], mbarrier.MBarrierLayout())
    arrived = tl.allocate_shared_memory(tl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in tl.static_range({stages}):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=1)
    for group in tl.static_range(2):
        mbarrier.init(turns.index(group), count=1)
        mbarrier.init(arrived.index(group), count=1)
    hopper.fence_async_shared()
    tiles_m = tl.to_tensor(({rows} + {tile} - 1) // {tile})
    tl.warp_specialize(
        [
            (work, ({shared}, {first_buffers}0)),
            (work, ({shared}, {second_buffers}1)),
            (feed, (a_tiles, b_tiles, a_ring, b_ring, filled, emptied, tiles_m)),
        ],
        [4, 1],
        [232, 40],
    )
"""  # noqa: E501


def _stages(program: Program) -> int:
    """How many steps of operands fit in shared memory, beside each group's tiles of inputs and parts of outputs."""
    read = sum(load.dtype.itemsize for load in program.values("load") if load.is_full)
    written = sum(output.dtype.itemsize for output in program.outputs if output.kind == "full")
    room = _SHARED_MEMORY - _SUM_SCRATCH * any(output.kind == "column_sum" for output in program.outputs)
    return min(_MOST_STAGES, (room - 2 * TILE * (read * TILE + written * _PART)) // _STAGE)


def takes(program: Program) -> bool:
    return len(program.values("dot")) == 1 and _stages(program) >= _FEWEST_STAGES


class WarpSpecializedWriter(Writer):
    """What the epilogue needs from memory is asked for in `before`, and arrives during the main loop."""

    holds_first_row = "top == 0"
    tile = (TILE, TILE)

    def __init__(self, program: Program, inputs: Sequence[Any], launcher: Launcher) -> None:
        super().__init__(program, inputs, launcher)
        (self.dot,) = program.values("dot")
        self.head: list[str] = []
        self.before = [
            f"lane = top + tl.arange(0, {TILE}, tl.SliceLayout(1, PART))",
            *self._row_lines(f"(top + tl.arange(0, {TILE}, tl.SliceLayout(1, TALL)))"),
        ]
        self.lines += self._row_lines("lane")
        self.spread: dict[str, str] = {}
        self.for_columns = False  # whether the value being written varies by column
        self.part = 0
        self.tiles: dict[Hashable, str] = {}  # descriptors, by what they load or store
        self.stores: list[tuple[str, str]] = []
        self.arriving = 0  # bytes

    def _row_lines(self, numbers: str) -> list[str]:
        exact = is_static(self.program.rows) and self.program.rows % TILE == 0
        return [f"row = {numbers}[:, None].to({self.index_type})", f"row_ok = (row < {self.rows}) | {exact}"]

    def name(self, value: Value) -> str:
        """A row's own values are worked out one to a thread. In the accumulator's layout, each would be 16 times."""
        name = super().name(value)
        if not (self.for_columns and value.rows and not value.columns):
            return name
        if name not in self.spread:
            each_row = f"tl.broadcast({name}, row)[0]"  # a guard's proven scale may be one number
            text = f"tl.convert_layout(tl.reshape({each_row}, ({TILE},)), tl.SliceLayout(1, PART))[:, None]"
            self.spread[name] = self.assign(text, self.before)
        return self.spread[name]

    def key(self, value: Value) -> Hashable:
        return (value, self.part) if value.columns else value

    def place(self, value: Value) -> list[str]:
        return self.lines if value.columns else self.before

    def _describe(self, name: str, pointer: str, dtype: torch.dtype, sizes: Sequence[object], columns: int) -> None:
        """`sizes` are the tensor's rows, columns and stride."""
        block = f"[{TILE}, {columns}]"
        layout = f"tl.NVMMASharedLayout.get_default_for({block}, {TRITON_TYPES[dtype]})"
        shape = f"[{sizes[0]}, {sizes[1]}], [{sizes[2]}, 1]"
        self.head.append(f"{name} = tma.make_tensor_descriptor({pointer}, {shape}, {block}, {layout})")

    def _tiles(self, key: Hashable, pointer: str, dtype: torch.dtype, stride: Extent, parts: int) -> str:
        """A descriptor, and for each group a buffer that holds so many parts."""
        name = self.tiles[key] = f"tiles{len(self.tiles)}"
        self._describe(name, pointer, dtype, (self.rows, self.program.width, stride), _PART)
        buffer = f"tl.allocate_shared_memory({name}.dtype, [{parts}, {TILE}, {_PART}], {name}.layout)"
        self.head += [f"{name}_buffer{group} = {buffer}" for group in range(2)]
        return name

    def _text(self, value: Value) -> str:
        if value is self.dot:
            return f"tl.convert_layout(parts[{self.part}], PART)"
        outer, self.for_columns = self.for_columns, value.columns
        text = super()._text(value)
        self.for_columns = outer
        return text

    def load(self, value: Value) -> str:
        if value.columns and not value.rows:
            flat = super().load(value).replace("column", f"flat{self.part}")
            vector = f"tl.reshape({self.assign(flat, self.before)}, ({_PART},))"
            return f"tl.convert_layout({vector}, tl.SliceLayout(0, PART))[None, :]"
        stride = self.tile_stride(value)
        if stride is None:
            return super().load(value)
        if value not in self.tiles:
            self._tiles(value, self.input(value.detail[0].index), value.dtype, stride, _PARTS)
            self.arriving += TILE * TILE * value.dtype.itemsize
        return f"{self.tiles[value]}_buffer.index({self.part}).load(PART)"

    def store(self, output: Output, pointer: str, only: str = "") -> str:
        if output.kind == "row":
            line = super().store(output, pointer, "tile_n == 0")
            self.before += [] if self.part else [line]
            return ""
        if output.kind != "full" or output.dtype == torch.bool:
            return super().store(output, pointer, only)
        name = self.tiles.get(pointer) or self._tiles(pointer, pointer, output.dtype, self.program.width, 1)
        self.stores.append((name, f"part{len(self.stores)}"))
        return f"{self.stores[-1][1]} = {self.converted(output)}"

    def over_parts(self, write: Any) -> None:
        """`write` adds the lines for one part of a tile's columns."""
        for self.part in range(_PARTS):
            start = f"left + {self.part * _PART}"
            self.before += [
                f"flat{self.part} = {start} + tl.arange(0, {_PART}, FLAT)[None, :]",
                f"flat{self.part}_ok = flat{self.part} < {self.program.width}",
            ]
            self.lines += [
                f"across = {start} + tl.arange(0, {_PART}, tl.SliceLayout(0, PART))",
                "column = across[None, :]",
                column_mask(self.program.width, str(TILE)),
            ]
            self.stores = []
            write()
            self.lines += ["tma.store_wait(0)", "barrier()"]
            self.lines += [f"{name}_buffer.index(0).store({data})" for name, data in self.stores]
            self.lines += ["hopper.fence_async_shared()", "barrier()"]
            self.lines += [f"deliver({name}, [top, {start}], {name}_buffer.index(0))" for name, _ in self.stores]

    def launch_tiles(self) -> None:
        width, (a, b) = self.program.width, self.dot.detail
        depth = self.layouts[a].sizes[-1]
        self._describe("a_tiles", self.input(a), self.inputs[a].dtype, (self.rows, depth, depth), TILE)
        self._describe("b_tiles", self.input(b), self.inputs[b].dtype, (width, depth, depth), TILE)
        if self.arriving:
            self.lines.insert(0, "mbarrier.wait(arrived.index(GROUP), lap % 2)")
            self.before.append(f"mbarrier.expect(arrived.index(GROUP), {self.arriving})")
            self.before += [
                f"fetch({name}, [top, left + {part * _PART}], arrived.index(GROUP), {name}_buffer.index({part}))"
                for key, name in self.tiles.items()
                if isinstance(key, Value)
                for part in range(_PARTS)
            ]
        self.arguments = dict(sorted(self.arguments.items(), key=lambda item: item[0].startswith("size")))
        rings = ["a_ring", "b_ring", "filled", "emptied", "turns", "arrived", "tiles_m"]
        buffers = ["".join(f"{name}_buffer{group}, " for name in self.tiles.values()) for group in ("", 0, 1)]
        source = _SOURCE.format(
            arguments=", ".join(self.arguments),
            shared=", ".join([*self.arguments, *self.tiles.values(), *rings]),
            buffers=buffers[0],
            first_buffers=buffers[1],
            second_buffers=buffers[2],
            head="\n".join(indent(self.head)),
            before="\n".join(indent(indent(self.before))),
            after="\n".join(indent(indent(self.lines))),
            rows=self.rows,
            tiles_n=-(-width // TILE),
            depth=depth,
            steps=-(-depth // TILE),
            stages=_stages(self.program),
            stage=_STAGE,
            swizzle=_SWIZZLE,
            tile=TILE,
            part=_PART,
        )
        self.launcher.launch_specialized(source, self.arguments)
