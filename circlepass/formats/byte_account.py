"""Tells what the bytes of a file are spent on."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from circlepass.formats.packing import pack
from circlepass.formats.tail import Tail
from circlepass.ir import Array, Model


def byte_account(model: Model, size: int | None = None) -> dict[str, int]:
    """The bytes of each part, largest first. They add up to the `size` of the model's file.

    Without a size, it is that of the file as circlepass writes it.
    """
    values = [value for graph in model.graphs for value in graph.values]
    tail: Tail = model.carried.get("tail", Tail({}))
    code = [*tail.bytecode.values(), *(node.carried.get("bytecode") for node in model.nodes())]
    buffers = [*(value.buffer for value in values), *(each.buffer for each in code if each)]
    buffers += [node.carried.get("large_options") for node in model.nodes()]
    schemes = [value.quantization for value in values if value.quantization]
    records = [each.carried for each in schemes]
    records += [value.carried.get("quantization", {}) for value in values]
    ranges = [each[key] for each in records for key in ("min", "max") if key in each]
    metadata = [entry.buffer for entry in model.metadata]
    metadata += model.carried.get("fields", {}).get("metadata_buffer", ())
    source = model.carried.get("source")
    is_as_read = source is not None and size == len(source.data)
    numbers = [*(each.scale for each in schemes), *(each.zero_point for each in schemes), *ranges]
    parts = {
        "weights": _stored((each.raw for each in buffers if each), is_as_read),
        "quantization": _stored(numbers, is_as_read),
        "names": sum(len(name) for name in {value.name or "" for value in values}),
        "metadata": _stored((each.raw for each in metadata), is_as_read),
        "custom options": sum(map(len, {node.custom_options or b"" for node in model.nodes()})),
        "attached files": len(tail.archive.buffer if tail.archive else ())
        + len(tail.trailer or ()),
    }
    parts["graph"] = max((pack(model).size if size is None else size) - sum(parts.values()), 0)
    return dict(sorted(((k, n) for k, n in parts.items() if n), key=lambda item: -item[1]))


def _stored(arrays: Iterable[Array], is_as_read: bool) -> int:
    """The file that was read may hold equal vectors twice. One that is written does not."""
    distinct: dict[object, int] = {}
    for array in map(np.asarray, arrays):
        is_in_place = is_as_read or (array.dtype == np.uint8 and array.size > 1 << 20)
        key = (array.ctypes.data, array.nbytes) if is_in_place else array.tobytes()
        distinct[key] = array.nbytes
    return sum(distinct.values())
