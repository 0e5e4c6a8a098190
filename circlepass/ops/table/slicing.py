"""Operators that cut parts out of a tensor."""

from collections.abc import Callable

import numpy as np

from circlepass.ir import DYNAMIC, Array, Node, Shape
from circlepass.ops.entry import entry, entry_of
from circlepass.ops.evaluation import expect, result_shape
from circlepass.ops.indexing_map import Axes, AxisCut, IndexingMap
from circlepass.ops.partial import Partial, Tracer, partial_ints
from circlepass.ops.shapes import agreed, dims, normal_axis, unknown, with_size
from circlepass.ops.table.movement import Movement, named_axis


def axis_cuts(node: Node) -> list[AxisCut] | None:
    """A SLICE or STRIDED_SLICE has a cut for each axis of its input and each new one, in order."""
    kind = entry_of(node.op)
    bounds = [each for each in map(partial_ints, node.inputs[1:]) if each is not None]
    is_known = node.inputs[0].shape is not None and len(bounds) == len(node.inputs) - 1
    return kind.cuts(node, *bounds) if isinstance(kind, Slicing) and is_known else None


class Slicing(Movement):
    cuts: Callable[..., list[AxisCut]]
    """It takes the node and the elements of its other inputs."""

    def shape(self, node: Node) -> Shape:
        if (cuts := axis_cuts(node)) is None:
            return unknown(node.inputs[0].rank if node.op == "SLICE" else None)
        return tuple(each.length for each in cuts if not each.is_dropped)

    def evaluate(self, node: Node, x: Array, *bounds: Array) -> Array:
        cuts = self.cuts(node, *(each.tolist() for each in bounds))
        expect(all(each.cut for each in cuts))
        kept: Array = x[tuple(each.cut for each in cuts if each.axis is not None)]
        return kept.reshape(result_shape(node))

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        bounds = [tracer.known(value) for value in node.inputs[1:]]
        if node.inputs[0].rank != 1 or any(len(each or ()) != 1 for each in bounds):
            return None
        sizes, cuts = tracer.elements(node.inputs[0]), self.cuts(node, *bounds)
        return sizes[cuts[-1].cut] if sizes and cuts[-1].cut else None

    def indexing(self, node: Node) -> IndexingMap | None:
        if (cuts := axis_cuts(node)) is None:
            return None
        shape = dims(node.inputs[0])
        return [
            {0: each.axis} if each.axis is not None and each.keeps_all(shape[each.axis]) else each
            for each in cuts
            if not each.is_dropped
        ]


@entry("SLICE", axes=Axes(per_axis={1: 0, 2: 1}))
class Slice(Slicing):
    versions = """8@2.23 float16; 7@2.21 int4; 6@2.14 uint32; 5@2.5 rank>4; 4@2.4 int16;
    3@1.14 string; 2@1.14 int8; 1@1.14"""

    def cuts(self, node: Node, begins: Partial, sizes: Partial) -> list[AxisCut]:
        found = []
        for axis, each in enumerate(zip(dims(node.inputs[0]), begins, sizes, strict=True)):
            whole, begin, size = each
            cut, length = None, DYNAMIC if size is None or size < 0 else size
            if begin is not None and size is not None and begin >= 0 and size >= -1:
                cut = slice(begin, None if size < 0 else begin + size)
                length = whole - begin if size < 0 and whole != DYNAMIC else length
            found.append(AxisCut(axis, cut, length))
        return found


@entry("STRIDED_SLICE")
class StridedSlice(Slicing):
    versions = """8@2.14 offset; 7@2.14 uint32; 6@2.6 ellipsis_mask|new_axis_mask; 5@2.5 string;
    4@2.2 rank>4; 3@2.1 bool; 2@1.14 int8; 1@1.6"""

    def cuts(self, node: Node, begins: Partial, ends: Partial, strides: Partial) -> list[AxisCut]:
        def flag(mask: str, place: int) -> bool:
            return bool(node.option(f"{mask}_mask") >> place & 1)

        rest = [AxisCut(axis, slice(None), size) for axis, size in enumerate(dims(node.inputs[0]))]
        named = sum(not flag("ellipsis", p) and not flag("new_axis", p) for p in range(len(begins)))
        found, spare, is_sure = [], len(rest) - named, not node.option("offset")
        for place, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
            if flag("ellipsis", place):
                found += [rest.pop(0) for _ in range(spare)]
                is_sure &= spare > 0  # LiteRT lets it take one axis at least, TensorFlow none.
                continue
            if flag("new_axis", place):
                found.append(AxisCut(None, slice(None), 1))
                continue
            axis, _, size, _ = rest.pop(0)
            from_start, to_end = flag("begin", place), flag("end", place)
            if flag("shrink_axis", place):
                index = 0 if from_start else begin
                is_known = (stride or 0) > 0
                cut = slice(index, index + 1 or None) if index is not None and is_known else None
                found.append(AxisCut(axis, cut, 1, is_dropped=True))
                continue
            is_open = (begin is None and not from_start) or (end is None and not to_end)
            cut = slice(None if from_start else begin, None if to_end else end, stride)
            if is_open or stride is None or node.option("offset"):
                found.append(AxisCut(axis, None, DYNAMIC))
            else:
                found.append(AxisCut(axis, cut, size if size == DYNAMIC else len(range(size)[cut])))
        return [each if is_sure else each._replace(cut=None) for each in (*found, *rest)]


def _result_count(node: Node, option: str) -> int:
    return agreed(node.option(option), len(node.outputs) or DYNAMIC)


@entry("UNPACK", axes=Axes(option="axis"))
class Unpack(Movement):
    versions = """6@2.23 float8; 5@2.22 float16|bfloat16; 4@2.3 int16; 3@2.2 bool;
    2@1.14 int8|uint8; 1@1.11"""

    def shape(self, node: Node) -> list[Shape]:
        shape = list(dims(node.inputs[0]))
        agreed(shape.pop(normal_axis(node.option("axis"), len(shape))), node.option("num"))
        return [tuple(shape)] * _result_count(node, "num")

    def evaluate(self, node: Node, x: Array) -> list[Array]:
        return list(np.moveaxis(x, node.option("axis"), 0))

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        return tracer.elements(node.inputs[0]) if node.inputs[0].rank == 1 else None


@entry("SPLIT", data=1, axes=Axes(input=0))
class Split(Movement):
    versions = "5@2.23 float8; 4@2.3 int16; 3@1.14 int32; 2@1.14 int8; 1@1.5"

    def shape(self, node: Node) -> list[Shape]:
        shape, count = dims(node.inputs[1]), _result_count(node, "num_splits")
        axis = named_axis(node.inputs[0], len(shape))
        if axis is None:
            return [unknown(len(shape))] * count
        return [with_size(shape, axis, max(DYNAMIC, shape[axis] // count))] * count

    def evaluate(self, node: Node, axis: Array, x: Array) -> list[Array]:
        return np.split(x, len(node.outputs), axis.item())


@entry("SPLIT_V", "3@2.23 float8; 2@2.3 int8; 1@1.13.1", axes=Axes(input=2))
class UnevenSplit(Movement):
    def shape(self, node: Node) -> list[Shape]:
        shape, count = dims(node.inputs[0]), _result_count(node, "num_splits")
        axis, sizes = named_axis(node.inputs[2], len(shape)), node.inputs[1].ints
        if axis is None:
            return [unknown(len(shape))] * count
        if sizes is None:
            return [with_size(shape, axis, DYNAMIC)] * count
        rest = DYNAMIC if shape[axis] == DYNAMIC else shape[axis] - sum(n for n in sizes if n > 0)
        return [with_size(shape, axis, size if size >= 0 else rest) for size in sizes]

    def evaluate(self, node: Node, x: Array, _: Array, axis: Array) -> list[Array]:
        ends = np.cumsum([value.dims[axis.item()] for value in node.outputs])
        return np.split(x, ends[:-1], axis.item())
