"""One reading of the operators that take a block out of a tensor, whatever shape they give it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from circlepass.analysis.failure import require
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import AxisCut, axis_cuts, data, worked_axes

_CUTS = ("GATHER", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "UNPACK")
_COMPUTED = "its sizes or axes are computed"
_LONGEST = 2**31 - 1
"""This stands in for a dynamic size."""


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
        """The length of the whole axis."""
        return self.source.dims[self.axis]

    def avoids(self, other: Cut) -> bool:
        return self.axis == other.axis and (self.stop <= other.start or other.stop <= self.start)


def read_block(value: Value) -> Block | None:
    if (node := value.made_by(*_CUTS)) is None:
        return None
    source = data(node)
    if source.shape is None or (cuts := _cuts(node, value)) is None:
        return None
    begin, size = [], []
    for length, each in zip(source.shape, cuts.values(), strict=True):
        taken = range(_LONGEST if length == DYNAMIC else length)[each.cut or slice(0)]
        if not taken or taken.step != 1 or (length == DYNAMIC and len(taken) != _LONGEST):
            return None
        begin.append(taken.start)
        size.append(DYNAMIC if length == DYNAMIC else len(taken))
    is_as_declared = value.size in (None, math.prod(size))
    return Block(source, tuple(begin), tuple(size)) if is_as_declared else None


def read_cut(value: Value) -> Cut | None:
    if block := read_block(value):
        match [n for n, whole in enumerate(block.source.dims) if whole != block.size[n]]:
            case [axis]:
                start = block.begin[axis]
                return Cut(block.source, axis, start, start + block.size[axis])
    return None


def kept_ranges(node: Node, result: Value) -> dict[int, range]:
    """What a slice, a split or a REVERSE_V2 keeps along each axis that it does not leave alone."""
    source, kept = data(node), {}
    for axis, each in require(_cuts(node, result), _COMPUTED).items():
        if not each.keeps_all(size := source.dims[axis]):
            require(size != DYNAMIC, "it cuts a dynamic axis", source)
            kept[axis] = range(size)[require(each.cut, _COMPUTED)]
    return kept


def _cuts(node: Node, value: Value) -> dict[int, AxisCut] | None:
    """What `value` gets of each axis of the source. None if the graph computes the axes."""
    if node.op in ("SLICE", "STRIDED_SLICE"):
        cuts = axis_cuts(node)
        return None if cuts is None else {each.axis: each for each in cuts if each.axis is not None}
    rank = data(node).rank or 0
    axes = [node.option("axis") % rank] if rank and node.op == "GATHER" else worked_axes(node)
    if axes is None:
        return None
    pieces = {axis: _piece(node, value, axis) for axis in axes}
    return {axis: AxisCut(axis, pieces.get(axis, slice(None)), DYNAMIC) for axis in range(rank)}


def _piece(node: Node, value: Value, axis: int) -> slice | None:
    """What `value` gets of an axis that the operator works along, if that is known."""
    place = node.outputs.index(value)
    if node.op == "REVERSE_V2":
        return slice(None, None, -1)
    if node.op == "UNPACK":
        return slice(place, place + 1)
    if node.op == "GATHER":
        indices = node.inputs[1].ints or (-1,)
        run = slice(indices[0], indices[0] + len(indices))
        is_run = run.start >= 0 and indices == tuple(range(run.start, run.stop))
        return run if is_run and not node.option("batch_dims") else None
    sizes = [each.shape[axis] if each.shape else DYNAMIC for each in node.outputs[: place + 1]]
    return None if DYNAMIC in sizes else slice(sum(sizes[:-1]), sum(sizes))
