"""What the graph proves about the numbers of a value, in every run that succeeds."""

from __future__ import annotations

from functools import cache
from math import inf

import numpy as np

from circlepass.ir import DYNAMIC, Array, DType, Node, Value
from circlepass.ops import CLAMPING, CLAMPS, SELECTS, VIEWS, data_inputs, names, reduced_count
from circlepass.ops.intervals import (
    CHOOSING,
    COPYING,
    Interval,
    combined,
    hull,
    intersection,
    result_range,
)
from circlepass.ops.quantization import QuantParams

_DEPTH = 12
_RECTIFIERS = names("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
_DIVIDING = names("AVERAGE_POOL_2D DIV MEAN")
_KEEP_ALL = VIEWS | names("CONCATENATION PACK TRANSPOSE")


def real_bounds(params: QuantParams, activation: int) -> Interval:
    """The range that quantized values can stand for, within that of their fused activation."""
    return intersection(Interval(*params.range), Interval().clamped(activation))


def lower_bound(value: Value) -> float:
    """Return a number that no element is below, though one may be NaN."""
    return Ranges().of(value).low


@cache
def _of_type(dtype: DType) -> Interval:
    if dtype is DType.BOOL:
        return Interval(0, 1)
    if dtype.numpy is None or dtype.numpy.kind not in "iu":
        return Interval()
    limits = np.iinfo(dtype.numpy)
    return Interval(limits.min, limits.max)


def _is_integer(value: Value) -> bool:
    return _of_type(value.dtype).high < inf and not value.is_quantized


def _signs(exact: Interval) -> Interval:
    """What is left of a range however the numbers are rounded."""
    return Interval(0 if exact.low >= 0 else -inf, 0 if exact.high <= 0 else inf)


class Ranges:
    """Finds the ranges of values in a graph that does not change meanwhile.

    The range of a quantized value is that of the real numbers that it stands for.
    """

    def __init__(self) -> None:
        # The search goes both up and down, and so meets a value on exponentially many paths.
        self._made, self._needed = cache(self._find_made), cache(self._find_needed)

    def of(self, value: Value) -> Interval:
        return intersection(self._made(value, _DEPTH), self._needed(value, _DEPTH))

    def fits_int32(self, value: Value) -> bool:
        stored = self.of(value) if _is_integer(value) else _of_type(value.dtype)
        return stored.is_within(_of_type(DType.INT32))

    def _find_made(self, value: Value, depth: int) -> Interval:
        """The bounds that follow from what computes `value`."""
        node, numbers = value.producer, value.const
        if numbers is not None and numbers.size and (value.dtype.is_float or _is_integer(value)):
            ends = np.fmin.reduce(numbers, None), np.fmax.reduce(numbers, None)
            return Interval(*map(float if value.dtype.is_float else int, ends))
        if node is None or not depth:
            return self._needed(value, depth)
        if node.activation and not (node.op in CLAMPING and node.activation in CLAMPS):
            return self._needed(value, 0)
        if value.dtype.is_float:
            return self._of_floats(node, depth - 1).clamped(node.activation)
        if value.is_quantized:
            return _signs(self._of_quantized(node, value, depth - 1).clamped(node.activation))
        whole = _of_type(value.dtype)
        exact = self._of_integers(node, depth - 1) if _is_integer(value) else whole
        return exact if exact.is_within(whole) else whole  # Beyond its type, a result wraps around.

    def _operand(self, value: Value, depth: int) -> Interval:
        """An operator whose result is not quantized reads the stored integers, as CAST does."""
        return _of_type(value.dtype) if value.is_quantized else self._made(value, depth)

    def _of_integers(self, node: Node, depth: int) -> Interval:
        # A CAST may turn NaN into any integer.
        is_from_floats = node.op == "CAST" and node.inputs[0].dtype.is_float
        if is_from_floats or node.activation or node.op in _DIVIDING:
            return Interval()
        return result_range(node, lambda each: self._operand(each, depth))

    def _of_floats(self, node: Node, depth: int) -> Interval:
        if node.op in ("REDUCE_MAX", "REDUCE_MIN") and reduced_count(node) <= 0:
            return Interval()  # The largest of no elements is the lowest float.
        exact = result_range(node, lambda each: self._operand(each, depth))
        if node.op in CHOOSING or node.op in _RECTIFIERS:
            return exact
        if node.op == "ADD":
            lows = [self._operand(each, depth).low for each in node.inputs]
            if min(lows) >= 0:  # In any precision, such a sum is no less than its terms.
                return Interval(max(lows), inf)
        return _signs(exact)

    def _of_quantized(self, node: Node, value: Value, depth: int) -> Interval:
        is_copy = node.op in COPYING
        is_copy = is_copy and all(v.quantization == value.quantization for v in data_inputs(node))
        if not is_copy and node.op not in _RECTIFIERS:
            return Interval()
        return result_range(node, lambda each: self._made(each, depth))

    def _find_needed(self, value: Value, depth: int) -> Interval:
        """The bounds that follow from what reads `value`: a lookup fails outside its table."""
        if not _is_integer(value):
            return Interval()
        found = [_of_type(value.dtype)]
        for node in value.users if depth else ():
            if not node.outputs or not node.output.size:
                continue
            if node.op == "GATHER" and value is node.inputs[1] and node.inputs[0].shape:
                if (length := node.inputs[0].shape[node.option("axis")]) != DYNAMIC:
                    found.append(Interval(0, length - 1))
            elif node.op in _KEEP_ALL and value in data_inputs(node):
                found.append(self._needed(node.output, depth - 1))
            elif node.op == "ADD":
                after = self._needed(node.output, depth - 1)
                found += self._before_adding(node, value, after, depth - 1)
            elif node.op in SELECTS and value in node.inputs[1:]:
                # `where(i < 0, i + n, i)`: whichever is chosen bounds `i`.
                shifted = node.inputs[2 if node.inputs[1] is value else 1].made_by("ADD")
                if shifted and value in shifted.inputs and shifted.output.shape == value.shape:
                    after = self._needed(node.output, depth - 1)
                    before = self._before_adding(shifted, value, after, depth - 1)
                    found += [hull(each, after) for each in before]
        return intersection(*found)

    def _before_adding(
        self, add: Node, value: Value, after: Interval, depth: int
    ) -> list[Interval]:
        """The range of the operand `value`, if that of the sum tells it."""
        other = add.inputs[1] if add.inputs[0] is value else add.inputs[0]
        before = combined("SUB", after, self._made(other, depth))
        return [before] if not add.activation and before.is_within(_of_type(value.dtype)) else []


def levels(value: Value) -> Array | None:
    """All the numbers that `value` can hold, where constants tell."""
    if choice := value.made_by("SELECT", "SELECT_V2"):
        numbers = [each.scalar for each in choice.inputs[1:]]
        return None if None in numbers else np.array(numbers)
    return value.const
