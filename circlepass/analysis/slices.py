"""One reading of the operators that take a block out of a tensor, whatever shape they give it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import axis_cuts, data

_CUTS = ("GATHER", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "UNPACK")
_LONGEST = 2**31 - 1
"""Stands in for a dynamic size."""


@dataclass(frozen=True)
class Block:
    """Neighbouring elements of `source`, in their order. It is not empty, and spans each
    dynamic axis."""

    source: Value
    begin: Shape
    size: Shape


@dataclass(frozen=True)
class Cut:
    """A block that spans all axes but one."""

    source: Value
    axis: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        """Of the whole axis."""
        return (self.source.shape or ())[self.axis]

    def avoids(self, other: Cut) -> bool:
        return self.axis == other.axis and (self.stop <= other.start or other.stop <= self.start)


def read_block(value: Value) -> Block | None:
    if (node := value.made_by(*_CUTS)) is None:
        return None
    source = data(node)
    if source.shape is None or (slices := _slices(node, value, len(source.shape))) is None:
        return None
    begin, size = [], []
    for length, part in zip(source.shape, slices, strict=True):
        taken = range(_LONGEST if length == DYNAMIC else length)[part or slice(0)]
        if not taken or taken.step != 1 or (length == DYNAMIC and len(taken) != _LONGEST):
            return None
        begin.append(taken.start)
        size.append(DYNAMIC if length == DYNAMIC else len(taken))
    is_as_declared = value.size in (None, math.prod(size))
    return Block(source, tuple(begin), tuple(size)) if is_as_declared else None


def read_cut(value: Value) -> Cut | None:
    if block := read_block(value):
        match [n for n, whole in enumerate(block.source.shape or ()) if whole != block.size[n]]:
            case [axis]:
                start = block.begin[axis]
                return Cut(block.source, axis, start, start + block.size[axis])
    return None


def _slices(node: Node, value: Value, rank: int) -> list[slice | None] | None:
    """One for each axis of the source, and None where it is not known."""
    if node.op in ("SLICE", "STRIDED_SLICE"):
        cuts = axis_cuts(node)
        return None if cuts is None else [each.cut for each in cuts if each.axis is not None]
    axis, piece = _piece(node, value)
    return [piece if each == axis % rank else slice(None) for each in range(rank)]


def _piece(node: Node, value: Value) -> tuple[int, slice | None]:
    """The one axis that the operator cuts, and what `value` gets of it."""
    place = node.outputs.index(value)
    if node.op == "UNPACK":
        return node.option("axis"), slice(place, place + 1)
    if node.op == "GATHER":
        indices = node.inputs[1].ints or (-1,)
        run = slice(indices[0], indices[0] + len(indices))
        is_run = run.start >= 0 and indices == tuple(range(run.start, run.stop))
        return node.option("axis"), run if is_run and not node.option("batch_dims") else None
    axis = node.inputs[0 if node.op == "SPLIT" else 2].ints
    sizes = [v.shape[axis[0]] if axis and v.shape else DYNAMIC for v in node.outputs[: place + 1]]
    return (axis or (0,))[0], None if DYNAMIC in sizes else slice(sum(sizes[:-1]), sum(sizes))
