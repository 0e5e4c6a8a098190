"""Operators that rearrange, join or pad elements. They take arrays of any type."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

import numpy as np

from circlepass.ir import DYNAMIC, Array, Node, Shape, Value
from circlepass.ops.entry import Operator, entry
from circlepass.ops.evaluation import expect, result_shape
from circlepass.ops.indexing_map import Axes, IndexingMap, Regrouped, Sliding, Upsampled
from circlepass.ops.partial import Partial, Tracer, partial_ints, sizes_in
from circlepass.ops.shapes import (
    ShapeError,
    agreed,
    dims,
    loops_of,
    normal_axis,
    product,
    total,
    unknown,
    with_size,
)
from circlepass.ops.table.conversions import SameShape
from circlepass.ops.windows import Margin, Window


class Movement(Operator):
    is_movement = True


def named_axis(value: Value, rank: int) -> int | None:
    return None if value.ints is None else normal_axis(value.ints[0], rank)


class View(Movement):
    """The same elements in the same order, under another shape."""

    def evaluate(self, node: Node, x: Array, *_: Array) -> Array:
        return x.reshape(result_shape(node))

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        return tracer.elements(node.inputs[0])

    def indexing(self, node: Node) -> IndexingMap:
        before, after = loops_of(dims(node.inputs[0])), loops_of(dims(node.output))
        fixed = {axis: loop for axis, loop in enumerate(before) if DYNAMIC not in loop}
        return [Regrouped(tuple(n for n in fixed if fixed[n] == loop)) for loop in after]


def reshape_target(
    node: Node, elements: Callable[[Value], Partial | None] = partial_ints
) -> Partial | None:
    """What a RESHAPE asks for, in its second input or else in its options."""
    if node.input(1) and (node.inputs[1].rank in (1, None) or not node.option("new_shape")):
        return elements(node.inputs[1]) if node.inputs[1].rank else None
    target = tuple(node.option("new_shape") or ())
    return () if target == (0,) else target  # How the oldest files spell a scalar.


@entry("RESHAPE", "1@1.5", required=1)
class Reshape(View):
    def shape(self, node: Node) -> Shape:
        target, count = reshape_target(node), node.inputs[0].size
        if target is None:
            return unknown(None)
        if 0 in target and count != 0:
            # Circle's tools read 0 as "keep this dimension". For LiteRT it can only mean "empty".
            kept = dims(node.inputs[0]) if count else unknown(len(target))
            target = tuple(kept[axis] if size == 0 else size for axis, size in enumerate(target))
        open_axes = [axis for axis, size in enumerate(target) if size is None or size < 0]
        shape = tuple(DYNAMIC if size is None or size < 0 else size for size in target)
        rest = product(size for size in shape if size != DYNAMIC)
        if count is not None and len(open_axes) == 1 and rest:
            shape = with_size(shape, open_axes[0], count // rest)
        if count is not None and product(shape) not in (count, DYNAMIC):
            raise ShapeError(f"{count} elements do not make the shape {list(target)}")
        return shape


@entry("EXPAND_DIMS", "1@1.10", copies_sizes=True)
class ExpandDims(View):
    def shape(self, node: Node) -> Shape:
        shape = dims(node.inputs[0])
        axis = named_axis(node.inputs[1], len(shape) + 1)
        return unknown(len(shape) + 1) if axis is None else (*shape[:axis], 1, *shape[axis:])


@entry("SQUEEZE", "2@2.5 string; 1@1.6")
class Squeeze(View):
    def shape(self, node: Node) -> Shape:
        shape = dims(node.inputs[0])
        axes = {normal_axis(axis, len(shape)) for axis in node.option("squeeze_dims") or ()}
        if not axes:
            return unknown(None) if DYNAMIC in shape else tuple(size for size in shape if size != 1)
        for axis in axes:
            agreed(shape[axis], 1)
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@entry("TRANSPOSE", copies_sizes=True)
class Transpose(Movement):
    versions = """9@2.23 float16; 8@2.22 rank>6|bfloat16; 7@2.14.4 int4; 6@2.12 rank>5;
    5@2.4 int16; 4@2.3 rank>4; 3@1.15 bool; 2@1.14 int8; 1@1.6"""

    def shape(self, node: Node) -> Shape:
        shape, permutation = dims(node.inputs[0]), node.inputs[1].ints
        if permutation is None:
            return unknown(len(shape))
        axes = [normal_axis(axis, len(shape)) for axis in permutation]
        if sorted(axes) != list(range(len(shape))):
            raise ShapeError(f"{list(permutation)} is no permutation at rank {len(shape)}")
        return tuple(shape[axis] for axis in axes)

    def evaluate(self, _: Node, x: Array, permutation: Array) -> Array:
        return x.transpose(permutation.tolist())

    def indexing(self, node: Node) -> IndexingMap | None:
        order = node.inputs[1].ints
        return None if order is None else [{0: axis % len(order)} for axis in order]


class Join(Movement):
    all_data = True

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        parts = [part for part in map(tracer.elements, node.inputs) if part is not None]
        return sum(parts, ())


def _end_to_end(axis: int | None, sizes: list[int]) -> Sliding:
    whole, parts = sum(sizes), zip(sizes, accumulate(sizes), strict=True)
    windows = (Window(pads=(end - size, whole - end)) for size, end in parts)
    return Sliding(axis, dict(enumerate(windows)))


@entry("CONCATENATION", axes=Axes(option="axis"))
class Concatenation(Join):
    versions = """7@2.23 float8; 6@2.23 float16; 5@2.21 int4; 4@2.14 uint32; 3@2.3 int16;
    2@1.14 int8; 1@1.5"""

    def shape(self, node: Node) -> Shape:
        columns = list(zip(*map(dims, node.inputs), strict=True))
        if not columns:
            return (len(node.inputs),)
        axis = normal_axis(node.option("axis"), len(columns))
        return tuple(total(c) if a == axis else reduce(agreed, c) for a, c in enumerate(columns))

    def evaluate(self, node: Node, *parts: Array) -> Array:
        expect(not node.activation)
        return np.concatenate([np.atleast_1d(part) for part in parts], node.option("axis"))

    def indexing(self, node: Node) -> IndexingMap | None:
        if found := super().indexing(node):
            axis = node.option("axis") % len(found)
            sizes = [dims(each)[axis] for each in node.inputs]
            found[axis] = None if DYNAMIC in sizes else _end_to_end(axis, sizes)
        return found


@entry("PACK", "5@2.23 float8; 4@2.13 uint32; 3@2.3 int16; 2@1.14 int8; 1@1.11")
class Pack(Join):
    def shape(self, node: Node) -> Shape:
        shape = [reduce(agreed, column) for column in zip(*map(dims, node.inputs), strict=True)]
        shape.insert(normal_axis(node.option("axis"), len(shape) + 1), len(node.inputs))
        return tuple(shape)

    def evaluate(self, node: Node, *parts: Array) -> Array:
        return np.stack(parts, node.option("axis"))

    def indexing(self, node: Node) -> IndexingMap:
        rank, places = len(dims(node.inputs[0])), range(len(node.inputs))
        found: IndexingMap = [dict.fromkeys(places, axis) for axis in range(rank)]
        found.insert(
            normal_axis(node.option("axis"), rank + 1), _end_to_end(None, [1] * len(places))
        )
        return found


def pad_widths(node: Node) -> list[Margin] | None:
    """What a PAD, PADV2 or MIRROR_PAD adds to each axis, if that is constant."""
    widths = node.inputs[1].ints
    return None if widths is None else list(zip(widths[::2], widths[1::2], strict=False))


class Padded(Movement):
    axes = Axes(per_axis={1: 0})

    def shape(self, node: Node) -> Shape:
        shape, pads = dims(node.inputs[0]), node.inputs[1].ints
        if pads is None:
            return unknown(len(shape))
        return tuple(map(total, zip(shape, pads[::2], pads[1::2], strict=True)))


@entry("PAD", "6@2.23 float8; 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.5")
@entry("PADV2", "6@2.23 float8; 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.9")
class Pad(Padded):
    def evaluate(self, _: Node, x: Array, widths: Array, filler: Array | None = None) -> Array:
        return np.pad(x, widths, constant_values=0 if filler is None else filler.reshape(()))

    def indexing(self, node: Node) -> IndexingMap | None:
        if (widths := pad_widths(node)) is None:
            return None
        return [
            Sliding(axis, {0: Window(pads=pads)}) if any(pads) else {0: axis}
            for axis, pads in enumerate(widths)
        ]


@entry("MIRROR_PAD", "3@2.12 int16; 2@2.3 int8; 1@1.13.1")
class MirrorPad(Padded):
    def evaluate(self, node: Node, x: Array, widths: Array) -> Array:
        repeats_edge = bool(node.option("mode"))
        expect((widths.max(1) < np.add(x.shape, repeats_edge)).all())
        return np.pad(x, widths, "symmetric" if repeats_edge else "reflect")


@entry("TILE", "3@2.8 int8; 2@2.2 string; 1@1.10.1", axes=Axes(per_axis={1: 1}))
class Tile(Movement):
    def shape(self, node: Node) -> Shape:
        pairs = zip(dims(node.inputs[0]), sizes_in(node.inputs[1]), strict=True)
        return tuple(map(product, pairs))

    def evaluate(self, _: Node, x: Array, counts: Array) -> Array:
        return np.tile(x, counts.tolist())


@entry("DILATE", "1@2.15", axes=Axes(per_axis={1: 1}))
class Dilate(Operator):
    def shape(self, node: Node) -> Shape:
        pairs = zip(dims(node.inputs[0]), sizes_in(node.inputs[1]), strict=True)
        return tuple(DYNAMIC if DYNAMIC in (n, step) else (n - 1) * step + 1 for n, step in pairs)

    def evaluate(self, node: Node, x: Array, steps: Array, filler: Array) -> Array:
        result = np.full(result_shape(node), filler.reshape(()))
        result[tuple(slice(None, None, step) for step in steps)] = x
        return result


@entry("REVERSE_V2", "4@2.23 float8; 3@2.5 int8; 2@2.2 bool; 1@1.14", axes=Axes(input=1))
class Reverse(Movement, SameShape):
    keeps_layout = True  # The axes must be neighbours.

    def evaluate(self, _: Node, x: Array, axes: Array) -> Array:
        return np.flip(x, tuple(axes.reshape(-1).tolist()))


SameShape("REVERSE_SEQUENCE", "1@1.14")


@entry("SPACE_TO_DEPTH", "2@1.14 int8; 1@1.5")
@entry("DEPTH_TO_SPACE", "2@2.5 int8; 1@2.1")
class DepthBlocks(Movement):
    axes = Axes(fixed=(1, 2, 3))

    def shape(self, node: Node) -> Shape:
        (batch, height, width, depth), block = dims(node.inputs[0]), node.option("block_size")
        if node.op == "SPACE_TO_DEPTH":
            return batch, height // block, width // block, product((depth, block, block))
        return batch, product((height, block)), product((width, block)), depth // block**2

    def indexing(self, node: Node) -> IndexingMap | None:
        found = super().indexing(node)
        if found and node.op == "DEPTH_TO_SPACE":
            found[1] = found[2] = Upsampled(node.option("block_size"))
        return found


@entry("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND")
class BatchBlocks(Operator):
    versions = "4@2.12 int16; 3@2.3 rank<4|rank>4; 2@1.14 int8; 1@1.6"

    def shape(self, node: Node) -> Shape:
        (batch, *sizes), blocks, margins = dims(node.inputs[0]), *(v.ints for v in node.inputs[1:])
        if blocks is None or margins is None:
            count = node.inputs[1].size or len(sizes)
            return (*unknown(1 + count), *sizes[count:])
        for axis, block in enumerate(blocks):
            margin = sum(margins[2 * axis : 2 * axis + 2])
            if node.op == "SPACE_TO_BATCH_ND":
                batch, sizes[axis] = product((batch, block)), total((sizes[axis], margin)) // block
            else:
                batch //= block
                sizes[axis] = DYNAMIC if sizes[axis] == DYNAMIC else sizes[axis] * block - margin
        return (batch, *sizes)
