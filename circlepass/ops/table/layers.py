"""Products, convolutions and pools. They are evaluated on floats, with sums taken in float64."""

import itertools
import math
from typing import ClassVar

import numpy as np

from circlepass.ir import DYNAMIC, Array, DType, Node, Padding, Shape, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops.builder import Builder
from circlepass.ops.entry import Operator, data, entry, entry_of
from circlepass.ops.evaluation import expect, finished
from circlepass.ops.indexing_map import Axes, IndexingMap, Regrouped, Sliding, Upsampled, aligned
from circlepass.ops.partial import sizes_in
from circlepass.ops.shapes import ShapeError, agreed, broadcast, dims, product, total
from circlepass.ops.table.making import Shaped
from circlepass.ops.windows import Margin, Window

SHUFFLED_FLOAT = 127
"""A `weights_format` of FULLY_CONNECTED that only Circle has."""

_MAX_PRODUCTS = 1 << 32
_MAX_TAPS = 1 << 12
_FLOATS = np.float32, np.float64


class Layer(Operator):
    """Each element of its result is a sum of products of its data and its weights."""


def _wide(node: Node, depth: int, *operands: Array) -> list[Array]:
    """The operands as float64, if `depth` products for each result take seconds at most."""
    expect(depth * (node.output.size or 0) <= _MAX_PRODUCTS)
    expect(all(each.dtype in _FLOATS and each.nbytes <= MAX_FOLDED_BYTES for each in operands))
    return [each.astype(np.float64, copy=False) for each in operands]


def _biased(node: Node, like: Array, sums: Array, bias: Array | None = None) -> Array:
    expect(bias is None or (bias.dtype == like.dtype and bias.size == sums.shape[-1]))
    return finished(node, (sums if bias is None else sums + bias.reshape(-1)).astype(like.dtype))


@entry("FULLY_CONNECTED", required=2, copies_sizes=True, clamps=True)
class FullyConnected(Layer):
    versions = """14@2.21 1:int2; 13@2.18 int16 1:int4; 12@2.17 hybrid per_channel;
    11@2.15 int16 quantized_bias_type; 8@2.3 sparse; 7@2.3 int16 1:int16; 6@2.1 inputs<3;
    5@2.0 keep_num_dims; 10@2.11 int8 1:int4; 4@1.14 int8;
    9@2.3 hybrid 1:int8 asymmetric_quantize_inputs; 3@1.14 hybrid 1:int8;
    2@1.10 weights_format=1; 1@1.5"""
    axes: Axes = Axes(fixed=(-1,), channels={1: 0, 2: -1})

    def shape(self, node: Node) -> Shape | list[Shape]:
        shape, (units, depth) = dims(node.inputs[0]), dims(node.inputs[1])
        if len(node.outputs) == 2:  # Shuffled int8 weights bring a scratch result.
            return [dims(result) for result in node.outputs]
        if node.option("keep_num_dims"):
            agreed(shape[-1], depth)
            return (*shape[:-1], units)
        count = product(shape)
        if DYNAMIC in (count, depth):
            return product(shape[:-1]) if shape[-1:] == (depth,) != (DYNAMIC,) else DYNAMIC, units
        if count % depth:
            raise ShapeError(f"{count} elements do not make rows of {depth}")
        return count // depth, units

    def evaluate(self, node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
        expect(not node.option("weights_format"))
        rows, weights = _wide(node, weights.shape[1], x, weights)
        sums = rows.reshape(-1, weights.shape[1]) @ weights.T
        return _biased(node, x, sums.reshape(node.output.dims), bias)

    def indexing(self, node: Node) -> IndexingMap | None:
        x, weights = map(dims, node.inputs[:2])
        if node.option("weights_format"):
            return None
        if len(x) == node.output.rank and x[-1] == weights[-1] != DYNAMIC:
            return super().indexing(node)
        rows = None if node.option("keep_num_dims") else Regrouped()
        return [*[rows] * (len(dims(node.output)) - 1), self.axes.channel_sources(node)]

    def lower(self, op: Builder, node: Node) -> Value | None:
        x, weights, *bias = node.inputs
        stored = weights.array if node.option("weights_format") == SHUFFLED_FLOAT else None
        if stored is None or stored.dtype != np.float32 or len(stored) % 16:
            return None
        plain = stored.reshape(-1, stored.shape[1], 16).transpose(0, 2, 1).reshape(stored.shape)
        return op.FULLY_CONNECTED(x, plain, *bias, **node.options | {"weights_format": 0})


@entry("BATCH_MATMUL", copies_sizes=True)
class BatchMatmul(Layer):
    versions = "3@2.4 int16; 2@2.3 int8; 4@2.5 hybrid asymmetric_quantize_inputs; 1@2.3"

    def shape(self, node: Node) -> Shape:
        left, right = map(dims, node.inputs)
        rows, inner = left[-2:][:: -1 if node.option("adj_x") else 1]
        depth, columns = right[-2:][:: -1 if node.option("adj_y") else 1]
        agreed(inner, depth)
        return (*broadcast(left[:-2], right[:-2]), rows, columns)

    def evaluate(self, node: Node, left: Array, right: Array) -> Array:
        left = left.swapaxes(-1, -2) if node.option("adj_x") else left
        right = right.swapaxes(-1, -2) if node.option("adj_y") else right
        return _biased(node, left, np.matmul(*_wide(node, left.shape[-1], left, right)))

    def indexing(self, node: Node) -> IndexingMap:
        left, right = map(dims, node.inputs)
        rows = len(left) - (1 if node.option("adj_x") else 2)
        columns = len(right) - (2 if node.option("adj_y") else 1)
        return [*aligned({0: left[:-2], 1: right[:-2]}), {0: rows}, {1: columns}]


class Windowed(Operator):
    """It slides a window along each axis between the batch and the channels."""

    def taps(self, node: Node) -> Shape:
        return node.option("filter_height"), node.option("filter_width")

    def windows(self, node: Node) -> list[Window]:
        taps, padding = self.taps(node), node.option("padding")
        return [
            Window.of(n, node.option(f"stride_{a}"), padding, node.option(f"dilation_{a}_factor"))
            for n, a in zip(taps, "dhw"[-len(taps) :], strict=True)
        ]

    def channels(self, node: Node) -> int:
        return dims(node.inputs[0])[-1]

    def shape(self, node: Node) -> Shape:
        batch, *sizes, _ = dims(node.inputs[0])
        counts = [each.count(n) for each, n in zip(self.windows(node), sizes, strict=True)]
        return batch, *counts, self.channels(node)

    def indexing(self, node: Node) -> IndexingMap | None:
        found = super().indexing(node)
        for axis, window in enumerate(self.windows(node), 1):
            if found and min(window.taps, window.stride) > 0:
                found[axis] = {0: axis} if window == Window() else Sliding(axis, {0: window})
        return found


def windows_of(node: Node) -> list[Window]:
    """The windows of a 2D convolution or pool. There are none unless its kernel has a shape."""
    kind = entry_of(node.op)
    is_known = isinstance(kind, Pool) or len(node.input(1).static_shape or ()) == 4
    return kind.windows(node) if is_known and isinstance(kind, Windowed) else []


def margins(node: Node) -> list[Margin] | None:
    """What a convolution's or a pool's own padding adds to the height and the width, if known."""
    windows, sizes = windows_of(node), node.inputs[0].dims[1:3]
    if len(windows) != 2 or len(sizes) != 2 or min(each.stride for each in windows) < 1:
        return None
    if node.option("padding") == Padding.SAME and DYNAMIC in sizes:
        return None
    return [*map(Window.margin, windows, sizes)]


def _overlap(window: Window, size: int) -> list[tuple[slice, slice]]:
    """For each tap along one axis: the results that it adds to, and the inputs that it reads."""
    expect(window.stride > 0 and window.dilation > 0)
    starts, stride, pairs = window.starts(size), window.stride, []
    for offset in (starts.start + each for each in window.offsets):
        first = max(0, -(offset // stride))
        length = max(0, min(len(starts), (size - 1 - offset) // stride + 1) - first)
        start = first * stride + offset
        pairs.append((slice(first, first + length), slice(start, start + length * stride, stride)))
    return pairs


class Convolution(Layer, Windowed):
    defaults: ClassVar = {f"dilation_{axis}_factor": 1 for axis in "dhw"}
    required = 2


@entry(
    "CONV_2D",
    """8@2.15 int16 quantized_bias_type; 6@2.9 grouped; 4@2.3 int16; 7@2.11 int8 1:int4;
    3@1.14 int8; 5@2.4 hybrid per_channel; 2@1.14 hybrid; 1@1.5""",
    axes=Axes(fixed=(1, 2, 3), channels={1: 0, 2: -1}),
)
@entry(
    "DEPTHWISE_CONV_2D",
    """5@2.3 int16; 6@2.3 hybrid per_channel; 4@2.2 hybrid; 7@2.11 int8 1:int4; 3@1.14 int8;
    2@1.12 dilated; 1@1.5""",
    axes=Axes(fixed=(1, 2, 3), channels={1: 3, 2: -1}),
)
class Convolution2D(Convolution):
    clamps = True

    def taps(self, node: Node) -> Shape:
        _, height, width, _ = dims(node.inputs[1])
        return height, width

    def channels(self, node: Node) -> int:
        return dims(node.inputs[1])[0 if node.op == "CONV_2D" else 3]

    def evaluate(self, node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
        is_depthwise, taps = node.op == "DEPTHWISE_CONV_2D", math.prod(weights.shape[1:3])
        expect(taps <= _MAX_TAPS and (len(weights) == 1 or not is_depthwise))
        image, weights = _wide(node, taps * (1 if is_depthwise else x.shape[3]), x, weights)
        sums = np.zeros(node.output.dims)
        rows, columns = map(_overlap, self.windows(node), x.shape[1:3])
        for (i, (to_rows, from_rows)), (j, (to_columns, from_columns)) in itertools.product(
            enumerate(rows), enumerate(columns)
        ):
            seen, tap = image[:, from_rows, from_columns], weights[:, i, j]
            term = seen.repeat(tap.size // x.shape[3], 3) * tap if is_depthwise else seen @ tap.T
            sums[:, to_rows, to_columns] += term
        return _biased(node, x, sums, bias)

    def indexing(self, node: Node) -> IndexingMap | None:
        found, (x, weights) = super().indexing(node), map(dims, node.inputs[:2])
        if found and (x[-1] != weights[-1] or x[-1] == DYNAMIC):
            found[-1] = None  # Its channels come in groups.
        elif found and node.op == "DEPTHWISE_CONV_2D" and isinstance(found[-1], dict):
            found[-1][0] = 3
        return found


@entry("CONV_3D", "1@2.5")
class Convolution3D(Convolution):
    def taps(self, node: Node) -> Shape:
        depth, height, width, _, _ = dims(node.inputs[1])
        return depth, height, width

    def channels(self, node: Node) -> int:
        return dims(node.inputs[1])[-1]


@entry(
    "TRANSPOSE_CONV",
    """5@2.15 int16 quantized_bias_type; 4@2.13 fused_activation_function; 3@2.3 has:3;
    2@2.2 1:int8; 1@1.9""",
    data=2,
)
@entry("CONV_3D_TRANSPOSE", "1@2.6", typed_like=2, options="Conv3D")
class TransposedConvolution(Layer, Shaped):
    required = 3

    def indexing(self, node: Node) -> IndexingMap | None:
        if node.op != "TRANSPOSE_CONV" or node.inputs[0].ints is None:
            return None
        found: IndexingMap = [None] * 4
        for axis, name in enumerate("hw", 1):
            stride, taps = node.option(f"stride_{name}"), dims(node.inputs[1])[axis]
            is_regular = taps == stride or (
                taps > stride and node.option("padding") == Padding.SAME
            )
            if is_regular and _factor(node, axis) == stride > 1:
                found[axis] = Upsampled(stride, math.ceil((taps - stride + 1) // 2 / stride))
        return found


def _factor(node: Node, axis: int) -> int:
    """How many times as long an axis becomes, or 0 if that is no whole number."""
    old, new = dims(data(node))[axis], dims(node.output)[axis]
    return new // old if min(old, new) > 0 and new % old == 0 else 0


@entry("AVERAGE_POOL_2D MAX_POOL_2D", "3@2.3 int16; 2@1.14 int8; 1@1.5")
@entry("L2_POOL_2D", "1@1.5")
class Pool(Windowed):
    options = "Pool2D"
    clamps = True
    axes = Axes(fixed=(1, 2))


class Resize(Operator):
    axes = Axes(fixed=(1, 2))

    def shape(self, node: Node) -> Shape:
        batch, _, _, channels = dims(node.inputs[0])
        return (batch, *sizes_in(node.inputs[1]), channels)

    def indexing(self, node: Node) -> IndexingMap | None:
        found = super().indexing(node)
        if found and node.inputs[1].ints and not node.option("align_corners"):
            for axis in (1, 2):
                # Kernels round any other scale, so that rows far apart are not treated alike.
                if (factor := _factor(node, axis)) in (2, 4, 8, 16, 32):
                    found[axis] = Upsampled(factor, int(node.op == "RESIZE_BILINEAR"))
        return found


Resize("RESIZE_BILINEAR", "4@2.5 int16; 3@2.2 half_pixel_centers; 2@1.14 int8; 1@1.7")
Resize(
    "RESIZE_NEAREST_NEIGHBOR",
    "4@2.4 int16; 3@2.3 half_pixel_centers|align_corners; 2@1.14 int8; 1@1.13.1",
)


@entry("RFFT2D", "1@2.5", result_type=DType.COMPLEX64, axes=Axes(fixed=(-2, -1)))
class RealFft(Operator):
    def shape(self, node: Node) -> Shape:
        height, width = sizes_in(node.inputs[1])
        return (*dims(node.inputs[0])[:-2], height, total((width // 2, 1)))


def is_uneven_fft(node: Node) -> bool:
    """TensorFlow's converter writes an RFFT2D of any length. Kernels take only powers of 2."""
    return node.op == "RFFT2D" and any(n.bit_count() != 1 for n in node.input(1).ints or ())
