"""Finds scaled copies of one layer.

A converter turns `s * layer(u)` into a second layer on `u` with weights scaled by s. The scalar
then shows only as a ratio between two sets of weights.
"""

from __future__ import annotations

import math

import numpy as np

from circlepass.analysis.layers import LINEAR_LAYERS
from circlepass.ir import Array, DType, Node, Value
from circlepass.ops import VIEWS

_CHUNK = 1 << 18
_MAX_FLIPPED_SHARE = 1e-3
"""Copies that were quantized apart differ by one step where a weight lay on a rounding edge."""


def may_be_copies(first: Value, second: Value) -> bool:
    """Test quickly, without reading weights, whether one may be a scaled copy of the other."""
    return _constant_pairs(first, second) is not None


def copy_ratios(values: list[Value]) -> dict[Value, float] | None:
    """Each value's ratio to the first, if all are scaled copies of it."""
    ratios = {values[0]: 1.0}
    for value in values[1:]:
        pairs = _constant_pairs(values[0], value)
        ratio = _ratio(*pairs[0]) if pairs else None
        if not ratio or not math.isfinite(ratio):
            return None
        if not all(_is_multiple(*pair, ratio) for pair in pairs or ()):
            return None
        ratios[value] = ratio
    return ratios


def _constant_pairs(first: Value, second: Value) -> list[tuple[Value, Value]] | None:
    """The weights, then the biases, that must be in proportion."""
    pairs: list[tuple[Value, Value]] = []
    for _ in range(4):
        a, b = first.producer, second.producer
        if a is None or b is None or first.shape != second.shape or not _alike(a, b):
            return None
        if a.op in LINEAR_LAYERS and a.inputs[0] is b.inputs[0]:
            pairs = [(a.input(n), b.input(n)) for n in (1, 2) if a.input(n) or b.input(n)] + pairs
            return pairs if all(_comparable(*pair) for pair in pairs) else None
        if a.op == "ADD":
            pairs.append((a.inputs[1], b.inputs[1]))
        elif a.op not in VIEWS or (first.size is None and a.inputs[1:] != b.inputs[1:]):
            return None
        first, second = a.inputs[0], b.inputs[0]
    return None


def _alike(a: Node, b: Node) -> bool:
    options = a.options.keys() | b.options.keys()
    same = a.op == b.op and all(a.option(name) == b.option(name) for name in options)
    return same and not a.activation and a.output.dtype is DType.FLOAT32


def _comparable(a: Value, b: Value) -> bool:
    return a.shape == b.shape and all(each.is_const or _is_int8(each) for each in (a, b))


def _is_int8(value: Value) -> bool:
    quantization = value.quantization
    if quantization is None or value.dtype is not DType.INT8 or value.array is None:
        return False
    return quantization.details is None and not quantization.zero_point.any()


def _numbers(value: Value) -> Array:
    """What a scalar multiplies: the weights, or the scales of quantized ones."""
    if _is_int8(value) and value.quantization is not None:
        return value.quantization.scale
    return np.asarray((value.storage or value).array).reshape(-1)


def _ratio(a: Value, b: Value) -> float | None:
    first, second = _numbers(a), _numbers(b)
    if first.size != second.size:
        return None
    stride = first.size // _CHUNK + 1
    first, second = first[::stride].astype(np.float64), second[::stride].astype(np.float64)
    with np.errstate(all="ignore"):
        return float(first @ second / (first @ first))


def _is_multiple(a: Value, b: Value, ratio: float) -> bool:
    first, second = _numbers(a), _numbers(b)
    if _is_int8(a) != _is_int8(b) or first.size != second.size:
        return False
    if _is_int8(a):
        steps = np.abs(np.subtract(np.asarray(a.array), np.asarray(b.array), dtype=np.int16))
        if steps.max(initial=0) > 1 or np.count_nonzero(steps) > _MAX_FLIPPED_SHARE * steps.size:
            return False
    precision = np.finfo(np.float16 if np.float16 in (first.dtype, second.dtype) else np.float32)
    floor = float(precision.smallest_subnormal) * (1 + abs(ratio))
    slack = float(precision.eps) * (1.5 if precision.bits == 16 else 8)
    with np.errstate(all="ignore"):
        return all(
            np.allclose(
                second[n : n + _CHUNK], first[n : n + _CHUNK].astype(float) * ratio, slack, floor
            )
            for n in range(0, first.size, _CHUNK)
        )
