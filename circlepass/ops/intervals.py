"""Interval arithmetic: the range of an operator's results, from those of its operands.

The rules hold for real numbers. Rounding and overflow are the caller's concern.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import product
from math import inf, isnan
from typing import NamedTuple

from circlepass.ir import DYNAMIC, Activation, Node, Value
from circlepass.ops import MOVEMENT, PADS, data_inputs, names, reduced_count
from circlepass.ops.evaluation import CLAMPS


class Interval(NamedTuple):
    """No element lies outside it, though one may be NaN. Integer ends stay exact."""

    low: float = -inf
    high: float = inf

    def is_within(self, outer: Interval) -> bool:
        return outer.low <= self.low and self.high <= outer.high

    def clamped(self, activation: int) -> Interval:
        """The range after a fused activation. One that is no clamp counts as none."""
        low, high = CLAMPS.get(Activation(activation), Interval())
        return Interval(*(min(max(end, low), high) for end in self))


ZERO = Interval(0, 0)
COPYING = MOVEMENT - PADS
"""Each element of a result is one of the data."""
CHOOSING = MOVEMENT | names("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN SELECT SELECT_V2")
"""Each element of a result is one of the operands, or 0."""
FIXED_RANGES = {
    **dict.fromkeys(("ABS", "EXP", "RELU"), Interval(0, inf)),
    **dict.fromkeys(("LOGISTIC", "RELU_0_TO_1", "SOFTMAX"), Interval(0, 1)),
    **dict.fromkeys(names("COS L2_NORMALIZATION RELU_N1_TO_1 SIGN SIN TANH"), Interval(-1, 1)),
    "RELU6": Interval(0, 6),
}

_EXTREME_AT_CORNERS: dict[str, Callable[[float, float], float]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": lambda a, b: a * b if a and b else 0,  # An infinite end only stands for large numbers.
    "MAXIMUM": max,
    "MINIMUM": min,
}


def hull(*parts: Interval) -> Interval:
    return Interval(min(each.low for each in parts), max(each.high for each in parts))


def intersection(*parts: Interval) -> Interval:
    return Interval(max(each.low for each in parts), min(each.high for each in parts))


def combined(op: str, first: Interval, second: Interval) -> Interval:
    """The range of an ADD, SUB, MUL, MAXIMUM or MINIMUM of two independent operands."""
    ends = [_EXTREME_AT_CORNERS[op](a, b) for a, b in product(first, second)]
    ends = [end for end in ends if not isnan(end)]  # Opposite infinities have no sum.
    return Interval(min(ends, default=-inf), max(ends, default=inf))


def squared(x: Interval) -> Interval:
    return intersection(combined("MUL", x, x), Interval(0, inf))


def result_range(node: Node, range_of: Callable[[Value], Interval]) -> Interval:
    """The range before any fused activation. `range_of` is asked only for operands that matter."""
    a, b = node.input(0), node.input(1)
    match node.op:
        case op if op in FIXED_RANGES:
            return FIXED_RANGES[op]
        case "MUL" | "POW" | "SQUARE" if _is_square(node):
            return squared(range_of(a))
        case "SQUARED_DIFFERENCE":
            return squared(combined("SUB", range_of(a), range_of(b)))
        case op if op in _EXTREME_AT_CORNERS:
            return combined(op, range_of(a), range_of(b))
        case "DIV" if (divisor := range_of(b)).low > 0:  # A divisor of 0 may be -0.0.
            return combined("MUL", range_of(a), Interval(1 / divisor.high, 1 / divisor.low))
        case "FLOOR_DIV" | "FLOOR_MOD" if not a.dtype.is_float and range_of(b).low > 0:
            return hull(ZERO, range_of(a if node.op == "FLOOR_DIV" else b))
        case "PRELU":
            x = hull(ZERO, range_of(a))
            return hull(Interval(0, x.high), combined("MUL", Interval(x.low, 0), range_of(b)))
        case "ARG_MAX" | "ARG_MIN" if (count := reduced_count(node)) > 0:
            return Interval(0, count - 1)
        case "CUMSUM" | "SUM":
            count = reduced_count(node)
            terms = Interval(0, inf) if count == DYNAMIC else Interval(count, count)
            return combined("MUL", range_of(a), hull(ZERO, terms) if node.op == "CUMSUM" else terms)
        case "AVERAGE_POOL_2D" | "CAST" | "MEAN":
            return range_of(a)
        case "PAD" | "PADV2":
            return hull(range_of(a), range_of(node.inputs[2]) if node.input(2) else ZERO)
        case "SELECT" | "SELECT_V2":
            return hull(*map(range_of, node.inputs[1:]))
        case op if op in CHOOSING:
            return hull(*map(range_of, data_inputs(node)))
    return Interval()


def _is_square(node: Node) -> bool:
    if node.op == "POW":
        return node.inputs[1].scalar == 2
    return node.op == "SQUARE" or node.inputs[0] is node.inputs[1]
