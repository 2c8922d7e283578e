"""A checkpoint's `quantization_config`: reading those of compressed-tensors and `fp8`, and writing the former."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fp8_inductor.kernels.formats import BLOCK, Block

_STRATEGIES: dict[str, Block] = {"channel": "row", "tensor": "tensor", "block": "block"}
_READ = "Only FP8 checkpoints of the methods 'compressed-tensors' and 'fp8' can be read, and plain ones."


@dataclass(frozen=True)
class Scheme:
    blocks: tuple[Block, ...]  # what one scale may cover
    ignore: tuple[str, ...]  # modules that are left plain: names, or regular expressions after "re:"

    def ignores(self, module: str) -> bool:
        return any(re.match(each[3:], module) if each.startswith("re:") else each == module for each in self.ignore)


def _blocks_of(size: Any) -> Block:
    if size not in ([BLOCK, BLOCK], (BLOCK, BLOCK), f"{BLOCK}x{BLOCK}"):
        raise ValueError(f"has scales for blocks of {size}. Only {BLOCK} x {BLOCK} can be read.")
    return "block"


def _group_block(name: str, group: Any) -> Block:
    weights = group.get("weights") or {}
    if (weights.get("type"), weights.get("num_bits", 8), weights.get("symmetric", True)) != ("float", 8, True):
        raise ValueError(f"has {weights.get('num_bits')}-bit {weights.get('type')} weights in {name}. {_READ}")
    if (strategy := weights.get("strategy") or "tensor") not in _STRATEGIES:
        raise ValueError(f"has a scale per {strategy} in {name}. Only {', '.join(_STRATEGIES)} can be read.")
    return _blocks_of(weights.get("block_structure")) if strategy == "block" else _STRATEGIES[strategy]


def _read(given: Mapping[str, Any]) -> Scheme:
    method = given.get("quant_method")
    if method == "fp8":
        size = given.get("weight_block_size", [BLOCK, BLOCK] if "scale_fmt" in given else None)
        ignore = given.get("modules_to_not_convert") or given.get("ignored_layers") or ()
        return Scheme((_blocks_of(size) if size else "tensor",), tuple(ignore))
    if method != "compressed-tensors":
        raise ValueError(f"has the method {method!r}. {_READ}")
    if given.get("transform_config"):
        raise ValueError("has a transform_config: these weights are right only with transforms of their inputs.")
    if (sparse := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"has the sparse format {sparse!r}. {_READ}")
    blocks = {_group_block(name, group) for name, group in (given.get("config_groups") or {}).items()}
    if not blocks:
        raise ValueError("has no config_groups, so it does not say how the weights are scaled.")
    ignore = tuple(given.get("ignore") or ())
    for pattern in ignore:
        re.compile(pattern[3:] if pattern.startswith("re:") else "")
    return Scheme(tuple(sorted(blocks)), ignore)


def _holders(config: Any) -> list[Any]:
    return [config, config.get_text_config(decoder=True)]


def is_quantized(config: Any) -> bool:
    return any(vars(holder).get("quantization_config") is not None for holder in _holders(config))


def take_scheme(config: Any, file: str) -> Scheme | None:
    """Removes it from a transformers config, which then builds plain layers. None for a plain checkpoint."""
    taken = [vars(holder).pop("quantization_config", None) for holder in _holders(config)]
    found = [given for given in taken if given is not None]
    if not found:
        return None
    try:
        return _read(found[0].to_dict() if hasattr(found[0], "to_dict") else found[0])
    except ValueError as error:
        raise ValueError(f"{file}: quantization_config {error}") from None
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"{file}: quantization_config is malformed: {error}") from error


def _group(block: Block, targets: list[str]) -> dict[str, Any]:
    """compressed-tensors' presets FP8_DYNAMIC and FP8_BLOCK."""
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "token"}
    if block == "block":
        weights = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        inputs = {"strategy": "group", "group_size": BLOCK}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    return {
        "targets": targets,
        "format": "float-quantized",
        "weights": fp8 | weights | {"dynamic": False},
        "input_activations": fp8 | inputs | {"dynamic": True},
    }


def compressed_tensors(blocks: Mapping[str, Block], ignore: Iterable[str]) -> dict[str, Any]:
    """For modules with these scales. The commonest kind is every linear's, and a reader prefers a name to that."""
    named = {block: sorted(name for name in blocks if blocks[name] == block) for block in sorted({*blocks.values()})}
    named[max(named, key=lambda block: len(named[block]))] = ["Linear"]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": _group(*group) for index, group in enumerate(named.items())},
        "ignore": sorted(set(ignore)),
    }
