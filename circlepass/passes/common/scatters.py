"""Builds scatters from comparisons and reductions, which every runtime has."""

from __future__ import annotations

import numpy as np

from circlepass.ir import DYNAMIC, DType, Value
from circlepass.ops import Builder
from circlepass.passes.common.views import cropped
from circlepass.rewrite import require


def flat_places(op: Builder, indices: Value, sizes: tuple[int | Value, ...]) -> Value:
    """The row that each list of int32 `indices` names, as a column. It indexes axes of `sizes`."""
    fixed = [each for each in sizes[1:] if isinstance(each, int)]
    if (numbers := indices.const) is not None and len(fixed) == len(sizes) - 1:
        strides = np.cumprod([1, *fixed[::-1]])[::-1, None]
        return op.constant(numbers.reshape(-1, len(sizes)) @ strides, DType.INT32)
    count = DYNAMIC if indices.size is None else indices.size // len(sizes)
    lists = op.RESHAPE(indices, [count, len(sizes)])
    if len(sizes) == 1:
        return lists
    places = cropped(op, lists, {1: (0, 1)})
    for axis, size in enumerate(sizes[1:], 1):
        places = op.ADD(op.MUL(places, size), cropped(op, lists, {1: (axis, axis + 1)}))
    return places


def hits(op: Builder, places: Value, rows: int) -> Value:
    """Whether each of `places` names each row, in the shape [1, places, rows, 1]."""
    count = require(places.size, "the number of indices is dynamic", places)
    every = np.arange(rows, dtype=np.int32).reshape(1, 1, rows, 1)
    if (numbers := places.const) is not None:
        return op.constant(numbers.reshape(1, count, 1, 1) == every)
    return op.EQUAL(op.TILE(op.RESHAPE(places, [1, count, 1, 1]), [1, 1, rows, 1]), every)
