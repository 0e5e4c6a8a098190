"""Reads bytes into a Model. What the graph does not model is kept in `carried`, for the writer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from circlepass.errors import ModelError
from circlepass.formats import validate
from circlepass.formats.decoder import Decoder, damaged
from circlepass.formats.dialects import DIALECTS, OPTIONS_FIELDS, Dialect
from circlepass.formats.identify import identify, not_a_model
from circlepass.formats.layout import Record
from circlepass.formats.metadata import apply_metadata
from circlepass.formats.source import Source
from circlepass.formats.tail import TailReader
from circlepass.ir import (
    ABSENT,
    DYNAMIC,
    Buffer,
    Graph,
    Metadata,
    Model,
    Node,
    Quantization,
    Shape,
    Signature,
    Value,
)
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.limits import MAX_OPERATORS, MAX_RANK
from circlepass.ops import understated_versions

_Item = TypeVar("_Item")

_NO_BYTES = np.zeros(0, np.uint8)

TENSOR_FIELDS = ("scales", "zero_points")
"""The fields of a quantization scheme that hold a tensor's index."""


class BufferOrigin(NamedTuple):
    number: int
    has_vector: bool
    """An absent vector and an empty one mean different things to LiteRT."""
    outside: bool
    """The buffer is stored after the flatbuffer."""


class OperatorCode(NamedTuple):
    op: str
    version: int
    number: int | None = None


def read(source: Source) -> Model:
    dialect = identify(source.data)
    if dialect is not None:
        return _Reader(source, dialect).model()
    try:
        model = _Reader(source, DIALECTS["tflite"]).model()
    except ModelError:
        raise not_a_model() from None
    if model.carried["fields"].get("version") != DIALECTS["tflite"].version:
        raise not_a_model()
    return model


def _at(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def read_again(model: Model) -> Model:
    """Return `model` as it was when it was read."""
    return read(model.carried["source"])


class _Reader:
    def __init__(self, source: Source, dialect: Dialect) -> None:
        decoder = Decoder(source.data, dialect.schema, source.will_read)
        self._root = root = decoder.root("Model")
        self._source, self._dialect = source, dialect
        self._tail = TailReader(source, decoder.end)
        buffers: list[Record] = root.pop("buffers", None) or [{}]
        self._buffers = [self._buffer(*each) for each in enumerate(buffers)]
        self._codes = [
            OperatorCode(dialect.read_operator(record), record.get("version", 1), number)
            for number, record in enumerate(root.pop("operator_codes", ()))
        ]
        self._unused: dict[Any, None] = dict.fromkeys([*self._buffers[1:], *self._codes])
        self._subgraphs = root.pop("subgraphs", ())
        self._graphs = [Graph() for _ in self._subgraphs]
        self._tensors: list[list[Value]] = []

    def model(self) -> Model:
        root = self._root
        if not self._graphs:
            raise damaged("it has no subgraph")
        count = sum(len(record.get("operators", ())) for record in self._subgraphs)
        if count > MAX_OPERATORS:
            raise ModelError(f"the model has {count:,} operators; the limit is {MAX_OPERATORS:,}")
        model = Model(self._dialect.format, self._graphs)
        for number, (graph, record) in enumerate(zip(self._graphs, self._subgraphs, strict=True)):
            model.frozen = self._fill(graph, record, number) or model.frozen
        model.signatures = [self._signature(each) for each in root.pop("signature_defs", ())]
        model.metadata = [
            Metadata(each.get("name"), self._use_buffer(each.get("buffer", 0)))
            for each in root.pop("metadata", ())
        ]
        if "metadata_buffer" in root:
            root["metadata_buffer"] = [self._use_buffer(n) for n in root["metadata_buffer"]]
        model.carried = {
            "fields": root,
            "format": model.format,
            "source": self._source,
            "sentinel": self._buffers[0],
            "codes": self._codes,
            "understated": understated_versions(model.nodes()) if model.format == "tflite" else {},
            "metadata": list(model.metadata),
            "graph_count": len(self._graphs),
        }
        apply_metadata(model, self._tensors, self._use_buffer)
        model.carried["tail"] = self._tail.finish(model)
        model.spare = list(self._unused)
        validate.check_model(model, self._tensors)
        return model

    def _buffer(self, number: int, record: Record) -> Buffer:
        outside = record.get("offset", 0) > 1
        raw = record.get("data", _NO_BYTES)
        if outside:
            raw = self._tail.claim(record["offset"], record.get("size", 0), f"buffer {number}")
        return Buffer(raw, self._source, BufferOrigin(number, "data" in record, outside))

    def _use_buffer(self, number: int) -> Buffer:
        buffer = _at(self._buffers, number, "buffer")
        self._unused.pop(buffer, None)
        return buffer

    def _fill(self, graph: Graph, record: Record, number: int) -> str | None:
        """Fill `graph`. Return why it may not be rewritten, if there is a reason."""
        tensors = [self._tensor(*each) for each in enumerate(record.pop("tensors", ()))]
        self._tensors.append(tensors)
        for value in tensors:
            if "quantization" in value.carried:
                self._quantize(value, tensors)
        inputs, outputs = (_values(tensors, record.pop(key, ())) for key in ("inputs", "outputs"))
        nodes = [
            self._node(position, each, tensors)
            for position, each in enumerate(record.pop("operators", ()))
        ]
        name = record.pop("name", None)
        Graph.__init__(graph, inputs, outputs, nodes, name)
        graph.carried = {"fields": record, "number": number, "operator_count": len(nodes)}
        for value in tensors:
            _settle(value)
        touched = set(graph.values)
        graph.spare = [value for value in tensors if value not in touched]
        return validate.check_graph(graph)

    def _tensor(self, number: int, record: Record) -> Value:
        stored: Record = {
            key: record.pop(key) for key in ("shape", "shape_signature") if key in record
        }
        if any(len(sizes) > MAX_RANK for sizes in stored.values()):
            raise ModelError(f"tensor {record.get('name')!r} has more than {MAX_RANK} dimensions")
        shape = _merged_shape(stored)
        if shape and min(shape) < DYNAMIC:
            raise damaged(f"tensor {record.get('name')!r} has the shape {list(shape)}")
        buffer = self._use_buffer(record.pop("buffer", 0))
        value = Value(
            self._dialect.read_dtype(record.pop("type", 0)),
            shape,
            record.pop("name", None),
            sparsity=record.pop("sparsity", None),
            is_variable=record.pop("is_variable", False),
            opaque=bool(record.get("external_buffer") or record.get("compression_type")),
        )
        value.carried = {
            "fields": record,
            "number": number,
            "stored_shape": stored,
            "buffer": buffer,
        }
        if "quantization" in record:
            value.carried["quantization"] = record.pop("quantization")
        return value

    def _quantize(self, value: Value, tensors: list[Value]) -> None:
        record = value.carried["quantization"]
        if "details" not in record and not len(record.get("scale", ())):
            return
        del value.carried["quantization"]
        details = record.pop("details", None)
        if details is not None:
            scheme, fields = details
            if "scales" in self._dialect.schema.table(scheme).fields:
                for key in TENSOR_FIELDS:
                    (fields[key],) = _values(tensors, [fields.get(key, 0)])
            details = scheme, {key: _plain(item) for key, item in fields.items()}
        value.quantization = Quantization(
            record.pop("scale", np.zeros(0, np.float32)),
            record.pop("zero_point", np.zeros(0, np.int64)),
            record.pop("quantized_dimension", 0),
            details,
            record,
        )

    def _node(self, position: int, record: Record, tensors: list[Value]) -> Node:
        code = _at(self._codes, record.pop("opcode_index", 0), "operator code")
        self._unused.pop(code, None)
        node = Node(
            code.op,
            _values(tensors, record.pop("inputs", ())),
            _values(tensors, record.pop("outputs", ())),
            version=code.version,
            lineage=position,
            carried={"fields": record, "code": code},
        )
        if "intermediates" in record:
            node.intermediates = tuple(_values(tensors, record.pop("intermediates")))
        if "custom_options" in record:
            node.custom_options = record.pop("custom_options").tobytes()
        if record.get("large_custom_options_offset", 0) > 1:
            start = record.pop("large_custom_options_offset")
            size = record.pop("large_custom_options_size", 0)
            raw = self._tail.claim(start, size, f"the options of {node.kind}")
            node.carried["large_options"] = Buffer(raw, self._source)
        for field in OPTIONS_FIELDS:
            if field in record:
                self._options(node, field, record)
        return node

    def _options(self, node: Node, field: str, record: Record) -> None:
        table, fields = record[field]
        if (field, table) != self._dialect.options_table(node.op):
            return  # Runtimes ignore options of the wrong type, so they are only carried.
        del record[field]
        node.carried["had_options"] = True
        options = self._dialect.schema.table(table).defaults.copy()
        for key, item in fields.items():
            options[key] = _plain(item)
        for key in SUBGRAPH_OPTIONS.intersection(options):
            item = options[key]
            many = isinstance(item, tuple)
            graphs = tuple(_at(self._graphs, n, "subgraph") for n in (item if many else [item]))
            options[key] = graphs if many else graphs[0]
        node.options = options

    def _signature(self, record: Record) -> Signature:
        number = record.pop("subgraph_index", 0)
        graph, tensors = _at(self._graphs, number, "subgraph"), self._tensors[number]
        inputs, outputs = (
            [
                (entry.get("name"), _at(tensors, entry.get("tensor_index", 0), "tensor"))
                for entry in record.pop(key, ())
            ]
            for key in ("inputs", "outputs")
        )
        for _, value in (*inputs, *outputs):
            value.pinned = value.pinned or not (value.is_input or value.is_output)
        return Signature(record.pop("signature_key", None), graph, inputs, outputs, record)


def declared_shape(value: Value) -> Shape | None:
    """The shape that will be written, which inference may know better."""
    stored = value.carried.get("stored_shape")
    return value.shape if stored is None else _merged_shape(stored)


def _merged_shape(stored: dict[str, Shape]) -> Shape:
    shape, signature = stored.get("shape", ()), stored.get("shape_signature")
    if signature and len(signature) == len(shape):
        return tuple(DYNAMIC if s < 0 else n for s, n in zip(signature, shape, strict=True))
    return signature or shape


def _values(tensors: list[Value], numbers: Sequence[int]) -> list[Value]:
    return [ABSENT if number == -1 else _at(tensors, number, "tensor") for number in numbers]


def _plain(item: Any) -> Any:
    """Options are compared and hashed, which arrays do not allow."""
    if not isinstance(item, np.ndarray):
        return item
    return item.tobytes() if item.dtype == np.uint8 else tuple(item.tolist())


def _settle(value: Value) -> None:
    """Decide what only the whole graph tells: whether it is a constant, and what [] means."""
    buffer = value.carried["buffer"]
    if value.producer is not None:
        if not value.shape and not value.carried["fields"].get("has_rank"):
            value.shape = None
    elif not value.is_input and not value.is_variable:
        stored = value.carried["stored_shape"].get("shape", ())
        if (len(buffer) and buffer.carried.number) or math.prod(stored) == 0:
            value.buffer, value.shape = buffer, stored
