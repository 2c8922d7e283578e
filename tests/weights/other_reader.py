"""`python other_reader.py FOLDER...` runs each checkpoint on its ids.pt, and writes logits.pt beside that."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoModelForCausalLM

sys.modules["fp8_inductor"] = None  # so that importing it fails

for folder in map(Path, sys.argv[1:]):
    QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    with torch.no_grad():
        torch.save(model(torch.load(folder / "ids.pt")).logits, folder / "logits.pt")
