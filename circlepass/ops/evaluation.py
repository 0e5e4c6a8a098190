"""Operators evaluated in numpy as the runtime evaluates them, and the checks that this takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circlepass.ir import ACTIVATION, DYNAMIC, Activation, Array, Node, Shape
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops.entry import entry_of
from circlepass.ops.shapes import ShapeError, infer

CLAMPS = {
    Activation.RELU: (0.0, float("inf")),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
"""The fused activations that every kernel honours. Some ignore the others without a word."""


class Undefined(Exception):
    """The runtime would fail on these operands, or runtimes would disagree."""


def expect(condition: object) -> None:
    if not condition:
        raise Undefined


def evaluate(node: Node, operands: Sequence[Array | None]) -> list[Array] | None:
    """The node's results, or None where they are not certain or past the limit on size.

    An absent input is None, and a quantized one its stored integers.
    """
    if (kernel := entry_of(node.op).evaluate) is None:
        return None
    try:
        expect(_has_modest_results(node))
        # The kernels take float64 for the exact reference. Runtimes only move and convert it.
        is_wide = any(each is not None and each.dtype == np.float64 for each in operands)
        expect(not is_wide or entry_of(node.op).is_movement or node.op == "CAST")
        with np.errstate(all="ignore"):
            found = kernel(node, *operands)
        results = [np.asarray(each) for each in (found if isinstance(found, list) else [found])]
        expect([each.shape for each in results] == [value.shape for value in node.outputs])
    except (Undefined, ShapeError, ValueError, IndexError, TypeError, ArithmeticError):
        return None  # All but the first mean operands or options that do not fit the operator.
    return results


def _has_modest_results(node: Node) -> bool:
    """Judged by inference, before anything is allocated: a file can declare any shape."""
    types = infer(node)
    if types is None:
        return False
    total = 0
    for (_, shape), value in zip(types, node.outputs, strict=True):
        if shape is None or DYNAMIC in shape or value.dtype.numpy is None:
            return False
        total += math.prod(shape) * value.dtype.numpy.itemsize
    return total <= MAX_FOLDED_BYTES


def finished(node: Node, result: Array) -> Array:
    """A computed result after the fused activation.

    Some kernels clamp an infinity to the largest float and others keep it, so none is accepted.
    """
    expect(result.dtype.kind != "f" or np.isfinite(result).all())
    if not node.activation:
        return result
    expect(node.activation in CLAMPS)
    low, high = CLAMPS[Activation(node.activation)]
    result = np.maximum(result, result.dtype.type(low))
    return np.asarray(result if high == math.inf else np.minimum(result, result.dtype.type(high)))


def compute(op: str, options: Mapping[str, Any], *operands: Array) -> Array:
    """Apply one of ELEMENTWISE, then its fused activation, which is none or one of CLAMPS."""
    entry = entry_of(op)
    assert entry.function is not None
    with np.errstate(all="ignore"):
        result = entry.function(*operands, *[options.get(name, 0) for name in entry.parameters])
    if options.get(ACTIVATION):
        result = np.clip(result, *CLAMPS[options[ACTIVATION]])
    return np.asarray(result)


def result_shape(node: Node) -> Shape:
    return node.output.dims


def is_integer(*operands: Array) -> bool:
    """Whether they are integers rather than floats. Other types have no plain arithmetic."""
    (dtype,) = {each.dtype for each in operands}
    expect(dtype in (np.float32, np.float64, np.int32, np.int64))
    return bool(dtype.kind == "i")


def expect_no_overflow(estimate: Array, like: Array) -> None:
    expect((np.abs(estimate) < np.iinfo(like.dtype).max + 1).all())
