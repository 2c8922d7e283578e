"""What the `quantize` command does."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from fp8_inductor.cli import printing
from fp8_inductor.cli.errors import Failure, failing_as
from fp8_inductor.weights.hub.converting import Converter, check_is_new

_GB = 10**9


def quantize(model: str, folder: Path, skip: Sequence[str], shard_size: float, revision: str | None) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise Failure("quantize needs transformers: pip install 'fp8_inductor[checkpoints]'")
    if model.startswith((".", "/", "~")) and not Path(model).expanduser().is_dir():
        raise Failure(f"There is no folder {model}.")
    with failing_as(f"Cannot write {folder}"):
        check_is_new(folder)  # before a long download
    with failing_as(f"Cannot quantize {model}"):
        converter = Converter(model, skip, revision=revision)
        tensors = converter.files.shapes.values()
        with printing.working("Quantizing", len(tensors)) as advance:
            size = converter.write(folder, int(shard_size * _GB), advance)
    before = sum(tensor.nbytes for tensor in tensors)
    counts = f"{len(converter.blocks)} of {len(tensors)} tensors in FP8"
    printing.plain([f"Wrote {folder}: {counts}, {size / _GB:.2f} GB in place of {before / _GB:.2f}."])
