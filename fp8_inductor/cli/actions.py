"""What each command does."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fp8_inductor.cli import printing, settings
from fp8_inductor.cli.errors import Failure, check_writable, failing_as
from fp8_inductor.cli.models import DTYPES, Source, device
from fp8_inductor.cli.request import Request
from fp8_inductor.inspect.audit import auditing
from fp8_inductor.inspect.diff import text
from fp8_inductor.inspect.diff.changes import PASSES, Change, changes
from fp8_inductor.inspect.diff.page import as_data, page
from fp8_inductor.inspect.explanation import Explanation
from fp8_inductor.inspect.replica import Call
from fp8_inductor.inspect.tracing import Trace, trace
from fp8_inductor.kernels.cards.grouped_tiles import GroupedProblem
from fp8_inductor.kernels.cards.targets import detect
from fp8_inductor.kernels.cards.tuning import Entry, write_table
from fp8_inductor.kernels.grouped import sweep as grouped_sweep
from fp8_inductor.kernels.matmul import sweep
from fp8_inductor.options import parse
from fp8_inductor.reporting.folding import folded
from fp8_inductor.reporting.records import MatmulRecord

_SMALL_MODEL = 2 << 30  # bytes of weights that may be made without asking
_SEE_EXPLAIN = "`explain` lists the linears."
_NO_KERNELS = "The backend generates no kernel of its own here."
_OTHER_KERNELS = (
    "These are the backend's own kernels, for {card}. Inductor writes the rest when it compiles on the GPU: "
    "TORCH_LOGS=output_code prints them there."
)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    try:
        parse(None, options)
    except ValueError as error:
        raise Failure(str(error)) from error
    return options


def _options(request: Request) -> dict[str, Any]:
    target = {"fp8.target": request.target.lower()} if request.target else {}
    return _checked(settings.read(request.settings) | target)


@contextlib.contextmanager
def _running(request: Request, call: Call) -> Iterator[None]:
    kinds = {device() if tensor.is_meta else tensor.device.type for tensor in call.tensors()}
    where = "cuda" if "cuda" in kinds else "cpu"
    autocast = torch.autocast(where, DTYPES[request.autocast]) if request.autocast else contextlib.nullcontext()
    with failing_as("The model failed"), autocast:
        yield


def _traces(request: Request, option_sets: Sequence[Mapping[str, Any]], depth: str) -> list[Trace]:
    def each(call: Call) -> list[Trace]:
        with _running(request, call):
            return [trace(call, options, request.train, depth, device()) for options in option_sets]

    with printing.working("Tracing"):
        source = Source(request)
        call = source.build(real=request.weights)
        weightless = any(tensor.is_meta for tensor in call.tensors())
        if weightless and source.is_factory and sum(tensor.nbytes for tensor in call.tensors()) <= _SMALL_MODEL:
            # Without weights a model may stop short, or fail on a tensor that it keeps out of a copy's reach.
            with contextlib.suppress(Failure):
                if (traces := each(call))[0].complete:
                    return traces
            call = source.build(real=True)
        traces = each(call)
    if not traces[0].complete and not request.weights:
        traces[0].notes.append("Pass --weights to load the weights and run the model.")
    traces[0].notes += source.notes
    return traces


def explain(request: Request, required: Sequence[str], fold: bool) -> int:
    explanation = Explanation(_traces(request, [_options(request)], "plan")[0])
    if request.as_json:
        printing.as_json(explanation.to_dict())
    else:
        printing.report(explanation.table(fold), explanation.closing())
    problems = [f"--require {glob!r} fails: {problem}." for glob in required for problem in explanation.unmet(glob)]
    printing.plain(problems, stderr=True)
    return 1 if problems else 0


def _kernels(found: Sequence[Change]) -> list[dict[str, Any]]:
    """Each source once, with the modules that launch it."""
    users: dict[str, list[str]] = {}
    for change in found:
        for row in (row for hunk in change.hunks for row in hunk.rows):
            for source in row.after.code if row.after else ():
                users.setdefault(source, []).extend(change.modules)
    return [{"modules": folded(modules), "source": source} for source, modules in users.items()]


def _sides(options: Mapping[str, Any], against: Mapping[str, Any]) -> tuple[str, str]:
    def spelt(held: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={held[key]}" if key in held else f"default {key}" for key in against)

    return (spelt(against), spelt(options)) if against else ("before", "after")


def diff(
    request: Request,
    against: Sequence[str],
    modules: Sequence[str],
    passes: Sequence[str],
    code: bool,
    html: Path | None,
    side_by_side: bool,
    context: int,
    fold: bool,
) -> None:
    options, others = _options(request), settings.read(against, "--against")
    option_sets = [options, *([_checked(options | others)] if others else [])]
    if html:
        check_writable(html)
    passes = passes or (PASSES if code and html else PASSES[:-1])
    seen, *theirs = _traces(request, option_sets, "kernels" if code or "fuse" in passes else "graphs")
    if theirs and len(theirs[0].histories) != len(seen.histories):
        raise Failure("The model gave different graphs each time that it was traced, so they cannot be compared.")
    found = changes(seen.histories, theirs[0].histories if theirs else None, modules=modules, passes=passes, fold=fold)
    for glob in modules:
        if not changes(seen.histories, modules=[glob]):
            raise Failure(f"--module {glob!r} matches no module of a graph that has matmuls. {_SEE_EXPLAIN}")
    kernels = _kernels(changes(seen.histories, modules=modules, passes=["fuse"], fold=False)) if code else []
    notes, sides = Explanation(seen).closing(), _sides(options, others)
    if code:
        card = options.get("fp8.target", "this GPU" if device() == "cuda" else "h100")
        notes.append(_OTHER_KERNELS.format(card=card) if kernels else _NO_KERNELS)
    if html:
        with failing_as(f"Cannot write {html}"):
            html.write_text(page(found, request.model, notes, sides), encoding="utf-8")
    changed = [change for change in found if change.changed]
    if request.as_json:
        printing.as_json({"sides": sides, "changes": as_data(changed), "kernels": kernels, "notes": notes})
    elif html:
        printing.plain([*notes, f"Wrote {html}"])
    else:
        heading = [("removed", f"--- {sides[0]}"), ("added", f"+++ {sides[1]}")]
        printing.styled(heading if changed else [("", "No changes.")])
        if side_by_side:
            printing.side_by_side(changed, context)
        else:
            printing.styled(text.unified(changed, context))
        for kernel in kernels:
            printing.styled([("title", f"# Launched for {kernel['modules']}")])
            printing.code(kernel["source"])
        printing.plain([*text.left_alone(found), *notes])


def audit(request: Request, top: int) -> None:
    options = _options(request)
    with printing.working("Auditing"):
        source = Source(request, auditing=True)
        call = source.build(real=True)
        with _running(request, call):
            result = auditing.audit(call.model, call.args, call.kwargs, options=options, train=request.train)
    printing.plain(source.notes, stderr=True)
    if request.as_json:
        printing.as_json(result.to_dict())
        return
    for section in result.sections(top or None):
        if isinstance(section, str):
            printing.plain([section])
        else:
            printing.table(section)


def _hopper() -> str:
    card = detect(torch.device("cuda")) if torch.cuda.is_available() else None
    if card is None or not card.is_hopper:
        found = f"This one is {card.name}" if card else "PyTorch sees no GPU here"
        raise Failure(f"tune times kernels, so it needs a Hopper GPU, such as an H100 or H200. {found}.")
    return card.name


def _grouped_problem(row: MatmulRecord) -> GroupedProblem | None:
    if not (row.kernel_shape and (row.kernel or "").endswith("grouped")):
        return None
    m, n, k = row.kernel_shape
    return GroupedProblem(int(row.batch), (m, n, k), row.role == "wgrad", bool(row.fast_accum))


def _sizes(entry: Entry) -> str:
    return " x ".join(map(str, entry.shape)) + f", {entry.groups} experts" * bool(entry.groups)


def tune(request: Request, output: Path) -> None:
    options = _options(request)
    check_writable(output)
    card = _hopper()
    (seen,) = _traces(request, [options], "plan")
    rows = [row for record in seen.records for row in record.matmuls if row.fp8]
    dense = [row for row in rows if row.fast_accum and row.batch == 1]
    shapes = sorted({(m, n, k) for m, n, k in (row.kernel_shape for row in dense if row.kernel_shape)})
    experts = sorted(set(filter(None, map(_grouped_problem, rows))))
    if not shapes and not experts:
        raise Failure("There is nothing to tune: no matmul of this model could use the template. `explain` says why.")
    with printing.working(f"Tuning on {card}", len(shapes) + len(experts)) as advance, failing_as("The sweep failed"):
        entries = sweep.tune(shapes, advance) + grouped_sweep.tune(experts, advance)
    with failing_as(f"Cannot write {output}"):
        write_table(output, card, entries)
    setting = {"fp8.tuning_table": str(output.resolve())}
    if request.as_json:
        printing.as_json({"card": card, "shapes": shapes, "options": setting, "notes": seen.notes})
        return
    table = [
        (_sizes(e), str(e.tile), str(e.tile.swizzle), "library" if e.library else "ours" if e.groups else "template")
        for e in entries
    ]
    printing.table([("M x N x K", "best tile", "swizzle", "faster"), *table])
    printing.plain(["", *seen.notes, f"Wrote {output}. To use it:", f"  options={json.dumps(setting)}"])
