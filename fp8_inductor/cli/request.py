"""The flags that every command shares."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    model: str
    train: bool
    target: str | None
    settings: tuple[str, ...]
    batch: int | None
    seq: int | None
    dtype: str | None
    autocast: str | None
    stored: bool
    as_json: bool
    weights: bool = False
    text: Path | None = None
