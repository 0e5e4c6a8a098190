"""Writes the operators that only change a shape, turn matrices, or cut margins off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from circlepass.analysis.failure import require
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import VIEWS, Builder
from circlepass.rewrite.patch import Patch

INEXPRESSIBLE = "RESHAPE cannot express this shape: it is empty or too dynamic"
JOINED_AT_ONCE = 8
"""Every runtime joins this many tensors."""


def reshaped(op: Builder, value: Value, shape: Shape | None) -> Value:
    """`value` in `shape`, by a RESHAPE unless it has that. A patch gets no view of a view."""
    while value.shape != shape and isinstance(op, Patch) and (view := value.made_by(*VIEWS)):
        if not view.inputs[0].size or view.inputs[0].quantization != value.quantization:
            break
        if op.keeps_shared_views and len(value.users) > 1 and (value.rank or 0) <= 4:
            break
        op.keep(value)
        op.boundary.discard(value)  # A pattern may have ended there.
        op.stop_at(*view.inputs)
        value = view.inputs[0]
    if value.shape == shape:
        return value
    require(can_reshape_to(shape), INEXPRESSIBLE)
    return op.RESHAPE(value, shape)


def stand_in(op: Builder, source: Value, like: Value) -> Value | None:
    """A RESHAPE of `source` that can stand for `like`, even if it changes nothing."""
    if not can_reshape_to(like.shape):
        return None
    result = op.RESHAPE(source, like.shape, like=like)
    result.shape = like.shape
    return result


def reshaped_as(op: Builder, source: Value, reshape: Node) -> Value:
    """`reshape` on `source`, with the same target, be that computed or constant."""
    old = reshape.output
    result = op.node("RESHAPE", [source, *reshape.inputs[1:]], reshape.options, [old]).output
    result.shape = old.shape
    return result


def can_stand_for(source: Value, old: Value) -> bool:
    """A graph output needs an operator of its own."""
    return not old.is_visible or (source.producer is not None and not source.is_visible)


def passed_on(op: Builder, source: Value, old: Value) -> Value:
    """`source` in the place of its equal `old`: by a RESHAPE where there has to be an operator."""
    return source if can_stand_for(source, old) else stand_in(op, source, old) or source


def matrices_transposed(op: Builder, value: Value) -> Value:
    """`value` with its last two axes swapped."""
    rank = value.rank or 0
    return op.TRANSPOSE(value, [*range(rank - 2), rank - 1, rank - 2])


def cropped(op: Builder, value: Value, bounds: Mapping[int, tuple[int, int]]) -> Value:
    """`value[start:stop]` along some axes, at any size. A stop of 0 is the end of its axis."""
    starts, stops = zip(*(bounds.get(axis, (0, 0)) for axis in range(value.rank or 0)), strict=True)
    if not any((*starts, *stops)):
        return value
    begin, end = (sum(1 << n for n, at in enumerate(each) if not at) for each in (starts, stops))
    return op.STRIDED_SLICE(value, starts, stops, [1] * len(starts), begin_mask=begin, end_mask=end)


def sliced(op: Patch, value: Value, axis: int, start: int, count: int) -> Value:
    """`count` rows of `value` along `axis`, from `start` on."""
    sizes = [count if place == axis else size for place, size in enumerate(value.dims)]
    # LiteRT's SLICE holds to the shape that the file declares, even after an input is resized.
    # Where that is dynamic, it stops the GPU accelerator.
    if DYNAMIC in sizes:
        return cropped(op, value, {axis: (start, start + count)})
    begin = [start if place == axis else 0 for place in range(len(sizes))]
    return op.SLICE(value, begin, sizes)


def joined(op: Builder, parts: Sequence[Value], axis: int) -> Value:
    """The concatenation of any number of `parts`, as a tree."""
    while len(parts) > 1:
        groups = [parts[n : n + JOINED_AT_ONCE] for n in range(0, len(parts), JOINED_AT_ONCE)]
        parts = [op.CONCATENATION(*each, axis=axis) if each[1:] else each[0] for each in groups]
    return parts[0]
