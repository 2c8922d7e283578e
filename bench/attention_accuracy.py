"""What 8-bit attention alone costs pretrained models, through its reference: `python -m bench.attention_accuracy`.

Everything else stays in fp32. Beside that, it casts each layer's result for the output projection, under the guarded
proof and under measured scales, and compares their errors. docs/attention.md has the figures.
"""

import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.accuracy import MODELS, english
from fp8_inductor.kernels.attention import reference
from fp8_inductor.kernels.reference import quantize_rows

VISION = "google/vit-base-patch16-224"


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


class EightBits(TorchFunctionMode):
    """Runs each fused attention as the reference, and notes its errors."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[dict[str, float]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        exact = func(*args, **(kwargs or {}))
        if func is not F.scaled_dot_product_attention:
            return exact
        if len(args) > 3 or kwargs.get("attn_mask") is not None:
            raise ValueError("this model's attention has a mask, so it would not be converted")
        arguments = *args, kwargs.get("is_causal", False), kwargs.get("scale") or args[0].size(-1) ** -0.5
        result = reference.attention(*arguments)
        rows, (data, scales) = result.flatten(2).flatten(0, 1), reference.attention_to_fp8(*arguments, False)
        own, measured = quantize_rows(rows)
        errors = {"proven": _error(data.float() * scales, rows), "measured": _error(own.float() * measured, rows)}
        fell_back = float((scales == measured).float().mean())
        self.layers.append({"error": _error(result.transpose(1, 2), exact), **errors, "fell_back": fell_back})
        return result.transpose(1, 2)

    def figures(self) -> dict[str, float]:
        means = {key: statistics.mean(layer[key] for layer in self.layers) for key in self.layers[0]}
        return {"calls": len(self.layers), **means, "worst_error": max(layer["error"] for layer in self.layers)}


@torch.no_grad()
def language(name: str, windows: int, length: int) -> dict[str, float]:
    """The mean KL divergence of the next token's distribution from fp32's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    ids = transformers.AutoTokenizer.from_pretrained(name)(english(), verbose=False).input_ids
    mode, divergences = EightBits(), []
    for window in torch.tensor(ids[: windows * length]).view(windows, 1, length):
        expected = model(window, use_cache=False).logits.log_softmax(-1)
        with mode:
            logits = model(window, use_cache=False).logits
        divergences.append(float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean()))
    return {"kl": statistics.mean(divergences), **mode.figures()}


@torch.no_grad()
def vision(name: str = VISION) -> dict[str, float]:
    """The cosine of each final token with fp32's, on the photograph that comes with matplotlib."""
    from matplotlib import cbook, image

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(image.imread(file, "jpg")).permute(2, 0, 1)[None] / 127.5 - 1  # type: ignore[arg-type]
    pixels = F.interpolate(pixels, (224, 224), mode="bilinear", antialias=True)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa", add_pooling_layer=False)
    expected = model(pixels).last_hidden_state
    with EightBits() as mode:
        found = model(pixels).last_hidden_state
    cosines = F.cosine_similarity(found, expected, -1)
    return {"cosine": float(cosines.mean()), "worst_cosine": float(cosines.min()), **mode.figures()}


def main() -> None:
    for name in (*MODELS, VISION):
        figures = vision() if name == VISION else language(name, windows=2, length=1024)
        print(name, json.dumps({key: round(each, 5) for key, each in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
