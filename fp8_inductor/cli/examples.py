"""Models that need no file and no download. Each takes the batch size and the sequence length."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Example = tuple[nn.Module, tuple[Tensor]]

# The sizes that Meta published for Llama 3 8B.
LLAMA3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.up(self.norm(x)))
        return x + self.down(hidden)


class Gate(nn.Module):
    """Both the linear's input and its output's gradient have bounds that can be proven."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(width, width, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.fc(x.sigmoid())).sigmoid()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.mlp(x + self.out(mixed))


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


def mlp(batch: int, seq: int) -> Example:
    return Mlp(2048), (torch.randn(batch, seq, 2048, requires_grad=True),)


def sigmoid(batch: int, seq: int) -> Example:
    return Gate(4096), (torch.randn(batch, seq, 4096, requires_grad=True),)


def transformer(batch: int, seq: int) -> Example:
    return Transformer(2048, depth=2, vocabulary=4096), (torch.randint(4096, (batch, seq)),)


PLAIN = {"example-mlp": mlp, "example-sigmoid": sigmoid, "example-transformer": transformer}
LLAMA = "example-llama3-8b"
NAMES = (*PLAIN, LLAMA)
