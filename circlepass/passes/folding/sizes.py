"""Dynamic dimensions as symbols, to tell which are equal and what shape arithmetic gives."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count, zip_longest
from typing import TypeAlias

import numpy as np

from circlepass.graph import DYNAMIC, Array, DType, Node, Value
from circlepass.graph.evaluate import evaluate
from circlepass.graph.operators import BINARY, COMPARISONS, REDUCTIONS, UNARY, VIEWS, names
from circlepass.graph.shapes import ShapeError, infer
from circlepass.rewrite.patch import Scene

_MAX_ELEMENTS = 64

_PICKING = VIEWS | names("CONCATENATION GATHER PACK SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK")
TRACED = _PICKING | {"CAST", "MUL", "REDUCE_PROD", "SHAPE"}
"""The operators through which the elements of a shape are followed."""

_BROADCASTING = BINARY | COMPARISONS | names("ADD_N PRELU SELECT_V2")
_SHAPE_KEEPING = UNARY | names(
    "CAST CUMSUM DEQUANTIZE L2_NORMALIZATION LOG_SOFTMAX QUANTIZE RMS_NORM SOFTMAX ZEROS_LIKE"
)


@dataclass(frozen=True, slots=True)
class Product:
    """A number times some dynamic dimensions, each known by a serial number."""

    factor: int
    symbols: tuple[int, ...]


Size: TypeAlias = int | Product | None
"""None is unknown, and equal to nothing."""


@dataclass(frozen=True, slots=True)
class Facts:
    dims: tuple[Size, ...] | None = None
    elements: Array | None = None
    """Of a small integer tensor: an array of Size objects."""
    relatives: tuple[Value, ...] = ()
    """The earliest value upstream with these `dims`, or the ones that gave the `elements`."""
    is_doubtful: bool = False
    """Its shape rests on one that the file declares and that nothing confirms."""


class Sizes:
    """Works out facts on demand, once for each value. No rewrite can make one untrue."""

    def __init__(self, scene: Scene) -> None:
        self._is_called = scene.graph not in scene.model.entry_graphs
        self._facts: dict[Value, Facts] = {}
        self._serials = count()

    @staticmethod
    def of(scene: Scene) -> Sizes:
        if Sizes not in scene.memory:
            scene.memory[Sizes] = Sizes(scene)
        sizes: Sizes = scene.memory[Sizes]
        return sizes

    def __getitem__(self, wanted: Value) -> Facts:
        pending = [wanted]
        while pending:
            value = pending.pop()
            if value in self._facts:
                continue
            node = value.producer
            if node is None:
                self._facts[value] = self._given(value)
            elif missing := [each for each in node.inputs if each not in self._facts]:
                pending += [value, *missing]
            else:
                self._facts.update(zip(node.outputs, self._computed(node), strict=True))
        return self._facts[wanted]

    def reshaped(self, node: Node) -> list[Size] | None:
        """The dimensions that the target of a RESHAPE spells out."""
        target, before = self[node.input(1)].elements, self[node.inputs[0]].dims
        if target is None or target.ndim != 1:
            return None
        dims: list[Size] = [None if size == -1 else size for size in target.tolist()]
        if before is not None and dims.count(None) == 1:
            rest = _product([size for size in dims if size is not None])
            dims[dims.index(None)] = _quotient(_product(before), rest)
        return dims

    def _given(self, value: Value) -> Facts:
        # A loop may hand its body a tensor that grows, whatever the body declares.
        if value.is_input and self._is_called and value.static_shape is not None:
            return Facts(is_doubtful=True)
        numbers = value.array if is_small_integer(value) else None
        elements = None if numbers is None else numbers.astype(object)
        return Facts(self._named(value, None), elements, (value,) if value.is_input else ())

    def _computed(self, node: Node) -> list[Facts]:
        inputs = [self._facts[value] for value in node.inputs]
        if any(each.is_doubtful for each in inputs) or _is_unconfirmed(node):
            return [Facts(is_doubtful=True)] * len(node.outputs)
        relatives = tuple(dict.fromkeys(value for each in inputs for value in each.relatives))
        if node.op in TRACED and all(map(is_small_integer, node.outputs)):
            traced = zip(node.outputs, _elements(node, inputs), strict=False)
            if facts := [Facts(value.shape, each, relatives[:4]) for value, each in traced]:
                return facts
        derived, facts = self._derived(node, inputs), []
        for value in node.outputs:
            dims = self._named(value, derived)
            alike = [each for each in relatives if dims and self._facts[each].dims == dims]
            # A second user would keep a layer from fusing with its only one.
            is_free = value.sole_user is None or node.op == "BATCH_MATMUL"
            facts.append(Facts(dims, None, tuple(alike[:1] or [value] * is_free)))
        return facts

    def _named(self, value: Value, derived: Sequence[Size] | None) -> tuple[Size, ...] | None:
        """The shape, with a new symbol for each dynamic dimension that was not derived."""
        if value.shape is None or DYNAMIC not in value.shape:
            return value.shape
        if derived is None or len(derived) != len(value.shape):
            derived = [None] * len(value.shape)
        return tuple(
            (found or Product(1, (next(self._serials),))) if size == DYNAMIC else size
            for size, found in zip(value.shape, derived, strict=True)
        )

    def _derived(self, node: Node, inputs: list[Facts]) -> Sequence[Size] | None:
        shapes = [each.dims for each in inputs if each.dims is not None]
        if node.op == "RESHAPE":
            return self.reshaped(node)
        if node.op == "FILL" and inputs[0].elements is not None:
            return list(inputs[0].elements.flat)
        if node.op == "RANGE" and node.inputs[0].ints == (0,) and node.inputs[2].ints == (1,):
            limit = None if inputs[1].elements is None else inputs[1].elements.item(0)
            return [limit if isinstance(limit, Product) else None]
        if len(shapes) < sum(map(bool, node.inputs)) or node.output.size is not None:
            return None
        return _moved_dims(node, shapes)


def is_small_integer(value: Value) -> bool:
    is_integer = value.dtype is DType.INT32 or value.dtype is DType.INT64
    return is_integer and value.quantization is None and 0 < (value.size or 0) <= _MAX_ELEMENTS


def _is_unconfirmed(node: Node) -> bool:
    """Old converters declare a placeholder for a shape that they do not know."""
    if all(value.static_shape is None for value in node.outputs):
        return False
    try:
        return infer(node) is None
    except ShapeError:
        return True


def _moved_dims(node: Node, shapes: list[tuple[Size, ...]]) -> Sequence[Size] | None:
    op, numbers = node.op, node.input(1).ints if is_small_integer(node.input(1)) else None
    if op in _BROADCASTING:
        return reduce(_broadcast, shapes)
    first = shapes[0] if shapes else ()
    if op in _SHAPE_KEEPING or not first:
        return first
    if op in REDUCTIONS and numbers is not None:
        axes, keeps = {axis % len(first) for axis in numbers}, node.option("keep_dims")
        return [1 if a in axes else size for a, size in enumerate(first) if keeps or a not in axes]
    if op == "TRANSPOSE" and numbers is not None:
        return [first[axis] for axis in numbers]
    if op == "EXPAND_DIMS" and numbers is not None:
        axis = numbers[0] % (len(first) + 1)
        return [*first[:axis], 1, *first[axis:]]
    if op == "GATHER" and not node.option("batch_dims"):
        axis = node.option("axis") % len(first)
        return [*first[:axis], *shapes[1], *first[axis + 1 :]]
    if op == "FULLY_CONNECTED":
        units, depth = shapes[1]
        rows = first[:-1] if node.option("keep_num_dims") else [_quotient(_product(first), depth)]
        return [*rows, units]
    if op == "BATCH_MATMUL":
        rows_at, columns_at = -1 if node.option("adj_x") else -2, -2 if node.option("adj_y") else -1
        return [*_broadcast(first[:-2], shapes[1][:-2]), first[rows_at], shapes[1][columns_at]]
    return None


def _elements(node: Node, inputs: list[Facts]) -> list[Array]:
    """What is known of each result's elements, or an empty list."""
    if node.op == "SHAPE":
        return [] if inputs[0].dims is None else [np.array(inputs[0].dims, object)]
    if node.activation or not all(map(is_small_integer, node.inputs)):
        return []
    parts = [
        np.full(value.shape or (), None) if facts.elements is None else facts.elements
        for value, facts in zip(node.inputs, inputs, strict=True)
    ]
    if node.op == "CAST":
        return parts
    if node.op == "MUL":
        return [np.asarray(np.frompyfunc(lambda *pair: _product(pair), 2, 1)(*parts), object)]
    if node.op == "REDUCE_PROD":
        is_whole = node.output.size == 1 and node.inputs[1].ints
        return [np.full(node.output.shape or (), _product(list(parts[0].flat)))] if is_whole else []
    operands = [
        part if value.array is None else value.array
        for value, part in zip(node.inputs, parts, strict=True)
    ]
    return [each.astype(object) for each in evaluate(node, operands) or ()]


def _broadcast(first: tuple[Size, ...], second: tuple[Size, ...]) -> tuple[Size, ...]:
    pairs = zip_longest(first[::-1], second[::-1], fillvalue=1)
    return tuple(a if b in (1, a) else b if a == 1 else None for a, b in pairs)[::-1]


def _size(factor: int, symbols: Sequence[int]) -> Size:
    """A negative product is no dimension, and a huge one would overflow."""
    if not 0 <= factor < 1 << 31 or len(symbols) > _MAX_ELEMENTS:
        return None
    return Product(factor, tuple(sorted(symbols))) if symbols and factor else factor


def _terms(sizes: Sequence[Size]) -> list[Product]:
    return [Product(s, ()) if isinstance(s, int) else s for s in sizes if s is not None]


def _product(sizes: Sequence[Size]) -> Size:
    terms = _terms(sizes)
    symbols = [symbol for term in terms for symbol in term.symbols]
    return None if None in sizes else _size(math.prod(term.factor for term in terms), symbols)


def _quotient(whole: Size, part: Size) -> Size:
    if whole is None or not part:
        return None
    above, below = _terms([whole, part])
    if above.factor % below.factor or Counter(below.symbols) - Counter(above.symbols):
        return None
    symbols = Counter(above.symbols) - Counter(below.symbols)
    return _size(above.factor // below.factor, list(symbols.elements()))
