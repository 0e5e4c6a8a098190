"""MaxPoolWithArgmax, from the builtins that accelerators have.

One-hot filters lay each window out along the last axis, ARG_MAX finds the place in the window,
and arithmetic turns that place into the index (row * width + column) * channels + channel.
"""

from dataclasses import dataclass

import numpy as np

from circlepass.analysis.attributes import Attribute, attributes
from circlepass.ir import DType, Node, Padding, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.passes.convert.custom.resolver import Resolver, spellings
from circlepass.rewrite import Patch, require

_PADDINGS: dict[Attribute, Padding] = {b"SAME": Padding.SAME, b"VALID": Padding.VALID}
_LARGEST = float(np.finfo(np.float32).max)
_MAX_WINDOW = _MAX_CHANNELS = 4096


@dataclass(frozen=True)
class _Axis:
    """Height or width."""

    size: int
    window: int
    stride: int
    padding: Padding

    @property
    def count(self) -> int:
        reach = self.size if self.padding is Padding.SAME else self.size - self.window + 1
        return -(-reach // self.stride)

    @property
    def pads(self) -> tuple[int, int]:
        total = max((self.count - 1) * self.stride + self.window - self.size, 0)
        return total // 2, total - total // 2

    @property
    def starts(self) -> range:
        return range(-self.pads[0], self.count * self.stride - self.pads[0], self.stride)


def _spatial(attribute: Attribute) -> tuple[int, ...]:
    sizes = attribute if isinstance(attribute, tuple) else ()
    fits = len(sizes) == 4 and sizes[::3] == (1, 1) and all(0 < size < 2**31 for size in sizes)
    require(fits, "the window or the strides are not of the form [1, h, w, 1]")
    return sizes[1:3]


def _places(op: Patch, x: Value, batch: int, rows: _Axis, columns: _Axis, channels: int) -> Value:
    """For each window and channel, the place of the first maximum, counted row by row."""
    # Halved and clamped, numbers keep their order, the filters' zeros meet no infinity, and the
    # padding lies below them all. The halves refuse another width, whose indices would be wrong.
    halves = np.full((columns.size, 1), 0.5, np.float32)
    x = op.MAXIMUM(op.MINIMUM(op.MUL(x, halves), 0.75 * _LARGEST), -0.75 * _LARGEST)
    if any(rows.pads + columns.pads):
        x = op.PADV2(x, [(0, 0), rows.pads, columns.pads, (0, 0)], -_LARGEST)
    area = rows.window * columns.window
    filters = op.constant(np.eye(area).reshape(area, rows.window, columns.window, 1))
    zeros = op.constant(np.zeros(area))
    options = {"padding": Padding.VALID, "stride_h": rows.stride, "stride_w": columns.stride}
    windows = [
        op.node("CONV_2D", [plane, filters, zeros], options).output
        for plane in op.node("SPLIT", [3, x], {"num_splits": channels}).outputs
    ]
    joined = op.CONCATENATION(*windows, axis=3)
    apart = op.RESHAPE(joined, [batch, rows.count, columns.count, channels, area])
    return op.ARG_MAX(apart, 4, output_type=DType.INT32)


def _offsets(op: Patch, places: Value, rows: _Axis, columns: _Axis) -> Value:
    """From a window's corner to its place, in pixels of the image."""
    place = op.CAST(places, like=Value(DType.FLOAT32, places.shape))
    # A little more than 1 / width, so that rounding never leaves a whole quotient just short.
    row = op.FLOOR(op.MUL(place, (1 + 0.5 / (rows.window * columns.window)) / columns.window))
    column = op.ADD(place, op.NEG(op.MUL(row, columns.window)))
    return op.ADD(op.MUL(row, columns.size), column)


class MaxPoolWithArgmax(Resolver):
    """Turn a custom MaxPoolWithArgmax into MAX_POOL_2D, and builtins that find the indices."""

    name = "resolve_customop_max_pool_with_argmax"
    roots = spellings("MaxPoolWithArgmax")
    inputs, outputs = 1, 2
    expresses = ("include_batch_in_index", "ksize", "padding", "strides")
    grows = True

    def resolve(self, op: Patch, node: Node) -> list[Value]:
        x, index_type, given = node.inputs[0], node.outputs[1].dtype, attributes(node)
        shape = op.context.declared_shape(x) or ()
        require(x.dtype is DType.FLOAT32 and len(shape) == 4, "this is no float32 image", x)
        require(index_type in (DType.INT32, DType.INT64), "the indices are not integers")
        batch, height, width, channels = shape
        counted = batch if given.get(b"include_batch_in_index") else 1
        require(min(counted, *shape[1:]) > 0, "the indices depend on a size that is not fixed", x)
        require(given.get(b"padding") in _PADDINGS, "the padding is neither SAME nor VALID")
        padding = _PADDINGS[given[b"padding"]]
        windows, strides = _spatial(given.get(b"ksize")), _spatial(given.get(b"strides"))
        rows, columns = map(_Axis, (height, width), windows, strides, [padding] * 2)
        require(rows.count > 0 and columns.count > 0, "the window is larger than the image", x)
        require(
            rows.window * columns.window <= _MAX_WINDOW
            and channels <= _MAX_CHANNELS
            and rows.window * width + columns.window <= 2**24  # Where floats count exactly.
            and 8 * counted * height * width * channels <= MAX_FOLDED_BYTES,
            "the image or the window is too large",
        )
        values = op.MAX_POOL_2D(
            x,
            padding=padding,
            filter_height=rows.window,
            filter_width=columns.window,
            stride_h=rows.stride,
            stride_w=columns.stride,
        )
        offsets = _offsets(op, _places(op, x, batch, rows, columns, channels), rows, columns)
        n, top, left, channel = np.ix_(range(counted), rows.starts, columns.starts, range(channels))
        corners = ((n * height + top) * width + left) * channels + channel
        whole = op.CAST(offsets, like=Value(index_type, offsets.shape))
        return [values, op.ADD(op.MUL(whole, channels), corners)]
