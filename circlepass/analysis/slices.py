"""One reading of SPLIT, SPLIT_V, UNPACK, SLICE and STRIDED_SLICE: a range along one axis."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import data_position


@dataclass(frozen=True)
class Cut:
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


def read_cut(value: Value) -> Cut | None:
    node = value.made_by("SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "UNPACK")
    if node is None:
        return None
    source = node.inputs[data_position(node.op)]
    if not source.shape or value.shape is None:
        return None
    if node.op == "UNPACK":
        index = node.outputs.index(value)
        return Cut(source, node.option("axis") % len(source.shape), index, index + 1)
    if value.rank != source.rank:
        return None
    pairs = list(zip(source.shape, value.shape, strict=True))
    cut_axes = [axis for axis, (whole, part) in enumerate(pairs) if whole != part]
    if len(cut_axes) != 1 or DYNAMIC in pairs[cut_axes[0]]:
        return None
    axis = cut_axes[0]
    start = _start(node, value, axis, pairs[axis][0])
    return None if start is None else Cut(source, axis, start, start + pairs[axis][1])


def _start(node: Node, value: Value, axis: int, length: int) -> int | None:
    if node.op in ("SPLIT", "SPLIT_V"):
        earlier = node.outputs[: node.outputs.index(value)]
        sizes = [each.shape[axis] if each.shape else DYNAMIC for each in earlier]
        return None if DYNAMIC in sizes else sum(sizes)
    begins = node.inputs[1].ints
    if begins is None or len(begins) != value.rank or value.static_shape is None:
        return None
    if node.op == "SLICE":
        return begins[axis]
    changes_axes = any(node.option(f"{m}_mask") for m in ("ellipsis", "new_axis", "shrink_axis"))
    if changes_axes or set(node.inputs[3].ints or ()) != {1}:
        return None
    is_open = node.option("begin_mask") >> axis & 1
    return 0 if is_open else slice(begins[axis], None).indices(length)[0]
