"""Encodes Records as a flatbuffer, front to back, so that weights can be streamed after it."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import ModelError
from circlepass.formats.layout import DTYPES, SHAREABLE_BYTES, SIZES, Field, Kind, Record, Schema
from circlepass.ir import Buffer

ALIGNMENT = 16

_FILLER_BYTES = 32
_U32 = struct.Struct("<I")


class _Plan(NamedTuple):
    vtable: int
    alignment: int
    packer: struct.Struct
    fields: list[tuple[Field, bool]]
    """The fields in the order of the packer's items. True marks a union's tag."""
    pointers: list[tuple[Field, int]]


class Leaf(NamedTuple):
    """A vector or a string, and the offsets that are to point at it."""

    data: bytes
    positions: list[int]


class Encoder:
    """Equal tables, vectors and strings are stored once, and late, since offsets point forwards.

    A vector that is given as a Buffer is left out, and noted in `postponed`.
    """

    def __init__(self, schema: Schema, shares: bool = True) -> None:
        """Without `shares`, each vector has its own bytes, for a runtime that writes to them."""
        self.head = bytearray(8)
        self.postponed: list[tuple[int, Buffer]] = []
        """Where an offset waits to be set, and the bytes that it is to point at."""
        self._schema, self._shares = schema, shares
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._vtables: dict[bytes, int] = {}
        self._tags: dict[str, dict[str, int]] = {}
        self._children: dict[Hashable, tuple[str, Record, list[int]]] = {}
        """Each table that holds no other, and the offsets that are to point at it."""
        self._leaves: dict[tuple[int, bytes, int], list[int]] = {}
        """Each vector or string, with its alignment, and the offsets that are to point at it."""
        self._fillers: defaultdict[int, list[Leaf]] = defaultdict(list)
        """The short leaves, by what their size leaves over of `ALIGNMENT`."""

    def root(self, name: str, record: Record, identifier: bytes = bytes(4)) -> bytearray:
        self.add_tables(name, record, identifier)
        return self.finished()

    def add_tables(self, name: str, record: Record, identifier: bytes) -> None:
        self.head[4:8] = identifier
        self.point(0, self._table(name, record))
        for table, child, positions in self._children.values():
            start = self._table(table, child)
            for position in positions:
                self.point(position, start)
        for key in [key for key in self._leaves if key[0] == 4 and len(key[1]) <= _FILLER_BYTES]:
            data = key[1] + bytes(-len(key[1]) % 4)
            self._fillers[len(data) % ALIGNMENT].append(Leaf(data, self._leaves.pop(key)))

    def filler(self, start: int, alignment: int) -> Leaf | None:
        """Take a leaf that stands in for the padding between `start` and an aligned vector.

        It belongs at the next multiple of 4.
        """
        gap = -(start + -start % 4 + 4) % alignment
        sizes = range(gap, ALIGNMENT, alignment) if gap else ()
        return next((self._fillers[size].pop() for size in sizes if self._fillers[size]), None)

    def finished(self) -> bytearray:
        """Add the leaves that have not been taken."""
        for (alignment, data, _), positions in self._leaves.items():
            if filler := self.filler(len(self.head), alignment):
                self._append(filler, 4)
            self._append(Leaf(data, positions), alignment)
        for leaf in chain(*self._fillers.values()):
            self._append(leaf, 4)
        return self.head

    def _append(self, leaf: Leaf, alignment: int) -> None:
        start = self._pad(alignment, 4)
        self.head += leaf.data
        for position in leaf.positions:
            self.point(position, start)

    def point(self, position: int, target: int) -> None:
        _U32.pack_into(self.head, position, target - position)

    def _pad(self, alignment: int, ahead: int = 0) -> int:
        """Pad so that what comes `ahead` bytes on is aligned."""
        head = self.head
        head += bytes(-(len(head) + ahead) % alignment)
        return len(head)

    def _table(self, name: str, record: Record) -> int:
        key = (name, *record)
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(name, record))
        head = self.head
        start = self._pad(plan.alignment, 4)
        items = [
            self._tag(field, record[field.name][0])
            if is_tag
            else record[field.name]
            if field.kind is Kind.SCALAR
            else 0
            for field, is_tag in plan.fields
        ]
        head += plan.packer.pack(start - plan.vtable, *items)
        for field, offset in plan.pointers:
            item = record[field.name]
            if isinstance(item, Buffer):
                self.postponed.append((start + offset, item))
            elif field.kind is Kind.VECTOR:
                self._vector(start + offset, field.code, item)
            elif field.kind is Kind.STRING:
                self._string(start + offset, item)
            elif field.kind is Kind.TABLE:
                self._child(start + offset, field.target, item)
            elif field.kind is Kind.UNION:
                self._child(start + offset, *item)
            else:
                self.point(start + offset, self._list(field, item))
        return start

    def _plan(self, name: str, record: Record) -> _Plan:
        layout = self._schema.table(name)
        members = []
        for key in record:
            field = layout.fields.get(key)
            if field is None:
                raise ModelError(f"this format has no field {key} in table {name}")
            members.append((field.code if field.kind is Kind.SCALAR else "I", field, False))
            if field.kind is Kind.UNION:
                members.append(("B", field, True))
        members.sort(key=lambda member: (-SIZES[member[0]], member[1].slot))
        offsets = [0] * max((field.slot + 1 for _, field, _ in members), default=0)
        size, pointers = 4, []
        for code, field, is_tag in members:
            offsets[field.slot - is_tag] = size
            if field.kind is not Kind.SCALAR and not is_tag:
                pointers.append((field, size))
            size += SIZES[code]
        vtable = struct.pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), size, *offsets)
        if vtable not in self._vtables:
            self._vtables[vtable] = self._pad(2)
            self.head += vtable
        return _Plan(
            self._vtables[vtable],
            max(4, SIZES[members[0][0]]) if members else 4,
            struct.Struct("<i" + "".join(code for code, _, _ in members)),
            [(field, is_tag) for _, field, is_tag in members],
            pointers,
        )

    def _tag(self, field: Field, name: str) -> int:
        if field.target not in self._tags:
            self._tags[field.target] = {
                n: tag for tag, n in self._schema.enum(field.target).items()
            }
        if name not in self._tags[field.target]:
            raise ModelError(f"this format has no {name}")
        return self._tags[field.target][name]

    def _child(self, position: int, name: str, record: Record) -> None:
        layout = self._schema.table(name)
        is_flat = all(_is_plain(layout.fields.get(key), item) for key, item in record.items())
        if not (self._shares and is_flat):
            self.point(position, self._table(name, record))
            return
        usual = layout.defaults
        fields = {
            key: item for key, item in record.items() if key not in usual or item != usual[key]
        }
        # With the stored bytes as the key, a file that is read and written again stays the same.
        key = name, *((key, _stored(layout.fields[key], fields[key])) for key in sorted(fields))
        self._children.setdefault(key, (name, fields, []))[2].append(position)

    def _list(self, field: Field, item: Any) -> int:
        start = self._pad(4)
        self.head += _U32.pack(len(item)) + bytes(4 * len(item))
        for place, each in enumerate(item, 1):
            if field.kind is Kind.TABLES:
                self.point(start + 4 * place, self._table(field.target, each))
            else:
                self._string(start + 4 * place, each)
        return start

    def _string(self, position: int, text: str) -> None:
        data = text.encode("utf-8", "surrogateescape")
        self._leaf(position, 4, _U32.pack(len(data)) + data + b"\0", is_copied=True)

    def _vector(self, position: int, code: str, items: Any) -> None:
        if isinstance(items, tuple | list):
            data = struct.pack(f"<I{len(items)}{code}", len(items), *items)
        else:
            raw = items if isinstance(items, bytes) else np.asarray(items, DTYPES[code]).tobytes()
            data = _U32.pack(len(items)) + raw
        alignment = ALIGNMENT if code == "B" else max(4, SIZES[code])
        self._leaf(position, alignment, data, is_copied=code == "i")

    def _leaf(self, position: int, alignment: int, data: bytes, is_copied: bool) -> None:
        """The decoder copies some kinds for each table, and refuses to do so without end."""
        is_own = not self._shares or (is_copied and len(data) > SHAREABLE_BYTES)
        owner = position if is_own else 0
        self._leaves.setdefault((alignment, data, owner), []).append(position)


def _stored(field: Field, item: Any) -> bytes | str:
    return item if isinstance(item, str | bytes) else np.asarray(item, DTYPES[field.code]).tobytes()


def _is_plain(field: Field | None, item: Any) -> bool:
    """Whether it is a number, or a string or a list of numbers that any number may share."""
    if field is None or field.kind not in (Kind.SCALAR, Kind.VECTOR, Kind.STRING):
        return False
    if isinstance(item, tuple | list):
        return 4 * len(item) <= SHAREABLE_BYTES and all(isinstance(n, int | float) for n in item)
    if isinstance(item, str | bytes):
        return 4 * len(item) <= SHAREABLE_BYTES
    return isinstance(item, int | float | np.generic | np.ndarray)
