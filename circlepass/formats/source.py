"""The bytes of an input file."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from circlepass.errors import ModelError
from circlepass.formats.decoder import damaged
from circlepass.ir import Array, Buffer

_MAP_FROM_BYTES = 1 << 20
_MAY_MAP = sys.platform != "win32"
"""Windows cannot replace a file that is mapped, and any output may be the input."""
_BLOCK_BYTES = 2 << 20
"""Reading one byte of a mapping can bring in this many."""
_RESIDENT_BLOCKS = 8


class Source:
    """Bytes in memory."""

    def __init__(self, data: bytes | memoryview | mmap.mmap) -> None:
        self.data = memoryview(data)

    @property
    def buffer(self) -> Buffer:
        return Buffer(np.frombuffer(self.data, np.uint8), self)

    def part(self, start: int, size: int, name: str) -> Source:
        if size < 0 or start + size > len(self.data):
            raise damaged(f"{name} ends at byte {start + size:,} of {len(self.data):,}")
        return _Part(self, self.data[start : start + size])

    def after(self, start: int) -> Source:
        return _Part(self, self.data[start:])

    def will_read(self, view: Array) -> None:
        """Take note that a part of the data is about to be read."""

    def check_unchanged(self) -> None:
        """Raise if the bytes are no longer those that were loaded."""

    def current_path(self) -> Path | None:
        """A file that holds the bytes, if there still is one."""
        return None


class _Part(Source):
    def __init__(self, whole: Source, data: memoryview) -> None:
        super().__init__(data)
        self._whole = whole

    def will_read(self, view: Array) -> None:
        self._whole.will_read(view)

    def check_unchanged(self) -> None:
        self._whole.check_unchanged()


class MappedSource(Source):
    """A file that stays on disk. Pages that were read are given back, to keep memory flat."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self._mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        super().__init__(self._mapping)
        self.path = path.resolve()
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self._resident: set[int] = set()
        can_release = hasattr(mmap, "MADV_DONTNEED")
        self._is_large = can_release and len(self.data) > _RESIDENT_BLOCKS * _BLOCK_BYTES

    def will_read(self, view: Array) -> None:
        if self._is_large:
            first = view.__array_interface__["data"][0] // _BLOCK_BYTES
            blocks = set(range(first, first + 1 + view.nbytes // _BLOCK_BYTES))
            self._resident |= blocks
            if len(self._resident) > _RESIDENT_BLOCKS:
                self._mapping.madvise(mmap.MADV_DONTNEED)
                self._resident = blocks

    def check_unchanged(self) -> None:
        # Reading past the end of a mapped file that has shrunk kills the process.
        if self._current_stamp() != self._stamp:
            raise ModelError(
                f"{self.path} was overwritten while its weights were still needed: "
                "use save(path), which can replace its own input"
            )

    def current_path(self) -> Path | None:
        with suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return self.path
        return None

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def open_source(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                raise ModelError(f"cannot read {path}: it is a device")
            if _MAY_MAP and stat.S_ISREG(status.st_mode) and status.st_size >= _MAP_FROM_BYTES:
                return MappedSource(file.fileno(), path)
            return Source(file.read())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
