"""Operators that compute each element of the result from those in the same place."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from circlepass.ir import ACTIVATION, Array, DType, Node, Shape
from circlepass.ops.entry import Operator, entry
from circlepass.ops.evaluation import compute, expect, expect_no_overflow, finished, is_integer
from circlepass.ops.indexing_map import Axes, IndexingMap
from circlepass.ops.partial import Partial, Tracer, is_symbol
from circlepass.ops.shapes import broadcast, dims

GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_BEND = 0.044715
"""The constants of GELU's approximation by tanh."""


class Elementwise(Operator):
    """Its inputs broadcast."""

    all_data = copies_sizes = True
    axes: Axes | None = Axes()
    is_exact = False
    """Whether `function` gives on integers what the runtime gives."""

    def shape(self, node: Node) -> Shape:
        first, second = node.inputs
        return broadcast(dims(first), dims(second))


class Arithmetic(Elementwise):
    """It has the same type in and out."""

    def evaluate(self, node: Node, *operands: Any) -> Array:
        options = node.options | {ACTIVATION: 0}
        if is_integer(*operands):
            expect(self.is_exact)
            estimate = compute(node.op, options, *(each.astype(np.float64) for each in operands))
            expect_no_overflow(estimate, operands[0])
        result = compute(node.op, options, *operands)
        return finished(node, result.astype(operands[0].dtype, copy=False))


def _logic(node: Node, *operands: Array) -> Array:
    return compute(node.op, {}, *operands)


class Unary(Arithmetic):
    def shape(self, node: Node) -> Shape:
        (x,) = node.inputs
        return dims(x)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x)


_erfc = _each(math.erfc)


def _gelu(x: Array, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1 + np.tanh(GELU_SLOPE * (x + GELU_BEND * x**3)))
    return 0.5 * x * _erfc(-x / math.sqrt(2))


def _leaky(x: Array, alpha: Any) -> Array:
    return np.where(x < 0, alpha * x, x)


_ERF, _ERFC = "CUSTOM:Erf CUSTOM:FlexErf", "CUSTOM:Erfc CUSTOM:FlexErfc"
ERF, ERFC = frozenset(_ERF.split()), frozenset(_ERFC.split())

Unary(_ERF, function=_each(math.erf))
Unary(_ERFC, function=_erfc)
Unary(
    "ABS",
    "5@2.12 int32; 3@2.5 int16 quantized; 4@2.6 int16 !quantized; 2@2.4 int8|uint8; 1@1.13",
    function=np.abs,
    is_exact=True,
)
Unary("CEIL", "1@1.14", function=np.ceil)
Unary("COS", "2@2.23 float16; 1@1.14", function=np.cos)
Unary("ELU", "1@1.14", function=lambda x: np.where(x < 0, np.expm1(x), x))
Unary("EXP", "2@2.12 int8|int16; 1@1.7", function=np.exp)
Unary("FLOOR", "1@1.9", function=np.floor)
Unary("GELU", "3@2.23 float16; 2@2.9 int8|uint8; 1@2.9", function=_gelu, parameters=["approximate"])
Unary("HARD_SWISH", "1@1.15", function=lambda x: x * np.clip(x + 3, 0, 6) / 6)
Unary("LEAKY_RELU", "2@2.3 int16; 1@1.13.1", function=_leaky, parameters=["alpha"])
Unary("LOG", "2@2.15 int8|int16; 1@1.14", function=np.log)
Unary("LOGICAL_NOT", "1@1.11", function=np.logical_not, evaluate=_logic)
Unary("LOGISTIC", "3@2.3 int16; 2@1.14 int8; 1@1.14", function=lambda x: 1 / (1 + np.exp(-x)))
Unary("NEG", "1@1.9", function=np.negative, is_exact=True)
Unary("RELU", "3@2.5 int16; 2@2.1 int8|uint8; 1@1.5", function=lambda x: np.maximum(x, 0))
Unary("RELU6", "3@2.5 int16; 2@1.14 int8; 1@1.5", function=lambda x: np.clip(x, 0, 6))
Unary("RELU_0_TO_1", "1@2.10", function=lambda x: np.clip(x, 0, 1))
Unary("RELU_N1_TO_1", "1@1.5", function=lambda x: np.clip(x, -1, 1))
Unary("ROUND", "1@1.14", function=np.rint)
Unary("RSQRT", "3@2.15 int16; 2@2.5 int8; 1@1.10", function=lambda x: 1 / np.sqrt(x))
Unary("SIGN", "2@2.12 int32; 1@2.11", function=np.sign, is_exact=True)
Unary("SIN", "2@2.23 float16; 1@1.9", function=np.sin)
Unary("SQRT", "2@2.21 int8|int16; 1@1.10", function=np.sqrt)
Unary("SQUARE", "1@1.12", function=np.square, is_exact=True)
Unary("TANH", "3@2.3 int16; 2@1.14 int8; 1@1.14", function=np.tanh)


@entry("ATAN2", "1@2.10", function=np.arctan2)
@entry("POW", "1@1.10", function=np.power, is_exact=True)
class Binary(Arithmetic):
    is_same_typed = True


Binary(
    "SQUARED_DIFFERENCE",
    "2@2.5 int8; 1@1.13.1",
    function=lambda a, b: np.square(a - b),
    is_commutative=True,
    is_exact=True,
)


class OnSizes(Binary):
    """Exporters compute shapes with it."""

    is_exact = True
    on_sizes: Callable[[int, int], int] = operator.add

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        first, second = map(tracer.elements, node.inputs)
        if not first or not second:
            return None
        if self.on_sizes is not operator.mul and any(map(is_symbol, first + second)):
            return None
        size = max(len(first), len(second))
        pairs = zip(*(p * size if len(p) == 1 else p for p in (first, second)), strict=True)
        with suppress(ZeroDivisionError):
            return tuple(None if a is None or b is None else self.on_sizes(a, b) for a, b in pairs)
        return None


@entry("ADD", function=np.add, on_sizes=operator.add, is_commutative=True, clamps=True)
class Add(OnSizes):
    versions = """6@2.23 float16; 5@2.13 int16 !quantized; 4@2.6 int64;
    3@2.4 int16 !pot_scale_int16; 2@1.14 int8; 1@1.5"""
    defaults: ClassVar = {"pot_scale_int16": True}


@entry("SUB", function=np.subtract, on_sizes=operator.sub, clamps=True)
class Subtract(OnSizes):
    versions = """5@2.4 int16 !pot_scale_int16; 4@2.4 int64; 3@2.3 broadcasts rank>4; 2@1.14 int8;
    1@1.6"""
    defaults: ClassVar = Add.defaults


@entry("MUL", function=np.multiply, on_sizes=operator.mul, is_commutative=True, clamps=True)
class Multiply(OnSizes):
    versions = """8@2.23 float16; 7@2.13 int16|uint32 !quantized; 6@2.11 complex64; 5@2.6 int64;
    4@2.3 int16; 3@1.15 magnifies; 2@1.14 int8; 1@1.5"""


@entry("MAXIMUM", function=np.maximum, on_sizes=max, is_commutative=True)
@entry("MINIMUM", function=np.minimum, on_sizes=min, is_commutative=True)
class Extreme(OnSizes):
    versions = "4@2.3 int16; 3@2.3 broadcasts rank>4; 2@1.14 int8; 1@1.14"
    options = "MaximumMinimum"


@entry("DIV", "2@2.3 broadcasts rank>4; 1@1.6", function=np.divide, clamps=True)
class Divide(Binary):
    def evaluate(self, node: Node, *operands: Any) -> Array:
        a, b = operands
        if not is_integer(a, b):
            return finished(node, a / b)
        expect(b.all() and (a > np.iinfo(a.dtype).min).all())
        return finished(node, (a - np.fmod(a, b)) // b)  # Towards zero, as in C.


@entry("FLOOR_DIV", "3@2.13 int8|int16; 2@1.14 float32; 1@1.14", on_sizes=operator.floordiv)
@entry("FLOOR_MOD", "2@2.13 int8|int16; 1@1.13", on_sizes=operator.mod)
class Floored(OnSizes):
    def evaluate(self, node: Node, *operands: Any) -> Array:
        a, b = operands
        is_whole = is_integer(a, b)
        expect(b.all() and (not is_whole or (a > np.iinfo(a.dtype).min).all()))
        if node.op == "FLOOR_MOD":
            return finished(node, np.mod(a, b))
        return finished(node, np.floor(np.divide(a, b, dtype=np.float64)).astype(a.dtype))


class Comparison(Elementwise):
    result_type = DType.BOOL
    is_same_typed = True
    evaluate = staticmethod(_logic)


Comparison(
    "EQUAL",
    "5@2.21 int16; 3@2.3 string; 2@1.14 int8; 1@1.14; 4@2.13",
    function=np.equal,
    is_commutative=True,
)
Comparison("GREATER", "2@1.14 int8; 1@1.14", function=np.greater)
Comparison("GREATER_EQUAL", "3@2.13 int16; 2@1.14 int8; 1@1.14", function=np.greater_equal)
Comparison("LESS", "3@2.13 int16; 2@1.14 int8; 1@1.14", function=np.less)
Comparison("LESS_EQUAL", "2@1.14 int8; 1@1.14", function=np.less_equal)
Comparison("LOGICAL_AND", "1@1.11", function=np.logical_and, is_commutative=True)
Comparison("LOGICAL_OR", "1@1.11", function=np.logical_or, is_commutative=True)
Comparison(
    "NOT_EQUAL",
    "4@2.21 int16; 3@2.3 string; 2@1.14 int8; 1@1.14",
    function=np.not_equal,
    is_commutative=True,
)

Elementwise("BITWISE_XOR RIGHT_SHIFT", "1@2.13")
Arithmetic("CUSTOM:AddV2", function=np.add, is_exact=True)


@entry("PRELU", "1@1.8", keeps_layout=True)
class Prelu(Elementwise):
    def evaluate(self, node: Node, x: Array, alpha: Array) -> Array:
        expect(not is_integer(x, alpha))
        return finished(node, _leaky(x, alpha))


class Variadic(Elementwise):
    def shape(self, node: Node) -> Shape:
        return reduce(broadcast, map(dims, node.inputs), ())


@entry("ADD_N", "1@1.14", keeps_layout=True)
class AddAll(Variadic):
    def evaluate(self, node: Node, *operands: Array) -> Array:
        if is_integer(*operands):
            expect_no_overflow(reduce(np.add, operands, np.zeros(1)), operands[0])
        return finished(node, reduce(np.add, operands))


@entry("SELECT_V2", "2@2.12 uint32; 1@2.2", data=1, function=np.where)
class Select(Variadic):
    def evaluate(self, _: Node, condition: Array, first: Array, second: Array) -> Array:
        return np.where(condition, first, second)


@entry("SELECT", "4@2.12 uint32; 3@2.12 rank>4; 2@1.14 int8; 1@1.14", data=1)
class SelectRows(Operator):
    def shape(self, node: Node) -> Shape:
        _, first, second = node.inputs
        return broadcast(dims(first), dims(second))

    def evaluate(self, _: Node, condition: Array, first: Array, second: Array) -> Array:
        if condition.ndim == 1:  # It then chooses whole rows.
            condition = condition.reshape(-1, *[1] * (first.ndim - 1))
        return np.where(condition, first, second)

    def indexing(self, node: Node) -> IndexingMap | None:
        is_by_element = len({each.rank for each in node.inputs}) == 1
        return Axes().indexing(node, range(3)) if is_by_element else None
