"""Shape rules for products, convolutions and pools."""

from __future__ import annotations

from circlepass.ir import Padding
from circlepass.ir.dtypes import DYNAMIC, DType, Shape
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ops.shapes.inference import (
    ShapeError,
    agreed,
    broadcast,
    dims,
    product,
    shape_rule,
    total,
)
from circlepass.ops.shapes.movement import sizes_in


@shape_rule("FULLY_CONNECTED")
def _fully_connected(node: Node) -> Shape | list[Shape]:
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


def coded_rows(clusters: Value) -> int:
    """The rows of binary-coded weights. Each cluster is a number of bits and one of rows."""
    return DYNAMIC if clusters.ints is None else sum(clusters.ints[1::2])


@shape_rule("BCQ_FULLY_CONNECTED")
def _binary_coded(node: Node) -> Shape:
    return coded_rows(node.inputs[4]), dims(node.inputs[0])[1]


@shape_rule("BATCH_MATMUL")
def _batch_matmul(node: Node) -> Shape:
    left, right = map(dims, node.inputs)
    rows, inner = left[-2:][:: -1 if node.option("adj_x") else 1]
    depth, columns = right[-2:][:: -1 if node.option("adj_y") else 1]
    agreed(inner, depth)
    return (*broadcast(left[:-2], right[:-2]), rows, columns)


def _windows(node: Node, size: int, window: int, axis: str) -> int:
    stride = node.option(f"stride_{axis}")
    if node.option("padding") == Padding.SAME:
        return DYNAMIC if size == DYNAMIC else -(-size // stride)
    reach = (window - 1) * node.option(f"dilation_{axis}_factor") + 1
    return DYNAMIC if DYNAMIC in (size, window) else max(0, int((size - reach + stride) // stride))


@shape_rule("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node) -> Shape:
    (batch, height, width, _), kernel = dims(node.inputs[0]), dims(node.inputs[1])
    channels = kernel[0] if node.op == "CONV_2D" else kernel[3]
    rows, columns = _windows(node, height, kernel[1], "h"), _windows(node, width, kernel[2], "w")
    return batch, rows, columns, channels


@shape_rule("CONV_3D")
def _convolution_3d(node: Node) -> Shape:
    (batch, *sizes, _), (*window, _, channels) = dims(node.inputs[0]), dims(node.inputs[1])
    steps = zip(sizes, window, "dhw", strict=True)
    return (batch, *(_windows(node, *each) for each in steps), channels)


@shape_rule("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def _pool(node: Node) -> Shape:
    batch, height, width, channels = dims(node.inputs[0])
    rows = _windows(node, height, node.option("filter_height"), "h")
    return batch, rows, _windows(node, width, node.option("filter_width"), "w"), channels


@shape_rule("CONV_3D_TRANSPOSE", dtype=lambda node: node.inputs[2].dtype)
@shape_rule("TRANSPOSE_CONV")
def _transpose_convolution(node: Node) -> Shape:
    return sizes_in(node.inputs[0])


@shape_rule("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: Node) -> Shape:
    batch, _, _, channels = dims(node.inputs[0])
    return (batch, *sizes_in(node.inputs[1]), channels)


@shape_rule("RFFT2D", dtype=lambda _: DType.COMPLEX64)
def _real_fft(node: Node) -> Shape:
    height, width = sizes_in(node.inputs[1])
    return (*dims(node.inputs[0])[:-2], height, total((width // 2, 1)))
