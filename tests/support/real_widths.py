"""The shared memory that our kernels ask for at real widths, on each card that the plan allows.

Triton cannot compile once its interpreter has run, so `codegen` calls this from a process of its own.
"""

import copy
import functools
from dataclasses import replace

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from fp8_inductor.kernels.cards import tuning
from fp8_inductor.kernels.cards.targets import TARGETS
from fp8_inductor.kernels.codegen import functions
from fp8_inductor.kernels.formats import E4M3
from fp8_inductor.kernels.launch.eager import EagerLauncher
from fp8_inductor.kernels.matmul import template
from fp8_inductor.kernels.matmul.table import Picker
from fp8_inductor.kernels.ops import ScaledMatmul
from fp8_inductor.passes.lower.fuse import fuse
from tests.support.building import AS_INDUCTOR, needs
from tests.support.programs import Case, Lambda, linear, swiglu_block, tokens
from tests.support.running import Run, graphs_run_by

TOKENS = (2, 8192)
# The cards that share each plan: the target that stands for each, and the architectures that it is built for.
CARDS = {"h100": {"h100": [90]}, "l40s": {"l40s": [89, 120], "b200": [100]}}


def fused_gate():
    """Backward concatenates the two halves' gradients inside one chunk of a row."""

    def forward(m, x):
        left, right = m.up(x).chunk(2, -1)
        return left.cumsum(1) + right.cumsum(0)

    return Lambda(forward, up=linear(1024, 16384)), [tokens(*TOKENS, 1024)]


def gelu_mlp():
    layers = nn.LayerNorm(4096), linear(4096, 16384), nn.GELU(), linear(16384, 4096)
    return nn.Sequential(*layers), [tokens(*TOKENS, 4096)]


def many_matrices():
    return Lambda(lambda m, x: torch.bmm(x, m.w), w=torch.empty(66000, 32, 32)), [tokens(66000, 21, 32)]


MODELS = {
    "swiglu_8192": lambda: swiglu_block(2048, 8192, TOKENS),
    "swiglu_11008": lambda: swiglu_block(4096, 11008, TOKENS),
    "swiglu_14336": lambda: swiglu_block(4096, 14336, TOKENS),
    "gelu_16384": gelu_mlp,
    "fused_gate": fused_gate,
}
SAMPLES = [f"{model}-{dtype}" for model in MODELS for dtype in ("bfloat16", "float32")]
MODELS["many_matrices"] = many_matrices
SAMPLES += ["many_matrices-bfloat16"]


@functools.cache
def _needs(source, pointers, constants, warps, stages, capability):
    kernel = functions.jit(source)
    signature = dict(
        zip(kernel.arg_names, [kind for kind, _ in pointers] + ["constexpr"] * len(constants), strict=True)
    )
    hints = {(i,): [["tt.divisibility", 16]] for i, (_, aligned) in enumerate(pointers) if aligned}
    program = ASTSource(kernel, signature, dict(constants), hints)
    return needs(program, capability, {"num_warps": warps, "num_stages": stages, **AS_INDUCTOR})["shared"]


class _Builder(EagerLauncher):
    """Builds each launch, on tensors with no data."""

    def __init__(self, target, capabilities, kernels):
        super().__init__(torch.device("meta"))
        self.multiprocessors, self.shared_memory = target.multiprocessors, target.shared_memory
        self.capabilities, self.kernels = capabilities, kernels

    def launch(self, source, arguments, configs):
        kinds = tuple(
            (mangle_type(held), held.data_ptr() % 16 == 0) if torch.is_tensor(held) else ("i32", held % 16 == 0)
            for held in arguments.values()
        )
        constants, warps, stages = configs[0].constants, configs[0].warps, configs[0].stages
        grid = configs[0].grid
        for capability in self.capabilities:
            shared = _needs(source, kinds, tuple(constants.items()), warps, stages, capability)
            self.kernels.append(
                {"name": functions.name_of(source), "sm": capability, "shared": shared, "grid": grid, **constants}
            )


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def sample(name):
    """Each kernel of a model's forward and backward, on each card."""
    if name == "templates":
        return _templates()
    model, dtype = name.split("-")
    kernels = []
    for plan, cards in CARDS.items():
        with FakeTensorMode(), graphs_run_by(lambda module, graphs: Run(module, graphs.ran).run) as graphs:
            torch.set_default_dtype(getattr(torch, dtype))
            Case(None, options={"fp8.target": plan, "fp8.scaling": "rowwise"}).run(*MODELS[model]())
            torch.set_default_dtype(torch.float32)
        for module in graphs.forward + graphs.backward:
            for card, capabilities in cards.items():
                graph = copy.deepcopy(module.graph)
                fuse(graph, lambda _, card=card: TARGETS[card], Picker())
                for node in (node for node in graph.nodes if hasattr(node.target, "kernel")):
                    inputs = [_on_meta(source.meta["val"]) for source in node.args]
                    node.target.kernel(inputs, _Builder(TARGETS[card], capabilities, kernels))
    return kernels


def _templates():
    """The template under each tile that the rule or the shipped table can pick, writing bf16 and fp32."""
    tiles = [entry.tile for entry in tuning.read_table(tuning.HOPPER_TABLE) if entry.tile.tma]
    tiles += tuning.template_tiles((8192, 8192, 8192))
    data, scales = torch.empty(8192, 8192, dtype=E4M3, device="meta"), torch.empty(8192, 1, device="meta")
    kernels = []
    for tile in dict.fromkeys(replace(tile, swizzle=8) for tile in tiles):
        for dtype in (torch.bfloat16, torch.float32):
            mm = ScaledMatmul(data, scales, data, scales, None, dtype, True)
            template.run(mm, _Builder(TARGETS["h100"], [90], kernels), tile)
    return kernels
