"""What is timed: a model, its input, and whether a step includes backward."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from torch import nn

from bench import models

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    build: Callable[[Shape], nn.Module]
    """Makes the model for an input of this shape."""
    shape: Shape
    train: bool
    cuda_graphs: bool = False
    images: bool = False
    """The input is [batch, channels, height, width], and takes no gradient."""
    light: bool = False
    """Small enough to share a process with other light workloads."""

    @property
    def trains_weights(self) -> bool:
        return self.train

    def tiny(self) -> "Workload":
        """The same model at a size for checking the benchmark itself."""
        if self.images:
            return replace(self, shape=(16, 3, 32, 32))
        return replace(self, shape=(*(min(size, 16) for size in self.shape[:-1]), 64))


def sigmoid_linear(shape: Shape) -> nn.Sequential:
    return nn.Sequential(nn.Sigmoid(), nn.Linear(shape[-1], shape[-1], bias=False))


def sigmoid_linear_ln_sigmoid(shape: Shape) -> nn.Module:
    return nn.Sequential(*sigmoid_linear(shape), nn.LayerNorm(shape[-1]), nn.Sigmoid())


def llama(shape: Shape) -> nn.Module:
    return nn.Sequential(*(models.LlamaBlock(shape[-1]) for _ in range(2)))


def llama_decoder(shape: Shape) -> nn.Module:
    # Cast block by block: all eight in fp32 would take 7 GB for a moment, in every process at once.
    return nn.Sequential(*(models.DecodingBlock(shape[-1], shape[0], cache_length=1024).bfloat16() for _ in range(8)))


def gpt2(shape: Shape) -> nn.Module:
    return nn.Sequential(*(models.GeluBlock(shape[-1], head_dim=64, causal=True) for _ in range(2)))


def dit(shape: Shape) -> nn.Module:
    return nn.Sequential(*(models.GeluBlock(shape[-1], head_dim=128, causal=False) for _ in range(2)))


def vit(shape: Shape, masked: bool = False) -> nn.Module:
    image_size = shape[-1]
    return models.hf_vit(1024 if image_size >= 224 else 64, image_size, shape[0] if masked else 0)


BLOCKS = {
    "sigmoid_linear": Workload(sigmoid_linear, (4096, 4096), train=True),
    "sigmoid_linear_ln_sigmoid": Workload(sigmoid_linear_ln_sigmoid, (4096, 4096), train=True),
    "llama8b_train": Workload(llama, (2, 4096, 4096), train=True),
    "gpt2_medium_train": Workload(gpt2, (32, 1024, 1024), train=True),
    "llama8b_prefill": Workload(llama, (2, 4096, 4096), train=False),
    "dit_infer": Workload(dit, (1, 4608, 3072), train=False),
    "llama8b_decode_b1": Workload(llama_decoder, (1, 1, 4096), train=False, cuda_graphs=True),
    "llama8b_decode_b16": Workload(llama_decoder, (16, 1, 4096), train=False, cuda_graphs=True),
}

PHASES = {"train": True, "infer": False}

TRANSFORMERS = {
    f"hf_{name}_{phase}": workload
    for phase, train in PHASES.items()
    for name, workload in {
        "llama": Workload(lambda shape: models.hf_llama(shape[-1]), (4, 2048, 4096), train),
        "qwen2": Workload(lambda shape: models.hf_qwen2(shape[-1]), (4, 2048, 3584), train),
        "gpt2": Workload(lambda shape: models.hf_gpt2(shape[-1]), (32, 1024, 1024), train),
        "vit": Workload(vit, (128, 3, 224, 224), train, images=True),
        "vit_masked": Workload(lambda shape: vit(shape, masked=True), (128, 3, 224, 224), train, images=True),
    }.items()
}

# Neighbours differ only in CUDA graphs, so in one process the second finds its kernels already compiled.
MLP_GRID = {
    f"mlp_w{width}_t{tokens}_{phase}{'_graphs' if graphs else ''}": Workload(
        lambda shape: models.Mlp(shape[-1]), (tokens, width), PHASES[phase], cuda_graphs=graphs, light=True
    )
    for width, tokens, phase, graphs in product((256, 1024, 4096), (16, 512, 8192), PHASES, (False, True))
}

WORKLOADS = BLOCKS | TRANSFORMERS | MLP_GRID
