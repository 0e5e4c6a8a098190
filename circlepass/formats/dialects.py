"""The map between TFLite and Circle. Most tables agree; this file holds what does not."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import PathFinder
from types import ModuleType

from circlepass.errors import ModelError
from circlepass.formats.decoder import too_new
from circlepass.formats.layout import BindingsSchema, Field, Kind, Record
from circlepass.ir import CUSTOM, DType, Format
from circlepass.ops import entry_of

_WIDE_CODE = 127
"""In an operator code's old one-byte field, this says that the real code is in the new field."""

# Deprecated fields, which files still hold and the bindings no longer mention.
_RETIRED = {
    "SignatureDef": (Field("deprecated_tag", 3, Kind.STRING),),
    "ResizeBilinearOptions": (
        Field("new_height", 0, Kind.SCALAR, "i", 0),
        Field("new_width", 1, Kind.SCALAR, "i", 0),
    ),
}
_RETIRED_IN_CIRCLE = {"SubGraph": (Field("data_format", 5, Kind.SCALAR, "b", 0),)}

# Passes see TFLite's names in both formats, and a Graph where the file has an index.
_RENAMED = {
    "adjoint_lhs": "adj_x",
    "adjoint_rhs": "adj_y",
    "branch_subgraph_indices": "branch_subgraphs",
} | {
    f"{role}_subgraph_index": f"{role}_subgraph"
    for role in (
        *("body", "comparator", "cond", "decomposition"),
        *("else", "init", "then", "update_computation"),
    )
}

OPTIONS_FIELDS = {"builtin_options": "BuiltinOptions", "builtin_options2": "BuiltinOptions2"}


@dataclass(frozen=True, eq=False)
class Dialect:
    format: Format
    identifier: bytes
    version: int
    module_of: Callable[[str], ModuleType]
    retired: dict[str, tuple[Field, ...]]

    @cached_property
    def schema(self) -> BindingsSchema:
        return BindingsSchema(self.module_of, self.retired, _RENAMED)

    @cached_property
    def operators(self) -> dict[str, int]:
        return {name: code for code, name in self.schema.enum("BuiltinOperator").items()}

    @cached_property
    def _dtypes(self) -> dict[int, DType]:
        names = self.schema.enum("TensorType").items()
        return {number: DType[name] for number, name in names if name in DType.__members__}

    @cached_property
    def _type_numbers(self) -> dict[DType, int]:
        return {dtype: number for number, dtype in self._dtypes.items()}

    @cached_property
    def _options_tables(self) -> dict[str, tuple[str, str]]:
        return {
            table.lower().removesuffix("options"): (field, table)
            for field, union in OPTIONS_FIELDS.items()
            for table in self.schema.enum(union).values()
        }

    def has_operator(self, op: str) -> bool:
        return op in self.operators or op.startswith(CUSTOM)

    def read_operator(self, record: Record) -> str:
        narrow, wide = record.get("deprecated_builtin_code", 0), record.get("builtin_code", 0)
        # Circle's own codes are negative, so there the larger field is not always the right one.
        code = min(narrow, wide) if self.format == "circle" and narrow < 0 else max(narrow, wide)
        if self.format == "circle" and wide < 0 and narrow in (0, _WIDE_CODE):
            code = wide
        name = self.schema.enum("BuiltinOperator").get(code)
        if name is None:
            raise too_new(f"operator code {code}")
        return CUSTOM + record.get("custom_code", "") if name == "CUSTOM" else name

    def write_operator(self, op: str, version: int) -> Record:
        if not self.has_operator(op):
            raise ModelError(f"the {self.format} format has no operator {op}")
        custom = {"custom_code": op.removeprefix(CUSTOM)} if op.startswith(CUSTOM) else {}
        code = self.operators["CUSTOM" if custom else op]
        narrow = min(code, _WIDE_CODE)
        return {
            "deprecated_builtin_code": narrow,
            "builtin_code": code,
            "version": version,
        } | custom

    def read_dtype(self, number: int) -> DType:
        if number not in self._dtypes:
            raise too_new(f"tensor type {number}")
        return self._dtypes[number]

    def write_dtype(self, dtype: DType) -> int:
        if dtype not in self._type_numbers:
            raise ModelError(f"the {self.format} format has no tensor type {dtype.name}")
        return self._type_numbers[dtype]

    def options_table(self, op: str) -> tuple[str, str] | None:
        """The operator's field, and the table in it, that hold the options of `op`."""
        return self._options_tables.get((entry_of(op).options or op).replace("_", "").lower())

    def option_names(self, op: str) -> list[str]:
        found = self.options_table(op)
        return [*self.schema.table(found[1]).fields] if found else []


@cache
def _tflite_bindings() -> ModuleType:
    """Load the bindings without their package, whose import brings LiteRT's native code in."""
    package = importlib.util.find_spec("ai_edge_litert")
    folders = package.submodule_search_locations if package else None
    spec = PathFinder.find_spec("schema_py_generated", folders or [])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("ai_edge_litert.schema_py_generated")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _circle_module(table: str) -> ModuleType:
    module: ModuleType = getattr(importlib.import_module("circle_schema").circle, table)
    return module


DIALECTS: dict[Format, Dialect] = {
    "tflite": Dialect("tflite", b"TFL3", 3, lambda _: _tflite_bindings(), _RETIRED),
    "circle": Dialect("circle", b"CIR0", 0, _circle_module, _RETIRED | _RETIRED_IN_CIRCLE),
}
