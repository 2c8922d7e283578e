"""Which matmul kernel runs a shape: from a table of measurements, or by rule where none is near."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fp8_inductor.internals import inductor_config
from fp8_inductor.kernels.cards.targets import TARGETS

TABLE_VERSION = 1
HOPPER_TABLE = Path(__file__).with_name("hopper.json")
SWIZZLES = (4, 8, 16, 32)
FEW_TOKENS = 128
DEEPEST_EPILOGUE = 4096  # past this K, the library's lead outweighs the pass that an epilogue saves
_LONGEST_SIDE = 256  # of a block that TMA loads
_NEAR = 1.0  # the farthest that a table's entry reaches: log2 of the ratio, summed over M, N and K

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Tile:
    """One configuration of a matmul kernel."""

    m: int
    n: int
    k: int
    stages: int
    warps: int
    swizzle: int = 8
    parts: int = 1  # the epilogue stores a tile in this many pieces
    resident: int = 1  # programs per multiprocessor
    tma: bool = True  # the template; otherwise the kernel for few tokens

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.m, "BLOCK": self.n, "DEPTH": self.k}

    def __str__(self) -> str:
        return f"{'triton' if self.tma else 'streaming'} {self.m}x{self.n}x{self.k}"


# Promoting partial sums to fp32 takes a second set of registers, so the tile is smaller.
PROMOTING_TILE = Tile(128, 128, 128, stages=4, warps=8)


@dataclass(frozen=True)
class Entry:
    shape: Shape
    tile: Tile  # our fastest
    library: bool  # whether the library is faster still
    groups: int = 0  # of a grouped matmul, whose shape is then that of each group
    wgrad: bool = False  # it is a grouped weight gradient


def streaming_tiles(shape: Shape) -> list[Tile]:
    """For few tokens, the rule's choice first. Narrow tiles keep every multiprocessor reading weights."""
    m, n, _ = shape
    height = max(16, 1 << (m - 1).bit_length())
    # A lone program on a multiprocessor needs a deep pipeline. Where there are more, that would crowd them out.
    deep = Tile(height, 64, 256, 8, 4, 1, tma=False) if height <= 32 else Tile(height, 64, 128, 6, 4, 1, tma=False)
    narrow, shallow = Tile(max(64, height), 32, 256, 4, 4, 1, tma=False), Tile(height, 64, 256, 4, 4, 1, tma=False)
    wide = Tile(height, 128, 128, 4, 4, 1, tma=False)
    if n > 8192:
        return [wide, shallow, deep, narrow]
    return [narrow, deep, shallow, wide] if n <= 4096 and height > 32 else [deep, narrow, shallow, wide]


def _large_tiles(shape: Shape) -> list[Tile]:
    """The rule's choice first."""
    m, n, _ = shape
    large = [Tile(128, 256, 128, 3, 8, 16), Tile(128, 256, 128, 4, 8, 16, parts=2)]
    small = [Tile(128, 128, 128, 3, 4, 16, parts=2, resident=2), Tile(64, 128, 128, 4, 4, 8, resident=2)]
    return large + small if m * n >= 100 * 128 * 256 else small + large


def template_tiles(shape: Shape, swizzles: Sequence[int] = ()) -> list[Tile]:
    return [replace(tile, swizzle=size) for tile in _large_tiles(shape) for size in swizzles or SWIZZLES]


def candidates(shape: Shape) -> list[Tile]:
    """The tiles worth timing for a shape."""
    return streaming_tiles(shape) if shape[0] <= FEW_TOKENS else template_tiles(shape)


def write_table(path: str | Path, card: str, entries: Sequence[Entry]) -> None:
    def listed(rows: Iterable[dict[str, Any]]) -> str:
        return "[\n" + ",\n".join("  " + json.dumps(row) for row in rows) + "\n]"

    rows = [asdict(entry) for entry in sorted(entries, key=lambda entry: entry.shape)]
    text = listed({key: row[key] for key in ("shape", "tile", "library")} for row in rows if not row["groups"])
    # Under a key of their own, so that a release that knows none does not take them for dense matmuls.
    if grouped := [row for row in rows if row["groups"]]:
        text += f', "grouped": {listed(grouped)}'
    Path(path).write_text(f'{{"version": {TABLE_VERSION}, "card": {json.dumps(card)}, "entries": {text}}}\n')


@functools.cache
def _parse_table(text: bytes) -> tuple[Entry, ...]:
    table = json.loads(text)
    if table["version"] != TABLE_VERSION:
        raise ValueError(f"its version is {table['version']!r}, and this release reads version {TABLE_VERSION}")
    entries = tuple(Entry(tuple(row["shape"]), Tile(**row["tile"]), row["library"]) for row in table["entries"])
    for row in table.get("grouped", ()):
        if type(row["groups"]) is not int or row["groups"] < 1 or not isinstance(row["wgrad"], bool):
            raise ValueError(f"the entry for {row['shape']} needs a number of groups, and true or false as 'wgrad'")
        entries += (Entry(tuple(row["shape"]), Tile(**row["tile"]), row["library"], row["groups"], row["wgrad"]),)
    for entry in entries:
        tile = entry.tile
        counts = (*entry.shape, tile.stages, tile.swizzle, tile.resident)
        powers = (tile.m, tile.n, tile.k, tile.warps, tile.parts)
        if len(entry.shape) != 3 or not all(type(n) is int and n > 0 for n in counts + powers):
            raise ValueError(f"the entry for {entry.shape} needs three sizes, and positive whole numbers throughout")
        if any(n & (n - 1) for n in powers) or tile.parts > 2:
            raise ValueError(f"the entry for {entry.shape} needs powers of 2 as its tile, and at most 2 parts")
        for name, flag in (("library", entry.library), ("tma", tile.tma)):
            if not isinstance(flag, bool):
                raise ValueError(f"the entry for {entry.shape} needs true or false as {name!r}, not {flag!r}")
        if max(tile.m, tile.n) > _LONGEST_SIDE or (tile.m + tile.n) * tile.k > TARGETS["h100"].shared_memory:
            raise ValueError(
                f"the entry for {entry.shape} has a tile of {tile.m}x{tile.n}x{tile.k}, which no card fits"
            )
    return entries


def read_table(path: str | Path) -> tuple[Entry, ...]:
    try:
        return _parse_table(Path(path).read_bytes())
    except KeyError as error:
        raise ValueError(f"Cannot use the tuning table {path}: it lacks the key {error}.") from error
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"Cannot use the tuning table {path}: {error}.") from error


def nearest(shape: Shape, entries: Sequence[Entry]) -> Entry | None:
    def distance(entry: Entry) -> float:
        # Up to one tile's height, the number of tokens hardly changes the time.
        floors = zip(shape, entry.shape, (64, 1, 1), strict=True)
        return sum(abs(math.log2(max(a, floor) / max(b, floor))) for a, b, floor in floors)

    best = min(entries, key=distance, default=None)
    return best if best and distance(best) <= _NEAR else None


def best_entry(shape: Shape, own_table: str | None, streaming: bool) -> Entry:
    """From the user's table, else from the one that ships, else by rule."""
    for table in filter(None, (own_table, str(HOPPER_TABLE))):
        entries = [entry for entry in read_table(table) if entry.tile.tma != streaming and not entry.groups]
        if entry := nearest(shape, entries):
            return entry
    return Entry(shape, (streaming_tiles if streaming else _large_tiles)(shape)[0], library=not streaming)


def may_time() -> bool:
    """Whether kernels may be chosen by timing. Their sums run in different orders, so the choice shows in the bits."""
    return not (inductor_config.deterministic or torch.are_deterministic_algorithms_enabled())
