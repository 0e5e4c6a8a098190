"""What the operators above a value prove about its numbers, whatever the input is."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Activation, Array, Node, Value
from circlepass.ops import CLAMPING, CLAMPS, VIEWS, names
from circlepass.ops.quantization import QuantParams

_MAX_DEPTH = 8
_RECTIFIERS = names("RELU RELU6 RELU_0_TO_1")
_NEVER_NEGATIVE = names("ABS EXP LOGISTIC SQUARE SQUARED_DIFFERENCE")
_KEEP_SIGN = names("AVERAGE_POOL_2D MEAN SUM")


def real_bounds(coding: QuantParams, activation: int) -> tuple[float, float]:
    """Of a quantized result: the range of its codes, within that of its fused clamp."""
    limits = CLAMPS[Activation(activation)] if activation in CLAMPS else coding.range
    return max(coding.range[0], limits[0]), min(coding.range[1], limits[1])


def lower_bound(value: Value, depth: int = _MAX_DEPTH) -> float:
    """No element is less, though one may be NaN. It is -inf where nothing is known."""
    node = value.producer
    if value.is_const:
        return float(np.fmin.reduce(np.asarray(value.const, float), None, initial=math.inf))
    if node is None or not depth:
        return -math.inf
    if node.op in _RECTIFIERS:
        return 0
    if node.activation:
        is_clamp = node.op in CLAMPING and node.activation in CLAMPS
        return CLAMPS[Activation(node.activation)][0] if is_clamp else -math.inf
    if node.op in ("TRANSPOSE", *VIEWS) and node.inputs[0].quantization == value.quantization:
        return lower_bound(node.inputs[0], depth - 1)
    # Integers overflow.
    return _of_arithmetic(node, depth - 1) if value.dtype.is_float else -math.inf


def _of_arithmetic(node: Node, depth: int) -> float:
    a, b = node.input(0), node.input(1)
    is_square = (node.op == "MUL" and a is b) or (node.op == "POW" and b.scalar == 2)
    if is_square or node.op in _NEVER_NEGATIVE:
        return 0
    # The largest of no elements is the lowest float.
    if node.op in _KEEP_SIGN or (node.op == "REDUCE_MAX" and a.size):
        return 0 if lower_bound(a, depth) >= 0 else -math.inf
    if node.op not in ("ADD", "DIV", "MAXIMUM", "MUL"):
        return -math.inf
    first, second = lower_bound(a, depth), lower_bound(b, depth)
    if node.op == "MAXIMUM":
        return max(first, second)
    if min(first, second) < 0 or (node.op == "DIV" and second == 0):  # That may be -0.0.
        return -math.inf
    return max(first, second) if node.op == "ADD" else 0


def levels(value: Value) -> Array | None:
    """All the numbers that it can hold, where constants tell."""
    if choice := value.made_by("SELECT", "SELECT_V2"):
        numbers = [each.scalar for each in choice.inputs[1:]]
        return None if None in numbers else np.array(numbers)
    return value.const
