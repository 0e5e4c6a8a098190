"""Reads arrays from .npz and .npy files: whole, or row by row. It never unpickles."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from circlepass.errors import UsageError
from circlepass.ir import Array
from circlepass.limits import MAX_INPUT_BYTES

_ENCRYPTED = 0x01


class StoredArray:
    """An array in a file, of which only the header has been read."""

    def __init__(self, path: Path, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> None:
        self._path, self._opened = path, opened
        with _explained(path), opened() as file:
            self.shape, self._is_fortran, self._dtype = _header(file)

    def whole(self) -> Array:
        with _explained(self._path), self._opened() as file:
            _header(file)
            if self._is_fortran:
                return self._next(file, self.shape[::-1]).T
            return self._next(file, self.shape)

    def __iter__(self) -> Iterator[Array]:
        if self._is_fortran:  # Its rows are interleaved.
            yield from self.whole()
            return
        with _explained(self._path), self._opened() as file:
            _header(file)
            for _ in range(self.shape[0]):
                yield self._next(file, self.shape[1:])

    def _next(self, file: IO[bytes], shape: tuple[int, ...]) -> Array:
        if (size := math.prod(shape) * self._dtype.itemsize) > MAX_INPUT_BYTES:
            raise UsageError(
                f"{self._path} unpacks to {size:,} bytes at once; the limit is {MAX_INPUT_BYTES:,}"
            )
        if len(data := file.read(size)) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self._dtype).reshape(shape)


def archived_arrays(path: Path) -> dict[str, StoredArray]:
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.flag_bits & _ENCRYPTED for member in members):
        raise UsageError(f"{path} is encrypted: save the arrays with numpy.savez")
    return {
        each.filename.removesuffix(".npy"): StoredArray(path, partial(_member, path, each))
        for each in members
    }


def lone_array(path: Path) -> StoredArray:
    return StoredArray(path, lambda: path.open("rb"))


def sample_files(folder: Path) -> list[Path]:
    """The folder's .npz and .npy files, in an order in which 2 comes before 10."""
    with _explained(folder):
        files = [each for each in folder.iterdir() if not each.name.startswith(".")]
    files = sorted(each for each in files if each.suffix.lower() in (".npz", ".npy"))
    if not files:
        raise UsageError(f"the folder {folder} holds no .npz or .npy file")
    return sorted(files, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each.name))


@contextmanager
def _member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    is_old = npy.read_magic(file) == (1, 0)
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which only pickle reads")
    if min(shape, default=0) < 0:
        raise ValueError("it has a negative size")
    return shape, is_fortran, dtype


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each decompressor and NumPy's parser fail in ways of their own.
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        kind = ".npy" if path.suffix.lower() == ".npy" else ".npz"
        raise UsageError(f"{path} is not an {kind} file of plain arrays: {error}") from None
