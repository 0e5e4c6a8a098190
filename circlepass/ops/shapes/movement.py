"""Shape rules for operators that rearrange, cut or join elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from circlepass.ir.dtypes import DYNAMIC, Shape
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ops.shapes.inference import (
    ShapeError,
    agreed,
    dims,
    normal_axis,
    product,
    shape_rule,
    total,
    unknown,
    with_size,
)
from circlepass.ops.shapes.partial import Partial, partial_ints


def sizes_in(value: Value) -> Shape:
    """The shape that `value` spells out."""
    elements = partial_ints(value)
    if elements is None:
        return unknown(None)
    return tuple(DYNAMIC if size is None or size < 0 else size for size in elements)


def _axis(value: Value, rank: int) -> int | None:
    return None if value.ints is None else normal_axis(value.ints[0], rank)


def reshape_target(
    node: Node, elements: Callable[[Value], Partial | None] = partial_ints
) -> Partial | None:
    """What a RESHAPE asks for, in its second input or else in its options."""
    if node.input(1) and (node.inputs[1].rank in (1, None) or not node.option("new_shape")):
        return elements(node.inputs[1]) if node.inputs[1].rank else None
    target = tuple(node.option("new_shape") or ())
    return () if target == (0,) else target  # How the oldest files spell a scalar.


@shape_rule("RESHAPE")
def _reshape(node: Node) -> Shape:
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


@shape_rule("EXPAND_DIMS")
def _expand_dims(node: Node) -> Shape:
    shape = dims(node.inputs[0])
    axis = _axis(node.inputs[1], len(shape) + 1)
    return unknown(len(shape) + 1) if axis is None else (*shape[:axis], 1, *shape[axis:])


@shape_rule("SQUEEZE")
def _squeeze(node: Node) -> Shape:
    shape = dims(node.inputs[0])
    axes = {normal_axis(axis, len(shape)) for axis in node.option("squeeze_dims") or ()}
    if not axes:
        return unknown(None) if DYNAMIC in shape else tuple(size for size in shape if size != 1)
    for axis in axes:
        agreed(shape[axis], 1)
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@shape_rule("TRANSPOSE")
def _transpose(node: Node) -> Shape:
    shape, permutation = dims(node.inputs[0]), node.inputs[1].ints
    if permutation is None:
        return unknown(len(shape))
    axes = [normal_axis(axis, len(shape)) for axis in permutation]
    if sorted(axes) != list(range(len(shape))):
        raise ShapeError(f"{list(permutation)} is no permutation at rank {len(shape)}")
    return tuple(shape[axis] for axis in axes)


@shape_rule("CONCATENATION")
def _concatenation(node: Node) -> Shape:
    columns = list(zip(*map(dims, node.inputs), strict=True))
    if not columns:
        return (len(node.inputs),)
    axis = normal_axis(node.option("axis"), len(columns))
    return tuple(total(c) if a == axis else reduce(agreed, c) for a, c in enumerate(columns))


@shape_rule("PACK")
def _pack(node: Node) -> Shape:
    shape = [reduce(agreed, column) for column in zip(*map(dims, node.inputs), strict=True)]
    shape.insert(normal_axis(node.option("axis"), len(shape) + 1), len(node.inputs))
    return tuple(shape)


@shape_rule("UNPACK")
def _unpack(node: Node) -> list[Shape]:
    shape = list(dims(node.inputs[0]))
    agreed(shape.pop(normal_axis(node.option("axis"), len(shape))), node.option("num"))
    return [tuple(shape)] * _result_count(node, "num")


def _result_count(node: Node, option: str) -> int:
    return agreed(node.option(option), len(node.outputs) or DYNAMIC)


@shape_rule("SPLIT")
def _split(node: Node) -> list[Shape]:
    shape, count = dims(node.inputs[1]), _result_count(node, "num_splits")
    axis = _axis(node.inputs[0], len(shape))
    if axis is None:
        return [unknown(len(shape))] * count
    return [with_size(shape, axis, max(DYNAMIC, shape[axis] // count))] * count


@shape_rule("SPLIT_V")
def _split_v(node: Node) -> list[Shape]:
    shape, count = dims(node.inputs[0]), _result_count(node, "num_splits")
    axis, sizes = _axis(node.inputs[2], len(shape)), node.inputs[1].ints
    if axis is None:
        return [unknown(len(shape))] * count
    if sizes is None:
        return [with_size(shape, axis, DYNAMIC)] * count
    rest = DYNAMIC if shape[axis] == DYNAMIC else shape[axis] - sum(n for n in sizes if n > 0)
    return [with_size(shape, axis, size if size >= 0 else rest) for size in sizes]


@shape_rule("SLICE")
def _slice(node: Node) -> Shape:
    shape, begins, sizes = dims(node.inputs[0]), *map(partial_ints, node.inputs[1:])
    if begins is None or sizes is None:
        return unknown(len(shape))

    def length(whole: int, begin: int | None, size: int | None) -> int:
        if size is not None and size >= 0:
            return size
        return DYNAMIC if size is None or begin is None or whole == DYNAMIC else whole - begin

    return tuple(length(*each) for each in zip(shape, begins, sizes, strict=True))


@shape_rule("STRIDED_SLICE")
def _strided_slice(node: Node) -> Shape:
    shape, (begins, ends, strides) = dims(node.inputs[0]), map(partial_ints, node.inputs[1:])
    if begins is None or ends is None or strides is None:
        return unknown(None)

    def flag(mask: str, place: int) -> bool:
        return bool(node.option(f"{mask}_mask") >> place & 1)

    taken = sum(not flag("ellipsis", p) and not flag("new_axis", p) for p in range(len(begins)))
    remaining, result = list(shape), []
    for place, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if flag("ellipsis", place):
            result += [remaining.pop(0) for _ in range(len(shape) - taken)]
        elif flag("new_axis", place):
            result.append(1)
        else:
            size, from_start, to_end = remaining.pop(0), flag("begin", place), flag("end", place)
            if flag("shrink_axis", place):
                continue
            is_open = (begin is None and not from_start) or (end is None and not to_end)
            if size == DYNAMIC or stride is None or is_open or node.option("offset"):
                result.append(DYNAMIC)
            else:
                cut = slice(None if from_start else begin, None if to_end else end, stride)
                result.append(len(range(size)[cut]))
    return (*result, *remaining)


@shape_rule("PAD", "PADV2", "MIRROR_PAD")
def _pad(node: Node) -> Shape:
    shape, pads = dims(node.inputs[0]), node.inputs[1].ints
    if pads is None:
        return unknown(len(shape))
    return tuple(map(total, zip(shape, pads[::2], pads[1::2], strict=True)))


@shape_rule("TILE")
def _tile(node: Node) -> Shape:
    return tuple(map(product, zip(dims(node.inputs[0]), sizes_in(node.inputs[1]), strict=True)))


@shape_rule("BROADCAST_TO", "CUSTOM:BroadcastTo")
def _broadcast_to(node: Node) -> Shape:
    return sizes_in(node.inputs[1])


@shape_rule("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def _blocks(node: Node) -> Shape:
    (batch, height, width, depth), block = dims(node.inputs[0]), node.option("block_size")
    if node.op == "SPACE_TO_DEPTH":
        return batch, height // block, width // block, product((depth, block, block))
    return batch, product((height, block)), product((width, block)), depth // block**2


@shape_rule("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _batch_blocks(node: Node) -> Shape:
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
