"""Steps of whole models. Few of these fit on a card together, so each compiles shallow and grows in its own turn."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import mixtures, vision
from bench import whole_models as models
from bench.card import Card
from bench.contenders import Contender
from bench.steps import cuda_graphs_skipped, gradient, relative_error, stored_bytes, summarize_matmuls
from fp8_inductor.reporting import report as reporting

_SHALLOW = 2


@dataclass(frozen=True)
class WholeModel:
    build: Callable[[models.Setup], models.Built]
    depth: int
    train: bool
    frozen: bool = False
    """Its linears are not trained, so they can be stored in FP8."""
    shares_graphs: bool = True
    """Its blocks do, so that a shallow model compiles all that a deep one needs."""
    cuda_graphs: bool = False
    is_tiny: bool = False
    light = False

    @property
    def trains_weights(self) -> bool:
        return self.train and not self.frozen

    def tiny(self) -> "WholeModel":
        return replace(self, depth=_SHALLOW + 1, is_tiny=True)


_WITHOUT_GRAPHS = {
    "llama1b_full": WholeModel(partial(models.by_block, models.LLAMA_1B, (4, 4096), "head"), 16, True),
    "llama8b_full": WholeModel(partial(models.by_block, models.LLAMA_8B, (1, 8192), "head"), 32, True),
    "llama8b_lora": WholeModel(partial(models.by_block, models.LLAMA_8B, (2, 2048), "head", lora=True), 32, True, True),
    "llama8b_32k_prefill": WholeModel(partial(models.by_block, models.LLAMA_8B, (1, 32768), "hidden"), 6, False),
    "qwen3_moe_train": WholeModel(partial(models.by_block, models.QWEN3_30B, (4, 4096), "loss"), 6, True),
    "qwen3_moe_prefill": WholeModel(partial(models.by_block, models.QWEN3_30B, (4, 4096), "hidden"), 6, False),
    "mixtral_train": WholeModel(partial(models.by_block, models.MIXTRAL, (4, 4096), "loss"), 3, True),
    "flux": WholeModel(models.flux, 19, False),
    "wan14b": WholeModel(models.wan, 4, False),
    "vit_l_autocast": WholeModel(models.vit, 24, True),
    "qwen_vl_vision": WholeModel(partial(vision.qwen_vision, True), 32, True),
    "qwen_vl_vision_sdpa": WholeModel(partial(vision.qwen_vision, False), 32, True),
    "llama1b_one_graph": WholeModel(models.one_graph, 16, True, shares_graphs=False),
}
_GENERATES = {"train": False, "shares_graphs": False, "cuda_graphs": True}
WHOLE = {
    **_WITHOUT_GRAPHS,
    **{f"{name}_graphs": replace(each, cuda_graphs=True) for name, each in _WITHOUT_GRAPHS.items()},
    **{name: WholeModel(*parts) for name, parts in mixtures.WORKLOADS.items()},
    "llama8b_ragged": WholeModel(models.ragged, 4, True),
    "llama8b_generate": WholeModel(partial(models.generation, models.LLAMA_8B), 8, **_GENERATES),
    "qwen3_moe_generate": WholeModel(partial(models.generation, models.QWEN3_30B), 4, **_GENERATES),
}


class WholeStep:
    fewest, profiled = 2, 1

    def __init__(self, workload: WholeModel, contender: Contender, card: Card) -> None:
        self.workload, self.contender, self.card = workload, contender, card
        self.cuda_graphs = workload.cuda_graphs and card.is_cuda and contender.backend is not None
        self._build(_SHALLOW if workload.shares_graphs else workload.depth)

    def _build(self, depth: int) -> None:
        workload, contender = self.workload, self.contender
        arguments = contender.compile_arguments(self.cuda_graphs) if contender.backend else None

        def convert(module: torch.nn.Module) -> None:
            if contender.convert:
                contender.convert(module, workload)

        torch.manual_seed(0)
        with torch.device(self.card.device):
            self.model, self.forward = workload.build(models.Setup(depth, workload.is_tiny, convert, arguments))
        self.model.train(workload.train)

    def once(self) -> Tensor:
        self.model.zero_grad()
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(self.workload.train):
            output = self.forward()
        if self.workload.train:
            output.backward()
        return output.detach()

    def repeat(self, count: int) -> None:
        for _ in range(count):
            self.once()

    def rest(self) -> None:
        """Between its rounds a whole model keeps the card to itself, and so its memory."""

    def release(self) -> None:
        self.model.zero_grad()
        gc.collect()
        self.card.release_memory()

    def grow(self) -> dict[str, Any]:
        """Goes to full depth, and returns the figures that need it and no clock."""
        with self.card.alone():
            if self.workload.shares_graphs:
                del self.model, self.forward
                self._build(self.workload.depth)
                self.release()
            if self.card.is_cuda:
                torch.cuda.reset_peak_memory_stats()
            self.repeat(3 if self.cuda_graphs else 1)
            for record in reporting.compiled.values():
                record.calls = 0  # The report is to weigh each graph as one deep step does.
            self.once()
        facts: dict[str, Any] = {"weight_bytes": sum(map(stored_bytes, self.model.state_dict().values()))}
        facts |= {"peak_bytes": torch.cuda.max_memory_allocated()} if self.card.is_cuda else {}
        facts |= {"cuda_graphs_skipped": cuda_graphs_skipped()} if self.cuda_graphs else {}
        if self.contender.backend == "fp8":
            report = reporting.report().to_dict()
            facts |= {"matmuls": summarize_matmuls(report["matmuls"]), "summary": report["summary"]}
            facts["other"] = sorted({row["reason"] for row in report["other"]})
        return facts


def prepare(workload: WholeModel, contender: Contender, card: Card) -> tuple[WholeStep, dict[str, Any]]:
    """Compiles the step, and checks it against eager mode before it has grown."""
    step = WholeStep(workload, contender, card)
    began, waited = time.perf_counter(), card.waited_s
    step.once()
    card.synchronize()
    waited = card.waited_s - waited
    facts: dict[str, Any] = {"compile_s": time.perf_counter() - began - waited, "waited_to_tune_s": waited}
    step.release()
    with card.alone():
        facts["error"] = _errors(step, WholeStep(workload, Contender(None), card))
        step.release()
    return step, facts


def _errors(step: WholeStep, eager: WholeStep) -> dict[str, float | None]:
    expected = eager.once()
    found = {"output": relative_error([(step.once(), expected)])}
    if step.workload.train:
        trained = [(name, each.grad) for name, each in eager.model.named_parameters() if each.grad is not None]
        found["weight_grad"] = relative_error((gradient(step.model.get_parameter(n)), grad) for n, grad in trained)
    return found
