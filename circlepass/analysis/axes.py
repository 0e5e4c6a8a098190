"""Follows the axes of a tensor, the source, through views, TRANSPOSEs and broadcasts.

An axis is a loop over the source's elements, with a size and a stride. A TRANSPOSE reorders loops,
and a view cuts and joins them. Two questions are answered from that:

    in what order do the elements end up?       `order_after`
    which whole axes does each dimension hold?  `moved`
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

from circlepass.analysis.symbols import Symbols
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import VIEWS, Loop, loops_of, product

MOVERS = ("RESHAPE", "TRANSPOSE")

_Item = TypeVar("_Item")


Order: TypeAlias = list[Loop]
"""Nested loops over the source, outermost first. With one loop or none, nothing has moved."""
AxisList: TypeAlias = tuple[int, ...]
Layout: TypeAlias = tuple[AxisList, ...]
"""For each dimension of a value, the source's axes that it holds. One of size 1 holds none."""


def permutation(node: Node) -> AxisList | None:
    """Return the permutation of a TRANSPOSE, without negative entries."""
    axes = node.inputs[1].ints if node.op == "TRANSPOSE" else None
    return None if axes is None else tuple(axis % len(axes) for axis in axes)


def permuted(items: Sequence[_Item], axes: AxisList) -> tuple[_Item, ...]:
    """A shape or a permutation after a TRANSPOSE by `axes`."""
    return tuple(items[axis] for axis in axes)


def inverse(axes: AxisList) -> AxisList:
    return tuple(map(axes.index, range(len(axes))))


def keeps_order(shape: Shape, axes: AxisList) -> bool:
    """Whether the permutation `axes` moves only axes of size 1."""
    longer = [axis for axis in axes if shape[axis] != 1]
    return longer == sorted(longer)


def origins(old: Shape, new: Shape) -> tuple[int | None, ...] | None:
    """If only axes of size 1 come or go, return each new axis's old number, or None for those."""
    longer = [axis for axis, size in enumerate(old) if size != 1]
    if [old[axis] for axis in longer] != [size for size in new if size != 1]:
        return None
    return tuple(None if size == 1 else longer.pop(0) for size in new)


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


def order_after(moves: Sequence[Node], symbols: Symbols) -> Order | None:
    """The order in which a chain of views and TRANSPOSEs leaves the elements of its input."""
    first = symbols.shape(moves[0].inputs[0])
    if first is None or 0 in first:
        return None
    order = joined(loops_of(first))
    for node in moves:
        if node.op == "TRANSPOSE":
            shape, axes = symbols.shape(node.inputs[0]), permutation(node)
            groups = None if shape is None else by_axis(order, shape)
            if groups is None or axes is None:
                return None
            order = joined(flat(permuted(groups, axes)))
    return order


def own_layout(source: Shape) -> Layout:
    return tuple(() if size == 1 else (axis,) for axis, size in enumerate(source))


def flat(groups: Iterable[Iterable[_Item]]) -> tuple[_Item, ...]:
    return tuple(each for group in groups for each in group)


def extent(axes: AxisList, source: Shape) -> int:
    return product(permuted(source, axes))


def moved(node: Node, layout: Layout, source: Value) -> Layout | None:
    """The layout after a view, a TRANSPOSE or a CAST. None if it cuts through an axis."""
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None:
        return None
    if node.op == "TRANSPOSE":
        axes = permutation(node)
        return None if axes is None else permuted(layout, axes)
    if node.op not in VIEWS:
        return layout
    if node.op == "RESHAPE":
        return _regrouped(flat(layout), node.output, source)
    places = origins(before, after)
    return None if places is None else tuple(() if n is None else layout[n] for n in places)


def _regrouped(axes: AxisList, view: Value, source: Value) -> Layout | None:
    """`axes`, in their order, as the dimensions of `view`."""
    symbols, shape = Symbols(), view.dims
    sizes = symbols.shape(source) or ()
    if 0 in sizes or 0 in shape:
        return None
    if shape.count(DYNAMIC) > 1:
        shape = symbols.shape(view) or ()
    loops, rest = loops_of(sizes), extent(axes, sizes) // abs(math.prod(shape))
    groups = by_axis([*permuted(loops, axes)], tuple(rest if n == DYNAMIC else n for n in shape))
    if groups is None or not set(flat(groups)) <= set(loops):
        return None
    return tuple(tuple(map(loops.index, group)) for group in groups)


def _padded(layout: Layout, rank: int) -> Layout:
    """Pad `layout` as broadcasting does beside a value of that rank."""
    return ((),) * (rank - len(layout)) + layout


def lies_within(part: Layout, whole: Layout) -> bool:
    """Whether broadcasting puts each axis of `part` where `whole` has it."""
    rank = max(len(part), len(whole))
    pairs = zip(_padded(part, rank), _padded(whole, rank), strict=True)
    return all(not group or group == other for group, other in pairs)


def broadcast(
    operands: Sequence[Layout], shape: Shape, usual: Layout, source: Shape
) -> Layout | None:
    """The layout of an elementwise result of that shape. None if unlike axes meet.

    A dimension that only a constant spans takes its axes from the `usual` layout.
    """
    rank = len(shape)
    if operands[0] == operands[-1] and len(operands[0]) == rank and len(operands) > 1:
        return operands[0]
    groups = []
    columns = zip(*(_padded(layout, rank) for layout in operands), strict=True)
    for dimension, (size, column) in enumerate(zip(shape, columns, strict=True), -rank):
        group = max(column)
        if not group and size != 1 and -dimension <= len(usual):
            group = usual[dimension]
        if any(other and other != group for other in column) or extent(group, source) != size:
            return None
        groups.append(group)
    axes = flat(groups)
    return tuple(groups) if len(set(axes)) == len(axes) else None
