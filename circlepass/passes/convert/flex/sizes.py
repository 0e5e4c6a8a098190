"""Sizes that are numbers where they are fixed, and are computed in the graph where not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from circlepass.ir import DYNAMIC, DType, Shape, Value
from circlepass.ops import Builder
from circlepass.rewrite import MatchFailure

Size: TypeAlias = int | Value
"""A Value is an int32 scalar."""


def shape_of(x: Value) -> Shape:
    if x.shape is None:
        raise MatchFailure("the rank of this value is not known", x)
    return x.shape


def one_integer(value: Value, what: str) -> int:
    if value.ints is None or len(value.ints) != 1:
        raise MatchFailure(f"the {what} is not a constant", value)
    return value.ints[0]


def cast(op: Builder, x: Value, dtype: DType) -> Value:
    return op.CAST(x, like=Value(dtype, x.shape))


def as_int32(op: Builder, x: Value) -> Value:
    """Narrow to int32. A larger number stands for "to the end", and becomes the largest."""
    if x.dtype is not DType.INT64:
        return x
    most = np.iinfo(np.int32).max
    if x.array is not None:
        return op.constant(x.array.clip(-most, most), DType.INT32)
    return cast(op, op.MAXIMUM(op.MINIMUM(x, most), -most), DType.INT32)


def sizes_of(op: Builder, x: Value) -> list[Size]:
    measured = op.SHAPE(x, out_type=DType.INT32)
    return [op.GATHER(measured, axis) if n == DYNAMIC else n for axis, n in enumerate(shape_of(x))]


def product(op: Builder, sizes: Sequence[Size]) -> Size:
    fixed = math.prod(each for each in sizes if isinstance(each, int))
    computed = [each for each in sizes if isinstance(each, Value)]
    if not computed:
        return fixed
    total = reduce(op.MUL, computed)
    return total if fixed == 1 else op.MUL(total, fixed)


def listed(op: Builder, sizes: Sequence[Size]) -> Value:
    fixed = [each for each in sizes if isinstance(each, int)]
    if len(fixed) == len(sizes):
        return op.constant(fixed)
    return op.PACK(*sizes, values_count=len(sizes))


def reshaped(op: Builder, x: Value, *groups: Sequence[Size]) -> Value:
    """Reshape to an axis for each group, whose length is the product of its sizes."""
    sizes = [product(op, group) for group in groups]
    if sum(isinstance(each, Value) for each in sizes) == 1 and 0 not in sizes:
        sizes = [DYNAMIC if isinstance(each, Value) else each for each in sizes]
    return op.RESHAPE(x, listed(op, sizes))


def apart(sizes: Sequence[Size]) -> list[list[Size]]:
    """Put each size into a group of its own."""
    return [[each] for each in sizes]
