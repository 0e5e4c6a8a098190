"""LiteRT-LM's bundle: a header, which is a flatbuffer, and the sections that it points at.

The makers' builder stamps the time and its own version on what it writes. Here the header is
copied and only its offsets change, so that nothing is lost and one input gives the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise

from flatbuffers import number_types
from flatbuffers.table import Table

from circlepass.errors import ModelError
from circlepass.formats.bundles.bundle import Bundle, Member
from circlepass.formats.decoder import damaged
from circlepass.formats.packing import Packed
from circlepass.formats.source import Source

_START = struct.Struct("<8sI12xQI")
"""The magic, the major version, the header's end, and the flatbuffer's root."""
_ROOT_AT = 32
_BLOCK = 16 << 10
_MAX_HEADER, _MAX_ENTRIES = 16 << 20, 1024
_MODEL, _STRING = 3, 9


class LiteRtLm(Bundle):
    format, magic = "litertlm", b"LITERTLM"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.members = []
        self._places: list[tuple[int, int]] = []
        """Where in the header each section's begin and end are written."""
        try:
            self._read()
        except (struct.error, TypeError, ValueError, IndexError):
            raise damaged("the header of the LiteRT-LM bundle cannot be read") from None

    def _read(self) -> None:
        _, version, end, root = _START.unpack_from(self.source.data)
        if version != 1:
            raise ModelError(f"this LiteRT-LM bundle has version {version}; only 1 is known")
        if not _START.size <= end <= min(len(self.source.data), _MAX_HEADER):
            raise ValueError
        self._header = bytes(self.source.data[:end])
        ranges = [(0, end)]
        for section in _tables(_child(Table(self._header, _ROOT_AT + root), 1), 0):
            places = _field(section, 1), _field(section, 2)
            begin, end = (section.Get(number_types.Uint64Flags, place) for place in places)
            is_model = _byte(section, 3) == _MODEL
            name = f"section {len(ranges) - 1}" + "".join(f" ({n})" for n in _model_types(section))
            self.members.append(Member(name, self.source.part(begin, end - begin, name), is_model))
            self._places.append(places)
            ranges.append((begin, end))
        if any(first[1] > second[0] for first, second in pairwise(sorted(ranges))):
            raise damaged("the sections of the LiteRT-LM bundle overlap")
        last = max(end for _, end in ranges)
        padding = bytes(self.source.data[last : last + -last % _BLOCK])
        # The first version fills its last block with zeros.
        self._fills_last_block = padding == bytes(-last % _BLOCK)
        self.trailer = self.source.after(last + len(padding) * self._fills_last_block)

    def _laid_out(self, contents: Sequence[Packed]) -> Packed:
        header, packed = bytearray(self._header), Packed(source=self.source)
        packed.append(header)
        for (begin, end), content in zip(self._places, contents, strict=True):
            struct.pack_into("<Q", header, begin, packed.extend(content, _BLOCK))
            struct.pack_into("<Q", header, end, packed.size)
        if self._fills_last_block:
            packed.append(b"", _BLOCK)
        return packed


def _field(table: Table, slot: int) -> int:
    if not (offset := table.Offset(4 + 2 * slot)):
        raise ValueError
    return int(table.Pos + offset)


def _byte(table: Table, slot: int) -> int:
    return int(table.GetSlot(4 + 2 * slot, 0, number_types.Uint8Flags))


def _child(table: Table, slot: int) -> Table:
    return Table(table.Bytes, table.Indirect(_field(table, slot)))


def _tables(table: Table, slot: int) -> list[Table]:
    offset = table.Offset(4 + 2 * slot)
    count = table.VectorLen(offset) if offset else 0
    if count > _MAX_ENTRIES:
        raise ValueError
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * n)) for n in range(count)]


def _model_types(section: Table) -> Iterator[str]:
    for item in _tables(section, 0):
        if _byte(item, 1) == _STRING and item.String(_field(item, 0)) == b"model_type":
            value = _child(item, 2)
            yield value.String(_field(value, 0)).decode(errors="replace")
