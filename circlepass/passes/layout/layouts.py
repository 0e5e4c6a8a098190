"""Another shape or order of axes for some operators to work in, and the way there and back."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from circlepass.analysis.axes import (
    by_axis,
    inverse,
    joined,
    keeps_order,
    origins,
    permutation,
    permuted,
)
from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Shape, Value
from circlepass.ops import Builder, Loop, loops_of, padded, reshape_target
from circlepass.passes.common.views import reshaped_as


def stored(value: Value) -> Value | None:
    """The constant that `value` is, or is dequantized from."""
    node = value.made_by("DEQUANTIZE")
    held = node.inputs[0] if node else value
    return held if held.buffer is not None else None


def _padded(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it, without the leading 1s that exceed `rank`."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return padded(shape, rank)


class Transposed:
    """The axes take another order. A mover is an operator that leads from one layout to another."""

    def __init__(self, axes: Shape) -> None:
        self.axes, self.old_rank = axes, len(axes)
        self.origins: tuple[int | None, ...] | None = axes
        """Where axes stay whole: the one that each was before, or None for a new one of size 1."""

    def shape_of(self, value: Value) -> Shape | None:
        """The shape of `value` in this layout, if it has one."""
        shape, rank = value.shape, self.old_rank
        if shape is None or len(shape) > rank:
            return None
        if len(shape) < rank and value.size != 1 and not stored(value):
            return None
        return permuted(_padded(shape, rank), self.axes)

    def is_unchanged(self, value: Value) -> bool:
        """Whether an operator in this layout can read `value` as it is."""
        shape = _padded(value.dims, self.old_rank)
        return all(size == 1 or self.axes[axis] == axis for axis, size in enumerate(shape))

    def is_equivalent(self, value: Value, other: Value, link: Node) -> bool:
        """Whether `other`, which `link` joins to `value` either way, is `value` in this layout."""
        if link.op == "TRANSPOSE":
            return permutation(link) == (self.axes if link.output is other else inverse(self.axes))
        shape = self.shape_of(value)
        return not self.copied(value) and can_reshape_to(shape) and shape == other.shape

    def keeps_last_axis(self, value: Value) -> bool:
        return self.axes[-1] == self.old_rank - 1

    def can_move(self, value: Value) -> bool:
        """Whether a new mover can take `value` into this layout and out of it."""
        return value.rank == self.old_rank

    def merges_with(self, node: Node) -> bool:
        """Whether `node` is a mover that one more can be merged into."""
        return len(permutation(node) or ()) == self.old_rank

    def copied(self, value: Value) -> int:
        """About how many elements a mover has to rearrange for `value`."""
        shape = _padded(value.dims, self.old_rank)
        return 0 if keeps_order(shape, self.axes) else abs(math.prod(shape))

    def constant(self, value: Value) -> Value:
        array = np.asarray(value.array)
        moved = array.reshape(_padded(array.shape, self.old_rank)).transpose(self.axes)
        return Value.constant(moved, quantization=value.quantization)

    def enter(self, op: Builder, value: Value, mover: Node | None = None) -> Value:
        """`value` in this layout, from the input of the `mover` that computes it, if given."""
        if mover and (first := permutation(mover)):
            return op.TRANSPOSE(mover.inputs[0], permuted(first, self.axes))
        if mover:
            return op.RESHAPE(mover.inputs[0], self.shape_of(value))
        return op.TRANSPOSE(value, self.axes)

    def leave(self, op: Builder, moved: Value, value: Value, mover: Node | None = None) -> Value:
        """`value` from its equivalent `moved`, or what `mover` makes of it, if given."""
        if mover and (then := permutation(mover)):
            return op.TRANSPOSE(moved, permuted(inverse(self.axes), then), like=mover.output)
        return op.TRANSPOSE(moved, inverse(self.axes), like=value)


class Reshaped:
    """What has the shape of `inner` takes that of `outer`. Broadcast operands follow suit."""

    def __init__(self, reshape: Node, inner: Value, outer: Value) -> None:
        self._symbols = Symbols()
        self._sizes(reshape.inputs[0])
        self._old, self._new = self._sizes(inner), self._sizes(outer)
        self.old_rank, self.origins = len(self._old), origins(self._old, self._new)
        self._known: dict[Shape, Shape | None] = {}

    def _sizes(self, value: Value) -> Shape:
        return self._symbols.shape(value) or ()

    def _moved(self, value: Value) -> Shape | None:
        sizes = self._sizes(value)
        if sizes not in self._known:
            self._known[sizes] = self._regrouped(_padded(sizes, len(self._old)))
        return None if value.shape is None else self._known[sizes]

    def _regrouped(self, sizes: Shape) -> Shape | None:
        if self.origins is not None and len(sizes) == len(self._old) and 0 not in sizes:
            moved = tuple(1 if axis is None else sizes[axis] for axis in self.origins)
            return moved if math.prod(moved) == math.prod(sizes) else None
        pairs = list(zip(self._old, loops_of(sizes), strict=False))
        if len(sizes) > len(pairs) or any(loop.size not in (1, n) or not n for n, loop in pairs):
            return None
        reads = joined(Loop(n, loop.stride if loop.size > 1 else 0) for n, loop in pairs)
        axes = by_axis(reads, self._new)
        if axes is None or any(len(loops) > 1 for loops in axes):
            return None
        return tuple(loops[0].size if loops and loops[0].stride else 1 for loops in axes)

    def shape_of(self, value: Value) -> Shape | None:
        sizes = self._moved(value)
        return None if sizes is None else plain_shape(sizes)

    def is_unchanged(self, value: Value) -> bool:
        old, new = self._sizes(value), self._moved(value)
        is_broadcast = new != self._new or stored(value) is not None
        return old == new or (is_broadcast and padded(old, len(self._new)) == new)

    def is_equivalent(self, value: Value, other: Value, link: Node) -> bool:
        is_view = link.op == "RESHAPE" and other.shape is not None
        return is_view and self._sizes(other) == self._moved(value)

    def keeps_last_axis(self, value: Value) -> bool:
        return self._sizes(value)[-1:] == (self._moved(value) or ())[-1:]

    def can_move(self, value: Value) -> bool:
        return can_reshape_to(value.shape) and can_reshape_to(self.shape_of(value))

    def merges_with(self, node: Node) -> bool:
        return node.op == "RESHAPE" and 0 not in (reshape_target(node) or ())

    def copied(self, value: Value) -> int:
        return 0

    def constant(self, value: Value) -> Value:
        return Value(value.dtype, self.shape_of(value), None, value.quantization, value.buffer)

    def enter(self, op: Builder, value: Value, mover: Node | None = None) -> Value:
        return op.RESHAPE(mover.inputs[0] if mover else value, self.shape_of(value))

    def leave(self, op: Builder, moved: Value, value: Value, mover: Node | None = None) -> Value:
        if mover:
            return reshaped_as(op, moved, mover)
        return op.RESHAPE(moved, value.shape, like=value)


NewLayout: TypeAlias = Transposed | Reshaped
"""Both kinds of layout have the same methods."""
