"""Compiles one of Dynamo's graphs with our kernels, else on the portable path, else with plain Inductor.

Forward compiles at once, so a failure there starts the graph afresh. Backward compiles when it is first run. By then
forward has kept FP8 tensors for it, so its fallbacks are other ways to compute the same FP8 ops.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fp8_inductor import cache
from fp8_inductor.internals import RestartAnalysis, SkipFrame, compile_fx, compile_fx_inner, inductor_config
from fp8_inductor.options import Options
from fp8_inductor.passes.hooks import autograd_settings
from fp8_inductor.passes.lower.portable import spell_out
from fp8_inductor.passes.pipeline import Pipeline
from fp8_inductor.reporting.records import Estimate, GraphRecord, cause_of

log = logging.getLogger("fp8_inductor")

_PORTABLE = (
    f"Our own kernels did not compile under torch {torch.__version__}, so FP8 runs on the library's matmuls and "
    "Inductor's kernels, which is slower. The cause: {}"
)
_PLAIN = "A {} runs under plain Inductor, because its FP8 form did not compile: {}"
_NO_REPORT = "A graph came from a compile cache that holds no report for it, so its matmuls are not listed."


@dataclass
class Compilation:
    key: str
    inductor: dict[str, Any]
    start: Callable[[Options], Pipeline]  # makes the pipeline for each attempt
    announce: Callable[[GraphRecord], None]  # hears of a record whenever it may have new faults

    def run(self, module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> tuple[Any, GraphRecord]:
        cause, without_kernels = "", replace(options, gemm_backend="library", kernels="inductor")
        for portable in (False, True):
            pipeline = self.start(without_kernels if portable else options)
            pipeline.portable = portable
            try:
                return self._attempt(pipeline, module, example_inputs, cause)
            except (RestartAnalysis, SkipFrame):
                raise
            except Exception as error:
                if options.strict:
                    raise
                log.debug("Compiling the FP8 graph failed", exc_info=True)
                cause = cause or cause_of(error)
            if not pipeline.driver.ran:
                break
        # A model that no backend can compile raises here, as it would without us.
        compiled = compile_plainly(module, example_inputs, self.inductor)
        _give_up(pipeline.record, "graph", cause, ("forward", "dgrad", "wgrad"))
        return compiled, pipeline.record

    def _attempt(
        self, pipeline: Pipeline, module: fx.GraphModule, example_inputs: Sequence[Any], cause: str
    ) -> tuple[Any, GraphRecord]:
        key, record = self.key + "-portable" * pipeline.portable, pipeline.record

        def compile_half(half: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
            def compile_module() -> Any:
                with inductor_config.patch(_for_the_cpp_wrapper() if settings.get("cpp_wrapper") else {}):
                    return compile_fx_inner(half, inputs, **settings)

            if pipeline.options.strict or not settings.get("is_backward"):
                return compile_module()
            faults = len(record.faults)
            compiled = _compile_backward(pipeline, half, compile_module)
            if len(record.faults) > faults:
                cache.save(key, record)
                self.announce(record)
            return compiled

        with autograd_settings(observed=bool(pipeline.driver.observers)):
            patches = pipeline.hooks(key, self.inductor)
            compiled = compile_fx(module, example_inputs, inner_compile=compile_half, config_patches=patches)
        if pipeline.driver.ran:
            pipeline.driver.finish()
            cache.save(key, record)
        elif (stored := cache.load(key)) is not None:
            record = stored
        else:
            record.patterns = {}
            record.notices.append(_NO_REPORT)
        record.faults += [_PORTABLE.format(cause)] if cause else []
        return compiled, record


def _for_the_cpp_wrapper() -> dict[str, Any]:
    """What Inductor sets for itself, except in a backward that compiles late, where `cpp_wrapper` is a mere option.

    Without it no kernel's binary is kept, and the wrapper finds none, or that of a forward kernel of the same name.
    """
    if inductor_config.triton.store_cubin:
        return {}
    ahead = inductor_config.triton.autotune_at_compile_time is not False
    return {"triton.store_cubin": True, "triton.autotune_at_compile_time": ahead, "triton.cudagraphs": False}


def compile_plainly(module: fx.GraphModule, example_inputs: Sequence[Any], inductor: dict[str, Any]) -> Any:
    return torch._inductor.compile(module, list(example_inputs), inductor)


def _compile_backward(pipeline: Pipeline, module: fx.GraphModule, compile_module: Callable[[], Any]) -> Any:
    untouched, record = copy.deepcopy(module.graph), pipeline.record
    try:
        return compile_module()
    except (RestartAnalysis, SkipFrame):
        raise
    except Exception as error:
        log.debug("Compiling backward failed", exc_info=True)
        cause = cause_of(error)

    def retry(fp8_matmuls: bool) -> Any:
        graph = copy.deepcopy(untouched)
        spell_out(graph, fp8_matmuls)
        module.graph = graph
        return compile_module()

    pipeline.portable = True
    try:
        compiled = retry(fp8_matmuls=True)
    except Exception:
        log.debug("Compiling backward on the portable path failed", exc_info=True)
        compiled = retry(fp8_matmuls=False)
        _give_up(record, "backward", cause, ("dgrad", "wgrad"))
        return compiled
    record.faults.append(_PORTABLE.format(cause))
    for row in record.matmuls:
        if row.fp8 and row.role != "forward" and row.kernel != "emulated" and "library" not in str(row.kernel):
            row.kernel, row.swizzle, row.joined_with = "library", None, []
    return compiled


def _give_up(record: GraphRecord, what: str, cause: str, roles: Sequence[str]) -> None:
    record.faults.append(_PLAIN.format(what, cause))
    for op in (op for op in record.other if op.fp8 and "forward" in roles):
        op.fp8, op.reason, op.operands = False, f"the FP8 graph did not compile: {cause}", []
        op.estimate = op.estimate and Estimate(op.estimate.before, op.estimate.before)
    for row in record.matmuls:
        if row.fp8 and row.role in roles:
            row.fp8, row.reason, row.operands, row.kernel = False, f"the FP8 graph did not compile: {cause}", [], None
            row.estimate = row.estimate and Estimate(row.estimate.before, row.estimate.before)
