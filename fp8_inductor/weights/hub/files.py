"""A checkpoint's tensors, read one at a time. FP8 bytes come only together with their scales."""

import contextlib
import json
import math
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import E4M3, Block, scale_shape
from fp8_inductor.weights import checkpoint
from fp8_inductor.weights.hub.schemes import Scheme
from fp8_inductor.weights.values import Quantized

_SCALES = ("_scale", "_scale_inv")  # after a weight's key. Both multiply the bytes
# Fixed scales of activations and of the key-value cache. The backend measures its own.
_UNUSED = (".input_scale", "activation_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".weight_zero_point")
# transformers' quantiser saves experts one by one, but leaves their scales in stacks. These are each stack's parts.
_STACKED_SCALES = re.compile(r"(.*\bexperts)\.(gate_up|up|down)_proj_scale_inv")
_STACKS = {
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up": (("up_proj",),),
    "down": (("down_proj",), ("w2",)),
}


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, RuntimeError, OSError, EOFError, pickle.UnpicklingError, ValueError, KeyError) as error:
        raise ValueError(f"{file} cannot be read, and may be cut short or damaged: {error}") from error


def _find(name: str, variant: str | None, hub: Mapping[str, Any]) -> tuple[list[Path], dict[str, str]]:
    """The files of weights, downloaded if need be, and the file that the index gives for each tensor."""
    from transformers.utils import cached_file

    def fetch(file: str) -> Path | None:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        return Path(found) if found else None

    tag = f".{variant}" if variant else ""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if whole := fetch(f"{stem}{tag}.{suffix}"):
            return [whole], {}
        if index := fetch(f"{stem}.{suffix}.index{tag}.json"):
            with _reading(index):
                listed = json.loads(index.read_bytes())["weight_map"]
            shards = {file: fetch(file) for file in sorted(set(listed.values()))}
            for key, file in listed.items():
                if shards[file] is None:
                    raise FileNotFoundError(f"{index} puts {key} in {file}, which is missing.")
            return [*filter(None, shards.values())], listed
    raise FileNotFoundError(f"{name} has no model{tag}.safetensors or pytorch_model{tag}.bin, and no index of shards.")


def _load(file: Path, where: str) -> dict[str, Tensor]:
    return torch.load(file, map_location=where, weights_only=True, mmap=where == "cpu")  # type: ignore[no-any-return]


def _headers(file: Path) -> dict[str, Tensor]:
    from safetensors import safe_open

    with _reading(file):
        if file.suffix != ".safetensors":
            return _load(file, "meta")
        with safe_open(file, "pt") as opened:  # A mapped tensor costs nothing until its values are read.
            return {key: opened.get_tensor(key).to("meta") for key in opened.offset_keys()}


def _fits(scale: Tensor, data: Tensor, block: Block) -> bool:
    """Some writers drop the dimensions of size 1."""
    wanted = scale_shape(data.shape, block)
    return scale.shape in (wanted, tuple(size for size in wanted if size != 1))


class Files:
    """`shapes` has each tensor on the meta device, scales aside, and `blocks` what a scale covers in the FP8 ones."""

    def __init__(self, name: str, scheme: Scheme | None, variant: str | None = None, **hub: Any) -> None:
        self.paths, listed = _find(name, variant, hub)
        self.shapes: dict[str, Tensor] = {}
        self.file_of: dict[str, Path] = {}
        for path in self.paths:
            self.shapes |= (found := _headers(path))
            self.file_of |= dict.fromkeys(found, path)
        for key in sorted(listed.keys() - self.shapes.keys()):
            raise ValueError(f"{self.paths[0].with_name(listed[key])}: {key} is missing, though the index lists it.")
        self.blocks: dict[str, Block] = {}
        self.own: set[str] = set()  # in the keys of our `state_dict`, whose bytes lie as [out, in] for any layer
        self._parts: dict[str, tuple[str, str]] = {}
        self._opened: tuple[Path | None, Any] = (None, None)
        self._slices: dict[str, tuple[str, int, slice]] = {}  # a stack of scales, an expert, and its rows
        for stack in [*filter(None, map(_STACKED_SCALES.fullmatch, self.shapes))]:
            self._unstack(stack.string, *stack.groups())
        for key in [key.removesuffix("_fp8") for key in self.shapes if key.endswith("_fp8")]:
            self._pair_own(key)
        for key in [key for key, held in self.shapes.items() if held.itemsize == 1 and held.is_floating_point()]:
            if key not in self.own and not key.endswith((*_SCALES, ".scale")):
                self._pair(key, scheme)
        if scheme:
            self.shapes = {key: held for key, held in self.shapes.items() if not key.endswith(_UNUSED)}
            self._check_nothing_is_left()
        for key in self.blocks:
            self._scale(key)

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.file_of[key]}: {key} {problem}")

    def _unstack(self, stack: str, experts: str, kind: str) -> None:
        names = next((names for names in _STACKS[kind] if f"{experts}.0.{names[0]}.weight" in self.shapes), None)
        if names is None:  # the bytes are in a stack too
            return
        scales = self.shapes.pop(stack)
        if scales.dim() != 3 or scales.size(1) % len(names):
            raise self.error(stack, f"has the shape {list(scales.shape)}, which cannot be shared out among {names}.")
        rows = scales.size(1) // len(names)
        for expert in range(len(scales)):
            for place, name in enumerate(names):
                key, part = f"{experts}.{expert}.{name}.weight_scale_inv", slice(place * rows, (place + 1) * rows)
                self.shapes[key], self.file_of[key] = scales[expert, part], self.file_of[stack]
                self._slices[key] = stack, expert, part

    def _pair_own(self, key: str) -> None:
        data, scale, version = (key + part for part in checkpoint.PARTS)
        parts = {each: self.shapes.pop(each) for each in (data, scale, version) if each in self.shapes}
        parts |= {version: self.raw(version)} if version in parts else {}
        if problem := checkpoint.checkpoint_problem(parts, key, parts[data].shape):
            raise ValueError(f"{self.file_of[data]}: {problem}")
        self.blocks[key] = checkpoint.block_of(parts[scale].shape, parts[data].shape) or "row"
        self.shapes[key], self.file_of[key] = parts[data].view(E4M3), self.file_of[data]
        self._parts[key] = data, scale
        self.own.add(key)

    def _pair(self, key: str, scheme: Scheme | None) -> None:
        data = self.shapes[key]
        if scheme is None:
            raise self.error(key, "is in FP8, but config.json has no quantization_config to say how it is scaled.")
        if data.dtype != E4M3 or data.dim() not in (2, 3):
            raise self.error(key, f"is {data.dtype} {list(data.shape)}. Only matrices of {E4M3} can be read.")
        if scheme.ignores(key.removesuffix(".weight")):
            raise self.error(key, "is in FP8, but config.json lists its layer among those that are left plain.")
        names = [*(key + suffix for suffix in _SCALES), key.removesuffix("weight") + "scale"]
        name = next((name for name in names if name in self.shapes), None)
        if name is None:
            raise self.error(key, f"is in FP8, but its scales are missing: there is no {names[0]} or {names[1]}.")
        scale = self.shapes.pop(name)
        is_single = "tensor" in scheme.blocks and scale.numel() == data.shape[:-2].numel()
        block = "tensor" if is_single else next((b for b in scheme.blocks if _fits(scale, data, b)), None)
        if block is None:
            wanted = " or ".join(f"{list(scale_shape(data.shape, b))} for {b} scales" for b in scheme.blocks)
            raise self.error(name, f"has the shape {list(scale.shape)}, but config.json calls for {wanted}.")
        if not (scale.is_floating_point() or scale.dtype == torch.uint8):
            raise self.error(name, f"is {scale.dtype}, which is no type for scales.")
        self.blocks[key], self._parts[key] = ("row" if is_single else block), (key, name)

    def _check_nothing_is_left(self) -> None:
        for key, held in self.shapes.items():
            for name in (key + suffix for suffix in _SCALES):
                if name in self.shapes and held.dim() > 1:
                    raise self.error(key, f"is {held.dtype} and not FP8, yet it has the scales {name}.")
        if not self.blocks:
            raise ValueError(f"{self.paths[0]}: no tensor is in FP8, though config.json has a quantization_config.")

    def raw(self, key: str) -> Tensor:
        from safetensors import safe_open

        if key in self._slices:
            stack, expert, rows = self._slices[key]
            return self.raw(stack)[expert, rows].clone()
        file = self.file_of[key]
        with _reading(file):
            if file.suffix != ".safetensors":
                self._opened = self._opened if self._opened[0] == file else (file, _load(file, "cpu"))
                return self._opened[1][key].clone()  # type: ignore[no-any-return]
            if self._opened[0] != file:
                # Pages of a mapped file would count as ours for as long as it is open, and change if it is rewritten.
                self._opened = file, safe_open(file, "pt", backend="pread")
            return self._opened[1].get_tensor(key)  # type: ignore[no-any-return]

    def _scale(self, key: str) -> Tensor:
        name, sizes = self._parts[key][1], self.shapes[key].shape
        scale = self.raw(name)
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
        if not checkpoint.are_valid(scale):
            raise self.error(name, "holds NaN, infinity or a negative number.")
        if scale.numel() == math.prod(wanted := scale_shape(sizes, self.blocks[key])):
            return scale.reshape(wanted)
        return scale.reshape(scale_shape(sizes, "tensor")).expand(wanted).contiguous()

    def quantized(self, key: str) -> Quantized:
        data = self.raw(self._parts[key][0]).view(E4M3)
        # e4m3's two NaNs are the largest byte and the largest signed byte.
        if data.view(torch.uint8).max() == 0xFF or data.view(torch.int8).max() == 0x7F:
            raise self.error(key, "holds NaN.")
        return Quantized(data, self._scale(key), self.blocks[key])

    def values(self, key: str, dtype: torch.dtype) -> Tensor:
        """Any tensor's real values. FP8 is expanded to `dtype`, and the rest stay as they are."""
        return self.quantized(key).values(dtype) if key in self.blocks else self.raw(key)
