"""A model as FSDP2 holds it after an FP8 all-gather, with no process group."""

from torch import nn

from fp8_inductor.kernels import reference
from fp8_inductor.weights.gathered import GatheredWeight


def as_gathered(model):
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        weight = linear.weight.detach()
        linear.weight = nn.Parameter(GatheredWeight(*reference.quantize_rows(weight), weight.dtype))
    return model
