"""Lays out the output file: the tables, the weights inside or after the flatbuffer, the tail."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from circlepass import limits
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.litert_lm import magic_sizes
from circlepass.errors import ModelError
from circlepass.formats import tail
from circlepass.formats.dialects import DIALECTS
from circlepass.formats.encoder import ALIGNMENT, Encoder
from circlepass.formats.layout import Record
from circlepass.formats.source import Source
from circlepass.formats.writer import Writer
from circlepass.ir import Buffer, Model

_INSIDE = "weights_inside"
_OUTSIDE_MARK = "buffer_location", b"outside flatbuffers"
_SMALL_BYTES = 1024
"""Buffers smaller than this, such as all shapes and axes, always stay inside the flatbuffer."""
_FIRST_WEIGHT = ALIGNMENT - 4
"""The weights are laid out as if from here, where the length of an aligned vector lies."""
_OVERREAD_BYTES = 16
"""XNNPACK may read this far past a weight, which must not be past the end of a mapped file."""


@dataclass
class Packed:
    """A file that is not yet written. Its weights are still views into the input."""

    pieces: list[bytes | bytearray | Buffer] = field(default_factory=list)
    size: int = 0
    source: Source | None = None

    @staticmethod
    def of(source: Source) -> Packed:
        """Wrap the bytes that were read, unchanged."""
        return Packed([source.buffer], len(source.data), source)

    def append(self, piece: bytes | bytearray | Buffer, alignment: int = 1, ahead: int = 0) -> int:
        """Add `piece` so that what lies `ahead` bytes into it is aligned. Return its offset."""
        padding = bytes(-(self.size + ahead) % alignment)
        self.pieces += (padding, piece)
        self.size += len(padding) + len(piece)
        return self.size - len(piece)

    def extend(self, other: Packed, alignment: int = 1) -> int:
        """Add a whole file. Return its offset."""
        start = self.append(b"", alignment)
        self.pieces += other.pieces
        self.size += other.size
        return start

    def chunks(self) -> Iterator[bytes | bytearray | memoryview]:
        if self.source is not None:
            self.source.check_unchanged()
        for piece in self.pieces:
            if isinstance(piece, Buffer):
                yield from (chunk.data for chunk in piece.chunks())
            else:
                yield piece

    def to_bytes(self) -> bytes:
        return b"".join(self.chunks())


def pack(model: Model) -> Packed:
    if "source" in model.carried:
        model.carried["source"].check_unchanged()
    return _Packer(model).packed()


def move_inside(model: Model) -> bool:
    """Have buffers that lie after the flatbuffer written into it. Tell if there were any."""
    buffers = {value.buffer for graph in model.graphs for value in graph.values}
    stored = [each for each in buffers if each is not None]
    if _INSIDE in model.carried or not any(map(_was_outside, stored)):
        return False
    if sum(map(len, stored)) > limits.MAX_FLATBUFFER_BYTES:
        raise MatchFailure("the weights do not fit into a flatbuffer")
    model.carried = model.carried | {_INSIDE: True}
    model.metadata = [each for each in model.metadata if each.name != _OUTSIDE_MARK[0]]
    return True


def _was_outside(buffer: Buffer) -> bool:
    return bool(buffer.carried and buffer.carried.outside)


def _range_of(buffer: Buffer) -> tuple[int, int]:
    """Two buffers can name one range of the input, and then go on sharing it."""
    return buffer.raw.ctypes.data, len(buffer)


def _read_only_buffers(model: Model) -> set[Buffer | None]:
    """The constants that only builtin operators read, none of which writes into its inputs."""
    read: dict[bool, set[Buffer | None]] = {False: set(), True: set()}
    for node in model.nodes():
        read[node.is_custom].update(value.buffer for value in node.inputs)
    return read[False] - read[True]


class _Packer:
    def __init__(self, model: Model) -> None:
        self._model, self._writer = model, Writer(model)
        self._tail: tail.Tail = model.carried.get("tail", tail.Tail({}))
        self._offsets: dict[Buffer, int] = {}
        self._read_only = _read_only_buffers(model)
        self._all_outside = any(map(self._stays_outside, self._writer.buffers))

    def packed(self) -> Packed:
        packed = self._attempt()
        if packed is None:
            self._all_outside = True
            self._announce_outside()
            packed = self._attempt(everything=True)
        if packed is None:
            raise ModelError("the model's tables alone are too large for a flatbuffer")
        return packed

    def _attempt(self, everything: bool = False) -> Packed | None:
        """Lay the file out. Return None if the flatbuffer would be too large."""
        writer = self._writer
        self._outside = {b: None for b in writer.buffers[1:] if self._goes_outside(b, everything)}
        after = dict.fromkeys(self._outside, ALIGNMENT)
        for node, _ in writer.operators:
            if "large_options" in node.carried:
                after[node.carried["large_options"]] = ALIGNMENT
            if bytecode := node.carried.get("bytecode"):
                after[bytecode.buffer] = bytecode.alignment
        after |= {each.buffer: each.alignment for each in self._tail.bytecode.values()}
        # Offsets have a fixed width, so a first layout with stand-ins gives the real ones.
        self._offsets = dict.fromkeys(after, ALIGNMENT)
        packed = self._flatbuffer()
        if packed is not None and after:
            self._offsets = self._place(packed, after)
            packed = self._flatbuffer()
        if packed is None:
            return None
        ends = [packed.size, *(self._offsets[buffer] + len(buffer) for buffer in self._outside)]
        self._place(packed, after)
        if self._tail.archive is None:  # Even an empty zip is long enough.
            size = packed.size + len(self._tail.trailer or ())
            packed.append(bytes(max(0, max(ends) + _OVERREAD_BYTES - size)))
        if self._tail.trailer is not None:
            packed.append(self._tail.trailer)
        if self._tail.archive is not None:
            packed.append(self._tail.archive.moved_to(packed.size))
        return packed

    def _stays_outside(self, buffer: Buffer) -> bool:
        return _was_outside(buffer) and _INSIDE not in self._model.carried

    def _goes_outside(self, buffer: Buffer, everything: bool) -> bool:
        if self._stays_outside(buffer):
            return True
        movable = everything or (self._all_outside and buffer.carried is None)
        is_metadata = any(entry.buffer is buffer for entry in self._writer.entries)
        return movable and len(buffer) >= _SMALL_BYTES and not is_metadata

    def _announce_outside(self) -> None:
        name, text = _OUTSIDE_MARK
        entries = self._writer.root.setdefault("metadata", [])
        if all(entry.get("name") != name for entry in entries):
            entries.append({"name": name, "buffer": len(self._writer.buffers)})
            self._writer.buffers.append(Buffer.of(text))

    def _place(self, packed: Packed, buffers: dict[Buffer, int]) -> dict[Buffer, int]:
        by_range: dict[tuple[int, int], int] = {}
        offsets = {}
        for buffer, alignment in buffers.items():
            if (key := _range_of(buffer)) not in by_range:
                by_range[key] = packed.append(buffer, alignment)
            offsets[buffer] = by_range[key]
        return offsets

    def _flatbuffer(self) -> Packed | None:
        self._point_at_tail()
        dialect, writer = DIALECTS[self._model.format], self._writer
        root = writer.root | {"buffers": [self._buffer_table(b) for b in writer.buffers]}
        # LiteRT-LM overwrites magic sizes in place, and so in all that shares their bytes.
        shares = not magic_sizes(self._model)
        encoder = Encoder(dialect.schema, shares)
        encoder.add_tables("Model", root, dialect.identifier)
        weights, starts = Packed(size=_FIRST_WEIGHT), dict[Hashable, int]()
        pointers: list[tuple[int, int]] = []
        for position, buffer in encoder.postponed:
            is_shared = shares and len(buffer) < _SMALL_BYTES and buffer in self._read_only
            if (key := buffer.raw.tobytes() if is_shared else _range_of(buffer)) not in starts:
                if filler := encoder.filler(weights.size, ALIGNMENT):
                    start = weights.append(filler.data, 4)
                    pointers += [(each, start) for each in filler.positions]
                starts[key] = weights.append(struct.pack("<I", len(buffer)), ALIGNMENT, 4)
                weights.append(buffer)
            pointers.append((position, starts[key]))
        packed = Packed(source=self._model.carried.get("source"))
        packed.append(encoder.finished())
        shift = packed.append(b"", ALIGNMENT if starts else 1, 4) - _FIRST_WEIGHT
        packed.pieces += weights.pieces
        packed.size = shift + weights.size
        if packed.size + 2 * ALIGNMENT + _OVERREAD_BYTES > limits.MAX_FLATBUFFER_BYTES:
            return None
        for position, start in pointers:
            encoder.point(position, shift + start)
        return packed

    def _buffer_table(self, buffer: Buffer) -> Record:
        if buffer in self._outside:
            return {"offset": self._offsets[buffer], "size": len(buffer)}
        had_vector = buffer.carried and buffer.carried.has_vector and not self._writer.converting
        return {"data": buffer} if len(buffer) or had_vector else {}

    def _point_at_tail(self) -> None:
        for node, record in self._writer.operators:
            if "large_options" in node.carried:
                options = node.carried["large_options"]
                record["large_custom_options_offset"] = self._offsets[options]
                record["large_custom_options_size"] = len(options)
            if bytecode := node.carried.get("bytecode"):
                moved = self._offsets[bytecode.buffer]
                record["custom_options"] = tail.dispatch_moved(node.custom_options or b"", moved)
        for entry in self._writer.entries:
            if bytecode := self._tail.bytecode.get(entry.buffer):
                text = tail.text_moved(entry.buffer.raw.tobytes(), self._offsets[bytecode.buffer])
                self._writer.set_metadata(entry.buffer, text)
