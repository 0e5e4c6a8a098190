"""Metadata that refers to tensors, operators or buffers, and must follow when they move."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from circlepass.errors import ModelError
from circlepass.formats import memory_plan, provenance
from circlepass.formats.decoder import Decoder
from circlepass.formats.encoder import Encoder
from circlepass.formats.layout import Field, Kind, Layout, Record, Schema
from circlepass.ir import CUSTOM, Buffer, Graph, Metadata, Model, Value

_COMPRESSION = "COMPRESSION_METADATA"
_CONTROL_EDGES = "model_control_dependencies"
_PLACEMENT = "rtmeta"
_MIN_RUNTIME = "min_runtime_version"

EXECUTION_PLAN = "ONE_execution_plan_table"
"""Dropped when the graph changes: it counts nodes in an order that only luci can repeat."""

_TRAINING = "CIRCLE_TRAINING"

_BLOBS = Schema(
    Layout.of(
        "Compression",
        Field("schema_version", 0, Kind.SCALAR, "i"),
        Field("subgraphs", 1, Kind.TABLES, target="CompressedGraph"),
    ),
    Layout.of("CompressedGraph", Field("tensors", 0, Kind.TABLES, target="LookUp")),
    Layout.of(
        "LookUp",
        Field("tensor", 0, Kind.SCALAR, "i"),
        Field("buffer", 1, Kind.SCALAR, "I"),
        Field("bits", 2, Kind.SCALAR, "B"),
    ),
    Layout.of(
        "Placement",
        Field("hardware", 0, Kind.TABLE, target="Hardware"),
        Field("subgraphs", 1, Kind.TABLES, target="PlacedGraph"),
    ),
    Layout.of("Hardware", Field("names", 0, Kind.STRINGS)),
    Layout.of("PlacedGraph", Field("operators", 0, Kind.TABLES, target="Placed")),
    Layout.of(
        "Placed",
        Field("index", 0, Kind.SCALAR, "I"),
        Field("hardware", 1, Kind.SCALAR, "B"),
        Field("costs", 2, Kind.VECTOR, "f"),
    ),
)


@dataclass
class Moves:
    """Where the things of one subgraph of the input file are in the file being written."""

    graph: Graph
    tensor_numbers: dict[Value, int]

    @cached_property
    def operators(self) -> dict[int, list[int]]:
        moved = defaultdict(list)
        for position, node in enumerate(self.graph.nodes):
            for origin in node.origins:
                moved[origin].append(position)
        return dict(moved)

    @cached_property
    def tensors(self) -> dict[int, int]:
        numbered = self.tensor_numbers.items()
        return {v.carried["number"]: n for v, n in numbered if "number" in v.carried}

    def entry(self, per_subgraph: list[Record]) -> Record:
        number = self.graph.carried.get("number", len(per_subgraph))
        return per_subgraph[number] if number < len(per_subgraph) else {}


def apply_metadata(
    model: Model, tensors: list[list[Value]], use_buffer: Callable[[int], Buffer]
) -> None:
    """Tell the graph what its metadata forbids."""
    for node in model.nodes():
        if node.op == CUSTOM + "edgetpu-custom-op":  # Its options repeat its tensors' names.
            for value in filter(None, (*node.inputs, *node.outputs)):
                value.pinned = True
    for entry in model.metadata:
        if entry.name == _TRAINING:
            model.frozen = "it is set up for training, so its constants are not constant"
        try:
            if entry.name == memory_plan.NAME:
                _apply_plan(model, entry.buffer, tensors)
            if entry.name in _READERS:
                _READERS[entry.name](entry.buffer)
            if entry.name == _COMPRESSION:
                _mark_compressed(model, _compression(entry.buffer), tensors, use_buffer)
        except (ModelError, ValueError, IndexError):
            model.frozen = f"its metadata {entry.name} cannot be read, so cannot be renumbered"


def _apply_plan(model: Model, buffer: Buffer, tensors: list[list[Value]]) -> None:
    memory_plan.read_offsets(buffer, model.graphs, tensors)
    if any(node.op == CUSTOM + "ethos-u" for node in model.nodes()):
        model.frozen = "Vela has compiled it, and the NPU's commands rely on its memory plan"


def _mark_compressed(
    model: Model, table: Record, tensors: list[list[Value]], use_buffer: Callable[[int], Buffer]
) -> None:
    tables = model.carried.setdefault("look_up_tables", {})
    for graph, values, subgraph in zip(
        model.graphs, tensors, table.get("subgraphs", ()), strict=False
    ):
        listed = [values[look_up.get("tensor", 0)] for look_up in subgraph.get("tensors", ())]
        for value, look_up in zip(listed, subgraph.get("tensors", ()), strict=True):
            value.opaque = True
            tables[look_up.get("buffer", 0)] = use_buffer(look_up.get("buffer", 0))
        if listed:  # tflite-micro refuses an empty list, so one stays even if nothing reads it.
            smallest = min(listed, key=lambda value: len(value.buffer or ()))
            smallest.pinned = True
            graph.spare.append(smallest)


def renumbered(
    model: Model, moves: list[Moves], buffers: dict[Buffer, int], runtime: tuple[int, ...]
) -> dict[int, bytes]:
    """The new contents of the entries that need them, by their place in `model.metadata`."""
    updated = {}
    for place, entry in enumerate(model.metadata):
        try:
            data = _renumber(entry, model, moves, buffers, runtime)
        except (ModelError, ValueError, IndexError):
            raise ModelError(f"metadata {entry.name} cannot be read, nor renumbered") from None
        if data is not None:
            updated[place] = data
    return updated


def _renumber(
    entry: Metadata,
    model: Model,
    moves: list[Moves],
    buffers: dict[Buffer, int],
    runtime: tuple[int, ...],
) -> bytes | None:
    if entry.name == _MIN_RUNTIME:
        return _raised_runtime(entry.buffer.raw.tobytes(), runtime)
    if entry.name == provenance.OPERATOR_TABLE:
        return provenance.renumbered_operators(entry.buffer, model.main)
    if entry.name == _CONTROL_EDGES:
        return _moved_edges(_control_edges(entry.buffer), moves)
    if entry.name == _PLACEMENT:
        return _moved_placement(_placement(entry.buffer), moves)
    if entry.name == _COMPRESSION:
        tables = {old: buffers[each] for old, each in model.carried["look_up_tables"].items()}
        return _moved_compression(_compression(entry.buffer), moves, tables)
    return None


def _decode(name: str, buffer: Buffer) -> Record:
    return Decoder(memoryview(buffer.raw.tobytes()), _BLOBS, lambda _: None).root(name)


def _compression(buffer: Buffer) -> Record:
    return _decode("Compression", buffer)


def _placement(buffer: Buffer) -> Record:
    return _decode("Placement", buffer)


def _moved_compression(table: Record, moves: list[Moves], buffers: dict[int, int]) -> bytes:
    subgraphs = [
        {
            "tensors": [
                look_up
                | {
                    "tensor": move.tensors[look_up.get("tensor", 0)],
                    "buffer": buffers[look_up.get("buffer", 0)],
                }
                for look_up in move.entry(table.get("subgraphs", [])).get("tensors", ())
                if look_up.get("tensor", 0) in move.tensors
            ]
        }
        for move in moves
    ]
    while subgraphs and not subgraphs[-1]["tensors"]:  # The list may end early, but has no gaps.
        subgraphs.pop()
    return bytes(Encoder(_BLOBS).root("Compression", table | {"subgraphs": subgraphs}))


def _moved_placement(table: Record, moves: list[Moves]) -> bytes:
    subgraphs = []
    for move in moves:
        placed = {
            position: each | {"index": position}
            for each in move.entry(table.get("subgraphs", [])).get("operators", ())
            for position in move.operators.get(each.get("index", 0), ())
        }
        subgraphs.append({"operators": [placed[position] for position in sorted(placed)]})
    return bytes(Encoder(_BLOBS).root("Placement", table | {"subgraphs": subgraphs}))


def _varints(data: bytes) -> Iterator[int]:
    for digits in re.findall(rb"[\x80-\xff]{0,9}[\0-\x7f]", data):
        yield sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def _control_edges(buffer: Buffer) -> list[Record]:
    numbers = list(_varints(buffer.raw.tobytes()))[::-1]
    if numbers.pop() != 1:
        raise ValueError("unknown version")
    # Indices are zigzag-coded: one that is not negative is stored doubled.
    return [
        {"edges": [(numbers.pop() // 2, numbers.pop() // 2) for _ in range(numbers.pop())]}
        for _ in range(numbers.pop())
    ]


def _moved_edges(subgraphs: list[Record], moves: list[Moves]) -> bytes:
    numbers = [1, len(moves)]
    for move in moves:
        after = defaultdict(list)
        for first, second in move.entry(subgraphs).get("edges", ()):
            after[first].append(second)
        edges: dict[tuple[int, int], None] = {}
        for first in filter(move.operators.__contains__, list(after)):
            # An order that held by way of an operator that is gone must still hold.
            reached = list(after[first])
            for second in reached:
                if second not in move.operators:
                    reached += [each for each in after[second] if each not in reached]
                elif move.operators[first][-1] < move.operators[second][0]:
                    edges[move.operators[first][-1], move.operators[second][0]] = None
        numbers += [len(edges), *(2 * position for edge in edges for position in edge)]
    return b"".join(map(_varint, numbers))


def _raised_runtime(text: bytes, needed: tuple[int, ...]) -> bytes | None:
    stated = re.match(rb"\d{1,9}(\.\d{1,9})*", text)
    if not needed or (stated and tuple(map(int, stated[0].split(b"."))) >= needed):
        return None
    return ".".join(map(str, needed)).encode().ljust(16, b"\0")


_READERS: dict[str | None, Callable[[Buffer], object]] = {
    _CONTROL_EDGES: _control_edges,
    _PLACEMENT: _placement,
    provenance.OPERATOR_TABLE: provenance.operator_sources,
}
