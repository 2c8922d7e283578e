"""Our part of Inductor's cache keys, and the records that let a cache hit still have its report."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_inductor.internals import cache_dir
from fp8_inductor.kernels.cards.targets import card_of
from fp8_inductor.options import Options
from fp8_inductor.passes.graph.inputs import Input
from fp8_inductor.passes.graph.nodes import hint
from fp8_inductor.passes.graph.source import module_name
from fp8_inductor.reporting.records import GraphRecord


@functools.cache
def _source_digest() -> str:
    root = Path(__file__).parent
    files = sorted(path for pattern in ("*.py", "*.json") for path in root.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _describe(example: Any) -> object:
    if isinstance(example, torch.Tensor):
        # The example's own sizes count even where they are dynamic: the cost rule decides by them.
        sizes = [(str(size), hint(size)) for size in example.shape]
        placements = getattr(example, "placements", None)
        return sizes, str(example.stride()), example.dtype, example.device.type, card_of(example.device), placements
    return type(example).__name__


def key(module: fx.GraphModule, inputs: Sequence[Input], options: Options, inductor: Mapping[str, Any]) -> str:
    """Covers all that a plan or its report depends on."""
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    devices = ("cpu", "cuda")
    parts = (
        _source_digest(),
        torch.__version__,
        options,
        options.tuning_table and Path(options.tuning_table).read_bytes(),
        sorted((name, held) for name, held in inductor.items() if isinstance(held, bool | int | float | str)),
        inputs,
        [each.code for each in graphs],
        [module_name(node) for each in graphs for node in each.graph.nodes],
        [_describe(node.meta.get("example_value")) for node in module.graph.find_nodes(op="placeholder")],
        torch.is_grad_enabled(),
        [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices],
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(key: str) -> Path:
    return Path(cache_dir(), "fp8_inductor", f"{key}.json")


def save(key: str, record: GraphRecord) -> None:
    # A cache that cannot be written costs only a later process its report.
    with contextlib.suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        draft = _path(key).with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(_path(key))


def load(key: str) -> GraphRecord | None:
    try:
        return GraphRecord.from_dict(json.loads(_path(key).read_text()))
    except (OSError, ValueError, TypeError, KeyError):
        return None
