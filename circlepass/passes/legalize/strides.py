"""Convolutions and pools with long strides."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Padding, Value
from circlepass.ops import margins, product, windows_of
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import cropped
from circlepass.patterns import Expr, ops
from circlepass.rewrite import Lowering, Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_DYNAMIC = "the size of the image is dynamic"
_LONGEST_TRIED = 64
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class ShorterStride(Workaround):
    """The longest strides that the target runs well, and a slice that keeps the same windows."""

    roots = (*_CONVOLUTIONS, "AVERAGE_POOL_2D", "MAX_POOL_2D")
    numbers = Numbers.QUANTIZED  # Each result comes from the same inputs, by the same kernel.

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, windows = node.inputs[0], windows_of(node)
        if max((each.stride for each in windows), default=1) <= 1:
            return None
        around = require(margins(node), _DYNAMIC, x)
        counts = node.output.dims[1:3]
        require(min(counts) > 0, _DYNAMIC, x)
        is_padded, starts = any(map(any, around)), [0, 0]
        choices = [_divisors(each.stride) for each in windows]
        if is_padded and node.op in _CONVOLUTIONS:
            x, is_padded = op.PAD(x, [(0, 0), *around, (0, 0)]), False
        elif is_padded:
            # A pool leaves the margin out of its windows, so it has to keep its own padding.
            choices = [[1], [1]]
            starts = [(w.span - 1) // 2 - m[0] for w, m in zip(windows, around, strict=True)]
        padding = Padding.SAME if is_padded else Padding.VALID
        operands = [x, *node.inputs[1:]]
        forms = {
            (h, w): op.clone(node, operands, padding=padding, stride_h=h, stride_w=w)
            for h in choices[0]
            for w in choices[1]
        }
        strides, dense = min(forms.items(), key=lambda each: _burden(op, each[1]))
        if dense.shape == node.output.shape:
            return dense
        steps = [each.stride // stride for each, stride in zip(windows, strides, strict=True)]
        ends = [at + (n - 1) * step + 1 for at, n, step in zip(starts, counts, steps, strict=True)]
        whole = 0b1001  # The batch and the channels.
        return op.STRIDED_SLICE(
            dense, [0, *starts, 0], [0, *ends, 0], [1, *steps, 1], begin_mask=whole, end_mask=whole
        )


def _divisors(stride: int) -> list[int]:
    return [each for each in range(min(stride, _LONGEST_TRIED), 0, -1) if stride % each == 0]


def _burden(op: Patch, result: Value) -> tuple[bool, float]:
    target, node = op.context.target, result.producer
    assert node is not None
    return target.fault(node) is not None, target.cost.time(node)


class PatchesAsChannels(Lowering):
    """Each block of stride x stride inputs becomes one pixel, for a CONV_2D without a stride."""

    numbers = Numbers.QUANTIZED  # The same products, and more by zero.

    def pattern(self) -> Expr:
        return ops.CONV_2D.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        (x, weights), windows = node.inputs[:2], windows_of(node)
        scheme, integers = weights.quantization, weights.array
        if not x.is_quantized or scheme is None or integers is None or not x.shape:
            return None
        if max((each.stride for each in windows), default=1) <= 1:
            return None
        around = require(margins(node), _DYNAMIC, x)
        batch, *image, depth = x.shape
        require(min(*image, depth) > 0, _DYNAMIC, x)
        is_plain = depth == integers.shape[3] and {each.dilation for each in windows} == {1}
        require(is_plain and scheme.axis == 0, "it is grouped or dilated", node.output)
        require(len({*scheme.zero_point}) == 1, "the weights' zero points differ", weights)

        rows, columns = strides = [each.stride for each in windows]
        taps = [-(-each.taps // each.stride) for each in windows]
        height, width = np.add(taps, node.output.dims[1:3]) - 1
        sides = zip(around, (height * rows, width * columns), image, strict=True)
        widths = np.array([(before, whole - before - size) for (before, _), whole, size in sides])
        x = cropped(op, x, {n + 1: (0, min(int(after), 0)) for n, (_, after) in enumerate(widths)})
        if widths.max() > 0:
            x = op.PAD(x, [(0, 0), *np.maximum(widths, 0).tolist(), (0, 0)])
        if rows > 1 and width > 1:
            lines = (product((batch, int(height))), rows, int(width), columns * depth)
            x = op.TRANSPOSE(viewed(op, x, lines), [0, 2, 1, 3])
        pixels = viewed(op, x, (batch, int(height), int(width), rows * columns * depth))

        extra = [(0, int(n)) for n in np.multiply(taps, strides) - integers.shape[1:3]]
        integers = np.pad(integers, [(0, 0), *extra, (0, 0)], constant_values=scheme.zero_point[0])
        integers = integers.reshape(-1, taps[0], rows, taps[1], columns * depth).swapaxes(2, 3)
        kernel = op.constant(integers.reshape(len(integers), *taps, -1), quantization=scheme)
        operands = [pixels, kernel, *node.inputs[2:]]
        return op.clone(node, operands, padding=Padding.VALID, stride_h=1, stride_w=1)


PASSES = [
    Pass(
        "decompose_long_strides",
        "Lower a long stride to patches as channels, or to a shorter stride and a slice.",
        *(PatchesAsChannels, ShorterStride),
    )
]
