"""What the workflow tests share: small models, the recipes in the docs, and questions about the report."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_inductor.backend
from tests.support.yardstick import error

DOCS = Path(__file__).parents[2] / "docs"
RECIPES = [DOCS / page for page in ("recipes.md", "reinforcement-learning.md", "several-gpus.md")]
OPTIONS = {"fp8.force": True, "fp8.strict": True}
VOCABULARY = 96
LLAMA_LINEARS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def recipes():
    """The Python blocks of the pages of recipes, by the heading that each stands under."""
    sections = re.split(r"^#+ (.*)\n", "".join(page.read_text() for page in RECIPES), flags=re.MULTILINE)[1:]
    blocks = (re.findall(r"```python\n(.*?)```", text, re.DOTALL) for text in sections[1::2])
    return {heading: "\n".join(code) for heading, code in zip(sections[0::2], blocks, strict=True) if code}


def run_recipe(heading, **names):
    """Runs a recipe with the names that it takes for granted, and returns all its names."""
    names = {"torch": torch, "fp8_inductor": fp8_inductor, **names}
    exec(compile(recipes()[heading], f"recipe: {heading}", "exec"), names)
    return names


def compiled(model, options=None, **settings):
    return torch.compile(model, backend="fp8", options=OPTIONS | (options or {}), **settings)


def language_model(model_type="llama", dtype=torch.float32, seed=0, **config):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | special | config)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def counting(length, start):
    """Text that a small model learns in a few steps."""
    return 1 + (start + torch.arange(length)) % 24


def rows(**wanted):
    return [row for row in fp8_inductor.report().to_dict()["matmuls"] if wanted.items() <= row.items()]


def converted(role="forward"):
    """The last part of the name of each module whose matmul of that role runs in FP8."""
    return {row["module"].removesuffix(".base_layer").rpartition(".")[2] for row in rows(role=role, fp8=True)}


def reasons(role="forward"):
    return {row["module"]: row["reason"] for row in rows(role=role, fp8=False)}


def left_alone(a, b):
    """For the yardstick: whether no converted matmul has these sizes. A dynamic size stands for any."""
    sizes = [*a.shape[-2:], b.size(-1)]
    for row in rows(fp8=True):
        fixed = [size for size in row["shape"] if isinstance(size, int)]
        if all(sizes.count(size) >= fixed.count(size) for size in fixed):
            return False
    return True


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_like_yardstick(got, want, yardstick):
    """The output, the input's gradient and all parameters' gradients together. A short vector is too noisy to score."""
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in want]
    for part in (slice(0, 1), slice(1, 2), slice(2, None)):
        assert 0 < error(flat(got[part]), flat(want[part])) <= 1.15 * error(flat(yardstick[part]), flat(want[part]))


@contextlib.contextmanager
def forced():
    """Recipes pass no options, and on a GPU the tests' models are too small to gain."""
    parse = fp8_inductor.backend.parse
    with mock.patch.object(fp8_inductor.backend, "parse", lambda mode, given: parse(mode, OPTIONS | (given or {}))):
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 160), nn.Linear(160, 64)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, depth=2, block=Block):
        super().__init__()
        self.layers = nn.Sequential(*(block() for _ in range(depth)))

    def forward(self, x):
        return self.layers(x)
