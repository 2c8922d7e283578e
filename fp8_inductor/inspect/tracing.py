"""Plans a model's graphs as the backend would, on fake tensors, and compiles nothing."""

import contextlib
import functools
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fp8_inductor.inspect import attention, kernel_text
from fp8_inductor.inspect.diff.watch import History, Watcher
from fp8_inductor.inspect.replica import Call, shared, unnoticed
from fp8_inductor.internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
    compile_fx,
    functorch_config,
)
from fp8_inductor.options import Options, parse
from fp8_inductor.passes.graph.inputs import describe_inputs, is_subgraph
from fp8_inductor.passes.graph.source import is_users
from fp8_inductor.passes.hooks import Hook, autograd_settings
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.passes.plan.devices import check_devices
from fp8_inductor.passes.prepare import prepare
from fp8_inductor.reporting.folding import folded
from fp8_inductor.reporting.records import GraphRecord
from fp8_inductor.reporting.report import counted

_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)
_LONGEST_LISTING = 200  # characters
_UNFIT_FOR_FAKES = ("FakeTensor", "fake tensor", "tensor subclasses", "meta tensor")


class _Planned(BaseException):
    """Ends a compile once the plan is made. It is no Exception, so that the compiler's handlers let it through."""


@dataclass
class Trace:
    """What a tool's backend saw during one call of the model."""

    options: Options
    inductor: dict[str, Any]
    records: list[GraphRecord] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool = True
    stands_for_a_gpu: bool = False

    def compile(self, pipeline: Pipeline, module: fx.GraphModule, inputs: Sequence[Any], inner_compile: Any) -> Any:
        """Runs the backend's hooks, and then `inner_compile` in place of Inductor's code generation, if anything."""
        hooks, pipeline.driver.only_plans = pipeline.hooks("", self.inductor), True
        if inner_compile is None:
            hooks["joint_custom_post_pass"] = Hook(_stop, "", hooks["joint_custom_post_pass"])
        pipeline.record.add(prepare(module, self.options))
        if self.stands_for_a_gpu:
            attention.fuse_as_on_a_gpu(module)
        check_devices(module, pipeline.record)
        pipeline.record.notices.clear()  # They are about running the compiled graph.
        compiled: Any = None
        at_once = functorch_config.patch(force_non_lazy_backward_lowering=True)
        with autograd_settings(observed=True), at_once, contextlib.suppress(_Planned):
            compiled = compile_fx(module, inputs, inner_compile=inner_compile or _never, config_patches=hooks)
        pipeline.driver.finish()
        pipeline.record.check(self.options.strict)
        self._note_break(module)
        self.records.append(pipeline.record)
        return compiled

    def _note_break(self, module: fx.GraphModule) -> None:
        ending = getattr(module, "compile_subgraph_reason", None)
        if ending is not None and ending.graph_break:
            cause = ending.reason.strip().partition("\n")[0].rstrip(".")
            cause = "Dynamo cannot trace a call there" if cause == "step_unsupported" else cause
            self.notes.append(f"Graph {len(self.records)} ends in a graph break{_place(ending.user_stack)}: {cause}.")


def _stop(graph: fx.Graph) -> None:
    if not is_subgraph(graph):
        raise _Planned


def _never(*_: Any, **__: Any) -> Any:
    raise _Planned  # in case Inductor's joint passes are switched off


def _place(frames: Sequence[traceback.FrameSummary]) -> str:
    return next((f" at {frame.filename}:{frame.lineno}" for frame in reversed(frames) if is_users(frame.filename)), "")


def _fake(mode: FakeTensorMode, device: torch.device | str, tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return mode.from_tensor(tensor.detach(), static_shapes=True)  # type: ignore[no-any-return]
    with mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _run(call: Call, trace: Trace, train: bool, depth: str, mode: FakeTensorMode | None) -> None:
    trace.stands_for_a_gpu, reached = mode is not None and trace.options.target != "auto", set[int]()

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        inputs = describe_inputs(module)
        watcher = Watcher(inputs)
        pipeline = Pipeline(trace.options, inputs, [] if depth == "plan" else [watcher])
        fuser = functools.partial(kernel_text.fuse_and_watch, watcher, trace.options) if depth == "kernels" else None
        trace.compile(pipeline, module, example_inputs, fuser)
        trace.histories.append(History(pipeline.record, watcher.stages))

        def unconverted(*args: Any) -> Any:
            reached.update(map(id, args))
            with mode or contextlib.nullcontext():
                return module(*args)

        return counted(unconverted, pipeline.record)

    with unnoticed(), attention.flex_on_any_device() if trace.stands_for_a_gpu else contextlib.nullcontext():
        call.run(backend, train)
    trace.notes += _unreached(call.owner, reached) if call.owner is not None and trace.records else []


def _unreached(model: torch.nn.Module, reached: set[int]) -> list[str]:
    linears = [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    names = [name for name, each in linears if reached.isdisjoint(map(id, (*each.parameters(), *each.buffers())))]
    listing = textwrap.shorten(folded(names), _LONGEST_LISTING, placeholder=" ...")
    return (
        [f"This call takes {len(names)} linears through no graph, so the plan lacks them: {listing}"] if names else []
    )


def _needs_values(error: Exception) -> bool:
    if isinstance(error, _NEEDS_VALUES):
        return True
    return type(error) in (RuntimeError, NotImplementedError) and any(word in str(error) for word in _UNFIT_FOR_FAKES)


def trace(
    call: Call, options: Mapping[str, Any] | None, train: bool, depth: str = "plan", device: str = "cpu"
) -> Trace:
    """`depth` is "plan", "graphs" for snapshots too, or "kernels". Meta tensors are taken to be on `device`."""
    result = Trace(*parse(None, options))
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        _run(call.replica(functools.partial(_fake, mode, device)), result, train, depth, mode)
    except Exception as error:
        if not _needs_values(error):
            raise
        cause = f"The model needs a tensor's values{_place(traceback.extract_tb(error.__traceback__))}"
        if any(tensor.is_meta for tensor in call.tensors()):
            result.complete = False
            result.notes.append(f"{cause}, and has no weights. What runs after that is missing here.")
        else:
            result = Trace(result.options, result.inductor, notes=[f"{cause}, so it was run. Other data may differ."])
            _run(call.replica(shared), result, train, depth, None)
    return result
