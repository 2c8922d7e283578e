"""Factories, as a user would write them for the command line."""

import torch
import torch.nn.functional as F
from torch import nn

HOSTILE = "</script><img src=x onerror=alert(1)>\x1bc/*DATA*/"


class Block(nn.Module):
    def __init__(self, width=64, breaks=False):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.breaks = breaks

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, depth=3, **block):
        super().__init__()
        self.layers = nn.ModuleList(Block(**block) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.positive, self.negative = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        if x.abs().sum() < 0:
            return self.negative(x)
        return self.positive(x)


class Raising(nn.Linear):
    def forward(self, x):
        raise KeyError("no such adapter")


def tokens(width=64, count=48):
    return (torch.randn(count, width, requires_grad=True),)


def stack():
    return Stack(), tokens()


def deep():
    return Stack(32), tokens()


def block():
    return Block(), tokens()


def wide():
    return Block(4096).bfloat16(), (torch.randn(8192, 4096, dtype=torch.bfloat16, requires_grad=True),)


def terabyte():
    return nn.Linear(1 << 19, 1 << 19), tokens(1 << 19)


def broken():
    return Block(breaks=True), tokens()


def branching():
    return Branching(), tokens(32)


def nothing():
    return nn.Sequential(nn.LayerNorm(64), nn.ReLU()), tokens()


def hostile():
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(64, 64))
    return model, tokens()


def on_gpu():
    print("building")
    return Block().to("cuda"), {"x": torch.randn(48, 64, device="cuda").cuda()}


def reads_values():
    rates = [rate.item() for rate in torch.linspace(0, 0.1, 2)]
    return nn.Sequential(nn.Linear(64, 64), nn.Dropout(rates[1])), torch.randn(48, 64)


def closure():
    model, shift = Block(), torch.randn(64)
    model.register_forward_pre_hook(lambda _, args: (args[0] + shift,))
    return model, tokens()


def raising():
    return Raising(64, 64), tokens()


def mismatched():
    return Block(), tokens(80)


def failing():
    raise OSError("no checkpoint")


def exiting():
    raise SystemExit(0)


def bare():
    return Block()


def swapped():
    return tokens(), Block()


def needs(size):
    return Block(size), tokens(size)
