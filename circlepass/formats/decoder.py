"""Decodes flatbuffer bytes into Records, and checks every offset that it follows."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from circlepass.errors import ModelError
from circlepass.formats.layout import (
    DTYPES,
    SHAREABLE_BYTES,
    SIZES,
    Field,
    Kind,
    Layout,
    Record,
    Schema,
)
from circlepass.ir import Array

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_U16 = struct.Struct("<H").unpack_from

_FieldRead = tuple[str, int, Callable[[Any, int], tuple[Any, ...]], Callable[[int], Any] | None]
_Plan = tuple[int, list[_FieldRead], list[tuple[Field, int, int]]]


def damaged(cause: str) -> ModelError:
    return ModelError(f"the file is cut short or damaged: {cause}")


class Decoder:
    """int32 vectors become tuples. Other vectors stay views into the data, and are not read."""

    def __init__(
        self, data: memoryview, schema: Schema, will_read: Callable[[Array], None]
    ) -> None:
        self.end = 8
        """The offset just past the last byte that belongs to the flatbuffer."""
        self._data, self._size, self._schema, self._will_read = data, len(data), schema, will_read
        self._bytes = np.frombuffer(data, np.uint8)
        self._plans: dict[tuple[str, int], _Plan] = {}
        # Tables may share children, so a small file could otherwise unfold without end.
        self._allowance = 4 * self._size + (1 << 20)

    def root(self, name: str) -> Record:
        try:
            return self._table(name, _U32(self._data, 0)[0])
        except struct.error:
            raise damaged("an offset points past its end") from None

    def _claim(self, start: int, size: int, what: str) -> None:
        end = start + size
        if end > self.end:
            if end > self._size:
                raise damaged(f"{what} ends at byte {end:,} of {self._size:,}")
            self.end = end

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise damaged("its tables point at the same data over and over")

    def _table(self, name: str, start: int) -> Record:
        data = self._data
        vtable = start - _I32(data, start)[0]
        plan = self._plans.get((name, vtable))
        if plan is None:
            plan = self._plans[name, vtable] = self._plan(self._schema.table(name), vtable)
        size, reads, unions = plan
        if start + size > self.end:
            self._claim(start, size, f"a {name} table")
        self._spend(size + 16)
        record = {}
        for field, offset, unpack, follow in reads:
            item = unpack(data, start + offset)[0]
            record[field] = item if follow is None else follow(start + offset + item)
        for union, tag_offset, offset in unions:
            tag = struct.unpack_from("B", data, start + tag_offset)[0]
            if tag:
                record[union.name] = self._union(union, tag, start, offset)
        return record

    def _plan(self, layout: Layout, vtable: int) -> _Plan:
        if vtable < 0:
            raise damaged(f"a {layout.name} table's field list lies before its start")
        length = _U16(self._data, vtable)[0]
        if length < 4 or length % 2:
            raise damaged(f"a {layout.name} table has no valid field list")
        self._claim(vtable, length, "a field list")
        self._spend(length)
        offsets = dict(
            enumerate(struct.unpack_from(f"<{length // 2 - 2}H", self._data, vtable + 4))
        )
        size, unions = 4, []
        reads: list[_FieldRead] = []
        for slot, offset in offsets.items():
            if not offset:
                continue
            field, following = layout.by_slot.get(slot), layout.by_slot.get(slot + 1)
            if field is None:
                raise too_new(f"field {slot} of table {layout.name}")
            code = field.code if field.kind is Kind.SCALAR else "I"
            size = max(size, offset + SIZES[code])
            if following is not None and following.kind is Kind.UNION and offsets.get(slot + 1):
                unions.append((following, offset, offsets[slot + 1]))
            elif field.kind is not Kind.UNION:
                unpack = struct.Struct("<" + code).unpack_from
                reads.append((field.name, offset, unpack, self._follower(field)))
        return size, reads, unions

    def _follower(self, field: Field) -> Callable[[int], Any] | None:
        match field.kind:
            case Kind.STRING:
                return self._string
            case Kind.STRINGS:
                return partial(self._many, self._string)
            case Kind.VECTOR:
                return self._ints if field.code == "i" else partial(self._vector, field.code)
            case Kind.TABLE:
                return partial(self._table, field.target)
            case Kind.TABLES:
                return partial(self._many, partial(self._table, field.target))
        return None

    def _union(self, field: Field, tag: int, start: int, offset: int) -> tuple[str, Record]:
        name = self._schema.enum(field.target).get(tag)
        if name is None:
            raise too_new(f"member {tag} of union {field.target}")
        return name, self._table(name, start + offset + _U32(self._data, start + offset)[0])

    def _length(self, start: int, item_size: int) -> int:
        count: int = _U32(self._data, start)[0]
        self._claim(start + 4, count * item_size, "a list")
        return count

    def _string(self, start: int) -> str:
        size = self._length(start, 1)
        self._spend(size if size > SHAREABLE_BYTES else 0)
        return str(self._data[start + 4 : start + 4 + size], "utf-8", "surrogateescape")

    def _ints(self, start: int) -> tuple[int, ...]:
        count = self._length(start, 4)
        self._spend(4 * count if 4 * count > SHAREABLE_BYTES else 0)
        return struct.unpack_from(f"<{count}i", self._data, start + 4)

    def _vector(self, code: str, start: int) -> Any:
        size = self._length(start, SIZES[code]) * SIZES[code]
        raw = self._bytes[start + 4 : start + 4 + size]
        self._will_read(raw[:1])  # Only its length is read, which lies just before it.
        return raw if code == "B" else raw.view(DTYPES[code])

    def _many(self, follow: Callable[[int], Any], start: int) -> list[Any]:
        count = self._length(start, 4)
        self._spend(4 * count)
        offsets = struct.unpack_from(f"<{count}I", self._data, start + 4)
        return [follow(start + 4 * place + offset) for place, offset in enumerate(offsets, 1)]


def too_new(what: str) -> ModelError:
    return ModelError(
        f"{what} is unknown to the installed schema, so it cannot be carried over: the file is "
        "damaged, or needs a newer ai-edge-litert or circle-schema"
    )
