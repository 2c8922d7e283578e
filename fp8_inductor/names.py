"""Module names as users write them, the globs that select them, and the names and sizes of special layers."""

import re
from fnmatch import fnmatchcase

MOST_EXPERTS = 1024
_HIGHEST_ADAPTER_RANK = 256
_SMALLEST_VOCABULARY = 30000  # for a head that nothing but its size gives away
_HEAD_NAMES = frozenset({"lm_head", "embed_out", "vocab_projector"})
_CONTAINER = re.compile(r"\._(?:modules|parameters|buffers)\[|\.__dict__\[")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")
_ROOT = re.compile(r"^[LG]\['(?:(?:self|fn|args)'\](?:\[\d+\])?|([^']*)'\])")


def dotted(source: str) -> str:
    """`L['self']._modules['layers'][0].up`, as Dynamo spells it, becomes `layers.0.up`."""
    while _GETATTR.search(source):
        source = _GETATTR.sub(r"\1.\2", source)
    source = _ROOT.sub(lambda root: root.group(1) or "", _CONTAINER.sub("[", source))
    source = re.sub(r"\['?([^]']*)'?\]", r".\1", source)
    return ".".join(part for part in source.split(".") if part not in ("", "_orig_mod", "__self__"))


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches the dotted name of this module or of one that holds it, or any tail of such a name."""
    parts = name.split(".")
    return any(
        fnmatchcase(".".join(parts[start:end]), pattern) for end in range(1, len(parts) + 1) for start in range(end)
    )


def is_head_name(name: str) -> bool:
    return name.rpartition(".")[2] in _HEAD_NAMES


def is_head_size(outputs: int, inputs: int) -> bool:
    return outputs >= _SMALLEST_VOCABULARY and outputs > 4 * inputs


def is_adapter_size(inputs: int, rank: int, outputs: int) -> bool:
    return rank <= _HIGHEST_ADAPTER_RANK and 4 * rank <= min(inputs, outputs)


def is_adapter_name(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))
