"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from circlepass.errors import OutputError


def is_standard_output(path: Path) -> bool:
    """Whether `path` names standard output, as /dev/stdout or the file it is redirected to."""
    with suppress(OSError, ValueError):
        if sys.__stdout__ is not None and not path.samefile(os.devnull):
            return os.path.samestat(path.stat(), os.fstat(sys.__stdout__.fileno()))
    return False


def write_file(path: Path, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    try:
        if is_standard_output(path):
            with open(1, "wb", closefd=False) as stream:
                stream.writelines(chunks)
        elif path.exists() and not path.is_file():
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
            if path.exists():
                _inherit(draft, path.stat())
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        if draft.exists():
            draft.unlink()
        raise


def _inherit(draft: Path, old: os.stat_result) -> None:
    draft.chmod(stat.S_IMODE(old.st_mode))
    if sys.platform != "win32":
        # They are set one by one: only root may give a file away, but a member may keep its group.
        for owners in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, *owners)
