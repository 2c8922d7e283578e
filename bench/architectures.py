"""Run small models of many architectures forward and backward in FP8, and write the table in docs/models.md.

    python -m bench.architectures docs/models.md

It needs no GPU. The graphs run through the ops' reference, or with --inductor through Inductor's own CPU code.
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fp8_inductor
from tests.support.running import through_reference
from tests.support.yardstick import Yardstick, error

WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 128, 4, 400, 4, 48
IMAGES = 32  # A few images' ten logits would be too few to score.
TABLE = re.compile(r"(<!-- architectures -->\n).*?(<!-- /architectures -->)", re.DOTALL)
Built = tuple[nn.Module, dict[str, Any]]  # a model, and the arguments of one call


def _tokens(length: int = LENGTH) -> Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, length))


def _transformers(auto_class: str, model_type: str, **config: Any) -> nn.Module:
    import transformers

    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = {"vocab_size": VOCABULARY, "use_cache": False, **special, **config}
    return getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(model_type, **config))


def _text(model_type: str, auto_class: str = "AutoModelForCausalLM", **config: Any) -> Built:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 1, "num_attention_heads": HEADS}
    return _transformers(auto_class, model_type, **sizes | config), {"input_ids": _tokens()}


def _grouped_query(model_type: str, **config: Any) -> Built:
    return _text(model_type, num_key_value_heads=2, head_dim=WIDTH // HEADS, **config)


def _t5() -> Built:
    sizes = {"d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": 3 * WIDTH, "num_layers": 1, "num_heads": HEADS}
    model = _transformers("AutoModelForSeq2SeqLM", "t5", feed_forward_proj="gated-gelu", **sizes)
    return model, {"input_ids": _tokens(), "decoder_input_ids": _tokens(32)}


def _whisper() -> Built:
    half = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 4 * WIDTH}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in half.items()}
    sizes |= {"d_model": WIDTH, "max_source_positions": LENGTH, "decoder_start_token_id": 1}
    model = _transformers("AutoModelForSpeechSeq2Seq", "whisper", **sizes)
    return model, {"input_features": torch.randn(BATCH, 80, 2 * LENGTH), "decoder_input_ids": _tokens(32)}


def _timm(name: str, **config: Any) -> Built:
    import timm

    return timm.create_model(name, num_classes=10, **config), {"x": torch.randn(IMAGES, 3, 32, 32)}


def _mixer() -> Built:
    from timm.models import MlpMixer

    model = MlpMixer(num_classes=10, num_blocks=1, **_IMAGES)
    model.head.reset_parameters()  # timm starts it at zero, which would stop every gradient
    return model, {"x": torch.randn(IMAGES, 3, 32, 32)}


def _dit() -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(HEADS, WIDTH // HEADS, num_layers=1, sample_size=16)
    conditions = {"timestep": torch.randint(1000, (BATCH,)), "class_labels": torch.randint(1000, (BATCH,))}
    return model, {"hidden_states": torch.randn(BATCH, 4, 16, 16), **conditions}


def _flux() -> Built:
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": HEADS, "attention_head_dim": WIDTH // HEADS, "axes_dims_rope": (8, 12, 12)}
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=WIDTH, pooled_projection_dim=64, **sizes
    )
    return model, {
        "hidden_states": torch.randn(BATCH, LENGTH, 64),
        "encoder_hidden_states": torch.randn(BATCH, 12, WIDTH),
        "pooled_projections": torch.randn(BATCH, 64),
        "timestep": torch.rand(BATCH),
        "img_ids": torch.rand(LENGTH, 3),
        "txt_ids": torch.zeros(12, 3),
    }


@dataclass(frozen=True)
class Architecture:
    library: str
    build: Callable[[], Built]


_IMAGES = {"img_size": 32, "patch_size": 4, "embed_dim": WIDTH}
_LATENT_ATTENTION = {"q_lora_rank": 64, "kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
ARCHITECTURES = {
    "Llama": Architecture("transformers", lambda: _grouped_query("llama")),
    "Qwen3": Architecture("transformers", lambda: _grouped_query("qwen3")),
    "Gemma 2": Architecture("transformers", lambda: _grouped_query("gemma2", attn_implementation="eager")),
    "Phi-3": Architecture("transformers", lambda: _text("phi3")),
    "GPT-2": Architecture("transformers", lambda: _text("gpt2")),
    "GPT-NeoX": Architecture("transformers", lambda: _text("gpt_neox")),
    "Falcon": Architecture("transformers", lambda: _text("falcon")),
    "DeepSeek-V3, dense layer": Architecture(
        "transformers", lambda: _text("deepseek_v3", num_key_value_heads=HEADS, v_head_dim=32, **_LATENT_ATTENTION)
    ),
    "BERT": Architecture("transformers", lambda: _text("bert", "AutoModelForMaskedLM")),
    "T5": Architecture("transformers", _t5),
    "Whisper": Architecture("transformers", _whisper),
    "ViT": Architecture("timm", lambda: _timm("vit_tiny_patch16_224", depth=1, num_heads=HEADS, **_IMAGES)),
    "Swin": Architecture(
        "timm",
        lambda: _timm("swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(4, 8), window_size=4, **_IMAGES),
    ),
    "ConvNeXt": Architecture(
        "timm", lambda: _timm("convnext_tiny", depths=(1,) * 4, dims=(64, 64, WIDTH, WIDTH), ls_init_value=1.0)
    ),
    "MLP-Mixer": Architecture("timm", _mixer),
    "DiT": Architecture("diffusers", _dit),
    "Flux": Architecture("diffusers", _flux),
}


@dataclass(frozen=True)
class Outcome:
    report: dict[str, Any]
    errors: tuple[float, float]  # of the output, and of all parameters' gradients together, against fp32
    yardstick: tuple[float, float]

    @property
    def share(self) -> float:
        rows = self.report["matmuls"]
        return sum(row["flops"] for row in rows if row["fp8"]) / sum(row["flops"] for row in rows)

    @property
    def left_alone(self) -> list[str]:
        return sorted({row["reason"] for row in self.report["matmuls"] + self.report["other"]} - {""})


def _step(function: Callable[..., Any], model: nn.Module, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    output = function(**arguments)
    output = output if isinstance(output, Tensor) else output[0]
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(output, trained, incoming, materialize_grads=True)
    return output.detach(), torch.cat([grad.flatten() for grad in grads])


def measure(name: str) -> Outcome:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, arguments = ARCHITECTURES[name].build()
    model.eval()  # no dropout, so that results can be compared
    got = _step(torch.compile(model, backend="fp8", options={"fp8.strict": True}), model, arguments)
    report = fp8_inductor.report().to_dict()
    want = _step(model, model, arguments)
    # The yardstick rounds only the matmuls that the backend converts, or its error would be too easy to match.
    converted = {tuple(sorted(row["shape"])) for row in report["matmuls"] if row["fp8"]}
    with Yardstick(lambda a, b: tuple(sorted((*a.shape[-2:], b.size(-1)))) not in converted):
        yardstick = _step(model, model, arguments)
    ours, theirs = ((error(result[0], want[0]), error(result[1], want[1])) for result in (got, yardstick))
    return Outcome(report, ours, theirs)


def table_row(name: str, outcome: Outcome) -> str:
    errors = (f"{ours:.1%} ({theirs:.1%})" for ours, theirs in zip(outcome.errors, outcome.yardstick, strict=True))
    cells = [name, ARCHITECTURES[name].library, f"{outcome.share:.0%}", *errors, "; ".join(outcome.left_alone)]
    return "| " + " | ".join(cells) + " |"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.architectures", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("page", type=Path, nargs="?", help="a markdown file, whose table is replaced")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--inductor", action="store_true", help="compile to C++, which takes a minute or so a model")
    args = parser.parse_args(arguments)
    if args.page and not (args.page.is_file() and TABLE.search(args.page.read_text())):
        parser.error(f"{args.page} must hold the lines <!-- architectures --> and <!-- /architectures -->")
    lines = ["| Model | Library | In FP8 | Output error | Gradient error | Left alone |", "|---|---|---|---|---|---|"]
    with contextlib.nullcontext() if args.inductor else through_reference():
        for name in args.only or ARCHITECTURES:
            lines.append(table_row(name, measure(name)))
            print(lines[-1], flush=True)
    if args.page:
        table = "\n".join(lines) + "\n"
        args.page.write_text(TABLE.sub(lambda found: found[1] + table + found[2], args.page.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
