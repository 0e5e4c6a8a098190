"""The TensorFlow attributes of a custom operator.

A plain custom operator holds them as a FlexBuffer map. A Flex operator holds a FlexBuffer vector
of its name and a NodeDef protocol buffer.
"""

import struct
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from flatbuffers import flexbuffers

from circlepass.analysis.failure import MatchFailure, require
from circlepass.ir import Node

Attribute: TypeAlias = int | float | bytes | tuple[Any, ...] | None
"""An attribute is None if no pass needs its kind. A flag is an int. Types are left out."""

_IDLE = frozenset({"N", "num_split", "use_cudnn_on_gpu"})
"""These attributes count operands or results, or choose a kernel for a GPU."""
_DEFAULTS: dict[str, Attribute] = {
    "bad_indices_policy": b"",
    "sorted": True,
    "validate_indices": True,
    **dict.fromkeys(("grad_a", "grad_b", "grad_x", "grad_y"), False),
}
"""Builtins match these attributes only at TensorFlow's default."""

_MAX_BYTES = 4096
_MAX_KEYS, _MAX_ITEMS = 64, 1024
_MALFORMED = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)

# Field numbers in NodeDef, and in AttrValue and its ListValue.
_ATTR = 5
_LIST, _TEXT, _INT, _FLOAT, _FLAG, _TYPE = 1, 2, 3, 4, 5, 6


def attributes(node: Node) -> dict[bytes, Attribute]:
    """Read the node's attributes, or raise a MatchFailure."""
    options = node.custom_options
    if not options:
        return {}
    try:
        if len(options) <= _MAX_BYTES:
            root = flexbuffers.GetRoot(options)
            if node.kind.startswith("Flex"):
                return _from_node_def(bytes(root.AsVector[1].AsStringBytes))
            return _from_map(root.AsMap)
    except _MALFORMED:
        pass
    raise MatchFailure(f"the attributes of this {node.kind} cannot be read")


def require_expressed(node: Node, expressed: Collection[str]) -> None:
    """Raise unless each other attribute of a Flex operator is known to leave the results be."""
    if not node.kind.startswith("Flex"):
        return
    for key, item in attributes(node).items():
        name = key.decode("latin1")
        is_default = name in _DEFAULTS and item == _DEFAULTS[name]
        is_idle = is_default or name in _IDLE or name.startswith("_")
        reason = f"no builtin expresses the attribute {name} of {node.kind}"
        require(is_idle or name in expressed, reason)


def _items(vector: Any, most: int = _MAX_ITEMS) -> list[Any]:
    if len(vector) > most:
        raise ValueError("too many items")
    return [vector[position] for position in range(len(vector))]


def _from_map(fields: Any) -> dict[bytes, Attribute]:
    keys = [bytes(key.AsKeyBytes) for key in _items(fields.Keys, _MAX_KEYS)]
    return dict(zip(keys, map(_from_item, _items(fields.Values)), strict=True))


def _from_item(item: Any) -> Attribute:
    if item.IsBool or item.IsInt:
        return int(item.AsInt)
    if item.IsFloat:
        return float(item.AsFloat)
    if item.IsString:
        return bytes(item.AsStringBytes)
    if item.IsTypedVector or item.IsVector:
        parts = _items(item.AsTypedVector if item.IsTypedVector else item.AsVector)
        return tuple(part.AsInt for part in parts) if all(p.IsInt for p in parts) else None
    return None


def _from_node_def(message: bytes) -> dict[bytes, Attribute]:
    entries = [dict(_fields(entry)) for number, entry in _fields(message) if number == _ATTR]
    values = {entry[1]: dict(_fields(entry[2])) for entry in entries}
    return {key: _from_attr_value(each) for key, each in values.items() if not _is_type(each)}


def _is_type(fields: dict[int, Any]) -> bool:
    return _TYPE in fields or _TYPE in dict(_fields(fields.get(_LIST, b"")))


def _from_attr_value(fields: dict[int, Any]) -> Attribute:
    if _FLOAT in fields:
        return float(*struct.unpack("<f", fields[_FLOAT]))
    if _FLAG in fields:
        return bool(fields[_FLAG])
    if _LIST not in fields:
        return next((fields[number] for number in (_TEXT, _INT) if number in fields), None)
    numbers: list[float] = []
    for number, item in _fields(fields[_LIST]):
        if number == _FLOAT:
            numbers += [each for (each,) in struct.iter_unpack("<f", item)]
        elif number == _INT and isinstance(item, int):
            numbers.append(item)
        elif number == _INT:
            position = 0
            while position < len(item):
                packed, position = _varint(item, position)
                numbers.append(packed)
        else:
            return None
    return tuple(numbers)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type in (0, 2):
            size, position = _varint(message, position)
        else:
            size = {1: 8, 5: 4}[wire_type]
        if wire_type == 0:
            yield number, size
            continue
        if not 0 <= size <= len(message) - position:
            raise ValueError("a field runs past the end")
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, position = message[position], position + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number - (number >> 63 << 64), position  # A negative one fills 64 bits.
    raise ValueError("an integer does not end")
