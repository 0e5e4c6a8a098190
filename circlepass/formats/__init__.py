"""Reads and writes both dialects. No tensor or buffer index exists outside this package."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from circlepass.errors import ModelError, UsageError
from circlepass.formats.bundles import Bundle, as_bundle
from circlepass.formats.dialects import DIALECTS
from circlepass.formats.encoder import ALIGNMENT
from circlepass.formats.files import write_file
from circlepass.formats.packing import Packed, move_inside, pack
from circlepass.formats.reader import declared_shape, read
from circlepass.formats.source import Source, open_source
from circlepass.formats.writer import (
    dropped_metadata,
    has_unused_codes,
    is_changed,
    store_sizes,
    stored_sizes,
    tensor_numbers,
    written_sizes,
)
from circlepass.ir import Model

__all__ = [
    "Bundle",
    "ModelSource",
    "Packed",
    "associated_files",
    "declared_shape",
    "dropped_metadata",
    "has_unused_codes",
    "load",
    "load_any",
    "move_inside",
    "pack",
    "pack_untouched",
    "save",
    "source_size",
    "store_sizes",
    "stored_sizes",
    "tensor_numbers",
    "unchanged_source",
    "write_file",
    "written_sizes",
]

ModelSource: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str]
_Read = TypeVar("_Read")


def load(source: ModelSource) -> Model:
    """Read a .tflite or .circle model from bytes or from a path."""
    return _opened(source, read)


def load_any(source: ModelSource | Model) -> Model | Bundle:
    if isinstance(source, Model):
        return source
    return _opened(source, lambda opened: as_bundle(opened) or read(opened))


def _opened(source: ModelSource, reader: Callable[[Source], _Read]) -> _Read:
    if isinstance(source, bytes | bytearray | memoryview):
        return reader(Source(bytes(source)))
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is given as bytes or a path, not as {type(source).__name__}")
    opened = open_source(Path(source))
    try:
        return reader(opened)
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from None


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model`. The file appears whole or not at all, and may be the one that was loaded."""
    write_file(Path(path), pack(model).chunks())


def source_size(model: Model) -> int | None:
    """The size of the file that `model` was read from."""
    source = model.carried.get("source")
    return None if source is None else len(source.data)


def unchanged_source(model: Model) -> Source | None:
    """The bytes that `model` was read from, if they still hold just what it does."""
    source: Source | None = model.carried.get("source")
    if source is None or is_changed(model) or model.metadata != model.carried["metadata"]:
        return None
    return source if source.data[4:8] == DIALECTS[model.format].identifier else None


def pack_untouched(model: Model) -> Packed:
    """Pack a model that no pass changed. It keeps its bytes, unless weights must be aligned."""
    source = unchanged_source(model)
    if source is None:
        return pack(model)
    start = source.buffer.raw.ctypes.data
    weights = {value.buffer for graph in model.graphs for value in graph.values if value.buffer}
    is_aligned = all((each.raw.ctypes.data - start) % ALIGNMENT == 0 for each in weights)
    return Packed.of(source) if is_aligned else pack(model)


def associated_files(model: Model) -> list[str]:
    """The names in the zip at the end of the file."""
    archive = model.carried["tail"].archive if "tail" in model.carried else None
    return [] if archive is None else archive.names
