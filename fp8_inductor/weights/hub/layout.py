"""Which weights a compressed-tensors checkpoint can hold in FP8, so that its readers accept it, and its config."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fp8_inductor.kernels.formats import Block
from fp8_inductor.weights.hub.schemes import compressed_tensors

# vLLM runs each of these as one matmul, and refuses a checkpoint that treats its members differently.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
LIMITS = (
    "compressed-tensors has no form for Conv1D or for experts that are saved as one stack, and vLLM needs layers that "
    "it fuses, such as q, k and v, to be all in FP8 or all plain."
)
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_IN_EXPERTS = re.compile(r"(.*\bexperts)\.")
_FUSED_AS = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}  # by the first member
# vLLM and SGLang ask about a layer's experts by these names, whatever the files call them, and even if they are stacks.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


def is_matrix(key: str, tensor: Tensor) -> bool:
    """As a linear's weight is saved. The format has no stacks."""
    return key.endswith(".weight") and tensor.dim() == 2


def _unit(key: str) -> object:
    if expert := _EXPERT.match(key):
        return expert.group(1)
    parent, _, name = key.removesuffix(".weight").rpartition(".")
    return parent, next((names for names in _FUSED if name in names), name)


def agreeing(blocks: Mapping[str, Block], keys: Iterable[str]) -> dict[str, Block]:
    """Those of `blocks` that are fused only with weights of the same scales. `keys` are all of the checkpoint's."""
    kinds: dict[object, set[Block | None]] = {}
    for key in keys:
        if key.endswith(".weight"):
            kinds.setdefault(_unit(key), set()).add(blocks.get(key))
    return {key: block for key, block in blocks.items() if len(kinds[_unit(key)]) == 1}


def warn_of_plain(keys: list[str]) -> None:
    if keys:
        warnings.warn(f"{len(keys)} weights, such as {keys[0]}, are not written in FP8. {LIMITS}", stacklevel=3)


def _names_in_servers(layers: Mapping[str, Block | None], others: Iterable[str]) -> dict[str, Block | None]:
    """What else vLLM and SGLang call these layers. Experts that are only among `others` are plain."""
    experts: dict[str, Block | None] = {found[1]: None for found in map(_IN_EXPERTS.match, others) if found}
    names = {}
    for name, block in layers.items():
        parent, _, own = name.rpartition(".")
        if found := _IN_EXPERTS.match(name):
            experts[found[1]] = block
        elif own in _FUSED_AS:
            names[f"{parent}.{_FUSED_AS[own]}"] = block
    return names | {f"{path}.{name}": block for path, block in experts.items() for name in _FIRST_EXPERT}


def quantization_config(
    model: nn.Module, in_model: Mapping[str, Block], in_files: Mapping[str, Block], files: Mapping[str, Tensor]
) -> dict[str, Any]:
    """transformers looks a layer up by its name in the model, and vLLM by its name in the files, so both are given."""
    blocks = {key.removesuffix(".weight"): block for key, block in {**in_model, **in_files}.items()}
    tables = {path for path, module in model.named_modules() if isinstance(module, nn.Embedding)}
    linears = {path for path, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)}
    matrices = {key.removesuffix(".weight") for key, tensor in files.items() if is_matrix(key, tensor)}
    layers: dict[str, Block | None] = {**dict.fromkeys((linears | matrices) - tables), **blocks}
    layers = _names_in_servers(layers, [*files, *dict(model.named_parameters())]) | layers
    blocks = {name: block for name, block in layers.items() if block}
    # SGLang ignores every layer whose name contains an entry, in either case, unless the entry is a pattern.
    in_fp8 = "\n".join(blocks).lower()
    ignore = [f"re:{re.escape(name)}$" if name.lower() in in_fp8 else name for name in layers.keys() - blocks.keys()]
    return compressed_tensors(blocks, ignore)
