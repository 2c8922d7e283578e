"""A transformer block with a mixture of experts, as people write one by hand: sort, gather, `grouped_mm`, combine."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models import LlamaBlock, split_heads

CHOICES = 2


class Experts(nn.Module):
    """SwiGLU experts. A token's two are about as much work as a Llama block's MLP."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        inner = width * 3 // 2
        self.gate_up = nn.Parameter(torch.empty(count, 2 * inner, width).uniform_(-1, 1) * width**-0.5)
        self.down = nn.Parameter(torch.empty(count, width, inner).uniform_(-1, 1) * inner**-0.5)

    def forward(self, x: Tensor, weights: Tensor, choices: Tensor, counts: Tensor) -> Tensor:
        order, ends = choices.flatten().argsort(stable=True), counts.cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x.bfloat16()[order // CHOICES], self.gate_up.bfloat16().mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, self.down.bfloat16().mT, offs=ends)
        by_token = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, (-1, CHOICES))
        return (by_token * weights[..., None]).sum(1)


class MixtureBlock(LlamaBlock):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__(width)
        del self.gate, self.up, self.down
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = Experts(width, experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Also returns the loss that spreads tokens over the experts. It is 1 where they are spread evenly."""
        h = self.attention_norm(x)
        q, k, v = (split_heads(linear(h), self.head_dim) for linear in (self.q, self.k, self.v))
        x = x + self.out(self.attend(q, k, v))
        h = self.mlp_norm(x).flatten(0, 1)
        scores = self.router(h).float().softmax(-1)
        weights, choices = scores.topk(CHOICES)
        counts = (choices.flatten()[:, None] == torch.arange(scores.size(1), device=x.device)).sum(0)
        imbalance = (scores.mean(0) * counts).sum() * scores.size(1) / choices.numel()
        return x + self.experts(h, weights, choices, counts).view_as(x), imbalance
