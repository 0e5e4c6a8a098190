"""Shape inference, and the arithmetic that the shape rules share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from circlepass.ir import DYNAMIC, DType, Node, Shape, Value
from circlepass.ops.entry import entry_of


class ShapeError(Exception):
    """An operator's inputs and options do not fit together."""


class UnknownRank(Exception):
    """A rule cannot tell even the rank of the result."""


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape | None


class Loop(NamedTuple):
    size: int
    stride: int


def infer(node: Node) -> list[TensorType] | None:
    """One type for each result, or None for an operator without a rule."""
    entry = entry_of(node.op)
    if entry.shape is None:
        return None
    if not all(node.inputs[: entry.required]):
        raise ShapeError(f"{node.kind} has too few inputs")
    try:
        dtype = entry.dtype(node)
        shapes: Sequence[Shape | None]
        try:
            found = entry.shape(node)
            shapes = found if isinstance(found, list) else [found]
        except UnknownRank:
            count = len(node.outputs) or node.option("num_splits") or node.option("num") or 1
            shapes = [None] * (len(dtype) if isinstance(dtype, list) else count)
    except (IndexError, TypeError, ValueError, ZeroDivisionError):
        raise ShapeError(f"the inputs or options of {node.kind} are malformed") from None
    if isinstance(dtype, list):
        return list(map(TensorType, dtype, shapes))
    return [TensorType(dtype, shape) for shape in shapes]


def dims(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownRank
    return value.shape


def unknown(rank: int | None) -> Shape:
    if rank is None:
        raise UnknownRank
    if rank > 64:
        raise ValueError(rank)
    return (DYNAMIC,) * rank


def product(sizes: Iterable[int]) -> int:
    sizes = tuple(sizes)
    return DYNAMIC if DYNAMIC in sizes else math.prod(sizes)


def loops_of(shape: Shape) -> list[Loop]:
    """One loop over the elements for each axis, those of size 1 included."""
    return [Loop(size, product(shape[axis + 1 :])) for axis, size in enumerate(shape)]


def padded(shape: Shape | None, rank: int = 4) -> Shape:
    """`shape` as broadcasting sees it at that rank."""
    return (1,) * (rank - len(shape or ())) + (shape or ())


def total(sizes: Iterable[int]) -> int:
    sizes = tuple(sizes)
    return DYNAMIC if DYNAMIC in sizes else sum(sizes)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def agreed(first: int, second: int) -> int:
    """The size of two dimensions that must be equal."""
    if first != second and DYNAMIC not in (first, second):
        raise ShapeError(f"the sizes {first} and {second} should be equal")
    return max(first, second)


def broadcast(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    merged = []
    for a, b in zip(padded(first, rank), padded(second, rank), strict=True):
        if a != b and a not in (1, DYNAMIC) and b not in (1, DYNAMIC):
            raise ShapeError(f"the shapes {list(first)} and {list(second)} do not broadcast")
        merged.append(b if a == 1 or (a == DYNAMIC and b != 1) else a)
    return tuple(merged)
