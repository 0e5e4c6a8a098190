"""Turns a Model into Records. Whatever had a number in the input keeps its relative place."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from typing import Any

from circlepass.errors import ModelError
from circlepass.formats import memory_plan, metadata
from circlepass.formats.dialects import DIALECTS
from circlepass.formats.layout import Record
from circlepass.formats.reader import OperatorCode, declared_shape
from circlepass.ir import ABSENT, Buffer, Graph, Model, Node, Quantization, Shape, Signature, Value
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops import first_runtime, operator_version, placeholder_shapes

_NOTHING = Buffer.of(b"")


def is_changed(model: Model) -> bool:
    graph_count = model.carried.get("graph_count", len(model.graphs))
    return graph_count != len(model.graphs) or any(graph.changed for graph in model.graphs)


def has_unused_codes(model: Model) -> bool:
    return any(isinstance(each, OperatorCode) for each in model.spare)


def dropped_metadata(model: Model) -> list[str]:
    has_plan = any(entry.name == metadata.EXECUTION_PLAN for entry in model.metadata)
    return [metadata.EXECUTION_PLAN] if has_plan and is_changed(model) else []


class Writer:
    """Builds `root`, the Model table, but for its buffers: `packing` decides where those go."""

    def __init__(self, model: Model) -> None:
        self._model, self._dialect = model, DIALECTS[model.format]
        self.converting = model.carried.get("format") != model.format
        self._graphs = {graph: number for number, graph in enumerate(model.graphs)}
        self._tensors = {graph: tensor_numbers(graph) for graph in model.graphs}
        dropped = dropped_metadata(model)
        self.entries = [entry for entry in model.metadata if entry.name not in dropped]
        if is_changed(model):
            self.entries = [entry for entry in self.entries if entry.name != memory_plan.NAME]
            self.entries += memory_plan.plan_entries(self._tensors)
        self.buffers: list[Buffer] = []
        self.buffer_numbers: dict[Buffer, int] = {}
        self._number_buffers()
        self._number_codes()
        self.operators: list[tuple[Node, Record]] = []
        self.root = self._model_table()
        if is_changed(model):
            self._renumber_metadata()

    def _model_table(self) -> Record:
        model = self._model
        root = dict(model.carried.get("fields", {}))
        if self.converting:
            root["version"] = self._dialect.version
        root["operator_codes"] = [self._dialect.write_operator(*code[:2]) for code in self._codes]
        root["subgraphs"] = [self._subgraph(graph) for graph in model.graphs]
        if "metadata_buffer" in root:
            root["metadata_buffer"] = [self.buffer_numbers[b] for b in root["metadata_buffer"]]
        if self.entries:
            root["metadata"] = [
                _present(name=entry.name, buffer=self.buffer_numbers[entry.buffer])
                for entry in self.entries
            ]
        if model.signatures:
            root["signature_defs"] = [self._signature(each) for each in model.signatures]
        return self._portable("Model", root)

    def _renumber_metadata(self) -> None:
        model = self._model
        moves = [metadata.Moves(graph, self._tensors[graph]) for graph in model.graphs]
        new = {code[:2] for node, code in self._code_of.items() if node.version is None}
        runtime = max((first_runtime(*each) for each in new), default=())
        for place, data in metadata.renumbered(model, moves, self.buffer_numbers, runtime).items():
            self.set_metadata(model.metadata[place].buffer, data)

    def set_metadata(self, old: Buffer, data: bytes) -> None:
        """Give the entry that holds `old` other contents."""
        number = self.buffer_numbers[old]
        if number == 0 or old in self._tensor_buffers:
            number = len(self.buffers)
            self.buffers.append(_NOTHING)
            for entry, record in zip(self.entries, self.root["metadata"], strict=True):
                if entry.buffer is old:
                    record["buffer"] = number
        self.buffers[number] = Buffer.of(data)

    def _number_buffers(self) -> None:
        model = self._model
        values = [value for numbers in self._tensors.values() for value in numbers if value]
        self._tensor_buffers = dict.fromkeys(map(self._buffer_of, values))
        others = [entry.buffer for entry in self.entries]
        others += model.carried.get("fields", {}).get("metadata_buffer", ())
        others += model.carried.get("look_up_tables", {}).values()
        others += [each for each in model.spare if isinstance(each, Buffer)]
        self.buffers = [model.carried.get("sentinel", _NOTHING)]
        self.buffer_numbers = {_NOTHING: 0, self.buffers[0]: 0}
        by_content: dict[bytes, int] = {}
        wanted = dict.fromkeys([*self._tensor_buffers, *others])
        for buffer in sorted(wanted, key=lambda b: b.carried.number if b.carried else math.inf):
            if buffer in self.buffer_numbers:
                continue
            number = len(self.buffers)
            # Signatures that shared weights before a rewrite go on sharing them after it.
            if buffer.backing is None and buffer in self._tensor_buffers:
                number = by_content.setdefault(hashlib.sha256(buffer.raw.data).digest(), number)
            self.buffer_numbers[buffer] = number
            if number == len(self.buffers):
                self.buffers.append(buffer)

    def _buffer_of(self, value: Value) -> Buffer:
        buffer: Buffer = value.carried.get("buffer", _NOTHING)
        return buffer if value.buffer is None else value.buffer

    def _number_codes(self) -> None:
        known: dict[tuple[str, int], OperatorCode] = {}
        for code in self._model.carried.get("codes", ()):
            known.setdefault(code[:2], code)
        understated = self._model.carried.get("understated", {})
        self._code_of: dict[Node, OperatorCode] = {}
        for node in self._model.nodes():
            version = node.version
            if version is None:
                # Where the input got by with a lower stamp, a higher one would only turn away
                # the runtimes and delegates that took it.
                version = operator_version(node)
                version = understated.get((node.op, version), version)
            elif self.converting and self._model.format == "tflite":
                version = max(version, operator_version(node))  # Circle's writers often put 1.
            code = node.carried.get("code")
            if code is None or code[:2] != (node.op, version):
                code = known.setdefault((node.op, version), OperatorCode(node.op, version))
            self._code_of[node] = code
        spare = [
            each
            for each in self._model.spare
            if isinstance(each, OperatorCode) and self._dialect.has_operator(each.op)
        ]
        codes = dict.fromkeys([*self._code_of.values(), *spare])
        ordered = sorted(codes, key=lambda code: math.inf if code.number is None else code.number)
        self._codes = {code: number for number, code in enumerate(ordered)}

    def _subgraph(self, graph: Graph) -> Record:
        numbers = self._tensors[graph]
        self._placeholders = placeholder_shapes(graph, _stored_shape)
        record = dict(graph.carried.get("fields", {}))
        if self.converting:
            record.pop("data_format", None)  # Deprecated in Circle, and read by no runtime.
        return record | _present(
            name=graph.name,
            inputs=[numbers[value] for value in graph.inputs],
            outputs=[numbers[value] for value in graph.outputs],
            operators=[self._operator(node, numbers) for node in graph.nodes],
            tensors=[self._tensor(value, numbers) for value in numbers if value],
        )

    def _tensor(self, value: Value, numbers: dict[Value, int]) -> Record:
        carried = value.carried
        record = dict(carried.get("fields", ()))
        if "stored_shape" in carried:
            record.update(carried["stored_shape"])
        else:
            record.update(_shape_fields(value, self._placeholders))
        if type_number := self._dialect.write_dtype(value.dtype):
            record["type"] = type_number
        if buffer_number := self.buffer_numbers[self._buffer_of(value)]:
            record["buffer"] = buffer_number
        if value.name is not None:
            record["name"] = value.name
        if value.quantization is not None:
            record["quantization"] = self._quantization(value.quantization, numbers)
        elif "quantization" in carried:
            record["quantization"] = carried["quantization"]
        if value.sparsity is not None:
            record["sparsity"] = value.sparsity
        if value.is_variable:
            record["is_variable"] = True
        return self._portable("Tensor", record) if self.converting else record

    def _quantization(self, quantization: Quantization, numbers: dict[Value, int]) -> Record:
        record = quantization.carried | {"quantized_dimension": quantization.axis}
        for key, array in (("scale", quantization.scale), ("zero_point", quantization.zero_point)):
            if array.size:
                record[key] = array
        if quantization.details is not None:
            scheme, fields = quantization.details
            numbered = {k: numbers[v] if isinstance(v, Value) else v for k, v in fields.items()}
            record["details"] = scheme, numbered
        return record

    def _operator(self, node: Node, numbers: dict[Value, int]) -> Record:
        record = dict(node.carried.get("fields", ()))
        record["opcode_index"] = self._codes[self._code_of[node]]
        record["inputs"] = [numbers[value] for value in node.inputs]
        record["outputs"] = [numbers[value] for value in node.outputs]
        if node.intermediates:
            record["intermediates"] = [numbers[value] for value in node.intermediates]
        if node.custom_options is not None:
            record["custom_options"] = node.custom_options
        if node.options or node.version is None or "had_options" in node.carried:
            record.update(self._options(node))
        self.operators.append((node, record))
        return record

    def _options(self, node: Node) -> Record:
        found = self._dialect.options_table(node.op)
        if found is None:
            if node.options:
                raise ModelError(
                    f"{node.kind} takes no options, and was given {list(node.options)}"
                )
            return {}
        field, table = found
        defaults = self._dialect.schema.table(table).defaults
        options = {key: item for key, item in node.options.items() if item != defaults.get(key)}
        for key in SUBGRAPH_OPTIONS.intersection(options):
            item = options[key]
            many = isinstance(item, tuple)
            options[key] = [self._graphs[each] for each in item] if many else self._graphs[item]
        return {field: (table, self._portable(table, options))}

    def _signature(self, signature: Signature) -> Record:
        numbers = self._tensors[signature.graph]

        def entries(pairs: Iterable[tuple[str | None, Value]]) -> list[Record]:
            return [_present(name=name, tensor_index=numbers[value]) for name, value in pairs]

        return signature.carried | _present(
            inputs=entries(signature.inputs),
            outputs=entries(signature.outputs),
            signature_key=signature.key,
            subgraph_index=self._graphs[signature.graph],
        )

    def _portable(self, table: str, record: Record) -> Record:
        """Drop the fields that this dialect lacks, where they are empty."""
        if not self.converting:
            return record
        known = self._dialect.schema.table(table).fields
        return {key: item for key, item in record.items() if key in known or item}


def tensor_numbers(graph: Graph) -> dict[Value, int]:
    values = sorted(graph.values, key=lambda value: value.carried.get("number", math.inf))
    return {value: number for number, value in enumerate(values)} | {ABSENT: -1}


def _present(**fields: Any) -> Record:
    return {key: item for key, item in fields.items() if item is not None}


def stored_sizes(graph: Graph) -> dict[Value, Shape]:
    """For each value that is declared dynamic, the sizes that will be written beside that."""
    placeholders = placeholder_shapes(graph, _stored_shape)
    written = {
        value: value.carried.get("stored_shape") or _shape_fields(value, placeholders)
        for value in graph.values
    }
    return {
        value: tuple(fields.get("shape", ()))
        for value, fields in written.items()
        if min(fields.get("shape_signature") or [0]) < 0
    }


def written_sizes(graph: Graph) -> dict[Value, Shape]:
    """The sizes that the file will give each value. A runtime that never resizes goes by these."""
    shapes = {value: declared_shape(value) or () for value in graph.values}
    is_dynamic = any(min(shape, default=0) < 0 for shape in shapes.values())
    return shapes | stored_sizes(graph) if is_dynamic else shapes


def store_sizes(value: Value, sizes: Shape) -> None:
    """Change the sizes that are written for a value in `stored_sizes`. It stays dynamic."""
    fields = value.carried.get("stored_shape") or _shape_fields(value, {})
    value.carried = value.carried | {"stored_shape": fields | {"shape": sizes}}


def _stored_shape(value: Value) -> Shape | None:
    stored = value.carried.get("stored_shape")
    return None if stored is None else stored.get("shape", ())


def _shape_fields(value: Value, placeholders: dict[Value, Shape]) -> Record:
    if value.shape is None:
        return {"shape": (), "has_rank": False}
    sizes = placeholders.get(value, value.shape)
    fields = {"shape": [abs(size) for size in sizes], "has_rank": True}
    return fields if value.static_shape is not None else fields | {"shape_signature": value.shape}
