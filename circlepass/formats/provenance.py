"""luci's two tables, which tell a profiler the original operators behind each operator."""

from __future__ import annotations

import struct

import numpy as np

from circlepass.ir import Buffer, Graph, Metadata, Model

SOURCE_TABLE = "ONE_source_table"
OPERATOR_TABLE = "ONE_op_table"


def add_provenance(model: Model) -> None:
    """Start both tables in a model that was just read, unless it has them."""
    present = {entry.name: entry.buffer for entry in model.metadata}
    nodes = model.main.nodes
    tables = {}
    if not any(present.get(SOURCE_TABLE, Buffer.of(b"")).raw[:4]):
        names = [(node.outputs and node.output.name) or "" for node in nodes]
        texts = [name.encode("utf-8", "surrogateescape") + b"\0" for name in names]
        entries = [_words(number, len(text)) + text for number, text in enumerate(texts)]
        tables[SOURCE_TABLE] = _words(len(entries)) + b"".join(entries)
    if tables or not any(present.get(OPERATOR_TABLE, Buffer.of(b"")).raw[:4]):
        tables[OPERATOR_TABLE] = _operator_table({n: [n] for n in range(len(nodes))})
    model.metadata = [entry for entry in model.metadata if entry.name not in tables]
    model.metadata += [Metadata(name, Buffer.of(data)) for name, data in tables.items()]


def operator_sources(table: Buffer) -> dict[int, list[int]]:
    words = np.frombuffer(table.raw.tobytes(), "<u4").tolist()[::-1]
    return {words.pop(): [words.pop() for _ in range(words.pop())] for _ in range(words.pop())}


def renumbered_operators(table: Buffer, graph: Graph) -> bytes:
    """The table has no subgraph numbers, so it speaks of the first subgraph."""
    sources = operator_sources(table)
    merged = {
        position: sorted({source for origin in node.origins for source in sources.get(origin, ())})
        for position, node in enumerate(graph.nodes)
    }
    return _operator_table({position: ids for position, ids in merged.items() if ids})


def _operator_table(sources: dict[int, list[int]]) -> bytes:
    entries = (_words(position, len(ids), *ids) for position, ids in sources.items())
    return _words(len(sources)) + b"".join(entries)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)
