"""Where each field of a flatbuffer table lies, learnt from the bindings that the makers publish.

The bindings' own unpacking is slow, checks nothing and skips what it does not know. So they are
used only as the description of the schema, and `decoder` and `encoder` do the work.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

Record: TypeAlias = dict[str, Any]
"""A decoded table: the fields that are present. A union is a pair of table name and Record."""


class Kind(Enum):
    SCALAR = auto()
    STRING = auto()
    STRINGS = auto()
    VECTOR = auto()
    TABLE = auto()
    TABLES = auto()
    UNION = auto()


@dataclass(frozen=True)
class Field:
    name: str
    slot: int
    kind: Kind
    code: str = "I"
    """The `struct` code of a scalar, or of a vector's elements."""
    default: Any = None
    target: str = ""
    """The table or union that it points at."""


@dataclass(frozen=True, eq=False)
class Layout:
    name: str
    fields: dict[str, Field]

    @staticmethod
    def of(name: str, *fields: Field) -> Layout:
        return Layout(name, {field.name: field for field in fields})

    @cached_property
    def by_slot(self) -> dict[int, Field]:
        return {field.slot: field for field in self.fields.values()}

    @cached_property
    def defaults(self) -> Record:
        return {name: f.default for name, f in self.fields.items() if f.kind is Kind.SCALAR}


class Schema:
    def __init__(self, *layouts: Layout) -> None:
        self._layouts = {layout.name: layout for layout in layouts}

    def table(self, name: str) -> Layout:
        return self._layouts[name]

    def enum(self, name: str) -> dict[int, str]:
        raise KeyError(name)


_UNIONS = {
    "builtin_options": "BuiltinOptions",
    "builtin_options2": "BuiltinOptions2",
    "details": "QuantizationDetails",
    "array_segments": "SparseIndexVector",
    "array_indices": "SparseIndexVector",
}

_SCALARS = {
    "Bool": "?",
    "Float32": "f",
    "Float64": "d",
    **dict(zip(("Int8", "Int16", "Int32", "Int64"), "bhiq", strict=True)),
    **dict(zip(("Uint8", "Uint16", "Uint32", "Uint64"), "BHIQ", strict=True)),
}


class BindingsSchema(Schema):
    """Learns a table by calling its generated functions on stand-ins that take notes."""

    def __init__(
        self,
        module_of: Callable[[str], ModuleType],
        retired: Mapping[str, tuple[Field, ...]],
        renamed: Mapping[str, str],
    ) -> None:
        super().__init__()
        self._module_of, self._retired, self._renamed = module_of, retired, renamed
        self._enums: dict[str, dict[int, str]] = {}

    def table(self, name: str) -> Layout:
        if name not in self._layouts:
            self._layouts[name] = Layout.of(name, *self._fields(name), *self._retired.get(name, ()))
        return self._layouts[name]

    def enum(self, name: str) -> dict[int, str]:
        if name not in self._enums:
            members = vars(getattr(self._module_of(name), name)).items()
            self._enums[name] = {n: key for key, n in members if not key.startswith("_")}
        return self._enums[name]

    def _fields(self, table: str) -> list[Field]:
        module, fields = self._module_of(table), []
        reader = getattr(module, table)
        for accessor in vars(reader):
            add = getattr(module, f"{table}Add{accessor}", None)
            if add is None:
                continue
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", accessor).lower()
            name = self._renamed.get(name, name)
            notes = _BuilderNotes()
            add(notes, 0)
            if notes.type in _SCALARS:
                code = _SCALARS[notes.type]
                default = bool(notes.default) if code == "?" else notes.default
                fields.append(Field(name, notes.slot, Kind.SCALAR, code, default))
            elif name in _UNIONS:
                fields.append(Field(name, notes.slot, Kind.UNION, target=_UNIONS[name]))
            else:
                fields.append(_pointer_field(reader, accessor, name, notes.slot))
        return fields


class _BuilderNotes:
    type: str
    slot: int
    default: Any

    def __getattr__(self, method: str) -> Callable[[int, Any, Any], None]:
        def note(slot: int, _value: Any, default: Any) -> None:
            self.type = method.removeprefix("Prepend").removesuffix("Slot")
            self.slot, self.default = slot, default

        return note


_PRESENT_FIELD = SimpleNamespace(
    Pos=0,
    Bytes=b"",
    Offset=lambda _: 4,
    Vector=lambda _: 0,
    Indirect=lambda _: 0,
    String=lambda _: "",
    GetVectorAsNumpy=lambda flags, _: flags.name,
)


def _pointer_field(reader: type, accessor: str, name: str, slot: int) -> Field:
    table = reader()
    table._tab = _PRESENT_FIELD
    if hasattr(table, accessor + "AsNumpy"):
        element = getattr(table, accessor + "AsNumpy")()
        return Field(name, slot, Kind.VECTOR, _SCALARS[element.capitalize()])
    many = hasattr(table, accessor + "Length")
    sample = getattr(table, accessor)(*[0] * many)
    if isinstance(sample, str):
        return Field(name, slot, Kind.STRINGS if many else Kind.STRING)
    return Field(name, slot, Kind.TABLES if many else Kind.TABLE, target=type(sample).__name__)


SIZES = {code: struct.calcsize("<" + code) for code in _SCALARS.values()}
DTYPES = {code: np.dtype("<" + code) for code in _SCALARS.values()}
SHAREABLE_BYTES = 256
"""Any number of tables may point at a string or a list of integers of up to this size."""
