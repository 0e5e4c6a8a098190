"""MediaPipe's transposed convolution, and its pair for pooling and unpooling.

The pair's indices are those of MediaPipe's own kernels: the place of the first maximum in its
window, counted row by row. XNNPACK and the GPU each write them in another way.
"""

from itertools import product

import numpy as np

from circlepass.analysis.layers import TransposedWindow
from circlepass.analysis.mediapipe import (
    INDEX_MARGIN,
    POOL,
    TRANSPOSED,
    UNPOOL,
    Pooling,
    require_known_form,
    transposed_options,
    with_valid_padding,
)
from circlepass.ir import Node, Value
from circlepass.ops import Window
from circlepass.passes.convert.mediapipe.lowering import (
    MediaPipeLowering,
    as_number,
    fixed_shape,
    lowering_pass,
)
from circlepass.rewrite import Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_MAX_WINDOW = 64
"""Each place in a window takes four operators."""
_OVERLAPPING = "the unpooling's window is not its stride"
_LOWEST = float(np.finfo(np.float32).min)


class TransposedConvolution(MediaPipeLowering):
    roots = (TRANSPOSED,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        x, weights, bias = node.inputs
        options = transposed_options(node)
        batch, *image, depth = fixed_shape(x)
        channels, *taps, weights_depth = fixed_shape(weights)
        require(depth == weights_depth and bias.size == channels, "the weights do not fit")
        # XNNPACK goes by the size in the file, and MediaPipe's own kernel works one out.
        sizes = node.output.declared_shape or ()
        if min(sizes, default=0) < 1:
            strides = options["stride_h"], options["stride_w"]
            axes = map(Window.of, taps, strides, [options["padding"]] * 2)
            natural = (
                (n - 1) * axis.stride + axis.taps - sum(axis.margin(n))
                for axis, n in zip(axes, image, strict=True)
            )
            sizes = (batch, *natural, channels)
        result = op.TRANSPOSE_CONV(sizes, weights, x, bias, **options)
        fits = sizes[::3] == (batch, channels) and TransposedWindow.both_of(op.nodes[-1])
        require(fits, "the size of the result does not fit the padding", node.output)
        return [result]


def _pooling(node: Node) -> Pooling:
    """The windows of either operator of the pair, if it can be lowered."""
    require_known_form(node)
    pooling = Pooling.of(node)
    require(pooling.rows.taps * pooling.columns.taps <= _MAX_WINDOW, "the window is too large")
    require(pooling.tiles or node.op == POOL, _OVERLAPPING)
    fixed_shape(node.inputs[0])
    return pooling


class _OfPair(MediaPipeLowering):
    def require_partners(self, op: Patch, indices: Value) -> None:
        """Indices must not pass between a lowered operator and one that the runtime runs."""
        for node in (indices.producer, *indices.users):
            if node is not None and node is not op.root and node.op in (POOL, UNPOOL):
                _pooling(node)
                goes_too = self.only_on_request or op.context.target.fault(node)
                require(goes_too, f"its {node.kind} stays, with the runtime's own indices", indices)


class Pool(_OfPair):
    roots = (POOL,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        rows, columns, padding = _pooling(node)
        self.require_partners(op, node.outputs[1])
        x = node.inputs[0]
        batch, height, width, channels = x.dims
        require(rows.count(height) and columns.count(width), "the window is larger than the image")
        largest = op.MAX_POOL_2D(
            x,
            padding=padding,
            filter_height=rows.taps,
            filter_width=columns.taps,
            stride_h=rows.stride,
            stride_w=columns.stride,
        )
        margins = [(0, 0), rows.margin(height), columns.margin(width), (0, 0)]
        padded = op.PADV2(x, margins, _LOWEST) if np.any(margins) else x
        bottom = (rows.count(height) - 1) * rows.stride + 1
        right = (columns.count(width) - 1) * columns.stride + 1

        def is_below(row: int, column: int) -> Value:
            start, stop = [0, row, column, 0], [batch, row + bottom, column + right, channels]
            tap = op.STRIDED_SLICE(padded, start, stop, [1, rows.stride, columns.stride, 1])
            return as_number(op, op.LESS(tap, largest))

        # The index is the length of the first run of places that lie below the maximum.
        *places, _ = product(range(rows.taps), range(columns.taps))
        count = is_below(*places.pop()) if places else op.MUL(largest, 0)
        for place in reversed(places):
            count = op.MUL(op.ADD(count, 1), is_below(*place))
        return [largest, op.ADD(count, INDEX_MARGIN)]


class Unpool(_OfPair):
    roots = (UNPOOL,)

    def lower(self, op: Patch, node: Node) -> list[Value]:
        (x, indices), (rows, columns, _) = node.inputs, _pooling(node)
        self.require_partners(op, indices)
        require(indices.shape == x.shape, "the indices have another shape", indices)
        batch, height, width, channels = x.dims
        places, lines = op.FLOOR(indices), []
        for row in np.arange(rows.taps * columns.taps).reshape(rows.taps, -1):
            taps = [op.MUL(x, as_number(op, op.EQUAL(places, place))) for place in row]
            lines.append(_joined(op, taps, axis=3))
        shape = batch, height * rows.taps, width * columns.taps, channels
        return [op.RESHAPE(_joined(op, lines, axis=2), shape)]


class UnpoolWithoutPadding(Workaround):
    """Windows that lie side by side have no padding, whatever the options say."""

    roots = (UNPOOL,)

    def lower(self, op: Patch, node: Node) -> Value:
        require_known_form(node)
        rows, columns, _ = pooling = Pooling.of(node)
        require(pooling.tiles, _OVERLAPPING)
        given, made = ((each.declared_shape or ())[1:3] for each in (node.inputs[0], node.output))
        fits = made == (given[0] * rows.taps, given[1] * columns.taps)
        require(fits, "the size of the result does not fit the window", node.output)
        result = op.clone(node, like=node.output)
        op.nodes[-1].custom_options = with_valid_padding(node)
        return result


def _joined(op: Patch, parts: list[Value], axis: int) -> Value:
    return op.CONCATENATION(*parts, axis=axis) if len(parts) > 1 else parts[0]


PASSES = [
    Pass(
        "unpool_with_valid_padding",
        "Give MediaPipe's MaxUnpooling2D the VALID padding that XNNPACK and the GPU need.",
        UnpoolWithoutPadding,
    ),
    lowering_pass(
        "lower_mediapipe_transpose_conv",
        "Lower MediaPipe's Convolution2DTransposeBias to TRANSPOSE_CONV.",
        TransposedConvolution,
    ),
    lowering_pass(
        "lower_mediapipe_pooling",
        "Lower MediaPipe's MaxPoolingWithArgmax2D and MaxUnpooling2D to MAX_POOL_2D and masks.",
        *(Pool, Unpool),
    ),
]
