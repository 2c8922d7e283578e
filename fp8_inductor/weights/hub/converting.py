"""From a plain checkpoint's files to those of a compressed-tensors one, with one shard in memory at a time."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_inductor.kernels.formats import Block
from fp8_inductor.weights.choice import choose
from fp8_inductor.weights.hub import layout
from fp8_inductor.weights.hub.opening import Opened
from fp8_inductor.weights.layer import is_transposed
from fp8_inductor.weights.values import quantize

# The tokenizer's files, the processors', the model's own code and its licence.
_COPIED = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*"]
_NOT_COPIED = ["*/*", "config.json", "*.index*.json"]
_TEMPLATES = ["additional_chat_templates/*.jinja"]


def check_is_new(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Name a new or empty folder.")
    if folder.exists() and (held := min(folder.iterdir(), default=None)):
        raise FileExistsError(f"{folder} already holds {held.name}. Name a new or empty folder.")


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yields where to write. No reader takes `folder` for a model until config.json arrives there, which is last."""
    check_is_new(folder)
    is_new, unfinished = not folder.exists(), folder / "unfinished"
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
    except BaseException:
        shutil.rmtree(unfinished)
        if is_new:
            folder.rmdir()
        raise
    for file in sorted(unfinished.iterdir(), key=lambda file: file.name == "config.json"):
        file.rename(folder / file.name)
    unfinished.rmdir()


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


class Converter:
    """Building one reads the files' headers and decides. `write` does the work."""

    def __init__(self, name: str, skip: Iterable[str] = (), **hub: Any) -> None:
        self._opened = opened = Opened(name, **hub)
        if opened.scheme:
            raise ValueError(f"{opened.config_file} has a quantization_config: this checkpoint is in FP8 already.")
        self.files = files = opened.files()
        if files.blocks:
            raise files.error(min(files.blocks), "is in FP8 already.")
        model = opened.skeleton()
        routes = opened.routes(files, model)
        opened.check_layers(model, routes)
        chosen = {weight.key: weight for weight in choose(model, skip)}
        routes = [
            (route, made)
            for route, made in routes
            if all(key in chosen and not is_transposed(chosen[key].layer) for key in made)
            and all(layout.is_matrix(key, files.shapes[key]) for key in route.sources)
            and route.keeps_rows(files.shapes)
        ]
        self.blocks = layout.agreeing({key: "row" for route, _ in routes for key in route.sources}, files.shapes)
        in_model: dict[str, Block] = {
            key: "row" for route, made in routes if route.sources.keys() <= self.blocks.keys() for key in made
        }
        if not self.blocks:
            raise ValueError(f"{name} has no weight that can be written in FP8. {layout.LIMITS}")
        layout.warn_of_plain([key for key in chosen if key not in in_model])
        self._config = layout.quantization_config(model, in_model, self.blocks, files.shapes)

    def _size(self, key: str) -> int:
        held = self.files.shapes[key]
        return held.numel() + 4 * held.size(0) if key in self.blocks else held.nbytes

    def _tensors(self, key: str) -> dict[str, Tensor]:
        values = self.files.raw(key)
        if key not in self.blocks:
            return {key: values.contiguous()}
        data, scale, _ = quantize(values)
        if not scale.isfinite().all():
            raise self.files.error(key, "holds NaN or infinity.")
        return {key: data, key + "_scale": scale}

    def _write_shard(self, file: Path, keys: list[str], advance: Callable[[], None]) -> dict[str, str]:
        from safetensors.torch import save_file

        shard: dict[str, Tensor] = {}
        for key in keys:
            shard |= self._tensors(key)
            advance()
        save_file(shard, file, {"format": "pt"})
        return dict.fromkeys(shard, file.name)

    def _listing(self) -> list[str]:
        from huggingface_hub import is_offline_mode, list_repo_files

        if not Path(self._opened.name).is_dir() and not is_offline_mode():
            # Not `snapshot_download`: if the Hub fails, that returns whatever is cached, which may lack the tokenizer.
            return list_repo_files(self._opened.name, revision=self._opened.hub.get("revision"))
        source = self._fetch("config.json").parent
        found = [file for depth in ("*", "*/*") for file in source.glob(depth) if file.is_file()]
        return [file.relative_to(source).as_posix() for file in found]

    def _fetch(self, name: str) -> Path:
        from transformers.utils import cached_file

        return Path(str(cached_file(self._opened.name, name, **self._opened.hub)))

    def _copy_other_files(self, folder: Path) -> None:
        from huggingface_hub.utils import filter_repo_objects

        listing = self._listing()
        for allowed, ignored in ((_COPIED, _NOT_COPIED), (_TEMPLATES, None)):
            for name in filter_repo_objects(listing, allow_patterns=allowed, ignore_patterns=ignored):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._fetch(name), folder / name)

    def write(self, folder: Path, shard_size: int, advance: Callable[[], None] = lambda: None) -> int:
        """Calls `advance` after each of `files.shapes`, and returns the tensors' size in bytes."""
        from huggingface_hub import split_state_dict_into_shards_factory

        # A weight and its scales count as one tensor here, so that they go to one file.
        split = split_state_dict_into_shards_factory(
            {key: torch.empty(self._size(key), device="meta") for key in self.files.shapes},
            get_storage_size=torch.numel,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_size,
        )
        size = sum(map(self._size, self.files.shapes))
        config = json.loads(self._fetch("config.json").read_bytes())
        with _filling(folder) as unfinished:
            self._copy_other_files(unfinished)
            listed: dict[str, str] = {}
            for file, keys in split.filename_to_tensors.items():
                listed |= self._write_shard(unfinished / file, keys, advance)
            if split.is_sharded:
                index = {"metadata": {"total_size": size}, "weight_map": listed}
                _write_json(unfinished / "model.safetensors.index.json", index)
            _write_json(unfinished / "config.json", config | {"quantization_config": self._config})
        return size
