"""Peak memory of `quantize` and `from_pretrained`, on random checkpoints of real widths. It needs Linux and no GPU.

python -m bench.checkpoints [FOLDER]     which needs 15 GB free, and is left as it was
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from fp8_inductor.cli.examples import LLAMA3_8B
from fp8_inductor.weights.hub.routes import to_files

CONFIGS = {
    "Llama 3 8B, 16 layers": transformers.LlamaConfig(**LLAMA3_8B | {"num_hidden_layers": 16}),
    "Qwen3-30B-A3B, 4 layers": transformers.Qwen3MoeConfig(num_hidden_layers=4, head_dim=128),
}
_QUANTIZE = "from fp8_inductor.cli.commands import main; main(['quantize', *sys.argv[1:]], standalone_mode=False)"
_LOAD = """
import fp8_inductor
model = fp8_inductor.from_pretrained(sys.argv[1])
assert not any(held.is_meta for held in model.parameters())
assert model.model.layers[-1].self_attn.o_proj.weight_scale.all()
"""


def write_random(config: transformers.PreTrainedConfig, folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    shapes, noise, listed = model.state_dict(), (0.02 * torch.randn(1 << 20)).bfloat16(), {}

    def random(key: str) -> torch.Tensor:
        size = shapes[key].numel()
        return noise.repeat(-(-size // len(noise)))[:size].view(shapes[key].shape)

    for number, route in enumerate(to_files(model, shapes)):
        tensors = {key: held.clone() for key, held in route(random).items()}
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        listed |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": listed}))


def measure(program: str, *arguments: Path) -> str:
    """The whole process's peak, with Python, torch and any mapped pages of files."""
    program, start = f"import sys\n{program}\nprint(open('/proc/self/status').read())", time.monotonic()
    status = subprocess.run([sys.executable, "-c", program, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    kibibytes = int(status.stdout.partition("VmHWM:")[2].split()[0])
    return f"peak {kibibytes * 1024 / 1e9:.2f} GB, {time.monotonic() - start:.0f} s"


def gigabytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.2f} GB"


def main(parent: str | None = None) -> None:
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            plain, fp8 = Path(folder, "plain"), Path(folder, "fp8")
            write_random(config, plain)
            quantizing = measure(_QUANTIZE, plain, fp8)
            print(f"{name}: {gigabytes(plain)} in bf16, {gigabytes(fp8)} in FP8\n  quantize: {quantizing}")
            for source in (plain, fp8):
                print(f"  from_pretrained, {source.name}: {measure(_LOAD, source)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
