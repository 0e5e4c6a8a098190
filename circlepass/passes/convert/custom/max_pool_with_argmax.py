"""MaxPoolWithArgmax, from the builtins that accelerators have.

One-hot filters lay each window out along the last axis, ARG_MAX finds the place in the window,
and arithmetic turns that place into the index (row * width + column) * channels + channel.
"""

import numpy as np

from circlepass.analysis.attributes import Attribute, attributes
from circlepass.ir import DType, Node, Padding, Shape, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import Window
from circlepass.passes.convert.custom.resolver import Resolver, spellings
from circlepass.rewrite import Patch, require

_PADDINGS: dict[Attribute, Padding] = {b"SAME": Padding.SAME, b"VALID": Padding.VALID}
_LARGEST = float(np.finfo(np.float32).max)
_MAX_WINDOW = _MAX_CHANNELS = 4096


def _spatial(attribute: Attribute) -> tuple[int, ...]:
    sizes = attribute if isinstance(attribute, tuple) else ()
    fits = len(sizes) == 4 and sizes[::3] == (1, 1) and all(0 < size < 2**31 for size in sizes)
    require(fits, "the window or the strides are not of the form [1, h, w, 1]")
    return sizes[1:3]


def _places(op: Patch, x: Value, shape: Shape, rows: Window, columns: Window) -> Value:
    """For each window and channel, the place of the first maximum, counted row by row."""
    batch, height, width, channels = shape
    # Halved and clamped, numbers keep their order, the filters' zeros meet no infinity, and the
    # padding lies below them all. The halves refuse another width, whose indices would be wrong.
    halves = np.full((width, 1), 0.5, np.float32)
    x = op.MAXIMUM(op.MINIMUM(op.MUL(x, halves), 0.75 * _LARGEST), -0.75 * _LARGEST)
    pads = [(0, 0), rows.margin(height), columns.margin(width), (0, 0)]
    if np.any(pads):
        x = op.PADV2(x, pads, -_LARGEST)
    area = rows.taps * columns.taps
    filters = op.constant(np.eye(area).reshape(area, rows.taps, columns.taps, 1))
    zeros = op.constant(np.zeros(area))
    options = {"padding": Padding.VALID, "stride_h": rows.stride, "stride_w": columns.stride}
    windows = [
        op.node("CONV_2D", [plane, filters, zeros], options).output
        for plane in op.node("SPLIT", [3, x], {"num_splits": channels}).outputs
    ]
    joined = op.CONCATENATION(*windows, axis=3)
    apart = op.RESHAPE(joined, [batch, rows.count(height), columns.count(width), channels, area])
    return op.ARG_MAX(apart, 4, output_type=DType.INT32)


def _offsets(op: Patch, places: Value, width: int, rows: Window, columns: Window) -> Value:
    """Return the offset from a window's corner to its place, in pixels of the image."""
    place = op.CAST(places, like=Value(DType.FLOAT32, places.shape))
    # A little more than 1 / width, so that rounding never leaves a whole quotient just short.
    row = op.FLOOR(op.MUL(place, (1 + 0.5 / (rows.taps * columns.taps)) / columns.taps))
    column = op.ADD(place, op.NEG(op.MUL(row, columns.taps)))
    return op.ADD(op.MUL(row, width), column)


class MaxPoolWithArgmax(Resolver):
    """Turn a custom MaxPoolWithArgmax into MAX_POOL_2D, and builtins that find the indices."""

    name = "resolve_customop_max_pool_with_argmax"
    roots = spellings("MaxPoolWithArgmax")
    inputs, outputs = 1, 2
    expresses = ("include_batch_in_index", "ksize", "padding", "strides")

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        x, index_type, given = node.inputs[0], node.outputs[1].dtype, attributes(node)
        shape = x.declared_shape or ()
        require(x.dtype is DType.FLOAT32 and len(shape) == 4, "this is no float32 image", x)
        require(index_type in (DType.INT32, DType.INT64), "the indices are not integers")
        batch, height, width, channels = shape
        counted = batch if given.get(b"include_batch_in_index") else 1
        require(min(counted, *shape[1:]) > 0, "the indices depend on a size that is not fixed", x)
        require(given.get(b"padding") in _PADDINGS, "the padding is neither SAME nor VALID")
        padding = _PADDINGS[given[b"padding"]]
        windows, strides = _spatial(given.get(b"ksize")), _spatial(given.get(b"strides"))
        rows, columns = map(Window.of, windows, strides, [padding] * 2)
        fits = rows.count(height) > 0 and columns.count(width) > 0
        require(fits, "the window is larger than the image", x)
        require(
            rows.taps * columns.taps <= _MAX_WINDOW
            and channels <= _MAX_CHANNELS
            and rows.taps * width + columns.taps <= 2**24  # Where floats count exactly.
            and 8 * counted * height * width * channels <= MAX_FOLDED_BYTES,
            "the image or the window is too large",
        )
        values = op.MAX_POOL_2D(
            x,
            padding=padding,
            filter_height=rows.taps,
            filter_width=columns.taps,
            stride_h=rows.stride,
            stride_w=columns.stride,
        )
        offsets = _offsets(op, _places(op, x, shape, rows, columns), width, rows, columns)
        starts = rows.starts(height), columns.starts(width)
        n, top, left, channel = np.ix_(range(counted), *starts, range(channels))
        corners = ((n * height + top) * width + left) * channels + channel
        whole = op.CAST(offsets, like=Value(index_type, offsets.shape))
        return [values, op.ADD(op.MUL(whole, channels), corners)]
