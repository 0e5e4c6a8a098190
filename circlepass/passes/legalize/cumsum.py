"""A running sum that is inclusive, goes forwards, and has its axis where GPUs look for it."""

from __future__ import annotations

from circlepass.analysis.ranges import Ranges
from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import reads_only_constants
from circlepass.ops import product, worked_axes
from circlepass.passes.common.low_rank import cast, viewed
from circlepass.rewrite import Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_AXIS = 2
_EXACT_IN_FLOAT16 = 2048


class PlainCumsum(Workaround):
    """An exclusive sum shifts its terms. To subtract each from the inclusive sum would cancel."""

    roots = ("CUMSUM",)
    materializations = ("RESHAPE",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, shape = node.inputs[0], node.inputs[0].shape
        if not shape or x.size == 0 or reads_only_constants(node):
            return None
        axis = require(worked_axes(node), "its axis is computed")[0]
        if x.dtype is DType.INT32:  # GPUs have no CUMSUM of integers.
            is_small = max(map(abs, Ranges().of(node.output))) <= _EXACT_IN_FLOAT16
            require(is_small, "nothing proves that floats hold these sums", node.output)
            x = cast(op, x, DType.FLOAT32)
        elif not x.dtype.is_float:
            return None
        x = viewed(op, x, (1, product(shape[:axis]), shape[axis], product(shape[axis + 1 :])))
        if node.option("reverse"):
            x = op.REVERSE_V2(x, [_AXIS])
        if node.option("exclusive"):
            x = op.PAD(x, [[0, 0], [0, 0], [1, 0], [0, 0]])
            x = op.STRIDED_SLICE(x, [0] * 4, [0, 0, -1, 0], [1] * 4, begin_mask=15, end_mask=11)
        sums = op.CUMSUM(x, _AXIS)
        if node.option("reverse"):
            sums = op.REVERSE_V2(sums, [_AXIS])
        return cast(op, viewed(op, sums, shape), node.output.dtype)


PASSES = [
    Pass(
        "decompose_cumsum",
        "Lower a CUMSUM that the target miscomputes to an inclusive, forward one at rank 4.",
        PlainCumsum,
    )
]
