"""Bytes to graph and back, in both dialects. No index exists outside this package."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from circlepass.errors import ModelError, UsageError
from circlepass.formats.files import write_file
from circlepass.formats.packing import Packed, pack
from circlepass.formats.reader import read
from circlepass.formats.source import Source, open_source
from circlepass.graph import Model

__all__ = ["ModelSource", "Packed", "load", "pack", "save", "source_size", "write_file"]

ModelSource: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str]


def load(source: ModelSource) -> Model:
    """Read a .tflite or .circle model from bytes or from a path."""
    if isinstance(source, bytes | bytearray | memoryview):
        return read(Source(bytes(source)))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is given as bytes or a path, not as {type(source).__name__}")
    opened = open_source(Path(source))
    try:
        return read(opened)
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from None


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model`. The file appears whole or not at all, and may be the one that was loaded."""
    write_file(Path(path), pack(model).chunks())


def source_size(model: Model) -> int | None:
    """The size of the file that `model` was read from."""
    source = model.carried.get("source")
    return None if source is None else len(source.data)
