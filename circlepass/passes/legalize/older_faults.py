"""Spells out what earlier releases work out wrongly."""

import numpy as np

from circlepass.ir import DYNAMIC, Padding
from circlepass.ops import margins, windows_of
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
        skipping = [each for each in windows if each.stride > each.taps]
        if node.option("padding") != Padding.SAME or not skipping:
            return None
        x, *stored = node.inputs
        if all(each.taps == 1 for each in skipping):  # One tap has no margin, at any size.
            steps = [each.stride if each in skipping else 1 for each in windows]
            down, across = (each.stride // n for each, n in zip(windows, steps, strict=True))
            read = op.STRIDED_SLICE(x, [0] * 4, [0] * 4, [1, *steps, 1], begin_mask=15, end_mask=15)
            inputs = [read, *stored]
            return op.clone(node, inputs, like=node.output, stride_h=down, stride_w=across)
        around = require(margins(node), "the size of the image is dynamic", x)
        padded = op.PAD(x, [(0, 0), *around, (0, 0)]) if any(map(any, around)) else x
        return op.clone(node, [padded, *stored], like=node.output, padding=Padding.VALID)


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
