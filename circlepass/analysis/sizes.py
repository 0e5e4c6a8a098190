"""What a whole graph tells of its shapes and of the arithmetic on them, in linear time."""

from __future__ import annotations

from functools import cached_property
from typing import Protocol

from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.ir import DYNAMIC, DType, Graph, Model, Node, Shape, Value
from circlepass.ops import MAX_ELEMENTS, Partial, ShapeError, having, infer

SHAPE_ARITHMETIC = having("trace")

_MAX_BITS = 256
"""This leaves room for a product of eight symbols."""
_MAX_SOURCES = 4


class _Context(Protocol):
    model: Model
    graph: Graph


class Sizes(Symbols):
    """Visits each value once, after all that it depends on. No rewrite makes a finding untrue."""

    def __init__(self, context: _Context) -> None:
        super().__init__()
        self._graph = context.graph
        self._is_called = context.graph not in context.model.entry_graphs
        self._elements: dict[Value, Partial | None] = {}
        self._unconfirmed: set[Value] = set()
        """The values whose shapes rest on one that the file declares and nothing confirms."""
        self._sources: dict[Value, list[Value]] = {}
        """The earliest value upstream with the same shape, or the ones whose sizes it holds."""

    @cached_property
    def is_measured(self) -> bool:
        """Whether the graph reads any shape. If not, its integers are just data."""
        return any(node.op == "SHAPE" for node in self._graph.nodes)

    def is_trusted(self, value: Value) -> bool:
        """Whether inference confirms the shape of `value`, and of all that it depends on."""
        pending = [value]
        while pending:
            each = pending.pop()
            if each not in self._sources:
                inputs = [] if each.producer is None else each.producer.inputs
                if missing := [other for other in inputs if other not in self._sources]:
                    pending += [each, *missing]
                else:
                    self._visit(each, inputs)
        return value not in self._unconfirmed

    def target(self, reshape: Node) -> Shape | None:
        """What a RESHAPE asks for, with DYNAMIC for each size that can change."""
        if not self.is_trusted(reshape.output):
            return None
        asked, shape = self.elements(reshape.inputs[1]), self.shape(reshape.output)
        if asked is None or shape is None or len(asked) != len(shape):
            return None
        pairs = zip(asked, plain_shape(shape), strict=True)
        return tuple(DYNAMIC if element is None else size for element, size in pairs)

    def earliest(self, value: Value) -> Value:
        """The first value upstream that is sure to have the same shape."""
        sources = self._sources[value] if self.is_trusted(value) else []
        alike = (each for each in sources if each.producer or each.is_input)
        return next((each for each in alike if self.shape(each) == self.shape(value)), value)

    def elements(self, value: Value) -> Partial | None:
        if value not in self._elements:
            self._steps = 0
            found = super().elements(value)
            self._elements[value] = found and tuple(
                None if size and size.bit_length() > _MAX_BITS else size for size in found
            )
        return self._elements[value]

    def _visit(self, value: Value, inputs: list[Value]) -> None:
        self._sources[value] = []
        if not self._unconfirmed.isdisjoint(inputs) or self._is_unconfirmed(value):
            self._unconfirmed.add(value)
            return
        shape, elements = self.shape(value), self.elements(value)
        sources = list(dict.fromkeys(each for other in inputs for each in self._sources[other]))
        if elements and is_small_integer(value) and any(elements):
            self._sources[value] = sources[:_MAX_SOURCES]
        elif shape is not None and value.buffer is None:
            alike = [each for each in sources if self.shape(each) == shape]
            # One more user would keep a layer from fusing with the only one that it has.
            is_free = value.is_input or not value.sole_user or value.made_by("BATCH_MATMUL")
            self._sources[value] = alike[:1] or ([value] if is_free else [])

    def _is_unconfirmed(self, value: Value) -> bool:
        """A fixed shape may be false: old converters declare placeholders, and loops grow them."""
        if value.static_shape is None:
            return False
        if value.producer is None:
            return value.is_input and self._is_called
        try:
            return infer(value.producer) is None
        except ShapeError:
            return True


def is_small_integer(value: Value) -> bool:
    is_integer = value.dtype is DType.INT32 or value.dtype is DType.INT64
    return is_integer and value.quantization is None and 0 < (value.size or 0) <= MAX_ELEMENTS
