"""Takes out of a model what a file can do without: no runtime computes otherwise for it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from circlepass.formats import metadata, provenance
from circlepass.formats.layout import Record
from circlepass.formats.tail import DISPATCH
from circlepass.formats.writer import is_changed, stored_sizes
from circlepass.ir import Graph, Model, Node, Value

_DEBUG_METADATA = "debug_metadata", provenance.OPERATOR_TABLE, provenance.SOURCE_TABLE
_CONVERTER_METADATA = "CONVERSION_METADATA", "keep_stablehlo_constant", "min_runtime_version"


class Extra(NamedTuple):
    name: str
    strip: Callable[[Model], None]
    """It changes the model in place, but nothing that a copy of the model shares."""


def _strip_unused(model: Model) -> None:
    if _may_renumber(model):
        model.drop_spare()
        for value in _values(model):
            if value.buffer is None and not len(value.carried.get("buffer", ())):
                value.carried = _without(value.carried, ["buffer"])
    sizes = {value: own for graph in model.graphs for value, own in stored_sizes(graph).items()}
    for value in _inner_values(model):
        carried = value.carried = dict(value.carried)
        if value.shape and "stored_shape" not in carried:
            shapes = {"shape": sizes.get(value, value.shape), "shape_signature": value.shape}
            carried["stored_shape"] = shapes
        if not any(map(_is_set, carried.get("quantization", {}).values())):
            carried.pop("quantization", None)
        stored = carried.get("stored_shape", {})
        if stored.get("shape"):  # Only a scalar needs to say that it has a rank.
            carried["fields"] = _without(carried.get("fields", {}), ["has_rank"])
            if tuple(stored.get("shape_signature") or stored["shape"]) == tuple(stored["shape"]):
                carried["stored_shape"] = _without(stored, ["shape_signature"])


def _strip_ranges(model: Model) -> None:
    for value in _inner_values(model):
        if scheme := value.quantization:
            value.quantization = replace(scheme, carried=_without(scheme.carried, ["min", "max"]))
        value.carried = _without(value.carried, ["quantization"])


def _strip_debug_data(model: Model) -> None:
    if _strip_metadata(model, _DEBUG_METADATA):
        holders: list[Graph | Node] = [*model.graphs, *model.nodes()]
        for holder in holders:
            _strip_field(holder, "debug_metadata_index")


def _strip_converter_notes(model: Model) -> None:
    _strip_metadata(model, _CONVERTER_METADATA)
    _strip_field(model, "description")


def _strip_names(model: Model) -> None:
    for value in _inner_values(model):
        value.name = value.name and ""  # Some loaders crash on a tensor that has no name at all.


EXTRAS = (
    Extra("unused tensors, buffers, codes and fields", _strip_unused),
    Extra("min and max of inner tensors", _strip_ranges),
    Extra("debug data", _strip_debug_data),
    Extra("the converter's metadata and description", _strip_converter_notes),
    Extra("names of inner tensors", _strip_names),
)
"""The least loss comes first."""


def _strip_metadata(model: Model, names: Collection[str]) -> bool:
    if not _may_renumber(model):
        return False
    gone = {entry.buffer for entry in model.metadata if entry.name in names}
    model.metadata = [entry for entry in model.metadata if entry.name not in names]
    model.drop_spare()
    fields = model.carried.get("fields", {})
    listed = [each for each in fields.get("metadata_buffer", ()) if each not in gone]
    _strip_field(model, "metadata_buffer")
    if listed:
        model.carried["fields"]["metadata_buffer"] = listed
    return True


def _may_renumber(model: Model) -> bool:
    """Whether the writer can renumber all that the model's metadata points at."""
    has_luci_plan = any(entry.name == metadata.EXECUTION_PLAN for entry in model.metadata)
    return not model.frozen and (is_changed(model) or not has_luci_plan)


def _values(model: Model) -> list[Value]:
    return [value for graph in model.graphs for value in graph.values]


def _inner_values(model: Model) -> list[Value]:
    """The tensors that no caller sees, and that nothing finds by name."""
    called = {callee for node in model.nodes() for callee in node.subgraphs}
    outer = {each for each in model.graphs if each not in called}.union(model.entry_graphs)
    kept = {value for graph in outer for value in (*graph.inputs, *graph.outputs)}
    kept.update(v for n in model.nodes() if n.op == DISPATCH for v in (*n.inputs, *n.outputs))
    return [v for v in _values(model) if not (v in kept or v.pinned or v.opaque or v.is_variable)]


def _strip_field(holder: Model | Graph | Node, name: str) -> None:
    holder.carried = holder.carried | {"fields": _without(holder.carried.get("fields", {}), [name])}


def _without(record: Record, keys: Collection[str]) -> Record:
    return {key: item for key, item in record.items() if key not in keys}


def _is_set(item: Any) -> bool:
    return bool(len(item) if hasattr(item, "__len__") else item)
