"""The ways in which each layer is run, and the plans that they give."""

import functools
import gc
from typing import NamedTuple
from unittest import mock

import torch

import fp8_inductor
from tests.real_size import planning
from tests.real_size.layers import LAYERS


class Run(NamedTuple):
    tokens: int
    train: bool
    stored: bool = False


RUNS = {
    "train_16384": Run(16384, train=True),
    "infer_16384": Run(16384, train=False),
    "train_16": Run(16, train=True),
    "infer_16": Run(16, train=False),
    "stored_16": Run(16, train=False, stored=True),
}
# The cost rule leaves most experts alone, and nearly everything on few tokens. Forcing takes them through the passes.
SETTINGS = {
    "h100": {"fp8.strict": True, "fp8.target": "h100"},
    "l40s": {"fp8.strict": True, "fp8.target": "l40s"},
    "forced": {"fp8.strict": True, "fp8.target": "h100", "fp8.force": True},
}
# torch 2.11 tells all compiled code that it is being exported, and Qwen3-Next then unrolls a triangular solve into 63
# steps that are slow to trace. It gets the answer that newer versions give.
_IS_EXPORTING = "transformers.models.qwen3_next.modeling_qwen3_next.is_torchdynamo_exporting"


def build(layer, run):
    """The layer in bf16 on the meta device, and its keyword arguments."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            module, kwargs = LAYERS[layer](RUNS[run].tokens)
    finally:
        torch.set_default_dtype(default)
    if RUNS[run].stored:
        fp8_inductor.quantize_weights(module)
    return module.train(RUNS[run].train), kwargs


@functools.cache
def plans(layer, run):
    """By the name of their setting."""
    gc.disable()  # Collecting while the graphs grow takes a seventh of the time, and frees little.
    try:
        with mock.patch(_IS_EXPORTING, lambda: False):
            made = planning.plans(*build(layer, run), RUNS[run].train, SETTINGS.values())
    finally:
        gc.enable()
    return dict(zip(SETTINGS, made, strict=True))
