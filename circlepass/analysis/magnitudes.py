"""Estimates how large the numbers in a region are, from how large its sources' are.

These are typical sizes, not bounds: the terms of a product of matrices count as uncorrelated.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from circlepass.analysis.work import elements, products, usual_shape
from circlepass.ir import Activation, Array, Node, Value
from circlepass.ir.constants import is_stored, is_unpacked, packed_form
from circlepass.ops import CLAMPS, LAYERS, MOVEMENT, data, names
from circlepass.ops.intervals import FIXED_RANGES

_SAMPLE = 1 << 14
_LONGEST_CHAIN = 4
_LIMITS = {op: each.high for op, each in FIXED_RANGES.items() if each.high < math.inf}
_POWERS = {"RSQRT": -0.5, "SQRT": 0.5, "SQUARE": 2.0, "SQUARED_DIFFERENCE": 2.0}
_KNOWN = LAYERS | MOVEMENT | {*_LIMITS, *_POWERS} | names("ABS ADD DIV MUL NEG RELU SUB")


def is_computed_float(value: Value) -> bool:
    return bool(value) and value.dtype.is_float and not (is_stored(value) or is_unpacked(value))


def largest_finite(numbers: Array) -> float:
    high, low = float(numbers.max(initial=0)), float(numbers.min(initial=0))
    if math.isfinite(high - low):
        return max(high, -low)
    return float(np.abs(numbers).max(initial=0, where=np.isfinite(numbers)))


def chain_above(value: Value) -> tuple[Value, list[Node]]:
    """The last few operators that make `value` of one computed value, and that value."""
    chain: list[Node] = []
    while len(chain) < _LONGEST_CHAIN and (node := value.made_by(*_KNOWN)):
        sources = {*filter(is_computed_float, node.inputs)}
        if len(sources) != 1:
            break
        chain.insert(0, node)
        value = sources.pop()
    return value, chain


def magnitudes(nodes: Iterable[Node], sources: Mapping[Value, Array]) -> dict[Value, Array]:
    """The sizes of the sources and of the float results of `nodes`, which are in running order.

    Each size is an array, with one element for each case that the sources stand for.
    """
    sizes = dict(sources)
    with np.errstate(all="ignore"):
        for node in nodes:
            if results := [*filter(is_computed_float, node.outputs)]:
                size = _of_result(node, sizes)
                if node.activation in CLAMPS:
                    size = np.minimum(size, CLAMPS[Activation(node.activation)][1])
                sizes |= dict.fromkeys(results, size)
    return sizes


def _of_result(node: Node, sizes: Mapping[Value, Array]) -> Array:
    def size(value: Value, are_weights: bool = False) -> Array:
        return sizes[value] if value in sizes else np.asarray(_of_constant(value, are_weights))

    if node.op in LAYERS:
        terms = max(1, products(node) / max(1, elements(node.output)))
        return np.asarray(size(data(node), True) * size(node.inputs[1], True) * math.sqrt(terms))
    floats = [each for each in node.inputs if each and each.dtype.is_float]
    if not floats:
        return np.asarray(1.0)
    first, last = size(floats[0]), size(floats[-1])
    largest = np.max(np.broadcast_arrays(*map(size, floats)), 0)
    match node.op:
        case "MUL":
            largest = first * last
        case "DIV":
            largest = first / last
        case "POW":
            largest = first ** (floats[-1].scalar or 1)
        case "SUM":
            largest = first * (elements(floats[0]) / max(1, elements(node.output)))
    return np.asarray(np.minimum(largest ** _POWERS.get(node.op, 1), _LIMITS.get(node.op, np.inf)))


def _of_constant(value: Value, are_weights: bool) -> float:
    """The largest of its first elements, or for weights their root mean square."""
    value = packed_form(value)
    if value.buffer is None or value.opaque or value.sparsity or value.dtype.numpy is None:
        return 1 / math.sqrt(max((1, *usual_shape(value)[-1:]))) if are_weights else 1
    count = min(_SAMPLE, value.size or 0) * value.dtype.numpy.itemsize
    numbers = value.buffer.read(0, count).view(value.dtype.numpy).astype(np.float64)
    if value.is_quantized and value.quantization and value.quantization.scale.size:
        numbers *= value.quantization.scale.mean()
    if are_weights and numbers.size:
        return math.sqrt(np.square(numbers).mean())
    return largest_finite(numbers)
