"""`audit`: runs real data through the plan, op by op, and measures what FP8 does to it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8_inductor.inspect.audit.findings import Audit
from fp8_inductor.inspect.audit.nonfinite import Origin, Tracker
from fp8_inductor.inspect.audit.probes import CASTS, PROBE, CastSite, MatmulSite, Prober
from fp8_inductor.inspect.audit.statistics import MatmulTally, OperandTally
from fp8_inductor.inspect.diff.snapshot import op_name
from fp8_inductor.inspect.replica import Call, boxed, shared, unnoticed
from fp8_inductor.inspect.tracing import Trace
from fp8_inductor.internals import tree_leaves
from fp8_inductor.kernels import ops
from fp8_inductor.options import parse
from fp8_inductor.passes.graph.builder import RULE
from fp8_inductor.passes.graph.inputs import Input, describe_inputs, locate_inputs
from fp8_inductor.passes.graph.nodes import aten
from fp8_inductor.passes.graph.source import module_name, source_line
from fp8_inductor.passes.match.linears import GROUPED
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.reporting.records import MatmulRecord

_NO_LOSS = "The model gave no loss and there is no loss_fn, so backward started from random gradients."


class _Auditor:
    """A backend whose graphs measure themselves."""

    def __init__(self, call: Call, seen: Trace) -> None:
        self.seen, self.tracker = seen, Tracker()
        self.operands: dict[tuple[str, CastSite], OperandTally] = defaultdict(OperandTally)
        self.matmuls: dict[tuple[str, MatmulSite], MatmulTally] = defaultdict(MatmulTally)
        # Casts of sorted rows wait for their matmul, which knows how many of those count.
        self.waiting: dict[tuple[str, MatmulSite], list[tuple[CastSite, list[Tensor]]]] = defaultdict(list)
        self.records: dict[MatmulSite, MatmulRecord] = {}
        # Blocks may share a graph, whose names start inside the block. The weights of each call tell them apart.
        self._running: dict[str, str] = {}
        self._names: dict[int, list[str]] = defaultdict(list)
        if (owner := call.owner) is not None:
            for name, tensor in (*owner.named_parameters(remove_duplicate=False), *owner.named_buffers()):
                self._names[id(tensor)].append(name)

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        inputs, prober = describe_inputs(module), Prober()

        def interpret(half: fx.GraphModule, _: Any, is_backward: bool = False, **__: Any) -> Any:
            phase = "backward" if is_backward else "forward"
            return boxed(lambda *args: _Run(half, self, inputs, prober, phase).run(*args))

        pipeline = Pipeline(self.seen.options, inputs, [prober])
        pipeline.fuses_routing = False  # The marked casts must stay as they are. Fused, they give the same bytes.
        compiled = self.seen.compile(pipeline, module, example_inputs, interpret)
        rows = {row.node: row for row in pipeline.record.matmuls}
        self.records |= {site: rows[site.node] for site in prober.sites}

        def run(*args: Any) -> Any:
            pairs = ((held.name, self._names.get(id(arg))) for held, arg in zip(inputs, args, strict=True))
            self._running = renamed = {name: full[0] for name, full in pairs if full and name not in full}
            outputs = compiled(*args)
            for output in outputs:
                if isinstance(output, Tensor) and output.grad_fn is not None:
                    output.grad_fn.register_prehook(lambda _: setattr(self, "_running", renamed))
            return outputs

        return run

    def full_name(self, module: str) -> str:
        for name, full in self._running.items():
            tail = name.removeprefix(module) if module else f".{name}"
            if f"{name}.".startswith(f"{module}." if module else "") and full.endswith(tail):
                return full.removesuffix(tail)
        return module


class _Run(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, auditor: _Auditor, inputs: Sequence[Input], prober: Prober, phase: str):
        super().__init__(module)
        self.extra_traceback = False
        self._auditor, self._prober, self._phase = auditor, prober, phase
        self._inputs = locate_inputs(module.graph, inputs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # As Inductor does: a pass may change the strides under a view.
        result = super().call_function(aten.reshape.default if target is aten.view.default else target, args, kwargs)
        if target is ops.grouped_scaled_mm:  # The rows after the last group are not written, and may look like NaN.
            result[int(ops.GroupedMatmul(*args).ends[-1]) :] = 0
        return result

    def run_node(self, node: fx.Node) -> Any:
        result, auditor = super().run_node(node), self._auditor
        for site in node.meta.get(CASTS, ()) if node.op == "call_function" else ():
            tensors = [*self.fetch_args_kwargs_from_env(node)[0][:2], result]
            tensors = [tensor.mT if site.turned else tensor for tensor in tensors]
            module = auditor.full_name(auditor.records[site.matmul].module)
            if site.has_sorted_rows:
                auditor.waiting[module, site.matmul].append((site, tensors))
            else:
                auditor.operands[module, site].add(*tensors)
        if node.target is PROBE:
            _, operands, position = self.fetch_args_kwargs_from_env(node)[0]
            self._compare(self._prober.sites[position], result, operands)
        is_weight = node in self._inputs and self._inputs[node].static
        auditor.tracker.see(node, result, is_weight, functools.partial(self._origin, node))
        return result

    def _compare(self, site: MatmulSite, result: Tensor, operands: Sequence[Tensor]) -> None:
        auditor = self._auditor
        reference, record = site.reference(operands), auditor.records[site]
        module = auditor.full_name(record.module)
        by_channel = record.role == "wgrad" and record.operands[-1].producer != "softmax"  # values are no weight
        auditor.matmuls[module, site].add(result[: len(reference)], reference, by_channel, site.op is GROUPED)
        for cast, tensors in auditor.waiting.pop((module, site), ()):
            if used := site.used_rows(operands):
                auditor.operands[module, cast].add(*(tensor[:used] for tensor in tensors))

    def _origin(self, node: fx.Node, kind: str) -> Origin:
        if node.op != "placeholder":
            module, where = module_name(node), f"the result of {op_name(node)}"
        elif node not in self._inputs:
            module, where = "", "the incoming gradient" if self._phase == "backward" else "an input"
        elif self._inputs[node].static:
            module, _, leaf = self._inputs[node].name.rpartition(".")
            where = f"its {leaf}"
        else:
            module, where = "", f"the input {self._inputs[node].name}".strip()
        source = source_line(node) if node.op != "placeholder" else ""
        return Origin(kind, self._auditor.full_name(module), where, self._phase, source, RULE in node.meta)


def _differentiable(held: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _backward(output: Any, loss_fn: Callable[[Any], Tensor] | None, auditor: _Auditor) -> None:
    loss = loss_fn(output) if loss_fn else output.get("loss") if isinstance(output, Mapping) else output
    loss = loss if loss_fn else getattr(output, "loss", loss)
    is_scalar = isinstance(loss, Tensor) and loss.numel() == 1
    if loss_fn and not is_scalar:
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a tensor that holds one number, not {got}.")
    roots = _differentiable(loss if is_scalar else output)
    if not roots:
        raise ValueError("There is no backward to audit: nothing that the model or loss_fn returns needs a gradient.")
    auditor.tracker.finish(roots, "forward")
    if not is_scalar:
        auditor.seen.notes.append(_NO_LOSS)
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
    # Asked for by leaf, so that no `.grad` changes, not even of a tensor that a function has closed over.
    grads = torch.autograd.grad(roots, _leaves(roots), None if is_scalar else seeds, allow_unused=True)
    auditor.tracker.finish(grads, "backward")


def _leaves(roots: Sequence[Tensor]) -> list[Tensor]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def audit(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
    loss_fn: Callable[[Any], Tensor] | None = None,
) -> Audit:
    """The error that FP8 makes on these arguments, operand by operand and matmul by matmul, worst first.

    A copy of the model runs, which shares its weights. With `train` or a `loss_fn`, backward runs too: from
    `loss_fn(output)`, else from the output if it is or has a `loss`, else from random gradients.
    """
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the model's output, not {type(loss_fn).__name__}.")
    train = train or loss_fn is not None
    seen, call = Trace(*parse(None, options)), Call.of(model, args, kwargs)
    if any(tensor.is_meta for tensor in call.tensors()):
        raise ValueError("audit needs real weights and data, and these are on the meta device. explain needs neither.")
    call = call.replica(shared)
    auditor = _Auditor(call, seen)
    with unnoticed(), torch.set_grad_enabled(train):
        output = call.run(auditor, train)
        auditor.tracker.finish(output, "forward")
        if train:
            _backward(output, loss_fn, auditor)
    return _findings(auditor)


def _findings(auditor: _Auditor) -> Audit:
    def named(module: str, site: MatmulSite) -> dict[str, Any]:
        return {"module": module, "role": auditor.records[site].role}

    operands = []
    for (module, site), tally in auditor.operands.items():
        record = next(each for each in auditor.records[site.matmul].operands if each.name == site.operand)
        scale = {"operand": site.operand, "scale_source": record.scale_source, "bound": record.bound}
        operands.append(named(module, site.matmul) | scale | tally.figures())
    matmuls = [named(*key) | tally.figures() for key, tally in auditor.matmuls.items()]
    patterns = {module: auditor.records[site].module for module, site in auditor.matmuls}
    return Audit(operands, matmuls, auditor.tracker.first, patterns, auditor.seen)
