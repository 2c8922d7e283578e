"""Expert blocks as people write them: a sort, a gather, grouped matmuls and a combine, each in several spellings."""

import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

EXPERTS = 5


def _inverse(order):
    return _unsorted(torch.arange(order.size(0), device=order.device), order)


def _unsorted(y, order):
    return torch.empty_like(y).index_put((order,), y)


def _spread(index, like):
    return index[:, None].expand(-1, like.size(1))


# Each takes the tokens, the order and the number of choices.
DISPATCHES = {
    "index": lambda x, order, k: x[order // k],
    "index_select": lambda x, order, k: x.index_select(0, order.div(k, rounding_mode="trunc").int()),
    "gather": lambda x, order, k: x.gather(0, _spread(order // k, x)),
    "repeat": lambda x, order, k: x.repeat_interleave(k, 0)[order],
    "numbered": lambda x, order, k: x[torch.arange(x.size(0), device=x.device).repeat_interleave(k)[order]],
}
# Each takes the experts' results, the order, the [tokens, k] weights, and a [tokens, width] tensor to add them to.
COMBINES = {
    "inverse": lambda y, order, w, x: x + (y * w.flatten()[order, None])[_inverse(order)].view(*w.shape, -1).sum(1),
    "unsort": lambda y, order, w, x: x + (_unsorted(y, order).view(*w.shape, -1) * w[..., None]).sum(1),
    "argsort": lambda y, order, w, x: x + (y[order.argsort()].view(*w.shape, -1).float() * w[..., None]).sum(1).to(x),
    "einsum": lambda y, order, w, x: x + torch.einsum("tk,tkn->tn", w, _unsorted(y, order).view(*w.shape, -1)),
    "index_add": lambda y, order, w, x: x.index_add(0, order // w.size(1), (y * w.flatten()[order, None]).to(x)),
    "scatter_add": lambda y, order, w, x: x.scatter_add(
        0, _spread(order // w.size(1), y), (y.float() * w.flatten()[order, None]).to(x)
    ),
}


def _clamped(y):
    gate, up = y[:, ::2].clamp(max=1.5), y[:, 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * (gate * 1.702).sigmoid()


def _gated(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


ACTIVATIONS = {
    "gated": _gated,
    "sliced": lambda y: F.gelu(y[:, : y.size(1) // 2]) * y[:, y.size(1) // 2 :],
    "clamped": _clamped,
    "plain": lambda y: F.relu(y) ** 2,
}


def looped_grouped_mm(x, w, offs):
    """Unlike torch's, it runs in fp64, the yardstick sees its matmuls, and the unused rows hold NaN."""
    edges = [0, *offs.tolist()]
    parts = [x[start:end] @ w[i] for i, (start, end) in enumerate(itertools.pairwise(edges))]
    return torch.cat([*parts, x.new_full((len(x) - edges[-1], w.size(2)), torch.nan)])


def as_a_loop():
    return mock.patch.object(F, "grouped_mm", looped_grouped_mm)


class Block(nn.Module):
    """It is told each token's experts and their weights. An expert past the last is another rank's."""

    def __init__(self, dispatch="index", combine="inverse", activation="gated", width=48, inner=32, **traits):
        super().__init__()
        self.dispatch, self.combine, self.activation = DISPATCHES[dispatch], COMBINES[combine], ACTIVATIONS[activation]
        self.masks, self.turned = traits.get("masks"), traits.get("turned")
        for name, (n, k) in {
            "up": (inner * (1 if activation == "plain" else 2), width),
            "down": (width, inner),
        }.items():
            weight = torch.randn(EXPERTS, n, k) / k**0.5
            setattr(self, name, nn.Parameter(weight.mT.contiguous() if self.turned else weight))
            setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n) / 4) if traits.get("biases") else None)
        self.shared = nn.Linear(width, width) if traits.get("shared") else None

    def project(self, x, weight, bias, ends, ids):
        y = F.grouped_mm(x, weight if self.turned else weight.mT, offs=ends)
        return self.hide(y if bias is None else y + bias[ids.clamp(max=EXPERTS - 1) if self.masks else ids], ids)

    def hide(self, x, ids):
        return x.masked_fill((ids >= EXPERTS)[:, None], 0) if self.masks else x

    def forward(self, x, weights, choices):
        ids, order = choices.flatten().sort()
        ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        y = self.hide(self.dispatch(x, order, choices.size(1)), ids)
        y = self.activation(self.project(y, self.up, self.up_bias, ends, ids))
        y = self.project(y, self.down, self.down_bias, ends, ids)
        return self.combine(y, order, weights, self.shared(x) if self.shared else x * 0.25)


def routed(tokens=37, choices=3, width=48, experts=EXPERTS):
    """A block's inputs. The first expert gets no token."""
    ids = 1 + torch.rand(tokens, experts - 1).topk(choices).indices
    floats = torch.randn(tokens, width), torch.rand(tokens, choices) + 0.2
    return [*(each.bfloat16().requires_grad_() for each in floats), ids]


def routed_experts():
    """Every kind of kernel around the grouped matmuls, with rows of other ranks."""
    block = Block("gather", "argsort", "clamped", masks=True, biases=True, turned=True, shared=True)
    return block.bfloat16(), routed(experts=EXPERTS + 2)
