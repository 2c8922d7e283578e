"""The GPUs that a plan can be made for, and the rates that the cost rule needs."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    bf16_flops: float  # sustained, per second
    bandwidth: float  # bytes per second that a copy moves
    shared_memory: int  # the most bytes that one program can have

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
        Target("h200", (9, 0), 132, 690e12, 3.9e12, 227 << 10),
        Target("h100", (9, 0), 132, 690e12, 2.75e12, 227 << 10),
        Target("b200", (10, 0), 148, 1550e12, 6.5e12, 227 << 10),
        Target("l40s", (8, 9), 142, 250e12, 0.7e12, 99 << 10),
        Target("a100", (8, 0), 108, 220e12, 1.65e12, 163 << 10),
    )
}


def detect(device: torch.device) -> Target:
    """The card behind a CUDA device, with the rates of the nearest known one."""
    card = torch.cuda.get_device_properties(device)
    # ROCm also calls its devices "cuda", and its numbering would pass for Hopper's.
    capability = (0, 0) if torch.version.hip else (card.major, card.minor)
    named = [target for name, target in TARGETS.items() if name in card.name.lower()]
    like = named[0] if named else TARGETS[{9: "h100", 10: "b200"}.get(card.major, "l40s")]
    shared = getattr(card, "shared_memory_per_block_optin", like.shared_memory)  # ROCm's cards do not say
    return Target(card.name, capability, card.multi_processor_count, like.bf16_flops, like.bandwidth, shared)


def card_of(device: torch.device) -> Target | None:
    return detect(device) if device.type == "cuda" else None
