"""Follows the axes of one tensor through reshapes, transposes, reductions and broadcasts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from circlepass.ir import DYNAMIC, Node, Shape
from circlepass.ops import product

Axes: TypeAlias = tuple[int, ...]
Layout: TypeAlias = tuple[Axes, ...]
"""For each dimension of a value, the source's axes that it holds. One of size 1 holds none."""


def own_layout(source: Shape) -> Layout:
    return tuple(() if size == 1 else (axis,) for axis, size in enumerate(source))


def flat(layout: Sequence[Axes]) -> Axes:
    return tuple(axis for group in layout for axis in group)


def extent(axes: Axes, source: Shape) -> int:
    return product(source[axis] for axis in axes)


def padded(layout: Layout, rank: int) -> Layout:
    """As broadcasting sees it beside a value of that rank."""
    return ((),) * (rank - len(layout)) + layout


def lies_within(part: Layout, whole: Layout) -> bool:
    """Whether broadcasting puts each axis of `part` where `whole` has it."""
    rank = max(len(part), len(whole))
    pairs = zip(padded(part, rank), padded(whole, rank), strict=True)
    return all(not group or group == other for group, other in pairs)


def moved(node: Node, layout: Layout, source: Shape) -> Layout | None:
    """The layout after a view, a TRANSPOSE or a CAST. None if it cuts through an axis."""
    shape = node.output.shape
    if shape is None:
        return None
    if node.op == "CAST":
        return layout
    if node.op == "TRANSPOSE":
        order = node.inputs[1].ints
        return None if order is None else tuple(layout[dimension] for dimension in order)
    if node.op == "RESHAPE":
        return regrouped(flat(layout), shape, source)
    groups = [group for group in layout if group]
    if len(groups) != len(shape) - shape.count(1):
        return None
    return tuple(() if size == 1 else groups.pop(0) for size in shape)


def regrouped(axes: Axes, shape: Shape, source: Shape) -> Layout | None:
    """`axes`, in their order, as the dimensions of `shape`."""
    if DYNAMIC not in shape:
        layout = _leading(axes, shape, source)
        return layout if layout is not None and flat(layout) == axes else None
    if shape.count(DYNAMIC) > 1:
        return None
    split = shape.index(DYNAMIC)
    before = _leading(axes, shape[:split], source)
    if before is None:
        return None
    rest = axes[len(flat(before)) :]
    after = _leading(rest[::-1], shape[:split:-1], source)
    if after is None:
        return None
    middle = rest[: len(rest) - len(flat(after))]
    return (*before, middle, *(group[::-1] for group in after[::-1]))


def _leading(axes: Axes, sizes: Shape, source: Shape) -> Layout | None:
    """The first of `axes`, grouped into dimensions of `sizes`."""
    groups, start = [], 0
    for size in sizes:
        ends = range(start, len(axes) + 1)
        end = next((end for end in ends if extent(axes[start:end], source) == size), None)
        if end is None:
            return None
        groups.append(axes[start:end])
        start = end
    return tuple(groups)


def joined(operands: Sequence[Layout], shape: Shape, usual: Layout, source: Shape) -> Layout | None:
    """The layout of an elementwise result of that shape. None if unlike axes meet.

    A dimension that only a constant spans takes its axes from the `usual` layout.
    """
    rank = len(shape)
    if operands[0] == operands[-1] and len(operands[0]) == rank and len(operands) > 1:
        return operands[0]
    groups = []
    columns = zip(*(padded(layout, rank) for layout in operands), strict=True)
    for dimension, (size, column) in enumerate(zip(shape, columns, strict=True), -rank):
        group = max(column)
        if not group and size != 1 and -dimension <= len(usual):
            group = usual[dimension]
        if any(other and other != group for other in column) or extent(group, source) != size:
            return None
        groups.append(group)
    axes = flat(groups)
    return tuple(groups) if len(set(axes)) == len(axes) else None
