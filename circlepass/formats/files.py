"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from circlepass.errors import OutputError


def write_file(path: Path, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:  # A pipe or a device must not be replaced by a file.
                stream.writelines(chunks)
        else:
            _replace(Path(os.path.realpath(path)), chunks)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    draft = path.with_name(f".circlepass-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except BaseException:
        if draft.exists():
            draft.unlink()
        raise
