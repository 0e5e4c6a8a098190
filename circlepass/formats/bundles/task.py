"""MediaPipe's bundle: a zip whose members are stored as they are, so that they can be mapped."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from functools import reduce
from typing import IO, cast

from circlepass.errors import ModelError
from circlepass.formats.bundles.bundle import Bundle, Member
from circlepass.formats.decoder import damaged
from circlepass.formats.dialects import DIALECTS
from circlepass.formats.encoder import ALIGNMENT
from circlepass.formats.packing import Packed
from circlepass.formats.source import Source

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<4s18x")
_EXTRA = struct.Struct("<HH")
_ZIP64, _PADDING = 0x0001, 0xD935
_SIZES_FOLLOW = 0x08
_MAX_FIELD, _ZIP64_BYTES = 0xFFFF, 28
"""The longest comment or extra field, and what zipfile adds to the latter for a large file."""
_MAX_ALIGNMENT, _MAX_DEPTH, _MAX_LEAD = 16 << 10, 4, 16


class NotABundle(ModelError):
    """A zip of another kind."""


class Task(Bundle):
    format, magic = "task", rb"\0{0,16}PK\x03\x04"

    def __init__(self, source: Source, path: tuple[str, ...] = ()) -> None:
        """`path` names the bundles that it lies in."""
        super().__init__(source)
        try:
            with zipfile.ZipFile(cast(IO[bytes], _Reader(source.data))) as archive:
                self._infos, self._comment = archive.infolist(), archive.comment
            starts = [self._start(info) for info in self._infos]
        except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError) as error:
            raise damaged(f"the zip archive cannot be read ({error})") from None
        # Of a file that is cut short, zipfile finds the last zip that lies inside it.
        if min((info.header_offset for info in self._infos), default=0) > _MAX_LEAD:
            raise damaged("the zip archive has no end")
        if sum(info.compress_size for info in self._infos) > len(source.data):
            raise damaged("the members of the zip archive overlap")
        if any(info.compress_type != zipfile.ZIP_STORED for info in self._infos):
            raise NotABundle("a compressed zip archive is no .task bundle: unzip it first")
        window = max(0, len(source.data) - _END.size - _MAX_FIELD - 1)
        end = window + bytes(source.data[window:]).rfind(b"PK\5\6") + _END.size
        self.trailer = source.after(end + len(self._comment))
        # Whatever all members were aligned to, they stay aligned to.
        common = min((start & -start for start in starts), default=0)
        self._alignment = min(max(common, ALIGNMENT), _MAX_ALIGNMENT)
        self.members = [self._member(*each, path) for each in zip(self._infos, starts, strict=True)]
        if not any(each.is_model for each in self.leaves()):
            raise NotABundle("the zip archive holds no model, as a Keras or PyTorch file does not")

    def _start(self, info: zipfile.ZipInfo) -> int:
        magic, *lengths = _LOCAL_HEADER.unpack_from(self.source.data, info.header_offset)
        if magic != b"PK\3\4" or info.header_offset < 0:
            raise ValueError(f"{info.filename} has no header")
        return int(info.header_offset + _LOCAL_HEADER.size + sum(lengths))

    def _member(self, info: zipfile.ZipInfo, start: int, path: tuple[str, ...]) -> Member:
        name = "/".join((*path, info.filename))
        part = self.source.part(start, info.compress_size, name)
        if _checksum(chunk.data for chunk in part.buffer.chunks()) != info.CRC:
            raise damaged(f"the checksum of {name} is wrong")
        if Task.starts(part) and len(path) < _MAX_DEPTH:
            with suppress(NotABundle):
                return Member(name, part, inner=Task(part, (*path, info.filename)))
        return Member(name, part, part.data[4:8] == DIALECTS["tflite"].identifier)

    def _laid_out(self, contents: Sequence[Packed]) -> Packed:
        packed, infos = Packed(source=self.source), [copy(info) for info in self._infos]
        for info, content in zip(infos, contents, strict=True):
            info.header_offset, info.CRC = packed.size, _checksum(content.chunks())
            info.file_size = info.compress_size = content.size
            info.flag_bits &= ~_SIZES_FOLLOW
            info.extra = _without_layout(info.extra)
            packed.append(self._local_header(info))
            packed.extend(content)
        with zipfile.ZipFile(cast(IO[bytes], _Writer(packed)), "w") as directory:
            directory.filelist, directory.comment = infos, self._comment
        return packed

    def _local_header(self, info: zipfile.ZipInfo) -> bytes:
        """A header whose extra field pads it, so that the member after it is aligned."""
        local = copy(info)
        if len(info.extra) + _ZIP64_BYTES + _EXTRA.size + self._alignment > _MAX_FIELD:
            local.extra = b""  # The padding needs the room, and the directory keeps the fields.
        padding = -(info.header_offset + len(local.FileHeader()) + _EXTRA.size) % self._alignment
        local.extra += _EXTRA.pack(_PADDING, padding) + bytes(padding)
        return local.FileHeader()


def _checksum(chunks: Iterable[bytes | bytearray | memoryview]) -> int:
    return reduce(lambda so_far, chunk: zlib.crc32(chunk, so_far), chunks, 0)


def _without_layout(extra: bytes) -> bytes:
    """Return the extra fields, less those that give sizes and padding."""
    kept = b""
    while len(extra) >= _EXTRA.size:
        kind, size = _EXTRA.unpack_from(extra)
        field, extra = extra[: _EXTRA.size + size], extra[_EXTRA.size + size :]
        if kind not in (0, _ZIP64, _PADDING):
            kept += field
    return kept


class _Reader:
    """A file for zipfile, which BytesIO would be only by copying all the bytes."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def seek(self, offset: int, whence: int = 0) -> None:
        place = (0, self._place, len(self._data))[whence] + offset
        if place < 0:
            raise OSError
        self._place = place

    def tell(self) -> int:
        return self._place

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._data[self._place :][: None if size < 0 else size])
        self._place += len(data)
        return data


class _Writer:
    def __init__(self, packed: Packed) -> None:
        self.write, self.tell, self.flush = packed.append, lambda: packed.size, lambda: None
