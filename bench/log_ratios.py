"""How far a policy's log-probabilities are from a reference's, emulated on the CPU: `python -m bench.log_ratios`.

The policy is trainable and runs in FP8. docs/reinforcement-learning.md explains the figures.
"""

import argparse
import copy

import torch
import transformers
from torch import Tensor, nn

from bench.accuracy import MODELS, english
from tests.support.running import through_reference

LENGTH = 128
CLIP = 0.8, 1.2  # PPO's usual range for a token's ratio


def on_the_backend(model: nn.Module) -> nn.Module:
    for block in model.base_model.layers:
        block.compile(backend="fp8", options={"fp8.force": True, "fp8.strict": True})
    return model


def log_probabilities(model: nn.Module, tokens: Tensor, with_gradients: bool = False) -> Tensor:
    """Of each next token, under autocast as in a trainer."""
    with torch.set_grad_enabled(with_gradients), torch.autocast("cpu", torch.bfloat16):
        logits = model(tokens, use_cache=False).logits.detach()
    return logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def log_ratios(name: str, sequences: int) -> dict[str, Tensor]:
    """For each token, by the kind of reference."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)(english(), verbose=False).input_ids
    batches = torch.tensor(text[: sequences * LENGTH]).view(sequences, 1, LENGTH)
    policy, frozen = on_the_backend(copy.deepcopy(plain)), on_the_backend(copy.deepcopy(plain).requires_grad_(False))
    references = {"its frozen copy": frozen, "itself, without gradients": policy, "plain bf16": plain}
    with through_reference():
        ours = torch.cat([log_probabilities(policy, tokens, with_gradients=True) for tokens in batches])
        return {
            kind: ours - torch.cat([log_probabilities(model, tokens) for tokens in batches])
            for kind, model in references.items()
        }


def summary(ratios: Tensor) -> str:
    outside = (ratios.exp() < CLIP[0]) | (ratios.exp() > CLIP[1])
    text = f"RMS {ratios.square().mean().sqrt():.3f} nats a token, {outside.float().mean():.1%} outside {CLIP}"
    return f"{text}, at most {ratios.sum(1).abs().max():.2f} nats a sequence"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.log_ratios", description=__doc__)
    parser.add_argument("--model", default=MODELS[1], help="a Hugging Face name or folder, of Llama's layout")
    parser.add_argument("--sequences", type=int, default=8, choices=range(1, 65), metavar="1..64", help=f"of {LENGTH}")
    chosen = parser.parse_args()
    for kind, ratios in log_ratios(chosen.model, chosen.sequences).items():
        print(f"Against {kind}: {summary(ratios)}")
