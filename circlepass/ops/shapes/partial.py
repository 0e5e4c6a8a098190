"""What is known of a small integer tensor that the graph computes, such as a RESHAPE's target."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

from circlepass.ir.dtypes import DYNAMIC, DType, Shape
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ops.kinds import VIEWS

Partial: TypeAlias = tuple[int | None, ...]

_MAX_ELEMENTS = 64
_MAX_STEPS = 200

_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "MAXIMUM": max,
    "MINIMUM": min,
    "FLOOR_DIV": lambda a, b: a // b if b else None,
}


def partial_ints(value: Value) -> Partial | None:
    """The elements, flattened, with None for each that is unknown. None if their number is."""
    return Tracer().elements(value)


class Tracer:
    """Follows shape arithmetic upwards, for a bounded number of steps."""

    def __init__(self) -> None:
        self._steps = 0

    def shape(self, value: Value) -> Shape | None:
        return value.shape

    def combined(self, node: Node, parts: list[Partial]) -> Partial | None:
        return _combined(node, parts)

    def elements(self, value: Value) -> Partial | None:
        size, node = value.size, value.producer
        if size is None or size > _MAX_ELEMENTS:
            return None
        self._steps += 1
        found: Partial | None = None
        if node is None:
            found = value.ints
        elif self._steps < _MAX_STEPS and value.dtype in (DType.INT32, DType.INT64):
            found = None if node.activation or len(value.shape or ()) > 1 else self._computed(node)
        return found if found is not None and len(found) == size else (None,) * size

    def _computed(self, node: Node) -> Partial | None:
        if node.op == "SHAPE":
            shape = self.shape(node.inputs[0])
            return None if shape is None else tuple(None if n == DYNAMIC else n for n in shape)
        if node.op in VIEWS or node.op == "CAST":
            return self.elements(node.inputs[0])
        if any(value.rank not in (0, 1) for value in node.inputs):
            return None
        parts = [part for part in map(self.elements, node.inputs) if part is not None]
        return self.combined(node, parts) if len(parts) == len(node.inputs) else None


def _combined(node: Node, parts: list[Partial]) -> Partial | None:
    if node.op in ("PACK", "CONCATENATION"):
        return sum(parts, ())
    if node.op in _ARITHMETIC:
        size = max(map(len, parts)) if all(parts) else 0
        pairs = zip(*(part * size if len(part) == 1 else part for part in parts), strict=True)
        return tuple(None if None in pair else _ARITHMETIC[node.op](*pair) for pair in pairs)
    known = [[each for each in part if each is not None] for part in parts]
    if any(len(a) < len(b) for a, b in zip(known[1:], parts[1:], strict=True)):
        return None
    data = parts[0]
    if node.op == "REDUCE_PROD" and known[1] and len(known[0]) == len(data):
        return (math.prod(known[0]),)
    if node.op == "GATHER" and all(0 <= index < len(data) for index in known[1]):
        return tuple(data[index] for index in known[1])
    if node.op == "SLICE" and len(known[1]) == len(known[2]) == 1:
        return data[known[1][0] :][: None if known[2][0] < 0 else known[2][0]]
    plain = not any(map(node.option, ("ellipsis_mask", "new_axis_mask", "offset")))
    if node.op == "STRIDED_SLICE" and plain and known[3] == [1]:
        begin = 0 if node.option("begin_mask") & 1 else known[1][0]
        if node.option("shrink_axis_mask") & 1:
            return data[begin:][:1]
        return data[begin : None if node.option("end_mask") & 1 else known[2][0]]
    return None
