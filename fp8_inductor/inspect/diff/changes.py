"""The differences between two snapshots, by module, with repeated layers folded into one."""

import itertools
import linecache
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from fp8_inductor.inspect.diff.snapshot import Label, Step
from fp8_inductor.inspect.diff.watch import History, Stage
from fp8_inductor.names import matches
from fp8_inductor.passes.pipeline import CONVERSIONS
from fp8_inductor.passes.rewrite.linear import Linears
from fp8_inductor.reporting.folding import folded, without_numbers
from fp8_inductor.reporting.records import GraphRecord, MatmulRecord

PASSES = (*(conversion.name for conversion in CONVERSIONS), "routing", "attention", "fuse")
_LATE_OPS = {"grouped": ("grouped_mm",), "batched": ("bmm", "baddbmm")}  # listed even where they are left alone
_FP8_MATMULS = (
    "scaled_mm",
    "grouped_scaled_mm",
    "grouped_weight_grad",
    "picked_scaled_mm",
    "head_weight_gradient",
    "fp8_mm",
)
_PHASES = ("forward", "backward")


@dataclass(frozen=True)
class Line:
    """One node, as it reads inside its module."""

    name: str
    op: str
    type: str
    text: str
    inputs: dict[str, str]  # the type of each, by name
    rule: str
    source: str
    matmul: MatmulRecord | None
    code: tuple[str, ...]


@dataclass(frozen=True)
class Row:
    before: Line | None
    after: Line | None
    changed: bool


@dataclass
class Hunk:
    """The forward or the backward nodes of one module."""

    phase: str
    rows: list[Row]
    rules: list[str]  # empty if nothing changed
    source: str  # file and line
    statement: str  # what that line says


@dataclass
class Change:
    graph: int
    stage: str
    modules: list[str]  # the lines are those of the first
    hunks: list[Hunk]
    left_alone: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return folded(self.modules)

    @property
    def changed(self) -> bool:
        return any(hunk.rules for hunk in self.hunks)


def _relative(label: Label, module: str) -> str:
    """A node's name as seen from `module`: its path from the nearest holder of both."""
    if label.module == module:
        return label.name
    theirs = label.module.split(".") if label.module else ["top"]
    alike = [a == b for a, b in zip(theirs, module.split("."), strict=False)]
    start = min([*alike, False].index(False), len(theirs) - 1)
    return ".".join([*theirs[start - 1 if start and theirs[start].isdecimal() else start :], label.name])


class _Side:
    """A snapshot, with the plan that it was made under."""

    def __init__(self, steps: Sequence[Step], record: GraphRecord) -> None:
        self._types = {step.label: step.type for step in steps}
        self._matmuls = {row.node: row for row in record.matmuls}
        self.steps: dict[tuple[str, str], dict[str, Step]] = defaultdict(dict)
        for step in steps:
            self.steps[step.label.module, step.phase][step.label.name] = step

    def _remark(self, step: Step) -> str:
        row = self._matmuls.get(step.matmul)
        kernel = row.kernel if row and step.op in _FP8_MATMULS and row.kernel != "emulated" else None
        swizzle = f"swizzle {row.swizzle}" if row and kernel and row.swizzle else None
        return ", ".join(filter(None, (kernel, swizzle, step.tag)))

    def content(self, step: Step | None) -> Hashable:
        return step and (step.op, step.arguments, step.type, self._remark(step))

    def pattern(self, step: Step | None) -> Hashable:
        """Equal for the same node of another layer, wherever its module's inputs come from."""
        if step is None:
            return None
        arguments = tuple(
            piece if isinstance(piece, str) else piece.name if piece.module == step.label.module else self._types[piece]
            for piece in step.arguments
        )
        return step.label.name, step.op, arguments, step.type, self._remark(step)

    def line(self, step: Step | None) -> Line | None:
        if step is None:
            return None
        module, name = step.label
        arguments = "".join(piece if isinstance(piece, str) else _relative(piece, module) for piece in step.arguments)
        text = f"{name}{': ' if step.type else ''}{step.type} = {step.op}({arguments})"
        text += f"  # {remark}" if (remark := self._remark(step)) else ""
        inputs = {_relative(piece, module): self._types[piece] for piece in step.arguments if isinstance(piece, Label)}
        matmul = self._matmuls.get(step.matmul)
        return Line(name, step.op, step.type, text, inputs, step.rule, step.source, matmul, step.code)

    def left_alone(self, module: str) -> list[str]:
        rows = (self._matmuls.get(step.matmul) for phase in _PHASES for step in self.steps[module, phase].values())
        return list(dict.fromkeys(row.reason for row in rows if row and row.reason))


def _paired(before: dict[str, Step], after: dict[str, Step]) -> Iterator[tuple[Step | None, Step | None]]:
    """By name, in the new order. A node that only moved is no change."""
    gone: dict[str | None, list[Step]] = defaultdict(list)  # by the surviving node that they followed
    survivor = None
    for name, step in before.items():
        if name in after:
            survivor = name
        else:
            gone[survivor].append(step)
    yield from ((step, None) for step in gone[None])
    for name, step in after.items():
        yield before.get(name), step
        yield from ((each, None) for each in gone[name])


def _rule(row: Row, stage: str) -> str:
    if stage == "fuse":
        return "fuse"
    rules = (line.rule for line in (row.after, row.before) if line and line.rule)
    return next(rules, "choose what backward keeps" if row.after else "")


def _hunk(phase: str, rows: list[Row], stage: str) -> Hunk:
    changed = [row for row in rows if row.changed]
    rules = list(dict.fromkeys(filter(None, (_rule(row, stage) for row in changed))))
    lines = [line for row in changed or rows for line in (row.after, row.before) if line and line.source]
    source = next((line.source for line in sorted(lines, key=lambda line: line.matmul is None)), "")
    path, _, number = source.rpartition(":")
    statement = linecache.getline(path, int(number)).strip() if source else ""
    return Hunk(phase, rows, rules or (["no longer used"] if changed else []), source, statement)


def _compare(graph: int, stage: str, old: _Side, new: _Side, modules: Sequence[str], fold: bool) -> list[Change]:
    changes: dict[Hashable, Change] = {}
    for module in modules:
        pairs = {
            phase: [(a, b, old.content(a) != new.content(b)) for a, b in _paired(old.steps[key], new.steps[key])]
            for phase in _PHASES
            for key in [(module, phase)]
        }
        flat = [pair for phase in _PHASES for pair in pairs[phase]]
        patterns = tuple((old.pattern(a), new.pattern(b)) for a, b, _ in [p for p in flat if p[2]] or flat)
        left_alone = new.left_alone(module)
        likeness = (without_numbers(module), patterns, tuple(left_alone)) if fold else module
        if likeness not in changes:
            rows = {at: [Row(old.line(a), new.line(b), differ) for a, b, differ in pairs[at]] for at in _PHASES}
            hunks = [_hunk(phase, rows[phase], stage) for phase in _PHASES if rows[phase]]
            changes[likeness] = Change(graph, stage, [], hunks, left_alone)
        changes[likeness].modules.append(module)
    return list(changes.values())


def _modules(*snapshots: Sequence[Step]) -> list[str]:
    """In the order in which they run, which is not that of their parameters."""
    steps = sorted(itertools.chain(*snapshots), key=lambda step: step.op == "input")
    return list(dict.fromkeys(step.label.module for step in steps))


def _touched(stage: Stage) -> set[str]:
    return {step.label.module for step in set(stage.before) ^ set(stage.after)}


def changes(
    histories: Sequence[History],
    against: Sequence[History] | None = None,
    *,
    modules: Sequence[str] = (),
    passes: Sequence[str] = PASSES,
    fold: bool = True,
) -> list[Change]:
    """Each module before and after each pass, or with `against`, after the pass under two sets of options.

    The pass for linears lists the unchanged modules too. `modules` holds globs, as `fp8.skip` does.
    """
    found: list[Change] = []
    for graph, history in enumerate(histories):
        for name, stage in history.stages.items():
            if name not in passes:
                continue
            other = against[graph] if against else history
            theirs = other.stages.get(name, Stage(stage.before, stage.before))
            old = theirs.after if against else stage.before
            chosen = _modules(stage.after, old)
            if name != Linears.name:
                busy = _touched(stage) | _touched(theirs)
                busy |= {step.label.module for step in stage.after if step.op in _LATE_OPS.get(name, ())}
                chosen = [module for module in chosen if module in busy]
            chosen = [module for module in chosen if not modules or any(matches(glob, module) for glob in modules)]
            sides = _Side(old, other.record), _Side(stage.after, history.record)
            found += _compare(graph, name, *sides, chosen, fold)
    return found
