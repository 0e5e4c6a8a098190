"""TRANSPOSE_CONV, in the forms that run fastest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circlepass.analysis.layers import Layer, TransposedWindow
from circlepass.ir import Array, Padding
from circlepass.passes.common.views import cropped
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers, Pass, Workaround
from circlepass.rewrite.weights import rebuilt, stored_like


class FlatBias(Lowering):
    def pattern(self) -> Expr:
        return ops.TRANSPOSE_CONV.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        layer = Layer.of(node, node.op)
        if layer is None or not layer.bias or layer.bias.rank == 1:
            return None
        return rebuilt(op, layer, bias=layer.bias_numbers)


class CroppedAfterwards(Workaround):
    """Compute a TRANSPOSE_CONV without padding and crop it, if the target pads it wrongly."""

    name = "crop_after_transpose_conv"
    roots = ("TRANSPOSE_CONV",)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        axes = TransposedWindow.both_of(node)
        if axes is None or node.option("padding") != Padding.SAME:
            return None
        batch, _, _, channels = node.output.dims
        shape = [batch, *(axis.size + max(axis.excess, 0) for axis in axes), channels]
        whole = op.clone(node, [shape, *node.inputs[1:]], padding=Padding.VALID)
        return cropped(op, whole, {n: (a.start, a.start + a.size) for n, a in enumerate(axes, 1)})


class BlocksFromChannels(Lowering):
    """Each block of stride x stride results depends on the same few inputs. So a CONV_2D computes
    a block as its channels, with as many products, and DEPTH_TO_SPACE lays them out."""

    trusts_sizes = True  # The size of the result is a constant, and allows no other.

    def pattern(self) -> Expr:
        return ops.TRANSPOSE_CONV.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        layer = Layer.of(node, node.op)
        if layer is None or (kernel := layer.weights.const) is None:
            return None
        axes = require(
            TransposedWindow.both_of(node), "its sizes are not fixed, or do not fit its padding"
        )
        rows, columns = axes
        is_even = all(axis.taps % axis.stride == 0 for axis in axes)
        require(is_even, "the kernel is no multiple of the stride", layer.weights)
        is_line = rows.stride == 1 or columns.stride == columns.size == 1
        require(is_line or rows.stride == columns.stride, "the strides differ", node.output)
        # Only an output size that leaves out whole blocks would need a negative padding.
        margins = [block_margins(axis) for axis in axes]
        require(np.min(margins) >= 0, "its sizes are not fixed, or do not fit its padding")

        x, channels, count = layer.source, layer.channels, rows.stride * columns.stride
        blocks = op.CONV_2D(
            op.PAD(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x,
            stored_like(op, phases_of(kernel, axes), layer.weights),
            stored_like(op, np.tile(layer.bias_numbers, count), layer.bias),
            padding=Padding.VALID,
            stride_h=1,
            stride_w=1,
            fused_activation_function=op.take_activation(node),
        )
        op.stop_at(node.inputs[0])
        batch, height, width, _ = blocks.dims
        height, width = height * rows.stride, width * columns.stride
        if is_line:
            whole = op.RESHAPE(blocks, [batch, height, width, channels])
        else:
            whole = op.DEPTH_TO_SPACE(blocks, block_size=rows.stride)
        return without_margins(op, whole, axes)


def phases_of(kernel: Array, axes: Sequence[TransposedWindow]) -> Array:
    """The CONV_2D's kernel, whose channels run over a block's rows, columns and channels."""
    (rows, columns), (channels, _, _, depth) = axes, kernel.shape
    taps = [axis.taps // axis.stride for axis in axes]
    phases = kernel.reshape(channels, taps[0], rows.stride, taps[1], columns.stride, depth)
    return phases[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5).reshape(-1, *taps, depth)


def without_margins(op: Patch, whole: Value, axes: Sequence[TransposedWindow]) -> Value:
    """The result, out of the whole blocks that hold it."""
    (rows, columns), (_, height, width, _) = axes, whole.dims
    top, left = (axis.start % axis.stride for axis in axes)
    window = {1: (top, top + rows.size - height), 2: (left, left + columns.size - width)}
    return cropped(op, whole, window)


def block_margins(axis: TransposedWindow) -> tuple[int, int]:
    """The zeros around the input with which a VALID convolution gives just the blocks needed."""
    first, end = axis.start // axis.stride, -(-(axis.start + axis.size) // axis.stride)
    return axis.taps // axis.stride - 1 - first, end - axis.inputs


PASSES = [
    Pass("flatten_tconv_bias", "Store the float bias of a TRANSPOSE_CONV as a vector.", FlatBias),
    Pass(
        "decompose_transpose_conv",
        "Lower a float TRANSPOSE_CONV whose kernel is a multiple of its stride to CONV_2D and "
        "DEPTH_TO_SPACE.",
        BlocksFromChannels,
    ),
]
