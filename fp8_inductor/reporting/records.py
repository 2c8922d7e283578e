"""A plan as plain data, free of the graph: what the report prints, and what is stored beside the compile cache."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

_Record = TypeVar("_Record")


@dataclass
class OperandRecord:
    name: str
    scale_source: str
    format: str
    granularity: str
    pow2: bool
    producer: str
    bound: str | None = None
    guarded: bool = False
    derivation: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        bound = f" <= {self.bound}" if self.bound else ""
        return f"{self.name} {self.scale_source}{' (guarded)' * self.guarded}{bound}"


@dataclass
class Estimate:
    """Seconds by the cost rule, at the example's sizes, with the passes over memory that surround a matmul."""

    before: float
    after: float
    host: float = 0.0  # to launch its kernels
    savings: dict[str, float] = field(default_factory=dict)  # by what the user could change


@dataclass
class MatmulRecord:
    module: str
    role: str
    shape: list[int | str]
    fp8: bool
    reason: str
    operands: list[OperandRecord] = field(default_factory=list)
    batch: int | str = 1
    flops: int = 0  # at the example's sizes
    kernel: str | None = None
    swizzle: int | None = None
    kernel_shape: list[int] | None = None  # M, N and K at the example's sizes, the way round that the kernel has them
    joined_with: list[str] = field(default_factory=list)  # the linears whose matmuls run as one with this
    fast_accum: bool | None = None
    kept_bytes: int | None = None  # of the input, for the weight gradient
    estimated_gain: float | None = None
    source: str = ""
    node: str = ""
    estimate: Estimate | None = None

    @property
    def is_trivial(self) -> bool:
        """An outer product, such as rotary embeddings make of their positions, sums nothing."""
        return self.role == "forward" and self.shape[2] == 1 and not self.fp8


@dataclass
class OpRecord:
    """Work that is no matmul of the graph's own. Unless it is `fp8`, it stays in high precision."""

    module: str
    op: str
    reason: str
    flops: int = 0  # with its backward's; 0 where they are not known
    estimate: Estimate | None = None
    fp8: bool = False
    operands: list[OperandRecord] = field(default_factory=list)


@dataclass
class MaskRecord:
    """The dense mask of one attention."""

    module: str
    form: str = ""  # "causal" or "all true" if it was dropped
    reason: str = ""  # why it stays
    from_input: bool = False
    grouped: bool = False  # whether the keys and values are no longer repeated
    guard: str = ""  # on dynamic sizes, which the proof needs
    queries: int | None = None  # at the example's sizes
    seconds: dict[str, float] = field(default_factory=dict)  # of attention, estimated: "dense", and in each form


@dataclass
class GraphRecord:
    matmuls: list[MatmulRecord] = field(default_factory=list)
    other: list[OpRecord] = field(default_factory=list)
    masks: list[MaskRecord] = field(default_factory=list)
    patterns: dict[str, bool] = field(default_factory=dict)  # each glob, and whether it matched
    notices: list[str] = field(default_factory=list)  # said once per process
    faults: list[str] = field(default_factory=list)  # fallbacks, which fp8.strict turns into errors
    scope: str = ""  # a note on which batches it serves
    replayed: bool = False  # by CUDA graphs
    calls: int = 0

    def add(self, prepared: GraphRecord) -> None:
        """Takes in what the rewrites of Dynamo's graph recorded."""
        self.masks += prepared.masks
        self.faults += prepared.faults

    def check(self, strict: bool) -> None:
        if self.faults and strict:
            raise RuntimeError(f"{self.faults[0]} (This is an error because fp8.strict is set.)")

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> GraphRecord:
        """Raises TypeError or KeyError for anything but what `asdict` makes."""
        return replace(_rebuilt(cls, data), calls=0)


_NESTED = {"matmuls": MatmulRecord, "other": OpRecord, "operands": OperandRecord, "estimate": Estimate}
_NESTED |= {"masks": MaskRecord}


def _rebuilt(kind: type[_Record], data: dict[str, Any]) -> _Record:
    held = {}
    for each in fields(kind):  # type: ignore[arg-type]
        given, inner = data[each.name], _NESTED.get(each.name)
        if given is None and "None" not in str(each.type):
            raise TypeError(f"{each.name} is null")
        if inner and given is not None:
            given = [_rebuilt(inner, row) for row in given] if isinstance(given, list) else _rebuilt(inner, given)
        held[each.name] = given
    return kind(**held)


def cause_of(error: BaseException) -> str:
    """One line that is never empty, for a warning."""
    error = getattr(error, "inner_exception", error)
    first = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first}".removesuffix(": ")
