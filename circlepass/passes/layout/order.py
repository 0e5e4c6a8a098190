"""The order in which RESHAPEs and TRANSPOSEs leave the elements of their first input."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from circlepass.ir import Shape


class Loop(NamedTuple):
    size: int
    stride: int


Order: TypeAlias = list[Loop]
"""Nested loops over the input, outermost first. With one loop or none, nothing has moved."""


def loops_of(shape: Shape) -> Order:
    """One loop for each axis, those of size 1 included."""
    return [Loop(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


def joined(loops: Iterable[Loop]) -> Order:
    """The same order in the fewest loops."""
    order: Order = []
    for size, stride in loops:
        if order and size > 1 and order[-1].stride == size * stride:
            order[-1] = Loop(order[-1].size * size, stride)
        elif size > 1:
            order.append(Loop(size, stride))
    return order


def by_axis(order: Order, shape: Shape) -> list[Order] | None:
    """The loops that make up each axis of `shape`. None if an axis ends between two strides."""
    pending, axes = order[::-1], []
    for wanted in shape:
        loops: Order = []
        while wanted > 1 and pending:
            size, stride = pending.pop()
            if wanted % size:
                if size % wanted:
                    return None
                pending.append(Loop(size // wanted, stride))
                size, stride = wanted, stride * (size // wanted)
            loops.append(Loop(size, stride))
            wanted //= size
        if wanted != 1:
            return None
        axes.append(loops)
    return None if pending else axes


def transposed(order: Order, shape: Shape, permutation: Shape) -> Order | None:
    axes = by_axis(order, shape)
    return None if axes is None else joined(loop for axis in permutation for loop in axes[axis])
