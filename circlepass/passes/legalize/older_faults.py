"""Spells out what earlier releases, and in one case the GPU, work out wrongly."""

import numpy as np

from circlepass.ir import DYNAMIC, DType, Padding
from circlepass.ops import Window, margins, windows_of
from circlepass.passes.common.views import matrices_transposed
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, MatchFailure, Numbers, Pass
from circlepass.rewrite.workaround import Workaround


class SlopeForEachChannel(Lowering):
    numbers = Numbers.QUANTIZED
    trusts_sizes = True  # Its form refuses another number of channels.

    def pattern(self, x: Expr, slope: Expr) -> Expr:
        return ops.PRELU(x, slope.where(lambda value: value.size == 1))

    def replacement(self, op: Patch, x: Value, slope: Value) -> Value | None:
        channels = (x.shape or (1,))[-1]
        if channels == 1:
            return None
        number = slope.const if slope.is_const else slope.array
        if number is None or channels == DYNAMIC:
            raise MatchFailure("the slope or the number of channels is not fixed", slope)
        slopes = np.broadcast_to(number, (*number.shape[:-1], channels))
        stored = op.constant(slopes, quantization=slope.quantization)
        return op.PRELU(x, stored, like=op.root.output)


class StatedSkips(Workaround):
    roots = ("CONV_2D", "DEPTHWISE_CONV_2D")
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        windows = windows_of(node)
        skipping = [each for each in windows if each.stride > each.span]
        if not skipping:
            return None
        x, *stored = node.inputs
        if all(each.taps == 1 for each in skipping):  # One tap has no margin, at any size.
            steps = [each.stride if each in skipping else 1 for each in windows]
            down, across = (each.stride // n for each, n in zip(windows, steps, strict=True))
            read = op.STRIDED_SLICE(x, [0] * 4, [0] * 4, [1, *steps, 1], begin_mask=15, end_mask=15)
            inputs = [read, *stored]
            return op.clone(node, inputs, like=node.output, stride_h=down, stride_w=across)
        if node.option("padding") != Padding.SAME:
            return None
        if DYNAMIC in (x.declared_shape or ())[1:3]:
            like = Value(x.dtype, (x.dims[0], DYNAMIC, DYNAMIC, x.dims[3]), None, x.quantization)
            x = op.PAD(x, _computed_margins(op, x, windows), like=like)
        elif any(map(any, around := require(margins(node), "the image can be resized", x))):
            x = op.PAD(x, [(0, 0), *around, (0, 0)])
        return op.clone(node, [x, *stored], like=node.output, padding=Padding.VALID)


def _computed_margins(op: Patch, x: Value, windows: list[Window]) -> Value:
    """The SAME padding of an image of any size, as `Window.margin` works it out."""
    every = [Window(), *windows, Window()]
    last = op.SUB(op.SHAPE(x, out_type=DType.INT32), 1)
    rest = op.FLOOR_MOD(last, [each.stride for each in every])
    # A GPU would miscompute a SUB of integers from a constant.
    total = op.MAXIMUM(op.ADD(op.NEG(rest), [each.span - 1 for each in every]), 0)
    before = op.FLOOR_DIV(total, 2)
    return op.PACK(before, op.SUB(total, before), values_count=2, axis=1)


class StatedTranspose(Workaround):
    roots = ("BATCH_MATMUL",)
    numbers = Numbers.QUANTIZED
    trusts_sizes = True  # They tell of the fault. The form is right at any size.

    def lower(self, op: Patch, node: Node) -> Value | None:
        if not node.option("adj_x"):
            return None
        left, right = node.inputs
        require(left.rank, "the rank is not known", left)
        turned = matrices_transposed(op, left)
        return op.clone(node, [turned, right], like=node.output, adj_x=False)


PASSES = [
    Pass(
        "avoid_older_faults",
        "Give PRELU a slope for each channel, a convolution whose stride passes its kernel a slice "
        "or a PAD, and BATCH_MATMUL a TRANSPOSE for `adj_x`.",
        *(SlopeForEachChannel, StatedSkips, StatedTranspose),
    )
]
