"""The TensorScatter operators. Repeated indices count as in TensorFlow's kernels for the CPU."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.ir import DType, Value
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.scatters import flat_places, hits
from circlepass.passes.convert.flex.forms import INTEGERS
from circlepass.passes.convert.flex.sizes import (
    Size,
    as_int32,
    cast,
    listed,
    reshaped,
    shape_of,
    sizes_of,
)
from circlepass.rewrite import Patch, require

_EXACT_IN_FLOAT16 = 2048
_MOST_PAIRS = 1 << 20
_MOST_ROWS = 1 << 14
"""Within these, each index is compared with each row. The builtin that does without makes its
result a dynamic tensor, which keeps delegates from the model."""


def _checked(op: Patch, x: Value, indices: Value, updates: Value) -> Value:
    """The indices as int32. TensorFlow fails on any that is out of range."""
    require(len(shape_of(indices)) > 1, "the indices are below rank 2", indices)
    require(indices.dtype in INTEGERS, "the indices are not int32 or int64", indices)
    *outer, depth = indices.dims
    require(0 < depth <= len(shape_of(x)), "the length of an index is not known", indices)
    require(updates.rank == len(outer) + len(x.dims) - depth, "the updates do not fit", updates)
    require(0 not in (*x.dims, *indices.dims), "an operand is empty")
    if indices.is_const or indices.dtype is DType.INT32:
        return as_int32(op, indices)
    return cast(op, indices, DType.INT32)


def _as_rows(op: Patch, x: Value, indices: Value, updates: Value) -> tuple[Value, Value, Value]:
    """`x` and the updates as matrices, and between them the row for each update."""
    indices, sizes = _checked(op, x, indices, updates), sizes_of(op, x)
    depth = indices.dims[-1]
    places = flat_places(op, indices, tuple(sizes[:depth]))
    rows = reshaped(op, x, sizes[:depth], sizes[depth:])
    news = reshaped(op, updates, sizes_of(op, indices)[:-1], sizes[depth:])
    return rows, viewed(op, places, places.dims[:1]), news


def _in_shape(op: Patch, rows: Value, x: Value) -> Value:
    return op.RESHAPE(rows, listed(op, sizes_of(op, x)), like=x)


def summed(builtin: str) -> Callable[[Patch, Value, Value, Value], Value]:
    def lower(op: Patch, x: Value, indices: Value, updates: Value) -> Value:
        indices = _checked(op, x, indices, updates)
        return op.call(
            builtin, x, op.SCATTER_ND(indices, updates, listed(op, sizes_of(op, x)), like=x)
        )

    return lower


def extreme(builtin: str) -> Callable[[Patch, Value, Value, Value], Value]:
    def lower(op: Patch, x: Value, indices: Value, updates: Value) -> Value:
        rows, places, news = _as_rows(op, x, indices, updates)
        count = sizes_of(op, rows)[0]
        found = op.call(f"UNSORTED_SEGMENT_{builtin[:3]}", news, places, count, like=rows)
        result = op.call(builtin, rows, found)
        if x.dtype.is_float:  # A row without updates gets the last finite number, not an infinity.
            limit = np.finfo(np.float32).max * (-1 if builtin == "MAXIMUM" else 1)
            result = op.SELECT_V2(op.EQUAL(found, limit), rows, result)
        return _in_shape(op, result, x)

    return lower


def update(op: Patch, x: Value, indices: Value, updates: Value) -> Value:
    """Each row is copied from `x`, or from the last update that names it."""
    rows, places, news = _as_rows(op, x, indices, updates)
    count, added = sizes_of(op, rows)[0], sizes_of(op, news)[0]
    sources = _sources(op, places, count, added)
    return _in_shape(op, op.GATHER(op.CONCATENATION(rows, news, axis=0), sources), x)


def _sources(op: Patch, places: Value, count: Size, added: Size) -> Value:
    """For each of `count` rows its own number, or `count` plus the number of its last update."""
    if isinstance(count, Value) or isinstance(added, Value):
        return _by_segments(op, places, count, op.ADD(count, added))
    own = np.arange(min(count, _MOST_ROWS), dtype=np.int32)
    if count > _MOST_ROWS or added > _EXACT_IN_FLOAT16 or count * added > _MOST_PAIRS:
        return _by_segments(op, places, count, count + added)
    if (named := places.ints) is not None:
        require(min(named) >= 0 and max(named) < count, "an index is out of range", places)
        np.maximum.at(own, [*named], np.arange(count, count + added, dtype=np.int32))
        return op.constant(own)
    numbers = np.arange(1, added + 1, dtype=np.float32).reshape(1, added, 1, 1)
    marked = op.MUL(cast(op, hits(op, places, count), DType.FLOAT32), numbers)
    last = cast(op, op.RESHAPE(op.REDUCE_MAX(marked, [1], keep_dims=True), [count]), DType.INT32)
    return op.MAXIMUM(op.ADD(last, op.MUL(op.MINIMUM(last, 1), count - 1)), own)


def _by_segments(op: Patch, places: Value, count: Size, end: Size) -> Value:
    own = op.RANGE(0, count, 1)
    return op.MAXIMUM(
        op.UNSORTED_SEGMENT_MAX(op.RANGE(count, end, 1), places, count, like=own), own
    )
