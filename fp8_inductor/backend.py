"""The `torch.compile` backend: Inductor, with our passes in its hooks."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fp8_inductor import cache
from fp8_inductor.fallback import Compilation
from fp8_inductor.inspect import debugging
from fp8_inductor.inspect.diff.watch import History, Watcher
from fp8_inductor.internals import cached_backends, reset_cudagraph_trees, substituted
from fp8_inductor.options import Options, parse
from fp8_inductor.passes.graph.inputs import describe_inputs
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.passes.plan.devices import check_devices, is_on_a_gpu
from fp8_inductor.passes.prepare import prepare
from fp8_inductor.reporting import report as reporting
from fp8_inductor.reporting.records import GraphRecord

log = logging.getLogger("fp8_inductor")
_IDLE = "Nothing that has been compiled so far runs in FP8."


class Backend:
    compiler_name = "fp8"

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._used_cudagraphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        ours, inductor = parse(mode, options)
        # A reset forgets its backends, and a model that was wrapped before it does not remind Dynamo of them.
        cached_backends.setdefault(id(self), self)
        self._used_cudagraphs |= bool(inductor.get("triton.cudagraphs"))
        debug = debugging.DebugOutput(ours)
        prepared = prepare(module, ours)
        inputs = describe_inputs(module)
        key = cache.key(module, inputs, ours, inductor)
        watchers: list[Watcher] = []

        def start(chosen: Options) -> Pipeline:
            watchers[:] = [Watcher(inputs)] * debug.is_open
            pipeline = Pipeline(chosen, inputs, tuple(watchers))
            pipeline.record.add(prepared)
            check_devices(module, pipeline.record)
            self._announce(pipeline.record, ours)
            return pipeline

        compilation = Compilation(key, inductor, start, lambda record: self._announce(record, ours))
        compiled, record = compilation.run(module, example_inputs, ours)
        if substituted:
            record.notices.append(f"This torch has no {' or '.join(substituted)}. FP8 runs all the same.")
        reporting.compiled[key] = record
        self._announce(record, ours)
        log.info("%s", reporting.Report([record], first=list(reporting.compiled).index(key)))
        for watcher in watchers:
            debug.publish(key, History(record, watcher.stages))
        self._say_if_idle(module, record, waits=any(each.before_break for each in inputs))
        return reporting.counted(compiled, record)

    def _say_if_idle(self, module: fx.GraphModule, record: GraphRecord, waits: bool) -> None:
        """A graph that ends in a break waits: the model's linears may come after it."""
        rows = [row for each in reporting.compiled.values() for row in each.matmuls if not row.is_trivial]
        has_attention = any(row.fp8 for each in reporting.compiled.values() for row in each.other)
        is_idle = rows and not has_attention and not any(row.fp8 for row in rows) and not record.faults
        if is_idle and is_on_a_gpu(module) and not waits and _IDLE not in self._said:
            self._said.add(_IDLE)
            largest = max(rows, key=lambda row: row.flops)
            cause = f"For the largest matmul, {largest.module}: {largest.reason}."
            warnings.warn(f"fp8_inductor: {_IDLE} {cause} See fp8_inductor.report().", stacklevel=1)

    def _announce(self, record: GraphRecord, options: Options) -> None:
        record.check(options.strict)
        for message in (*record.faults, *record.notices):
            if message not in self._said:
                self._said.add(message)
                warnings.warn(f"fp8_inductor: {message}", stacklevel=1)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reporting.reset()
        debugging.histories.clear()
        self._said.clear()
        if self._used_cudagraphs:
            reset_cudagraph_trees()


backend = Backend()
