"""What a whole graph tells of its shapes and of the arithmetic on them, in linear time."""

from __future__ import annotations

from typing import Protocol

from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.ir import DYNAMIC, DType, Graph, Model, Node, Shape, Value
from circlepass.ops import Partial, ShapeError, having, infer

SHAPE_ARITHMETIC = having("trace")

_MAX_ELEMENTS = 64
_MAX_BITS = 256
"""Room for a product of eight symbols."""
_MAX_SOURCES = 4


class _Context(Protocol):
    model: Model
    graph: Graph


class Sizes(Symbols):
    """Visits each value once, after all that it depends on. No rewrite makes a finding untrue."""

    def __init__(self, context: _Context) -> None:
        super().__init__()
        self._is_called = context.graph not in context.model.entry_graphs
        self._elements: dict[Value, Partial | None] = {}
        self._doubtful: set[Value] = set()
        """Their shapes rest on one that the file declares and that nothing confirms."""
        self._sources: dict[Value, list[Value]] = {}
        """The earliest value upstream with the same shape, or the ones whose sizes it holds."""

    def is_trusted(self, value: Value) -> bool:
        pending = [value]
        while pending:
            each = pending.pop()
            if each not in self._sources:
                inputs = [] if each.producer is None else each.producer.inputs
                if missing := [other for other in inputs if other not in self._sources]:
                    pending += [each, *missing]
                else:
                    self._visit(each, inputs)
        return value not in self._doubtful

    def numbers(self, value: Value) -> Shape | None:
        """The elements of a small integer tensor, if they are the same in every run."""
        elements = self.elements(value) if self.is_trusted(value) else None
        known = tuple(each for each in elements or () if each is not None and abs(each) < 2**31)
        return known if known == elements else None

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
            node, found = value.made_by("UNPACK"), super().elements(value)
            if node and value.rank == 0 and (whole := self._elements.get(node.inputs[0])):
                found = whole[node.outputs.index(value) :][:1]
            if found is not None:
                found = tuple(None if n and n.bit_length() > _MAX_BITS else n for n in found)
            self._elements[value] = found
        return self._elements[value]

    def _traced(self, node: Node) -> Shape | None:
        counts_up = node.op == "RANGE" and (node.inputs[0].ints, node.inputs[2].ints) == (
            (0,),
            (1,),
        )
        if node.op == "FILL" or counts_up:
            sizes = self.elements(node.inputs[1 if counts_up else 0]) or ()
            return tuple(size if size and size > 0 else DYNAMIC for size in sizes)
        return super()._traced(node)

    def _visit(self, value: Value, inputs: list[Value]) -> None:
        self._sources[value] = []
        if not self._doubtful.isdisjoint(inputs) or self._is_unconfirmed(value):
            self._doubtful.add(value)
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
        """Old converters declare placeholders for unknown shapes, and loops can grow tensors."""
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
    return is_integer and value.quantization is None and 0 < (value.size or 0) <= _MAX_ELEMENTS
