"""What follows the flatbuffer: weights, NPU bytecode, the zip of associated files.

All of it is found by offsets from the start of the file, which move when the flatbuffer does.
"""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers

from circlepass.errors import ModelError
from circlepass.formats.decoder import damaged
from circlepass.formats.source import Source
from circlepass.ir import CUSTOM, Array, Buffer, Model

DISPATCH = CUSTOM + "DISPATCH_OP"
BYTECODE_METADATA = "NPU_BYTE_CODE"

_BYTECODE_TEXT = re.compile(rb"<npu_byte_code>(\d{1,20}\0+)(\d{1,20})")
_MAX_ALIGNMENT = 1 << 16
_ZIP_END = struct.Struct("<4s6xHIIH")
_ZIP_ENTRY = struct.Struct("<4s24xHHH8xI")


@dataclass(frozen=True)
class Archive:
    """A zip file, with the places of the 32-bit offsets in it."""

    buffer: Buffer
    offsets: dict[int, int]
    """Maps each place in the archive to the offset there, counted from the archive's start."""
    names: list[str]

    def moved_to(self, start: int) -> Buffer:
        if start + len(self.buffer) >= 1 << 32:
            start = 0  # Zip readers also accept offsets that count from the archive's start.
        data = bytearray(self.buffer.raw)
        for place, offset in self.offsets.items():
            struct.pack_into("<I", data, place, start + offset)
        return Buffer.of(bytes(data))


@dataclass(frozen=True)
class Bytecode:
    buffer: Buffer
    alignment: int


@dataclass(frozen=True)
class Tail:
    bytecode: dict[Buffer, Bytecode]
    """The bytecode, keyed by the metadata that points at it. A DISPATCH_OP carries its own."""
    trailer: Buffer | None = None
    """Bytes that nothing is known to point at."""
    archive: Archive | None = None


def _dispatch_range(options: bytes | None) -> tuple[int, int] | None:
    """The offset and size of the bytecode that a DISPATCH_OP's options point at."""
    try:
        fields = flexbuffers.GetRoot(options).AsMap
        offset, size = fields["bytecode_offset"].AsInt, fields["bytecode_size"].AsInt
    except Exception:  # The library checks nothing, and fails in any way on other bytes.
        return None
    return (offset, size) if offset > 1 and size > 0 else None


def dispatch_moved(options: bytes, offset: int) -> bytes:
    patched = bytearray(options)
    if not flexbuffers.GetRoot(patched).AsMap["bytecode_offset"].MutateInt(offset):
        raise ModelError("the bytecode offset of DISPATCH_OP is too narrow for its new place")
    return bytes(patched)


def _text_range(text: bytes) -> tuple[int, int] | None:
    """Return the bytecode's offset and size from older metadata, which holds them as text."""
    found = _BYTECODE_TEXT.match(text)
    if found is None or not int(found[2]):
        return None
    return int(found[1].rstrip(b"\0")), int(found[2])


def text_moved(text: bytes, offset: int) -> bytes:
    found = _BYTECODE_TEXT.match(text)
    digits = b"%d" % offset
    if found is None or len(digits) >= len(found[1]):
        raise ModelError(f"the offset in {BYTECODE_METADATA} is too narrow for its new place")
    return text[: found.start(1)] + digits.ljust(len(found[1]), b"\0") + text[found.end(1) :]


class TailReader:
    def __init__(self, source: Source, end: int) -> None:
        self._source, self._end = source, end
        self._bytes = np.frombuffer(source.data, np.uint8)

    def claim(self, start: int, size: int, what: str) -> Array:
        if start + size > self._bytes.size:
            raise damaged(f"{what} ends at byte {start + size:,} of {self._bytes.size:,}")
        self._end = max(self._end, start + size)
        return self._bytes[start : start + size]

    def _bytecode(self, start: int, size: int) -> Bytecode:
        buffer = Buffer(self.claim(start, size, "the NPU bytecode"), self._source)
        return Bytecode(buffer, min(start & -start or _MAX_ALIGNMENT, _MAX_ALIGNMENT))

    def finish(self, model: Model) -> Tail:
        for node in model.nodes():
            if node.op == DISPATCH and (found := _dispatch_range(node.custom_options)):
                node.carried["bytecode"] = self._bytecode(*found)
        bytecode = {
            entry.buffer: self._bytecode(*found)
            for entry in model.metadata
            if entry.name == BYTECODE_METADATA
            and (found := _text_range(entry.buffer.raw.tobytes()))
        }
        rest = self._bytes[self._end :]
        archive = _find_archive(rest)
        trailer = Buffer(rest[: rest.size - len(archive.buffer if archive else ())], self._source)
        is_padding = not any(chunk.any() for chunk in trailer.chunks())
        return Tail(bytecode, None if is_padding else trailer, archive)


def _find_archive(rest: Array) -> Archive | None:
    window = max(0, rest.size - (1 << 16) - _ZIP_END.size)
    found = rest[window:].tobytes().rfind(b"PK\5\6")
    end = window + found
    if found < 0 or end + _ZIP_END.size > rest.size:
        if b"PK\3\4" in rest[:64].tobytes():
            raise damaged("the zip of associated files has no end")
        return None
    _, count, directory_size, directory_offset, _ = _ZIP_END.unpack_from(rest.data, end)
    place = end - directory_size
    origin = place - directory_offset
    offsets, names = {end + 16: origin + directory_offset}, []
    for _ in range(count):
        whole = 0 <= place <= end - _ZIP_ENTRY.size
        magic, *lengths, offset = _ZIP_ENTRY.unpack_from(rest.data, place) if whole else (b"", 0)
        if magic != b"PK\1\2":
            raise ModelError("the zip of associated files is damaged, or in the zip64 form")
        offsets[place + 42] = origin + offset
        name = rest[place + _ZIP_ENTRY.size :][: lengths[0]]
        names.append(name.tobytes().decode(errors="replace"))
        place += _ZIP_ENTRY.size + sum(lengths)
    start = min(offsets.values())
    if start < 0 or max(offsets.values()) > end:
        raise damaged("the zip of associated files points outside itself")
    relative = {place - start: offset - start for place, offset in offsets.items()}
    return Archive(Buffer(rest[start:]), relative, names)
