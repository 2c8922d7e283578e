"""The GPUs that a plan can be made for, and the rates that the cost rule needs."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    bf16_flops: float  # sustained, per second
    bandwidth: float  # bytes per second that a copy moves
    shared_memory: int  # the most bytes that one program can have
    megahertz: int  # its multiprocessors' highest clock

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


# The H200's rates are measured. The others' are estimates: their data sheets' figures, derated as the H200's are.
TARGETS = {
    target.name: target
    for target in (
        Target("h200", (9, 0), 132, 690e12, 3.9e12, 227 << 10, 1980),
        Target("h100", (9, 0), 132, 690e12, 2.75e12, 227 << 10, 1980),
        Target("b200", (10, 0), 148, 1550e12, 6.5e12, 227 << 10, 1965),
        Target("l40s", (8, 9), 142, 250e12, 0.7e12, 99 << 10, 2520),
        Target("a100", (8, 0), 108, 220e12, 1.65e12, 163 << 10, 1410),
    )
}


_COPY_RATE = 0.815  # of what the memory's clock and bus allow
# Cards whose tensor cores do less in a cycle than their architecture's, by a word of their name.
_THROTTLED = {"h20": 0.25, "geforce": 0.5}
_SAME_RATE = 0.02  # within which a card is planned for just as `fp8.target` would
_detected: dict[tuple[str, int], Target] = {}  # Each reading of a clock is a call of the driver.


def detect(device: torch.device) -> Target:
    """The card behind a CUDA device. Its rates are the nearest known card's, scaled by what this one says it has."""
    card = torch.cuda.get_device_properties(device)
    if (key := (card.name, card.multi_processor_count)) not in _detected:
        _detected[key] = _described(card)
    return _detected[key]


def _described(card: Any) -> Target:
    # ROCm also calls its devices "cuda", and its numbering would pass for Hopper's.
    capability = (0, 0) if torch.version.hip else (card.major, card.minor)
    named = [target for name, target in TARGETS.items() if name in card.name.lower()]
    like = named[0] if named else TARGETS[{9: "h100", 10: "b200"}.get(card.major, "l40s")]
    shared = getattr(card, "shared_memory_per_block_optin", like.shared_memory)  # ROCm's cards do not say
    megahertz = getattr(card, "clock_rate", 0) // 1000 or like.megahertz
    cycles = card.multi_processor_count * megahertz / (like.multiprocessors * like.megahertz)
    throttle = min(_THROTTLED.get(word, 1.0) for word in re.split(r"\W", card.name.lower()))
    peak = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    flops = _unless_near(like.bf16_flops * cycles * throttle, like.bf16_flops)
    bandwidth = _unless_near(_COPY_RATE * peak or like.bandwidth, like.bandwidth)
    return Target(card.name, capability, card.multi_processor_count, flops, bandwidth, shared, megahertz)


def _unless_near(rate: float, known: float) -> float:
    return known if math.isclose(rate, known, rel_tol=_SAME_RATE) else rate


def card_of(device: torch.device) -> Target | None:
    return detect(device) if device.type == "cuda" else None
