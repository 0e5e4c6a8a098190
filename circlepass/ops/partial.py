"""What is known of a small integer tensor that the graph computes, such as a RESHAPE's target."""

from __future__ import annotations

from typing import TypeAlias

from circlepass.ir import DYNAMIC, DType, Shape, Value
from circlepass.ops.entry import entry_of
from circlepass.ops.shapes import unknown

Partial: TypeAlias = tuple[int | None, ...]

FIRST_SYMBOL = 2**31
"""No real size is as large. From here on, numbers stand for unknown sizes or their products."""
MAX_ELEMENTS = 64
_MAX_STEPS = 200


def is_symbol(size: int | None) -> bool:
    return size is not None and abs(size) >= FIRST_SYMBOL


def partial_ints(value: Value) -> Partial | None:
    """The elements, flattened, with None for each that is unknown. None if their number is."""
    return Tracer().elements(value)


def sizes_in(value: Value) -> Shape:
    """The shape that `value` lists."""
    elements = partial_ints(value)
    if elements is None:
        return unknown(None)
    return tuple(DYNAMIC if size is None or size < 0 else size for size in elements)


class Tracer:
    """Follows shape arithmetic upwards, for a bounded number of steps."""

    def __init__(self) -> None:
        self._steps = 0

    def shape(self, value: Value) -> Shape | None:
        return value.shape

    def elements(self, value: Value) -> Partial | None:
        size = value.size
        if size is None or size > MAX_ELEMENTS:
            return None
        self._steps += 1
        found = self._computed(value) if value.producer else value.ints
        return found if found is not None and len(found) == size else (None,) * size

    def known(self, value: Value) -> Shape | None:
        """The elements, if all of them are the same in every run."""
        elements = self.elements(value) if value.producer else value.ints
        found = tuple(n for n in elements or () if n is not None and not is_symbol(n))
        return found if found == elements else None

    def _computed(self, value: Value) -> Partial | None:
        node = value.producer
        if node is None or node.activation or self._steps >= _MAX_STEPS:
            return None
        trace = entry_of(node.op).trace
        is_sizes = value.dtype in (DType.INT32, DType.INT64) and value.rank in (0, 1)
        if trace is None or not is_sizes:
            return None
        found: Partial | None = trace(self, node)
        if found and len(node.outputs) > 1:  # An element for each.
            return found[node.outputs.index(value) :][:1]
        return found
