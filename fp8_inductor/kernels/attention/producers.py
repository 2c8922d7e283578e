"""How the casts get Q, K and V: a small program for each, such as a norm and a rotary embedding, and its Triton.

A program gives one head of some tokens, as the two halves of its columns. Held so, a rotary embedding that swaps the
halves moves no data between threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from fp8_inductor.kernels.codegen.pointwise import ARITHMETIC, TRITON_TYPES
from fp8_inductor.kernels.codegen.program import Extent
from fp8_inductor.kernels.codegen.signature import Signature, indent

Axis = Literal["batch", "head", "token", "column"]


class Index(NamedTuple):
    """The kernel's position along an axis, plus `start`, in a dim of `size` elements."""

    axis: Axis
    size: Extent
    start: Extent = 0
    taken: int = 0  # the number of columns at hand


# For each dim of a tensor, the indices that it merges, outermost first. A dim that is broadcast has none.
Place = tuple[tuple[Index, ...], ...]


@dataclass(frozen=True, eq=False)
class Step:
    """A tile of tokens and columns in fp32, or something that broadcasts to one.

    op            detail
    load          the input's number, and the place to read
    constant      the number
    round         the dtype
    row_sum       the number of columns
    every_other   the number of columns taken, and the first: 0 or 1
    interleave    the number of columns in each of two tiles
    seam          the first token that takes the second tile
    any other     none: it is a key of `pointwise.ARITHMETIC`
    """

    op: str
    args: tuple[Step, ...] = ()
    detail: Any = None

    @functools.cached_property
    def by_head(self) -> bool:
        indices = [index for dim in self.detail[1] for index in dim] if self.op == "load" else []
        return any(index.axis == "head" for index in indices) or any(arg.by_head for arg in self.args)

    @functools.cached_property
    def ops(self) -> frozenset[str]:
        """Its own, and those of all that it is made from."""
        return frozenset([self.op]).union(*(arg.ops for arg in self.args))


Producer = tuple[Step, Step]


def halves(sizes: Sequence[Extent]) -> list[Place]:
    """The two places of an operand of these sizes."""
    batch, heads, tokens, width = sizes
    half, leading = int(width) // 2, (Index("batch", batch), Index("head", heads), Index("token", tokens))
    dims = tuple((index,) if index.size != 1 else () for index in leading)
    return [(*dims, (Index("column", width, start, half),)) for start in (0, half)]


def loaded(number: int, sizes: Sequence[Extent]) -> Producer:
    """An operand that is in memory as it is."""
    low, high = (Step("load", (), (number, place)) for place in halves(sizes))
    return low, high


class _Writer:
    """What is the same for every head, such as a rotary embedding's angles, goes in `shared`."""

    def __init__(self, signature: Signature, inputs: Sequence[Any]) -> None:
        self.signature, self.inputs = signature, inputs
        self.shared: list[str] = []
        self.lines: list[str] = []
        self.names: dict[Step, str] = {}
        self.arguments: dict[str, None] = {}

    def extent(self, size: Extent) -> str:
        text = self.signature.extent(size)
        self.arguments |= {text: None} if text in self.signature.arguments else {}
        return text

    def name(self, step: Step) -> str:
        if step not in self.names:
            text = self._text(step, [self.name(arg) for arg in step.args])
            self.names[step] = f"v{len(self.names)}"
            (self.lines if step.by_head else self.shared).append(f"{self.names[step]} = {text}")
        return self.names[step]

    def _load(self, number: int, place: Place) -> str:
        pointer = f"in_{number}"
        self.signature.arguments[pointer], self.arguments[pointer] = self.inputs[number], None
        terms, mask = {}, ""
        for dim, stride in zip(place, self.signature.launcher.layout(self.inputs[number]).strides, strict=True):
            for index in reversed(dim):
                own = f"tl.arange(0, {index.taken})[None, :].to(tl.int64)" if index.taken else index.axis
                at = own if index.start == 0 else f"({own} + {self.extent(index.start)})"
                terms[index.axis] = f"{at} * {self.extent(stride)}"
                if index.axis == "token":
                    mask = f", ({at} >= 0) & ({at} < {self.extent(index.size)}), 0.0"
                stride *= index.size
        offsets = [terms[axis] for axis in ("batch", "head", "token", "column") if axis in terms]
        return f"tl.load({' + '.join([pointer, *offsets])}{mask}).to(tl.float32)"

    def _text(self, step: Step, args: list[str]) -> str:
        match step.op:
            case "load":
                return self._load(*step.detail)
            case "constant":
                literal = repr(float(step.detail)) if math.isfinite(step.detail) else f'float("{step.detail}")'
                return f"tl.full((), {literal}, tl.float32)"
            case "round":
                return f"{args[0]}.to({TRITON_TYPES[step.detail]}).to(tl.float32)"
            case "row_sum":
                return f"tl.sum({_tile(args[0], step.detail)}, 1)[:, None]"
            case "every_other":
                count, first = step.detail
                return f"tl.split(tl.reshape({_tile(args[0], 2 * count)}, (token.shape[0], {count}, 2)))[{first}]"
            case "interleave":
                even, odd = (_tile(arg, step.detail) for arg in args)
                return f"tl.reshape(tl.join({even}, {odd}), (token.shape[0], {2 * step.detail}))"
            case "seam":
                return f"tl.where(token < {self.extent(step.detail)}, {args[0]}, {args[1]})"
        return ARITHMETIC[step.op].format(*args)


def _tile(name: str, columns: int) -> str:
    return f"tl.broadcast_to({name}, (token.shape[0], {columns}))"


def write(signature: Signature, name: str, producer: Producer, inputs: Sequence[Any], width: int) -> list[Any]:
    """Defines two functions, and returns their names and the `arguments` that both take:

    shared = name_shared(batch, token, *arguments)
    low, high = name_halves(shared, batch, head, token, *arguments)
    """
    writer = _Writer(signature, inputs)
    results = ", ".join(_tile(writer.name(half), width // 2) for half in producer)
    wanted = [*producer, *(arg for step in writer.names if step.by_head for arg in step.args)]
    kept = ["token", *dict.fromkeys(writer.names[step] for step in wanted if not step.by_head)]
    arguments, unpacked = ", ".join(writer.arguments), [f"{each} = shared[{i}]" for i, each in enumerate(kept) if i]
    signature.preamble += [
        "@triton.jit",
        f"def {name}_shared(batch, token, {arguments}):",
        *indent([*writer.shared, f"return {signature.spell(kept)}"]),
        "@triton.jit",
        f"def {name}_halves(shared, batch, head, token, {arguments}):",
        *indent([*unpacked, *writer.lines, f"return {results}"]),
    ]
    return [f"{name}_shared", f"{name}_halves", list(writer.arguments)]


DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # that a program can load
