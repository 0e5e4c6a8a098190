"""An operator along the one axis at which the target takes it."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops import product
from circlepass.passes.common.low_rank import viewed
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_MOST_IMAGES = 16


class SearchLast(Workaround):
    roots = ("ARG_MAX",)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, last = node.inputs[0], (node.inputs[0].rank or 1) - 1
        axis = require(node.inputs[1].ints, "its axis is computed")[0] % (last + 1)
        if axis == last:
            return None
        moved = op.TRANSPOSE(x, [*(each for each in range(last + 1) if each != axis), axis])
        return op.clone(node, [moved, last], like=node.output)


class GatherFirst(Workaround):
    roots = ("GATHER",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, indices = node.inputs
        rank, added = x.rank or 1, indices.rank or 0
        axis = node.option("axis") % rank
        if not axis or node.option("batch_dims") or x.buffer is not None:
            return None
        moved = op.TRANSPOSE(x, [axis, *range(axis), *range(axis + 1, rank)])
        rows = op.clone(node, [moved, indices], axis=0)
        back = [*range(added, added + axis), *range(added), *range(added + axis, rank + added - 1)]
        return op.TRANSPOSE(rows, back) if added else rows


class OneImageAtATime(Workaround):
    roots = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, sizes = node.inputs
        count = (x.shape or (1,))[0]
        if count <= 1:
            return None
        require(count <= _MOST_IMAGES, "the batch is too large to take apart", x)
        images = op.node("SPLIT", [0, x], {"num_splits": count}).outputs
        return op.CONCATENATION(*(op.clone(node, [each, sizes]) for each in images), axis=0)


class RowsAsBatch(Workaround):
    roots = ("SOFTMAX",)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, shape = node.inputs[0], node.inputs[0].dims
        if len(shape) < 3:
            return None
        batch = viewed(op, x, (product(shape[:-2]), 1, *shape[-2:]))
        return viewed(op, op.clone(node, [batch]), shape)


PASSES = [
    Pass(
        "move_refused_axes",
        "Transpose around an ARG_MAX or GATHER, split the batch of a resize, or regroup the rows "
        "of a SOFTMAX, where the target refuses those axes.",
        *(SearchLast, GatherFirst, OneImageAtATime, RowsAsBatch),
    )
]
