"""A module while it is drawn: its seeded choices, its settings, and the tensors and parts that it has so far."""

import itertools
import random
from dataclasses import dataclass

from tests.fuzz import ops

WIDTHS = (16, 32, 32, 32, 48, 48, 64, 64, 80, 144)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple  # of ints, and "n"

    def __str__(self):
        return self.name


def as_list(shape):
    return f"[{', '.join(map(str, shape))}]"


class Draft:
    def __init__(self, seed):
        self.random = random.Random(seed).random  # the one method whose stream Python promises to keep
        self.parts, self.inputs, self.values, self.updates = {}, {}, {}, {}
        self.tensors, self.numbers = [], itertools.count()
        self.training = self.chance(0.65)
        self.dtype, self.autocast = self.weighted(
            {
                ("float32", ""): 12,
                ("bfloat16", ""): 4,
                ("float16", ""): 1,
                ("float32", "bfloat16"): 2,
                ("float32", "float16"): 1,
            }
        )
        self.options = {key: self.pick(choices) for key, choices in ops.OPTIONS.items() if self.chance(0.14)}
        if "forward" not in self.options.get("fp8.roles", ["forward"]):
            del self.options["fp8.roles"]
            self.options |= {"fp8.roles": ["dgrad", "wgrad"]} if self.training else {}
        if self.chance(0.5 if self.dtype != "float32" or self.autocast else 0.15):
            self.options["emulate_precision_casts"] = True
        self.left = self.weighted({1: 5, 2: 7, 3: 3, 4: 1})  # linears

    def chance(self, probability):
        return self.random() < probability

    def pick(self, choices):
        choices = list(choices)
        return choices[int(self.random() * len(choices))]

    def weighted(self, weights):
        return self.pick(choice for choice, weight in weights.items() for _ in range(weight))

    def shuffled(self, items):
        return sorted(items, key=lambda _: self.random())

    def dim(self, dim, rank):
        return self.pick((dim, dim - rank))

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def let(self, text, shape):
        tensor = Tensor(self.name("v"), tuple(shape))
        self.values[tensor.name] = text
        self.tensors.append(tensor)
        return tensor

    def input(self, shape, text="torch.randn({})", stem="x"):
        tensor = Tensor(self.name(stem), tuple(shape))
        self.inputs[tensor.name] = text.format(as_list(shape))
        return tensor

    def activation(self, shape):
        text = self.pick(["torch.randn({})", "torch.randn({})", "(torch.randn({}) + 0.7)"])
        return self.input(shape, text + ".requires_grad_()" * self.chance(0.85))

    def part(self, stem, *lines):
        name = self.name(stem)
        self.parts[name] = "\n".join(
            [f"self.{name} = {lines[0]}", *(line.format(f"self.{name}") for line in lines[1:])]
        )
        return f"self.{name}"

    def parameter(self, shape, scale=1):
        return self.part("w", f"nn.Parameter(torch.randn({as_list(shape)}) * {scale:.2g})")

    def state(self, shape, scale=1):
        """A buffer or an input that forward changes when it is done."""
        text = f"torch.randn({as_list(shape)}) * {scale:.2g}"
        if "n" in shape or self.chance(0.25):
            held = self.input(shape, text, "state").name
        else:
            held = self.part("state", f"nn.Buffer({text})")
        change = self.pick(
            ["{0}.neg_()", "{0}.copy_({0}.roll(1, -1))", "{0}.mul_(-0.5).add_(0.1)", "{0}[..., ::2] *= -1"]
        )
        self.updates[held.removeprefix("self.")] = change.format(held)
        return held
